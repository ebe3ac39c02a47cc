"""Each agent's shell and jobs, and when its processes are ended."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Protocol

from msgspec import Struct

from fleetd.fleet import processes
from fleetd.fleet.gates import Caller, caller_for
from fleetd.fleet.records import AgentRecord, JobRecord
from fleetd.fleet.states import state_of
from fleetd.fleet.tree import Tree, Uncommitted
from fleetd.protocol.agents import State
from fleetd.runtime.committer import Committer
from fleetd.runtime.idle_timers import IdleTimers
from fleetd.runtime.places import Places
from fleetd.runtime.recorder import Recorder
from fleetd.workspace.process.programs import despite_cancellation
from fleetd.workspace.process.server_client import CommandServer
from fleetd.workspace.results import ToolResult
from fleetd.workspace.sandbox.command import Command
from fleetd.workspace.sandbox.execution import Execution
from fleetd.workspace.sandbox.output_log import OutputLog
from fleetd.workspace.sandbox.shell import Shell

_TAIL_CHARS = 4_000
_STOPPED = "stopped by job_stop"


class AgentSockets(Protocol):
    """The sockets on which the caller is one agent."""

    def open(self, caller: Caller, path: str) -> None: ...

    def close(self, path: str) -> None: ...


class _Held(Struct):
    tree: Tree
    agent: AgentRecord
    shell: Shell
    close_socket: Callable[[], None]
    jobs: dict[str, tuple[Execution, asyncio.Task[ToolResult]]] = {}


class AgentProcesses:
    def __init__(self, committer: Committer, places: Places, recorder: Recorder) -> None:
        self._committer, self._places, self._recorder = committer, places, recorder
        self._idle = IdleTimers(committer.clock)
        self._held: dict[str, _Held] = {}
        self._ending: dict[str, asyncio.Task[None]] = {}  # by agent, until its processes are gone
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
            processes.set_left(tree, agent, held.shell.has_leftovers)
        self._recorder.follow_processes(tree)
        self._committer.commit(tree)

    async def start_job(self, agent: AgentRecord, job: JobRecord, command: Command) -> OutputLog:
        """The agent must have its `shell`."""
        held = self._held[agent.id]
        execution = await held.shell.start(command, job.id)
        held.jobs[job.id] = execution, self._committer.background.start(self._finish_job(held, job, execution))
        assert execution.log is not None
        return execution.log

    async def _finish_job(self, held: _Held, job: JobRecord, execution: Execution) -> ToolResult:
        report = ToolResult("fleetd lost track of it, and stopped it.", is_error=True)
        try:
            finished = await held.shell.finish(execution)
            text = finished.text if len(finished.text) <= _TAIL_CHARS else f"…{finished.text[-_TAIL_CHARS:]}"
            report = ToolResult(text, masked=True)
            return report
        finally:
            del held.jobs[job.id]
            # When the daemon stops, the job stays in the journal, and the next daemon reports it.
            if self._held.get(held.agent.id) is held:
                is_asked = execution.processes.why_stopped == _STOPPED
                processes.end_job(held.tree, held.agent, job, None if is_asked else report.text)
                self.note_activity(held.tree, held.agent)

    async def stop_job(self, agent: AgentRecord, job: JobRecord) -> ToolResult:
        execution, finishing = self._held[agent.id].jobs[job.id]
        await execution.processes.stop(_STOPPED)
        return await asyncio.shield(finishing)

    async def end(self, agent: AgentRecord) -> None:
        """End all of the agent's jobs and other processes, and wait until they are gone. Its /tmp and home stay."""
        if held := self._held.get(agent.id):
            processes.ask_to_end(held.tree, agent)
        await self.gone(agent)

    async def gone(self, agent: AgentRecord) -> None:
        self._begin_to_end(agent.id)
        if ending := self._ending.get(agent.id):
            await despite_cancellation(ending)

    def _begin_to_end(self, id: str) -> None:
        if held := self._held.pop(id, None):
            self._idle.cancel(id)
            self._ending[id] = asyncio.create_task(self._end(held))

    async def _end(self, held: _Held) -> None:
        try:
            await held.shell.close()
            await asyncio.gather(*(finishing for _, finishing in held.jobs.values()), return_exceptions=True)
        finally:
            held.close_socket()
            del self._ending[held.agent.id]
            processes.all_gone(held.tree, held.agent)
            self.note_activity(held.tree, held.agent)

    def _changed(self, tree: Tree, changes: Uncommitted) -> None:
        for agent in changes.agents.values():
            if agent.id in tree.ending_processes:
                self._begin_to_end(agent.id)
            elif agent.id in self._held and state_of(tree, agent)[0] is State.IDLE:
                self._idle.start(agent.id, tree.record.limits.ceiling, partial(self._end_for_idleness, tree, agent))
            else:
                self._idle.cancel(agent.id)

    def _end_for_idleness(self, tree: Tree, agent: AgentRecord) -> None:
        processes.end_for_idleness(tree, agent)
        self._committer.commit(tree)

    async def close(self) -> None:
        await asyncio.gather(*(self.gone(held.agent) for held in list(self._held.values())), *self._ending.values())
