"""Each agent's shell, and when its processes are ended."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from fleetd.fleet import processes
from fleetd.fleet.gates import Caller, caller_for
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree, Uncommitted
from fleetd.runtime.committer import Committer
from fleetd.runtime.places import Places
from fleetd.workspace.process.programs import despite_cancellation
from fleetd.workspace.process.server_client import CommandServer
from fleetd.workspace.sandbox.shell import Shell


class AgentSockets(Protocol):
    """The sockets on which the caller is one agent."""

    def open(self, caller: Caller, path: str) -> None: ...

    def close(self, path: str) -> None: ...


class _Held(Struct):
    tree: Tree
    agent: AgentRecord
    shell: Shell
    close_socket: Callable[[], None]


class AgentProcesses:
    def __init__(self, committer: Committer, places: Places) -> None:
        self._committer, self._places = committer, places
        self._held: dict[str, _Held] = {}
        self.ending: dict[str, asyncio.Task[None]] = {}  # by agent, until its processes are gone
        committer.on_change.append(self._changed)

    def shell(self, tree: Tree, agent: AgentRecord, sockets: AgentSockets) -> Shell:
        """The agent's shell. Its socket is open for as long as it has one."""
        if agent.id not in self._held:
            path = self._places.socket_of(agent.id)
            sockets.open(caller_for(tree, agent), path)
            shell = Shell(on_quiet=lambda: self.note_activity(tree, agent))
            self._held[agent.id] = _Held(tree, agent, shell, lambda: sockets.close(path))
            tree.with_shell.add(agent.id)
        return self._held[agent.id].shell

    def server_of(self, agent: AgentRecord) -> CommandServer | None:
        return held.shell.server if (held := self._held.get(agent.id)) else None

    def shells_of(self, tree: Tree) -> list[Shell]:
        return [self._held[id].shell for id in tree.with_shell if id in self._held]

    def note_activity(self, tree: Tree, agent: AgentRecord) -> None:
        """Call this when a command has ended, since it may have left processes."""
        if held := self._held.get(agent.id):
            processes.set_left(tree, agent, held.shell.has_processes)
            self._committer.commit(tree)

    async def end(self, agent: AgentRecord) -> None:
        """End all of the agent's processes, and wait until they are gone. Its /tmp and home stay."""
        self._begin_to_end(agent.id)
        if ending := self.ending.get(agent.id):
            await despite_cancellation(ending)

    def _begin_to_end(self, id: str) -> None:
        if held := self._held.pop(id, None):
            self.ending[id] = asyncio.create_task(self._end(held))

    async def _end(self, held: _Held) -> None:
        try:
            await held.shell.close()
        finally:
            held.close_socket()
            del self.ending[held.agent.id]
            processes.all_gone(held.tree, held.agent)
            self._committer.commit(held.tree)

    def _changed(self, tree: Tree, changes: Uncommitted) -> None:
        for agent in changes.agents.values():
            if agent.id in tree.ending_processes:
                self._begin_to_end(agent.id)

    async def close(self) -> None:
        await asyncio.gather(*(self.end(held.agent) for held in list(self._held.values())), *self.ending.values())
