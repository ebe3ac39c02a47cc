"""What a client knows of some agents and their wallets, kept current by events."""

import asyncio
from collections.abc import Callable, Iterable

from msgspec import Struct
from msgspec.structs import replace

from fleetctl.term import wording
from fleetd.protocol import events
from fleetd.protocol.agents import Agent, Limits, Pause, Spend
from fleetd.protocol.durations import format_duration
from fleetd_client.async_client import AsyncClient
from fleetd_client.feed import Event


class Wallet(Struct):
    spent: Spend
    limits: Limits
    pause: Pause | None

    @property
    def share(self) -> float:
        """How much of the nearer limit is spent."""
        tokens, usd = self.spent.tokens / self.limits.max_tree_tokens, self.limits.max_tree_usd
        return max(tokens, self.spent.usd / usd) if usd else tokens


class Tally:
    """Any number of trees, or parts of them. Parents come before their children."""

    def __init__(self, agents: Iterable[Agent] = ()) -> None:
        self.agents: dict[str, Agent] = {}
        self.wallets: dict[str, Wallet] = {}
        # The agent as it was before the latest `state` event, or None if that event announced it.
        self.before: Agent | None = None
        self._changed = asyncio.Event()
        for agent in agents:
            self._enter(agent)

    async def survey(self, fleet: AsyncClient, id: str | None, *, ended: bool) -> None:
        """Start from how things stand. Subscribe first, so that no change falls in between."""
        for agent in await fleet.all_agents(id, ended=ended):
            self._enter(agent)
        for tree in self.wallets.keys() - self.agents.keys():
            self.wallets[tree].spent = (await fleet.wait(tree, timeout=0)).subtree_spent

    def apply(self, event: Event) -> None:
        self.wake()
        if isinstance(event, events.StateEvent):
            self.before = self.agents.get(event.agent)
            self._enter(event.info)
        elif (agent := self.agents.get(event.agent)) is None:
            return
        elif isinstance(event, events.SpendEvent):
            self.agents[agent.id] = replace(agent, steps=event.steps, spent=event.spent)
            self.wallets[agent.tree].spent = event.tree_spent
        elif (action := _action(event, agent.action)) not in (None, agent.action):
            self.agents[agent.id] = replace(agent, action=action)

    def wake(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def until(self, condition: Callable[[], object]) -> None:
        """Checked after each event."""
        while not condition():
            await self._changed.wait()

    def _enter(self, agent: Agent) -> None:
        self.agents[agent.id] = agent
        known = self.wallets.get(agent.tree)
        spent = known.spent if known and agent.parent else agent.subtree_spent
        self.wallets[agent.tree] = Wallet(spent, agent.limits, agent.pause)


class Board(Tally):
    """A tally with one agent at its centre."""

    def __init__(self, root: Agent) -> None:
        super().__init__([root])
        self.root_id = root.id

    @property
    def root(self) -> Agent:
        return self.agents[self.root_id]

    @property
    def tree_spent(self) -> Spend:
        return self.wallets[self.root.tree].spent


def state_of(agent: Agent) -> tuple[str, str]:
    """A word or two, and their colour."""
    return wording.state({"state": agent.state, "outcome": agent.outcome, "waiting_for": agent.waiting_for})


def retry_words(event: events.RetryEvent) -> str:
    return f"{event.reason}; trying again" + (f" in {format_duration(event.delay)}" if event.delay else "")


def _action(event: Event, last: str | None) -> str | None:
    match event:
        case events.ToolCallEvent():
            return event.title
        case events.RetryEvent():
            return retry_words(event)
        case events.ToolResultEvent() if last and not last.startswith("thinking"):
            # Most tools are over before a frame can show them.
            return f"thinking, after {last}"
        case events.CompactedEvent():
            return "thinking"
    return None
