"""The one fold from the items of `stream` to the state of some trees, and of one conversation.

A client gives each item to `TreeState.apply`, and renders the items that it returns.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Iterable
from itertools import islice
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from fleetd.protocol import events
from fleetd.protocol.agents import Agent, Approval, Kind, Limits, Pause, Spend
from fleetd.protocol.figures import format_duration
from fleetd_client.async_client import AsyncEvents
from fleetd_client.feed import Event


class Wallet(Struct):
    spent: Spend
    limits: Limits
    pause: Pause | None

    @property
    def share(self) -> float:
        """The fraction that is spent of the token limit or of the dollar limit, whichever fraction is larger."""
        tokens, usd = self.spent.tokens / self.limits.max_tree_tokens, self.limits.max_tree_usd
        return max(tokens, self.spent.usd / usd) if usd else tokens


class TopUp(Struct, frozen=True):
    """A paused tree, as a question for the owner. `id` is the tree's, and `limits` tell one pause from the next."""

    id: str
    limits: Limits
    pause: Pause


Question = Approval | TopUp


class ConversationState:
    """Makes one agent's items regular, so that a client can show a replay and a live turn with the same code.

    - The `text` items of a response add up to all of it, and `said` only marks its end.
    - `discarded` comes only if some text was shown.
    - Each `tool_call` comes once, and has one `tool_result`. If its turn ends first, that is an error with no text.
    """

    def __init__(self) -> None:
        self.open_calls: dict[str, events.ToolCallEvent] = {}
        self._streamed: list[str] = []

    def apply(self, item: Event) -> list[Event]:
        if isinstance(item, events.TextEvent):
            self._streamed.append(item.text)
        elif isinstance(item, events.SaidEvent):
            if (rest := _rest_of(item.text, self._take_streamed())) is None:  # A slow client lost some of the text.
                return [events.DiscardedEvent(**_origin(item)), events.TextEvent(text=item.text, **_origin(item)), item]
            return [events.TextEvent(text=rest, **_origin(item)), item] if rest else [item]
        elif isinstance(item, events.DiscardedEvent):
            return [item] if self._take_streamed() else []
        elif isinstance(item, events.ToolCallEvent):
            return [item] if self.open_calls.setdefault(item.call, item) is item else []
        elif isinstance(item, events.ToolResultEvent):
            return [item] if self.open_calls.pop(item.call, None) else []
        elif isinstance(item, events.TurnEndedEvent):
            stopped, self.open_calls, self._streamed = self.open_calls, {}, []
            return [*(events.ToolResultEvent(call=id, is_error=True, text="", **_origin(item)) for id in stopped), item]
        return [item]

    def _take_streamed(self) -> str:
        text, self._streamed = "".join(self._streamed), []
        return text


class TreeState:
    """The agents, wallets and open questions of any number of trees.

    `root` is the agent that the client is about, if there is one. Its items also pass through a `ConversationState`.
    """

    def __init__(self, root: Agent | None = None) -> None:
        self.root_id = root.id if root else ""
        self.agents: dict[str, Agent] = {}
        self.wallets: dict[str, Wallet] = {}
        self.questions: dict[str, Question] = {}
        self.conversation = ConversationState()
        self.caught_up = False
        # The agent as it was before the latest `state` item, or None if that item introduced it.
        self.before: Agent | None = None
        self._changed = asyncio.Event()
        self.update([root] if root else [])

    @property
    def root(self) -> Agent:
        return self.agents[self.root_id]

    @property
    def wallet(self) -> Wallet:
        return self.wallets[self.root.tree]

    def is_open(self, question: Question) -> bool:
        return self.questions.get(question.id) == question

    def path_to_worker(self, id: str) -> list[Agent]:
        """Return the chain of workers from the root's child down to this agent.

        The list is empty for the root itself, for a branch, and for a branch's workers.
        """
        path: list[Agent] = []
        while id != self.root_id:
            if (agent := self.agents.get(id)) is None or agent.kind is not Kind.WORKER:
                return []
            path.insert(0, agent)
            id = agent.parent or ""
        return path

    def includes(self, id: str) -> bool:
        """Whether the agent is the root, or one of the workers below it."""
        return id == self.root_id or bool(self.path_to_worker(id))

    def update(self, agents: Iterable[Agent]) -> None:
        for agent in agents:
            self.agents[agent.id] = agent
            known = self.wallets.get(agent.tree)
            spent = known.spent if known and agent.parent else agent.subtree_spent
            self.wallets[agent.tree] = Wallet(spent, agent.limits, agent.pause)
            if agent.pause is None:
                self.questions.pop(agent.tree, None)
            else:
                self.questions[agent.tree] = TopUp(agent.tree, agent.limits, agent.pause)

    def apply(self, item: Event) -> list[Event]:
        """Update the state, and return the items to render in place of this one."""
        agent = self.agents.get(item.agent)
        if isinstance(item, events.StateEvent):
            self.before = agent
            self.update([item.info])
        elif isinstance(item, events.CaughtUpEvent):
            self.caught_up = True
        elif isinstance(item, events.ApprovalEvent):
            self.questions[item.approval.id] = item.approval
        elif isinstance(item, events.ApprovalClosedEvent):
            self.questions.pop(item.id, None)
        elif agent and isinstance(item, events.ConfiguredEvent):
            changed = {"access": item.access, "model": item.model, "effort": item.effort, "plan": item.plan}
            self.agents[agent.id] = replace(agent, **changed)
        elif agent and isinstance(item, events.SpendEvent):
            self.agents[agent.id] = replace(agent, steps=item.steps, spent=item.spent)
            self.wallets[agent.tree].spent = item.tree_spent
        elif agent and (action := _action_after(item, agent.action)):
            self.agents[agent.id] = replace(agent, action=action)
        return self.conversation.apply(item) if item.agent == self.root_id else [item]

    async def follow(self, stream: AsyncEvents) -> AsyncIterator[Event]:
        """Apply each item of a stream, and yield what to render. `until` is checked after that has been rendered."""
        async for item in stream:
            for shown in self.apply(item):
                yield shown
            self.notify()

    async def until(self, condition: Callable[[], object]) -> None:
        """The condition is checked after each item, and at each `notify`."""
        while not condition():
            await self._changed.wait()

    def notify(self) -> None:
        self._changed.set()
        self._changed.clear()


def retry_words(item: events.RetryEvent) -> str:
    return f"{item.reason}; trying again" + (f" in {format_duration(item.delay)}" if item.delay else "")


def _action_after(item: Event, last: str | None) -> str | None:
    match item:
        case events.ToolCallEvent():
            return item.title
        case events.RetryEvent():
            return retry_words(item)
        case events.ToolResultEvent() if last and not last.startswith("thinking"):
            # Most tools finish before the screen is next drawn, so keep naming the last one.
            return f"thinking, after {last}"
        case events.CompactedEvent():
            return "thinking"
    return None


def _origin(item: events.Event) -> dict[str, Any]:
    return {"seq": item.seq, "agent": item.agent, "tree": item.tree}


def _rest_of(whole: str, streamed: str) -> str | None:
    """Return the part of `whole` that follows `streamed`, ignoring white space, or None if it does not start so."""
    if whole.startswith(streamed):
        return whole[len(streamed) :]
    shown = "".join(streamed.split())
    if not "".join(whole.split()).startswith(shown):
        return None
    return whole[next(islice(re.finditer(r"\S", whole), len(shown) - 1, None)).end() :] if shown else whole
