"""The one path from a rule to the journal, and the way to wait for a change."""

import asyncio
from collections.abc import Callable

from fleetd.fleet import wallet
from fleetd.fleet.advance import advance
from fleetd.fleet.costs import Cost
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.registry import Registry
from fleetd.fleet.tree import Tree, Uncommitted
from fleetd.protocol.events import SpendEvent
from fleetd.protocol.params import UsageBy
from fleetd.runtime.agent_loader import AgentLoader
from fleetd.runtime.clock import SystemClock
from fleetd.runtime.events import Events
from fleetd.runtime.syncer import Syncer
from fleetd.runtime.tasks import Background
from fleetd.store.fleet_rows import FleetRows
from fleetd.store.history_rows import HistoryRows
from fleetd.store.journal import Counter, Journal


class Committer:
    """It keeps the trees in memory, their rows in the journal and the events about them in step with each other."""

    def __init__(self, journal: Journal, clock: SystemClock) -> None:
        self.journal, self.clock = journal, clock
        self.background = Background()
        self.rows, self.history_rows = FleetRows(journal), HistoryRows(journal)
        self.registry = Registry(clock, Counter(journal, "number"))
        self.loader = AgentLoader(self.registry, self.rows)
        self.events = Events(self.history_rows, Counter(journal, "seq"), self.background)
        self.syncer = Syncer(journal, clock, self)
        self.on_change: list[Callable[[Tree, Uncommitted], None]] = []
        self.on_forget: list[Callable[[AgentRecord], None]] = []  # called when an ended agent leaves memory
        self.closing = asyncio.Event()  # set once the daemon has been asked to stop
        self._waiters: dict[str, set[asyncio.Future[None]]] = {}
        self.registry.day.charge(sum(bill.cost.pico for bill in self.history_rows.bills(UsageBy.DAY, clock.today())))

    def commit(self, tree: Tree) -> None:
        """Call this after any rule, with no await between. `syncer` says when the change is on disk."""
        advance(tree)
        changes = tree.take_changes()
        self.rows.save(tree, changes)
        for observe in self.on_change:
            observe(tree, changes)
        for agent in changes.agents.values():
            self.loader.may_leave(agent)
            self.wake(agent.id)
        self.syncer.later()

    def settle(
        self, tree: Tree, agent: AgentRecord, cost: Cost | None, input: int = 0, key: int | None = None, model: str = ""
    ) -> None:
        """Settle a reservation, bill it, and let the trees that wait on the daily limit try again.

        Without the `model` that was asked, the charge goes to the one that the agent's conversation was made for.
        """
        wallet.settle(tree, agent, cost, key)
        if cost is not None:
            model = model or (agent.made_for or agent).model
            self.history_rows.add_charge(self.clock.today(), tree.trunk, model, cost, input)
            event = SpendEvent(
                agent=agent.id,
                tree=tree.id,
                steps=agent.steps,
                cost=cost.shown(),
                spent=agent.spent.shown(),
                tree_spent=tree.trunk.subtree_spent.shown(),
            )
            self.events.emit(agent, event)
        day = self.registry.day
        waiting, day.waiting = day.waiting, {}
        for id in waiting:
            if id != tree.id:
                self.commit(self.registry.trees[id])

    async def until(self, id: str, condition: Callable[[], object]) -> None:
        """The condition is checked again after each change to the agent `id`."""
        while not condition():
            waiter = asyncio.get_running_loop().create_future()
            group = self._waiters.setdefault(id, set())
            group.add(waiter)
            try:
                await waiter
            finally:
                group.discard(waiter)
                if not group and self._waiters.get(id) is group:
                    del self._waiters[id]

    def wake(self, id: str) -> None:
        for waiter in self._waiters.pop(id, ()):
            if not waiter.done():
                waiter.set_result(None)

    def before_sync(self) -> None:
        self.events.seal()

    def after_sync(self) -> None:
        self.events.publish()
        for agent in self.loader.sweep():
            for forget in self.on_forget:
                forget(agent)

    def on_stall(self) -> None:
        for id in list(self._waiters):
            self.wake(id)
