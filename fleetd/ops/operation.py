"""What an operation is, and what its handler is given."""

from collections.abc import Awaitable, Callable, Mapping
from enum import Enum, Flag, auto
from typing import Any, Protocol

from msgspec import Struct

from fleetd.agent.session import Session
from fleetd.fleet.gates import Caller, Gate
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree
from fleetd.model.conversation import Preamble
from fleetd.model.entries import Call
from fleetd.protocol.agents import Agent
from fleetd.runtime.agent_processes import AgentSockets
from fleetd.runtime.committer import Committer
from fleetd.runtime.describe import describe
from fleetd.runtime.events import Sink, Watcher
from fleetd.runtime.parts import Runtime


class Via(Flag):
    TOOL = auto()
    METHOD = auto()
    BOTH = TOOL | METHOD


class OnStall(Enum):
    """What a method does while the journal cannot be written."""

    REFUSE = auto()
    ACT = auto()  # it only stops work, so it takes effect in memory, and then reports the journal's error
    ANSWER = auto()  # it needs no journal


class Peer(Sink, Protocol):
    """The connection that a method was called on."""

    def watch(self, watcher: Watcher) -> None: ...


class Request(Struct):
    """A tool call has `call` and `sockets`, and a method call has `peer`."""

    runtime: Runtime
    sessions: Mapping[str, Session]  # of the agents that are running
    preamble: Callable[[Tree, AgentRecord], Preamble]  # the system prompt and tools for an agent's view
    caller: Caller
    call: Call | None = None
    sockets: AgentSockets | None = None
    peer: Peer | None = None

    @property
    def committer(self) -> Committer:
        return self.runtime.committer

    @property
    def session(self) -> Session:
        assert self.caller.id is not None
        return self.sessions[self.caller.id]

    def me(self) -> tuple[Tree, AgentRecord]:
        assert self.caller.id is not None
        return self.committer.loader.get(self.caller.id)

    def find(self, wanted: str) -> tuple[Tree, AgentRecord]:
        return self.committer.loader.resolve(self.caller, wanted)

    def subtree(self, id: str | None) -> AgentRecord | None:
        """The agent that `id` names, else the caller's trunk. For the owner that is None, which means every tree."""
        wanted = id or self.caller.tree
        return self.find(wanted)[1] if wanted else None

    def describe(self, id: str) -> Agent:
        return describe(self.runtime.places, *self.committer.loader.get(id))

    def committed(self, tree: Tree, agent: AgentRecord) -> Agent:
        self.committer.commit(tree)
        return describe(self.runtime.places, tree, agent)

    async def stopped(self, top: AgentRecord) -> None:
        """Return when the subtree's requests are closed, its processes are gone, and what it changed is recorded."""
        committer = self.committer

        def quiet() -> bool:
            tree = committer.registry.trees.get(top.tree)
            if tree is None or committer.syncer.stall is not None:
                return True
            unsettled = tree.stopping if top.live else tree.stopping | tree.in_background
            return not (tree.wrapping_up or any(tree.agents[id].within(top) for id in unsettled))

        await committer.until(top.tree, quiet)


class Operation(Struct, frozen=True):
    """A handler makes its change after its last await, so that the change and its result are one transaction."""

    name: str
    gate: Gate
    via: Via
    params: Any
    handler: Callable[[Request, Any], Awaitable[Any]]
    description: str
    result: Any = None  # a method's result type
    for_model: Callable[[Any], Any] | None = None  # makes a method's result into a tool's, which must be brief
    input_schema: dict[str, Any] | None = None  # for a tool whose params are not a struct
    deferred: bool = False  # a tool whose definition requests do not carry
    only_waits: bool = False  # it is dropped when its client hangs up
    on_stall: OnStall = OnStall.REFUSE
