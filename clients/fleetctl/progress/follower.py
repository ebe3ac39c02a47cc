"""Follows one agent until it rests: shows its events, and puts its questions to the person."""

import asyncio
from contextlib import suppress

from fleetctl.progress.display import Display
from fleetctl.session.prompt_queue import Desk
from fleetctl.session.racing import first_of
from fleetd.protocol.agents import Agent, State
from fleetd.protocol.events import StateEvent
from fleetd_client.async_client import AsyncClient
from fleetd_client.feed import milestone
from fleetd_client.state import Board

_CATCH_UP_SECONDS = 2.0


class Attendant:
    def __init__(self, fleet: AsyncClient, agent: Agent, display: Display) -> None:
        self._fleet, self._display = fleet, display
        self.board = Board(agent)
        self._desk = Desk(fleet, self.board, display)
        self._milestones: set[tuple[object, ...]] = set()

    async def attend(self) -> Agent:
        """The agent, once it has ended, is idle, or is paused and gets no top-up."""
        if not await self._fleet.is_owner():
            return await first_of(self._rest(), self._show_events())
        return await first_of(self._rest_or_top_up(), self._show_events(), self._desk.put_cards())

    async def _show_events(self) -> Agent:
        async with self._fleet.watch(self.board.root_id, after=0, text=False) as events:
            while True:
                event = await anext(events)
                self.board.apply(event)
                self._desk.take(event)
                if isinstance(event, StateEvent) and event.agent == self.board.root_id:
                    self._milestones.add(milestone(event.info))
                self._display.show(event, self.board)

    async def _rest(self) -> Agent:
        # On an agent's socket, this pending call is what gives that agent's slot back.
        agent = await self._fleet.wait(self.board.root_id)
        with suppress(TimeoutError):
            async with asyncio.timeout(_CATCH_UP_SECONDS):
                await self.board.until(lambda: milestone(agent) in self._milestones)
        return agent

    async def _rest_or_top_up(self) -> Agent:
        while True:
            agent = await self._rest()
            if agent.state is not State.PAUSED or not await self._desk.offer_top_up(agent):
                return agent
