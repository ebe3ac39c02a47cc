"""The runtime: the daemon's shared parts, and `commit`, the one path from a rule to the journal."""

import asyncio
import os
from collections.abc import Callable
from typing import Protocol

import structlog

from fleetd.fleet import wallet
from fleetd.fleet.advance import advance
from fleetd.fleet.gates import Caller
from fleetd.fleet.records import AgentRecord, Cost
from fleetd.fleet.registry import Registry
from fleetd.fleet.tree import Changes, Tree
from fleetd.model.catalog import Catalog
from fleetd.model.credentials import Credentials
from fleetd.model.transport import Transport
from fleetd.protocol.errors import FleetError
from fleetd.protocol.events import SpendEvent
from fleetd.protocol.params import UsageBy
from fleetd.runtime.clock import SystemClock
from fleetd.runtime.events import Events
from fleetd.runtime.history import History
from fleetd.runtime.roster import Roster
from fleetd.runtime.settings import Places, Settings
from fleetd.runtime.syncer import Syncer
from fleetd.runtime.tasks import Background
from fleetd.store.counters import Counter
from fleetd.store.fleet_rows import FleetRows
from fleetd.store.history_rows import HistoryRows
from fleetd.store.journal import Journal
from fleetd.workspace.paths.confine import Workspace
from fleetd.workspace.process.pool import Pool

log = structlog.get_logger()


class Doors(Protocol):
    """The sockets on which the caller is one agent."""

    def open(self, caller: Caller, path: str) -> None: ...

    def close(self, path: str) -> None: ...


class Runtime:
    doors: Doors
    settings: Settings

    def __init__(
        self,
        places: Places,
        journal: Journal,
        clock: SystemClock,
        credentials: Credentials,
        read_settings: Callable[[], Settings],
    ) -> None:
        self.places, self.journal, self.clock, self.credentials = places, journal, clock, credentials
        self.background = Background()
        self.pool = Pool()
        self.rows, self.history_rows = FleetRows(journal), HistoryRows(journal)
        self.registry = Registry(clock, Counter(journal, "number"))
        self.roster = Roster(self.registry, self.rows)
        self.history = History(journal, self.history_rows, clock)
        self.events = Events(self.history_rows, Counter(journal, "seq"), self.background)
        self.syncer = Syncer(journal, clock, self)
        self.transport = Transport(credentials, None, 0)
        self.catalog = Catalog(self.transport, clock)
        self.on_change: list[Callable[[Tree, Changes], None]] = []
        self.on_forget: list[Callable[[AgentRecord], None]] = []
        self.actions: dict[str, str] = {}  # what each working agent is doing, for people
        self.closing = asyncio.Event()
        self._read_settings = read_settings
        self._waiters: dict[str, set[asyncio.Future[None]]] = {}
        own = (places.socket, places.agent_sockets, places.state, places.config)
        self.hidden = tuple(dict.fromkeys([*own, *map(os.path.realpath, own)]))
        self.reload_settings()
        self.registry.day.charge(sum(bill.cost.pico for bill in self.history_rows.bills(UsageBy.DAY, clock.today())))

    def reload_settings(self, *, keep_safeguards: bool = False) -> Settings:
        """A bad config file raises, and leaves the last good settings in force.

        Only when the owner starts or resumes a tree is a missing safeguard taken to have been removed on purpose.
        """
        self._config_stamp = _stamp(self.places.config)
        read = self._read_settings()
        settings = self.settings = read.keeping_safeguards(self.settings) if keep_safeguards else read
        self.registry.day.limit = settings.daily_usd
        self.transport.base_url, self.transport.trusted_urls = settings.base_url, settings.send_anthropic_key_to
        self.transport.stall_timeout = settings.stall_timeout
        return settings

    def notice_config_edit(self) -> bool:
        """Apply the config file if it has changed, and return whether it has. Otherwise this costs one `stat`."""
        if _stamp(self.places.config) in (self._config_stamp, None):
            return False
        try:
            self.reload_settings(keep_safeguards=True)
        except FleetError as error:
            log.warning("the last good settings stay in force", why=error.message)
        return True

    def workspace(self, folder: str) -> Workspace:
        return Workspace(folder, self.hidden)

    def state_path(self, *names: str) -> str:
        return os.path.join(self.places.state, *names)

    def socket_of(self, id: str) -> str:
        return os.path.join(self.places.agent_sockets, f"{id}.sock")

    def commit(self, tree: Tree) -> None:
        """Call this after any rule, with no await between. `syncer` says when the change is on disk."""
        advance(tree)
        changes, tree.changes = tree.changes, Changes()
        self.rows.save(tree, changes)
        for observe in self.on_change:
            observe(tree, changes)
        for agent in changes.agents.values():
            self.roster.may_leave(agent)
            self.wake(agent.id)
        self.syncer.later()

    def settle(self, tree: Tree, agent: AgentRecord, cost: Cost | None, input: int = 0) -> None:
        """Settle a reservation, bill it, and let the trees that wait on the daily limit try again."""
        wallet.settle(tree, agent, cost)
        if cost is not None:
            self.history_rows.add_charge(self.clock.today(), tree.trunk, agent.model, cost, input)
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
        for other in waiting.values():
            if other is not tree:
                self.commit(other)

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
        for agent in self.roster.sweep():
            for forget in self.on_forget:
                forget(agent)

    def on_stall(self) -> None:
        for id in list(self._waiters):
            self.wake(id)


def _stamp(path: str) -> tuple[int, ...] | None:
    """What changes when a file does. None while it is missing or empty, as it is for a moment during a save."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return (status.st_ino, status.st_size, status.st_ctime_ns) if status.st_size else None
