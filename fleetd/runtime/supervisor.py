"""The reconciler: after each change it starts and stops tasks and sockets until they match the tree."""

import asyncio
from functools import partial

import structlog

from fleetd.fleet import lifecycle
from fleetd.fleet.gates import caller_for
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Changes, Tree
from fleetd.model.entries import Entry, Role
from fleetd.protocol.agents import Kind, Outcome
from fleetd.protocol.errors import FleetError
from fleetd.protocol.events import DiscardedEvent
from fleetd.runtime.alarms import Alarms
from fleetd.runtime.announcer import Announcer
from fleetd.runtime.attempts import Attempts
from fleetd.runtime.core import Runtime
from fleetd.runtime.leases import Leases
from fleetd.runtime.loop import run_agent
from fleetd.runtime.pruning import Pruner
from fleetd.runtime.session import Session, Toolbox
from fleetd.runtime.workplaces import Workplaces
from fleetd.store.journal import JournalError

_LAST_WORK = 5.0
log = structlog.get_logger()


class Supervisor:
    toolbox: Toolbox

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.workplaces = Workplaces(runtime)
        self.sessions: dict[str, Session] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._attempts = Attempts()
        self._announcer, self._alarms = Announcer(runtime), Alarms(runtime)
        self.leases = Leases(runtime)
        self.pruner = Pruner(runtime, self.workplaces.checkpoints)
        runtime.on_change += [part.changed for part in (self._announcer, self._alarms, self.workplaces, self.pruner)]
        runtime.on_change.append(self.reconcile)
        runtime.on_forget += [self._announcer.forgotten, self._alarms.forgotten]

    def recover(self) -> None:
        """Recovery is no special case: load, settle what was in flight, reconcile."""
        runtime = self.runtime
        for id in runtime.rows.to_recover():
            runtime.roster.get(id)
        for agent in sorted(runtime.registry.agents.values(), key=lambda agent: agent.ticket):
            tree = runtime.registry.trees[agent.tree]
            self._announcer.recovered(tree, agent)
            if agent.reservation is not None:
                cost = agent.reservation.forfeited()
                runtime.history.add(agent, Entry(Role.DROPPED, text="fleetd stopped during the request", cost=cost))
                runtime.settle(tree, agent, cost)
                runtime.events.emit(agent, DiscardedEvent(agent=agent.id, tree=tree.id))
            if agent.busy or agent.kind is Kind.GUEST or agent.wakeups or agent.parent is None:
                tree.touch(agent)
        for tree in runtime.registry.trees.values():
            self.workplaces.checkpoints.recorder.recover(tree)
            runtime.commit(tree)
        self.leases.recover()
        self.workplaces.sweep()
        self.pruner.apply_retention()

    def reconcile(self, tree: Tree, changes: Changes) -> None:
        for agent in changes.agents.values():
            task = self._tasks.get(agent.id)
            if agent.kind is Kind.GUEST and agent.live and not self.runtime.closing.is_set():
                self.runtime.doors.open(caller_for(tree, agent), self.runtime.socket_of(agent.id))
            elif agent.kind is Kind.GUEST:
                self.runtime.doors.close(self.runtime.socket_of(agent.id))
            elif task is None and agent.id in tree.working and not self.runtime.closing.is_set():
                self._start(tree, agent)
            elif task is not None and agent.id in tree.stopping and not task.cancelling():
                task.cancel()

    def _start(self, tree: Tree, agent: AgentRecord) -> None:
        session = self.sessions[agent.id] = Session(self.runtime, tree, agent)
        task = self._tasks[agent.id] = asyncio.create_task(self._supervise(session), name=f"agent {agent.id}")
        task.add_done_callback(partial(self._ended, tree, agent))

    async def _supervise(self, session: Session) -> None:
        """Whatever goes wrong in here fails this agent, and nothing else."""
        runtime, tree, agent = self.runtime, session.tree, session.agent
        try:
            await runtime.transport.ready()  # so that after a start the socket answers before conversations load
            await self.workplaces.enter(tree, agent)
            await run_agent(session, self.toolbox, self._attempts)
        except JournalError:
            await runtime.syncer.durable()  # no fault of the agent's: it starts again from what is stored
        except Exception as error:
            if not isinstance(error, FleetError):
                log.exception("a bug failed an agent", agent=agent.id)
            cause = error.message if isinstance(error, FleetError) else f"a bug in fleetd: {error!r:.500}"
            if agent.id not in tree.stopping:
                lifecycle.give_up(tree, agent, Outcome.FAILED, runtime.credentials.scrub(cause))
                runtime.commit(tree)

    def _ended(self, tree: Tree, agent: AgentRecord, task: asyncio.Task[None]) -> None:
        runtime = self.runtime
        del self._tasks[agent.id], self.sessions[agent.id]
        runtime.actions.pop(agent.id, None)
        if agent.reservation is not None:
            runtime.settle(tree, agent, None)  # it was granted, but no request was made with it
        lifecycle.task_ended(tree, agent)
        runtime.commit(tree)
        for ancestor in tree.ancestry(agent):
            runtime.wake(ancestor.id)

    async def stop_agents(self) -> None:
        """Requests and commands in flight get a short while to finish, so that a restart wastes no money."""
        runtime = self.runtime
        runtime.closing.set()
        for id, task in self._tasks.items():
            if not self.sessions[id].in_flight and not task.cancelling():
                task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks.values(), timeout=runtime.settings.shutdown_grace)
        while self._tasks:
            for task in self._tasks.values():
                task.cancel()
            await asyncio.wait(self._tasks.values())
        for tree in runtime.registry.trees.values():
            tree.now()
            tree.changes.tree = tree.ticking_since is not None
            runtime.commit(tree)
        runtime.syncer.sync()
        await asyncio.sleep(0)  # for the answers that waited on that sync

    async def close(self) -> None:
        runtime = self.runtime
        await runtime.background.close(grace=_LAST_WORK)
        self._alarms.close()
        await asyncio.gather(self.workplaces.close(), runtime.transport.close(), runtime.pool.close())
        runtime.syncer.sync()
        runtime.syncer.close()
