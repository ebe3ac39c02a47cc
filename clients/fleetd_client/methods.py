"""Each method of the socket, written once. On a `Client` it blocks, and on an `AsyncClient` it is a coroutine."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Mapping
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, Generic, Literal, ParamSpec, TypedDict, TypeVar, Unpack, overload

import msgspec

from fleetd.protocol import results
from fleetd.protocol.agents import Access, Agent, ApprovalPolicy, Effort, LimitChoices
from fleetd.protocol.params import McpServer, UsageBy
from fleetd_client.feed import Feed
from fleetd_client.wire import Json

if TYPE_CHECKING:
    from fleetd_client.async_client import AsyncClient
    from fleetd_client.client import Client

P = ParamSpec("P")
R = TypeVar("R")
E = TypeVar("E")
Limits = LimitChoices | Mapping[str, float]


class TreeOptions(TypedDict, total=False):
    """`cwd` defaults to the current folder, and `env` to this process's PATH and toolchain variables."""

    cwd: str | os.PathLike[str]
    name: str | None
    model: str | None
    worker_model: str | None
    effort: Effort | str | None
    access: Access | Literal["read", "write"] | None
    limits: Limits | None
    allow_schedule: bool
    allow_network: bool
    approvals: ApprovalPolicy | Literal["ask", "deny"]
    env: Mapping[str, str] | None
    mcp_servers: Mapping[str, McpServer]
    worktree: bool
    key: str | None


def plain(params: Mapping[str, object]) -> Json:
    """Structs, enums, paths and mappings as JSON values."""
    converted: Json = msgspec.to_builtins(
        params, enc_hook=lambda v: dict(v) if isinstance(v, Mapping) else os.fspath(v)
    )
    return converted


