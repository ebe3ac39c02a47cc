"""Each method of the socket, written once. On a `Client` it blocks, and on an `AsyncClient` it is a coroutine."""

import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, Generic, Literal, ParamSpec, TypedDict, TypeVar, Unpack, overload

import msgspec

from fleetd.protocol import results
from fleetd.protocol.agents import Access, Agent, ApprovalPolicy, Effort, Kind, LimitChoices
from fleetd.protocol.params import Attachment, McpServer, UsageBy
from fleetd_client.feed import Feed
from fleetd_client.wire import Json

if TYPE_CHECKING:
    from fleetd_client.async_client import AsyncClient
    from fleetd_client.client import Client

P = ParamSpec("P")
R = TypeVar("R")
E = TypeVar("E")
Limits = LimitChoices | Mapping[str, float]
Attachments = Sequence[Attachment | str | os.PathLike[str]]
"""A path that is not absolute starts from the agent's folder."""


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
    allow_questions: bool | None
    allow_network: bool
    allow_hosts: Sequence[str]
    approvals: ApprovalPolicy | Literal["ask", "deny"]
    env: Mapping[str, str] | None
    pass_env: Mapping[str, str]
    add_dirs: Sequence[str | os.PathLike[str]]
    hide: Sequence[str]
    protect: Sequence[str | os.PathLike[str]]
    mcp_servers: Mapping[str, McpServer]
    worktree: bool
    key: str | None


class AgentFilter(TypedDict, total=False):
    """Which agents to list. `folder` is an absolute path."""

    ended: bool
    trunks: bool
    folder: str | os.PathLike[str] | None
    subfolders: bool
    kind: Kind | Literal["worker", "chat", "guest"] | None
    search: str | None


def plain(params: Mapping[str, object]) -> Json:
    """Structs, enums, paths and mappings as JSON values."""
    converted: Json = msgspec.to_builtins(
        params, enc_hook=lambda v: dict(v) if isinstance(v, Mapping) else os.fspath(v)
    )
    return converted


