"""Follows one agent until it rests: shows its events, and puts its questions to the person."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from fleetctl import cards, sanitise
from fleetctl.attached.board import Board
from fleetctl.attached.display import Display
from fleetctl.attached.questions import ask_approval, ask_top_up
from fleetctl.attached.terminal import Terminal
from fleetctl.screen import STDERR
from fleetd.protocol.agents import Agent, Approval, State
from fleetd.protocol.errors import FleetError
from fleetd.protocol.events import ApprovalClosedEvent, ApprovalEvent, StateEvent
from fleetd_client.async_client import AsyncClient
from fleetd_client.feed import milestone

T = TypeVar("T")
_CATCH_UP_SECONDS = 2.0


async def first_of(*work: Coroutine[Any, Any, T]) -> T:
    """The result or the error of whichever ends first. The others are cancelled, and gone when this returns."""
    tasks = [asyncio.create_task(job) for job in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return next(task for task in tasks if task in done).result()


class Attendant:
    def __init__(self, fleet: AsyncClient, agent: Agent, display: Display) -> None:
        self._fleet, self._display = fleet, display
        self.board = Board(agent)
        self._cards: dict[str, Approval] = {}
        self._milestones: set[tuple[object, ...]] = set()
        self._changed = asyncio.Event()
        self._asking = asyncio.Lock()
        self._terminal: Terminal | None = None

    async def attend(self) -> Agent:
        """The agent, once it has ended, is idle, or is paused and gets no top-up."""
        if not await self._fleet.is_owner():
            return await first_of(self._rest(), self._show_events())
        self._terminal = Terminal.find()
        try:
            return await first_of(self._rest(), self._show_events(), self._put_cards())
        finally:
            if self._terminal is not None:
                self._terminal.close()

    async def until(self, condition: Callable[[], object]) -> None:
        """Checked after each event."""
        while not condition():
            await self._changed.wait()

    async def _show_events(self) -> Agent:
        async with self._fleet.watch(self.board.root_id, after=0, text=False) as events:
            while True:
                event = await anext(events)
                self.board.apply(event)
                if isinstance(event, ApprovalEvent):
                    self._cards[event.approval.id] = event.approval
                elif isinstance(event, ApprovalClosedEvent):
                    self._cards.pop(event.id, None)
                elif isinstance(event, StateEvent) and event.agent == self.board.root_id:
                    self._milestones.add(milestone(event.info))
                self._display.show(event, self.board)
                self._changed.set()
                self._changed.clear()

    async def _rest(self) -> Agent:
        while True:
            # On an agent's socket, this pending call is what gives that agent's slot back.
            agent = await self._fleet.wait(self.board.root_id)
            with suppress(TimeoutError):
                async with asyncio.timeout(_CATCH_UP_SECONDS):
                    await self._caught_up(agent)
            if agent.state is not State.PAUSED or not await self._topped_up(agent):
                return agent

    async def _caught_up(self, agent: Agent) -> None:
        await self.until(lambda: milestone(agent) in self._milestones)

    async def _topped_up(self, agent: Agent) -> bool:
        pause, terminal = agent.pause, self._terminal
        if terminal is None or not terminal.attended or pause is None or not (pause.add_tokens or pause.add_usd):
            return False

        async def resumed_elsewhere() -> None:
            await self._caught_up(agent)
            await self.until(lambda: milestone(self.board.root) != milestone(agent))

        async with self._asking:
            with self._display.aside():
                answer = await first_of(resumed_elsewhere(), ask_top_up(terminal, pause))
        if answer:
            await self._fleet.resume(agent.tree, add_tokens=pause.add_tokens, add_usd=pause.add_usd)
        return answer is not False

    async def _put_cards(self) -> Agent:
        seen: set[str] = set()
        while True:
            await self.until(lambda: self._cards.keys() - seen)
            fresh = [id for id in self._cards if id not in seen]
            seen.update(fresh)
            # A replayed card may have been answered long ago.
            for approval in (await self._fleet.approvals()).approvals:
                if approval.id in fresh:
                    await self._put(approval)

    async def _put(self, approval: Approval) -> None:
        shown, verdict = msgspec.to_builtins(approval), None
        async with self._asking:
            if approval.id not in self._cards:
                return
            if self._terminal is None or not self._terminal.attended:
                self._display.note("\n".join([*cards.card(shown, STDERR), cards.how_to_answer(shown)]))
                return
            with self._display.aside():
                closed = self.until(lambda: approval.id not in self._cards)
                verdict = await first_of(closed, ask_approval(self._terminal, approval))
        if verdict is None:
            still_open = approval.id in self._cards
            self._display.note(cards.how_to_answer(shown) if still_open else "That card was closed from elsewhere.")
            return
        try:
            await self._fleet.approve(approval.id, allow=verdict.allow, text=verdict.text, always=verdict.always)
        except (FleetError, ConnectionError) as error:
            self._display.note(f"{sanitise.prose(str(error))}\n{cards.how_to_answer(shown)}")