class Method(Generic[P, R]):
    def __init__(self, name: str, result: type[R], params: Callable[Concatenate[Any, P], Mapping[str, object]]) -> None:
        @wraps(params)
        def call(client: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
            return client.call(name, result, params(client, *args, **kwargs))

        self._call = call

    @overload
    def __get__(self, client: "Client", owner: type) -> Callable[P, R]: ...
    @overload
    def __get__(self, client: "AsyncClient", owner: type) -> Callable[P, Coroutine[Any, Any, R]]: ...
    def __get__(self, client: object, owner: type) -> object:
        return self._call.__get__(client, owner)


def method(result: type[R], name: str = "") -> Callable[[Callable[Concatenate[Any, P], Json]], Method[P, R]]:
    """Turns a function that builds a call's params into the call."""
    return lambda params: Method(name or params.__name__, result, params)


class ClientMethods(ABC, Generic[E]):
    """Wherever an id goes, so does a name or a unique prefix. `E` is the client's iterator of events."""

    @abstractmethod
    def _subscribe(self, feed: Feed) -> E: ...

    def stream(
        self, id: str | None = None, *, conversation: str | None = None, ended: bool = False, text: bool = True,
        cursor: str | None = None,
    ) -> E:  # fmt: skip
        """A replay of how things stand, then `caught_up`, then live events without end."""
        return self._subscribe(Feed("stream", id=id, conversation=conversation, ended=ended, text=text, cursor=cursor))

    def watch(self, id: str | None = None, *, after: int | None = None, text: bool = True) -> E:
        """Events from now on, or from after a `seq`, without end."""
        return self._subscribe(Feed("watch", id=id, after=after, text=text))

    def follow(self, id: str, *, text: bool = True) -> E:
        """The events of an agent and all below it, from its start until `wait` would return."""
        return self._subscribe(Feed("watch", until_stopped=True, id=id, after=0, text=text))

    @method(Agent)
    def spawn(
        self,
        prompt: str | None = None,
        *,
        kind: Literal["worker", "chat"] | None = None,
        schema: Json | None = None,
        **options: Unpack[TreeOptions],
    ) -> Json:
        """Start a tree or, on an agent's or a guest's socket, a child. It returns at once."""
        return {"prompt": prompt, "kind": kind, "schema": schema, **options}

    @method(Agent)
    def guest(self, **options: Unpack[TreeOptions]) -> Json:
        """Open a tree with no model. A client on its `socket` acts as its trunk."""
        return {**options}

    @method(Agent)
    def message(self, id: str, text: str, *, key: str | None = None) -> Json:
        """Write to an agent. The owner's message revives one that has ended."""
        return {"id": id, "text": text, "key": key}

    @method(results.AgentPage)
    def agents(
        self, id: str | None = None, *, ended: bool = False, trunks: bool = False, cursor: str | None = None
    ) -> Json:
        """One page of agents. `all_agents` reads every page."""
        return {"id": id, "ended": ended, "trunks": trunks, "cursor": cursor}

    @method(results.Cancelled, "agent_cancel")
    def cancel(self, id: str) -> Json:
        """Stop an agent and all below it. It returns once their requests and processes are gone."""
        return {"id": id}

    @method(Agent)
    def get(self, id: str) -> Json:
        """One agent, as it is now."""
        return {"id": id}

    @method(Agent)
    def lease(self, id: str) -> Json:
        """Tie a guest or an unused chat to this call: it is cancelled if this program dies before the call returns."""
        return {"id": id}

    @method(Agent)
    def release(self, id: str) -> Json:
        """End a lease now."""
        return {"id": id}

    @method(Agent)
    def wait(self, id: str, *, timeout: float | None = None) -> Json:
        """The agent, once it is ended, paused or idle, or as it is at the timeout."""
        return {"id": id, "timeout": timeout}

    @method(Agent)
    def branch(self, id: str, prompt: str | None = None, *, name: str | None = None, turn: int | None = None) -> Json:
        """Fork a conversation into a new chat on the same wallet."""
        return {"id": id, "prompt": prompt, "name": name, "turn": turn}

    @method(Agent)
    def interrupt(self, id: str) -> Json:
        """Stop a chat's turn, and leave it idle."""
        return {"id": id}

    @method(Agent)
    def compact(self, id: str) -> Json:
        """Replace a conversation by a summary of it."""
        return {"id": id}

    @method(Agent)
    def resume(
        self, id: str, *, add_tokens: int = 0, add_usd: float = 0.0, add_spawns: int = 0, key: str | None = None
    ) -> Json:
        """Top up a tree, and go on."""
        return {"id": id, "add_tokens": add_tokens, "add_usd": add_usd, "add_spawns": add_spawns, "key": key}

    @method(results.Approvals)
    def approvals(self) -> Json:
        """The commands that wait for the owner, in every tree."""
        return {}

    @method(results.Empty)
    def approve(self, id: str, *, allow: bool, text: str | None = None, always: bool = False) -> Json:
        """Answer a card. `always` allows that exact command in that tree from now on."""
        return {"id": id, "allow": allow, "text": text, "always": always}

    @method(results.Inbox)
    def inbox(self) -> Json:
        """Take a guest's mail."""
        return {}

    @method(results.WorstCase)
    def limits(self, id: str | None = None, *, limits: Limits | None = None, model: str | None = None) -> Json:
        """The worst case of a new tree, or of the tree of `id`."""
        return {"id": id, "limits": limits, "model": model}

    @method(results.LogPage)
    def log(self, id: str, *, cursor: str | None = None) -> Json:
        """One page of a conversation."""
        return {"id": id, "cursor": cursor}

    @method(results.UsageReport)
    def usage(self, *, by: UsageBy | Literal["day", "tree", "model"] | None = None, days: int | None = None) -> Json:
        """What was spent."""
        return {"by": by, "days": days}

    @method(results.Changes)
    def diff(self, id: str, *, checkpoint: int | None = None, patch: bool = True) -> Json:
        """What a run changed."""
        return {"id": id, "checkpoint": checkpoint, "patch": patch}

    @method(results.Changes)
    def undo(
        self,
        id: str,
        *,
        checkpoint: int | None = None,
        paths: list[str] | None = None,
        uncertain: bool | None = None,
        keep_later: bool | None = None,
    ) -> Json:
        """Put back what a run changed, or exactly these paths. A second undo redoes it."""
        return {"id": id, "checkpoint": checkpoint, "paths": paths, "uncertain": uncertain, "keep_later": keep_later}

    @method(results.Pruned)
    def prune(self, *, older_than: float | None = None) -> Json:
        """Forget trees that ended more than `older_than` seconds ago."""
        return {"older_than": older_than}

    @method(results.Status)
    def status(self) -> Json:
        """The daemon's version and health, and whose socket this is."""
        return {}

    @method(Json, "rpc.discover")
    def discover(self) -> Json:
        """An OpenRPC document of this caller's view."""
        return {}

    @method(results.Empty)
    def shutdown(self) -> Json:
        """Stop the daemon. Its trees go on when it next starts."""
        return {}
