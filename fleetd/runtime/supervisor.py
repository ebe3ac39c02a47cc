"""The reconciler: after each change it starts and stops tasks and sockets until they match the tree."""

import asyncio
from functools import partial
from typing import Protocol

from fleetd.fleet import ceiling, lifecycle, processes
from fleetd.fleet.gates import caller_for
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree, Uncommitted
from fleetd.model.entries import Entry, Role
from fleetd.protocol.agents import Kind
from fleetd.protocol.events import DiscardedEvent
from fleetd.runtime.agent_processes import AgentSockets
from fleetd.runtime.parts import Runtime
from fleetd.runtime.state_events import Notifier, StateEvents
from fleetd.runtime.timers import TreeTimers


class Runner(Protocol):
    async def run(self, tree: Tree, agent: AgentRecord) -> None:
        """Run the agent's loop for as long as the agent is busy."""

    def is_in_flight(self, agent: str) -> bool:
        """Whether stopping the agent now would waste money or cut a command short."""


class Supervisor:
    def __init__(self, runtime: Runtime, runner: Runner, sockets: AgentSockets) -> None:
        self._runtime, self._runner, self._sockets = runtime, runner, sockets
        self._committer = committer = runtime.committer
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._events = StateEvents(committer, runtime.places, Notifier(committer, runtime.settings))
        self._timers = TreeTimers(committer, runtime.settings)
        committer.on_change += [self._events.changed, self._timers.changed, self._reconcile]
        committer.on_forget += [self._events.forgotten, self._timers.forgotten]

    def recover(self) -> None:
        """Recovery is no special case: it loads the trees, settles the requests that were in flight, and commits."""
        committer = self._committer
        for id in committer.rows.to_recover():
            committer.loader.get(id)
        for agent in sorted(committer.registry.agents.values(), key=lambda agent: agent.ticket):
            tree = committer.registry.trees[agent.tree]
            self._events.recovered(tree, agent)
            processes.recover(tree, agent)
            for key, reservation in [(None, agent.reservation), *agent.background.items()]:
                if reservation is not None:
                    entry = Entry(Role.DROPPED, text="fleetd stopped during the request", cost=reservation.forfeited())
                    self._runtime.history.add(agent, entry)
                    committer.settle(tree, agent, entry.cost, key=key)
                    committer.events.emit(agent, DiscardedEvent(agent=agent.id, tree=tree.id))
            if agent.live or agent.parent is None:
                tree.touch(agent)
        for tree in committer.registry.trees.values():
            self._runtime.resources.checkpoints.recorder.recover(tree)
            committer.commit(tree)
        self._runtime.recover()

    def _reconcile(self, tree: Tree, changes: Uncommitted) -> None:
        is_closing = self._committer.closing.is_set()
        for agent in changes.agents.values():
            task = self._tasks.get(agent.id)
            if agent.kind is Kind.GUEST and agent.live and not is_closing:
                self._sockets.open(caller_for(tree, agent), self._runtime.places.socket_of(agent.id))
            elif agent.kind is Kind.GUEST:
                self._sockets.close(self._runtime.places.socket_of(agent.id))
            elif task is None and agent.id in tree.stopping and agent.id in tree.ending_processes:
                self._wait_for_processes(tree, agent)
            elif task is None and agent.id in tree.working and not is_closing:
                task = self._tasks[agent.id] = asyncio.create_task(self._runner.run(tree, agent), name=agent.id)
                task.add_done_callback(partial(self._ended, tree, agent))
            elif task is not None and agent.id in tree.stopping and not task.cancelling():
                task.cancel()

    def _wait_for_processes(self, tree: Tree, agent: AgentRecord) -> None:
        task = self._tasks[agent.id] = asyncio.create_task(self._runtime.processes.gone(agent), name=agent.id)
        task.add_done_callback(partial(self._ended, tree, agent))

    def _ended(self, tree: Tree, agent: AgentRecord, task: asyncio.Task[None]) -> None:
        committer = self._committer
        del self._tasks[agent.id]
        if agent.reservation is not None:
            committer.settle(tree, agent, None)  # it was granted, but no request was made with it
        if agent.id in tree.ending_processes and agent.id in tree.stopping:
            self._wait_for_processes(tree, agent)
            return
        lifecycle.task_ended(tree, agent)
        committer.commit(tree)
        for ancestor in tree.ancestry(agent):
            committer.wake(ancestor.id)

    async def stop_agents(self) -> None:
        """Requests and commands in flight get a short while to finish, so that a restart wastes no money."""
        committer = self._committer
        committer.closing.set()
        for id, task in self._tasks.items():
            if not self._runner.is_in_flight(id) and not task.cancelling():
                task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks.values(), timeout=self._runtime.settings.now.shutdown_grace)
        while self._tasks:
            for task in self._tasks.values():
                task.cancel()
            await asyncio.wait(self._tasks.values())
        await self._runtime.processes.close()
        for tree in committer.registry.trees.values():
            ceiling.save_clock(tree)
            committer.commit(tree)
        committer.syncer.sync()
        await asyncio.sleep(0)  # for the answers that waited on that sync

    async def close(self) -> None:
        self._timers.close()
        await self._runtime.close()