class Method(Generic[P, R]):
    def __init__(self, name: str, result: type[R], declared: Callable[Concatenate[Any, P], None]) -> None:
        signature = inspect.signature(declared)

        @wraps(declared)
        def call(client: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
            _, *given = signature.bind(client, *args, **kwargs).arguments.items()
            params = dict(given)
            options = params.pop("options", {})
            return client.call(name, result, params | options)

        self._call = call

    @overload
    def __get__(self, client: "Client", owner: type) -> Callable[P, R]: ...
    @overload
    def __get__(self, client: "AsyncClient", owner: type) -> Callable[P, Coroutine[Any, Any, R]]: ...
    def __get__(self, client: object, owner: type) -> object:
        return self._call.__get__(client, owner)


def method(result: type[R], name: str = "") -> Callable[[Callable[Concatenate[Any, P], None]], Method[P, R]]:
    """Turns a signature into a call that sends the arguments as params of the same names, and returns a `result`."""
    return lambda declared: Method(name or declared.__name__, result, declared)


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
        attachments: Attachments = (),
        kind: Literal["worker", "chat"] | None = None,
        schema: Json | None = None,
        role: str | None = None,
        until: str | None = None,
        check_timeout: float | None = None,
        merge: bool | None = None,
        commit: bool | None = None,
        attempts: int | None = None,
        escalate: bool | None = None,
        plan: bool | None = None,
        **options: Unpack[TreeOptions],
    ) -> None:
        """Start a tree or, on an agent's or a guest's socket, a child. It returns at once."""

    @method(Agent)
    def guest(
        self,
        *,
        task: str | None = None,
        workers: int | None = None,
        ends_with_workers: bool | None = None,
        **options: Unpack[TreeOptions],
    ) -> None:
        """Open a tree with no model. A client on its `socket` acts as its trunk."""

    @method(Agent)
    def message(self, id: str, text: str, *, attachments: Attachments = (), key: str | None = None) -> None:
        """Write to an agent. The owner's message revives one that has ended."""

    @method(results.Uploaded)
    def upload(self, id: str, attachments: Attachments) -> None:
        """Store attachments for a tree, in which any caller can then attach them by their ids."""

    @method(results.AgentPage)
    def agents(
        self,
        id: str | None = None,
        *,
        cursor: str | None = None,
        page_size: int | None = None,
        **options: Unpack[AgentFilter],
    ) -> None:
        """One page of agents. `all_agents` reads every page."""

    @method(results.Cancelled, "agent_cancel")
    def cancel(self, id: str) -> None:
        """Stop an agent and all below it. It returns once their requests and processes are gone."""

    @method(Agent)
    def get(self, id: str) -> None:
        """One agent, as it is now."""

    @method(Agent)
    def lease(self, id: str) -> None:
        """Tie a guest or an unused chat to this call: it is cancelled if this program dies before the call returns."""

    @method(Agent)
    def release(self, id: str) -> None:
        """End a lease now."""

    @method(Agent)
    def wait(self, id: str, *, timeout: float | None = None) -> None:
        """The agent, once it is ended, paused or idle, or as it is at the timeout."""

    @method(results.Branched)
    def branch(
        self,
        id: str,
        prompt: str | None = None,
        *,
        attachments: Attachments = (),
        name: str | None = None,
        turn: int | None = None,
        files: bool = False,
        keep_later: bool = False,
    ) -> None:
        """Fork a conversation into a new chat on the same wallet. `files` puts the files back to that turn too."""

    @method(Agent)
    def interrupt(self, id: str) -> None:
        """Stop a chat's turn, and leave it idle."""

    @method(Agent)
    def compact(self, id: str) -> None:
        """Replace a conversation by a summary of it."""

    @method(Agent)
    def resume(
        self, id: str, *, add_tokens: int = 0, add_usd: float = 0.0, add_spawns: int = 0, key: str | None = None
    ) -> None:
        """Top up a tree, and go on."""

    @method(Agent)
    def configure(
        self,
        id: str,
        *,
        access: Access | Literal["read", "write"] | None = None,
        model: str | None = None,
        effort: Effort | str | None = None,
        plan: bool | None = None,
    ) -> None:
        """Change an agent's access, model or effort, or have it plan. It goes on with all that it knew."""

    @method(results.Models)
    def models(self, id: str | None = None) -> None:
        """The models to choose from, for a new tree or for the agent `id`."""

    @method(results.Approvals)
    def approvals(self) -> None:
        """The commands, questions and plans that wait for the owner, in every tree."""

    @method(results.Empty)
    def approve(self, id: str, *, allow: bool, text: str | None = None, always: bool = False) -> None:
        """Answer a card. `text` answers a question. `always` allows that exact command in that tree from now on."""

    @method(results.Inbox)
    def inbox(self) -> None:
        """Take a guest's mail."""

    @method(results.WorstCase)
    def limits(
        self,
        id: str | None = None,
        *,
        limits: Limits | None = None,
        model: str | None = None,
        attempts: int | None = None,
    ) -> None:
        """The worst case of a new tree, or of the tree of `id`."""

    @method(results.SetupReport)
    def setup(self, id: str | None = None, *, cwd: str | os.PathLike[str] | None = None) -> None:
        """The skills, commands and roles that the tree of `id` has, or that a new tree in an absolute `cwd` would."""

    @method(results.LogPage)
    def log(self, id: str, *, cursor: str | None = None) -> None:
        """One page of a conversation."""

    @method(results.UsageReport)
    def usage(self, *, by: UsageBy | Literal["day", "tree", "model"] | None = None, days: int | None = None) -> None:
        """What was spent."""

    @method(results.Changes)
    def diff(
        self,
        id: str,
        *,
        checkpoint: int | None = None,
        patch: bool = True,
        all: bool = False,
        paths: Sequence[str] = (),
    ) -> None:
        """What a turn changed, or with `all` the whole run."""

    @method(results.Changes)
    def undo(
        self,
        id: str,
        *,
        checkpoint: int | None = None,
        paths: list[str] | None = None,
        uncertain: bool | None = None,
        keep_later: bool | None = None,
    ) -> None:
        """Put back what a run changed, or exactly these paths. A second undo redoes it."""

    @method(results.Changes)
    def merge(self, id: str) -> None:
        """Merge an ended agent's worktree into the folder that it came from, and remove it."""

    @method(Agent)
    def discard(self, id: str) -> None:
        """Remove an ended agent's worktree and branch. `undo` brings them back."""

    @method(results.Pruned)
    def prune(self, *, older_than: float | None = None, idle: bool = False) -> None:
        """Forget trees that ended more than `older_than` seconds ago, and with `idle` the chats unused for as long."""

    @method(results.Storage)
    def storage(self) -> None:
        """The disk space that the state folder takes, by part."""

    @method(results.Status)
    def status(self) -> None:
        """The daemon's version and health, and whose socket this is."""

    @method(results.KeyTrial)
    def try_key(self, *, provider: str | None = None, api_key: str | None = None) -> None:
        """Try a key, or the one in use, with a free call to a provider or to the default server."""

    @method(Json, "rpc.discover")
    def discover(self) -> None:
        """An OpenRPC document of this caller's view."""

    @method(results.Empty)
    def shutdown(self) -> None:
        """Stop the daemon. Its trees go on when it next starts."""
