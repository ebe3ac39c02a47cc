"""`fleetctl agents --watch`."""

import asyncio
import math
from typing import NoReturn

import msgspec

from fleetctl.exits import Exit
from fleetctl.progress.display import Lines, describe
from fleetctl.progress.live_tree import Pinned
from fleetctl.progress.run import client_for
from fleetctl.progress.stopping import Stop
from fleetctl.session.prompt_queue import Desk
from fleetctl.session.racing import first_of
from fleetctl.term import sanitise, screen
from fleetctl.term.layout import clip
from fleetctl.term.screen import STDOUT
from fleetctl.term.tree_table import frame
from fleetd.protocol.agents import Agent, State
from fleetd.protocol.events import StateEvent
from fleetd_client.async_client import AsyncEvents
from fleetd_client.feed import Event
from fleetd_client.state import Tally, state_of

_ENDED_TREES = 5
_PIPE_WIDTH = 200


def watch_agents(id: str | None, *, ended: bool, trunks: bool, as_json: bool) -> Exit:
    return asyncio.run(_Watch(id, ended=ended, trunks=trunks, as_json=as_json).run())


class _Watch:
    def __init__(self, id: str | None, *, ended: bool, trunks: bool, as_json: bool) -> None:
        self._id, self._ended, self._trunks, self._as_json = id, ended, trunks, as_json
        self._tally = Tally()
        self._pinned: Pinned | None = None
        self._surveyed = False

    async def run(self) -> Exit:
        stop = Stop(None)
        if STDOUT.can_redraw and not self._as_json:
            self._pinned = Pinned(STDOUT, self._picture)
        display = self._pinned or Lines()
        try:
            await first_of(self._watch(display), stop.asked())
        finally:
            display.close()
        return stop.status or Exit.DONE

    async def _watch(self, display: Lines) -> None:
        async with client_for(display, patience=math.inf) as fleet:
            id = self._id and (await fleet.wait(self._id, timeout=0)).id
            async with fleet.watch(id, text=False) as events:
                await self._tally.survey(fleet, id, ended=self._ended)
                self._open()
                desk = Desk(fleet, self._tally, display)
                if self._pinned is None or not await fleet.is_owner():
                    await self._follow(events, desk)
                await desk.survey()
                await first_of(self._follow(events, desk), desk.put_cards(), desk.put_pauses())

    def _open(self) -> None:
        self._surveyed = True
        if self._pinned is not None:
            self._pinned.region.refresh()
        elif self._as_json:
            for agent in self._listed().values():
                screen.out(sanitise.as_json(msgspec.to_builtins(agent)))
        else:
            screen.out("\n".join(self._picture(_PIPE_WIDTH, 2 * len(self._tally.agents) + 1)))

    async def _follow(self, events: AsyncEvents, desk: Desk) -> NoReturn:
        while True:
            self._tally.apply(event := await anext(events))
            desk.take(event)
            if self._pinned is not None:
                self._pinned.region.refresh()
            elif (agent := self._tally.agents.get(event.agent)) and self._is_listed(agent):
                self._print(event, agent)
            if isinstance(event, StateEvent) and event.state is State.ENDED and event.info.parent is None:
                self._forget_old_trees()

    def _print(self, event: Event, agent: Agent) -> None:
        if self._as_json:
            if isinstance(event, StateEvent):
                screen.out(sanitise.as_json(msgspec.to_builtins(agent)))
        elif (told := describe(event, self._tally.before)) or isinstance(event, StateEvent):
            text, _ = told or state_of(agent)
            screen.out(clip(f"{agent.id} {sanitise.one_line(agent.name)}: {text}", _PIPE_WIDTH))

    def _is_listed(self, agent: Agent) -> bool:
        return not self._trunks or agent.parent is None

    def _listed(self) -> dict[str, Agent]:
        return {id: agent for id, agent in self._tally.agents.items() if self._is_listed(agent)}

    def _picture(self, width: int, height: int) -> list[str]:
        if agents := self._listed():
            return frame(agents, self._tally.wallets, STDOUT, width, height, ids=True)
        return [STDOUT.dim(clip("No live agents. New ones will show here.", width))] if self._surveyed else []

    def _forget_old_trees(self) -> None:
        """A watch may run for weeks."""
        tally = self._tally
        if self._ended or len(tally.wallets) <= _ENDED_TREES:
            return
        live = {agent.tree for agent in tally.agents.values() if agent.state is not State.ENDED}
        last_end = {agent.tree: agent.ended_at or 0 for agent in reversed(tally.agents.values())}
        for tree in sorted(last_end.keys() - live, key=last_end.__getitem__)[:-_ENDED_TREES]:
            del tally.wallets[tree]
        tally.agents = {id: agent for id, agent in tally.agents.items() if agent.tree in tally.wallets}
