"""Puts approvals and top-ups to the person, one at a time, and drops a question that is settled elsewhere."""

import asyncio
from typing import NoReturn

import msgspec

from fleetctl.progress.display import Notes
from fleetctl.progress.questions import ask_approval, ask_top_up
from fleetctl.session.racing import first_of
from fleetctl.term import cards, sanitise
from fleetctl.term.keyboard import Terminal
from fleetctl.term.screen import STDERR
from fleetd.protocol.agents import Agent, Approval, Limits, State
from fleetd.protocol.errors import FleetError
from fleetd.protocol.events import ApprovalClosedEvent, ApprovalEvent, StateEvent
from fleetd_client.async_client import AsyncClient
from fleetd_client.feed import Event, milestone
from fleetd_client.state import Tally

# A tree and its limits, which tell one pause from the next.
_Stall = tuple[str, Limits]


class Desk:
    def __init__(self, fleet: AsyncClient, tally: Tally, display: Notes) -> None:
        self._fleet, self._tally, self._display = fleet, tally, display
        self._cards: set[str] = set()
        self._paused: dict[_Stall, set[str]] = {}
        self._asked: set[str | _Stall] = set()
        self._asking = asyncio.Lock()

    async def survey(self) -> None:
        """Take up what was waiting before the events began."""
        waiting = (await self._fleet.approvals()).approvals
        self._cards |= {card.id for card in waiting if card.agent in self._tally.agents}
        for agent in self._tally.agents.values():
            self._moved(None, agent)

    def take(self, event: Event) -> None:
        """The tally already includes the event."""
        if isinstance(event, ApprovalEvent):
            self._cards.add(event.approval.id)
        elif isinstance(event, ApprovalClosedEvent):
            self._cards.discard(event.id)
            self._asked.discard(event.id)
        elif isinstance(event, StateEvent):
            self._moved(self._tally.before, event.info)

    def ask_again(self) -> None:
        """For the questions that the person put off."""
        if not self._asking.locked():
            self._asked.clear()
            self._tally.wake()

    async def put_cards(self) -> NoReturn:
        while True:
            await self._tally.until(lambda: self._cards - self._asked)
            fresh = self._cards - self._asked
            self._asked |= fresh
            # A replayed card may have been answered long ago.
            for approval in (await self._fleet.approvals()).approvals:
                if approval.id in fresh:
                    await self._put(approval)

    async def put_pauses(self) -> NoReturn:
        while True:
            await self._tally.until(lambda: self._paused.keys() - self._asked)
            stall = next(stall for stall in self._paused if stall not in self._asked)
            self._asked.add(stall)
            paused = (self._tally.agents[id] for id in self._paused[stall])
            await self.offer_top_up(min(paused, key=lambda agent: (agent.parent is not None, agent.created)))

    async def offer_top_up(self, agent: Agent) -> bool:
        """False if the agent stays paused."""

        def moved_on() -> bool:
            return milestone(self._tally.agents.get(agent.id, agent)) != milestone(agent)

        pause = agent.pause
        async with self._asking:
            with Terminal.attended() as terminal:
                if terminal is None or pause is None or not pause.takes_top_up:
                    return False
                if moved_on():
                    return True
                async with self._display.aside():
                    answer = await first_of(self._tally.until(moved_on), ask_top_up(terminal, agent.name, pause))
        if answer:
            try:
                await self._fleet.resume(agent.tree, add_tokens=pause.add_tokens, add_usd=pause.add_usd)
            except FleetError as error:
                self._display.note(sanitise.prose(error.message))
                return False
        return answer is not False

    def _moved(self, before: Agent | None, agent: Agent) -> None:
        if before is not None and milestone(before) == milestone(agent):
            return
        if before is not None and (stall := (before.tree, before.limits)) in self._paused:
            self._paused[stall].discard(agent.id)
            if not self._paused[stall]:
                del self._paused[stall]
                self._asked.discard(stall)
        if agent.state is State.PAUSED:
            self._paused.setdefault((agent.tree, agent.limits), set()).add(agent.id)

    async def _put(self, approval: Approval) -> None:
        shown, verdict = msgspec.to_builtins(approval), None
        async with self._asking:
            if approval.id not in self._cards:
                return
            with Terminal.attended() as terminal:
                if terminal is None:
                    self._display.note("\n".join([*cards.card(shown, STDERR), cards.how_to_answer(shown)]))
                    return
                async with self._display.aside():
                    closed = self._tally.until(lambda: approval.id not in self._cards)
                    verdict = await first_of(closed, ask_approval(terminal, approval))
        if verdict is None:
            still_open = approval.id in self._cards
            self._display.note(cards.how_to_answer(shown) if still_open else "That card needs no answer any more.")
            return
        try:
            await self._fleet.approve(approval.id, allow=verdict.allow, text=verdict.text, always=verdict.always)
        except (FleetError, ConnectionError) as error:
            self._display.note(f"{sanitise.prose(str(error))}\n{cards.how_to_answer(shown)}")
