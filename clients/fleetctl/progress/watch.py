"""`fleetctl agents --watch`."""

import math

from fleetctl.exits import Exit
from fleetctl.progress.display import Display, PinnedDisplay, client_for, describe
from fleetctl.progress.questions import TerminalAsker
from fleetctl.progress.run import StopRequest
from fleetctl.session.first_of import first_of
from fleetctl.session.prompt_queue import PromptQueue
from fleetctl.term import sanitise, screen, wording
from fleetctl.term.layout import clip
from fleetctl.term.screen import STDOUT
from fleetctl.term.tree_table import tree_table
from fleetd.protocol.agents import Agent, State
from fleetd.protocol.events import StateEvent
from fleetd_client.async_client import AsyncClient
from fleetd_client.feed import Event
from fleetd_client.state import TreeState

_ENDED_TREES = 5
_PIPE_WIDTH = 200


class AgentsWatch:
    def __init__(self, id: str | None, *, ended: bool, trunks: bool, as_json: bool) -> None:
        self._id, self._ended, self._trunks, self._as_json = id, ended, trunks, as_json
        self._state = TreeState()
        self._pinned: PinnedDisplay | None = None
        self._listed_once = False

    async def run(self) -> Exit:
        stop = StopRequest(None)
        if STDOUT.can_redraw and not self._as_json:
            self._pinned = PinnedDisplay(STDOUT, self._picture)
        display = self._pinned or Display()
        try:
            await first_of(self._watch(display), stop.asked())
        finally:
            display.close()
        return stop.status or Exit.DONE

    async def _watch(self, display: Display) -> None:
        async with client_for(display, patience=math.inf) as fleet:
            self._id = self._id and (await fleet.get(self._id)).id
            may_ask = self._pinned is not None and await fleet.is_owner()
            prompts = PromptQueue(fleet, self._state, TerminalAsker(self._state, display))
            await first_of(self._follow(fleet), prompts.run(lambda question: may_ask))

    async def _follow(self, fleet: AsyncClient) -> None:
        async with fleet.stream(self._id, ended=self._ended, text=False) as stream:
            async for item in self._state.follow(stream):
                if self._pinned is not None:
                    self._pinned.region.refresh()
                elif not self._listed_once and self._state.caught_up:
                    self._print_all()
                elif self._listed_once and (agent := self._state.agents.get(item.agent)) and self._is_listed(agent):
                    self._print(item, agent)
                if isinstance(item, StateEvent) and item.state is State.ENDED and item.info.parent is None:
                    self._forget_old_trees()

    def _print_all(self) -> None:
        self._listed_once = True
        if self._as_json:
            for agent in self._listed().values():
                screen.out(sanitise.as_json(agent))
        else:
            screen.out("\n".join(self._picture(_PIPE_WIDTH, 2 * len(self._state.agents) + 1)))

    def _print(self, event: Event, agent: Agent) -> None:
        if self._as_json:
            if isinstance(event, StateEvent):
                screen.out(sanitise.as_json(agent))
        elif (told := describe(event, self._state.before)) or isinstance(event, StateEvent):
            text, _ = told or wording.state(agent)
            screen.out(clip(f"{agent.id} {sanitise.one_line(agent.name)}: {text}", _PIPE_WIDTH))

    def _is_listed(self, agent: Agent) -> bool:
        """The stream of a subtree also has the trunk, for the sake of its wallet."""
        return self._id in (None, agent.id) if agent.parent is None else not self._trunks

    def _listed(self) -> dict[str, Agent]:
        return {id: agent for id, agent in self._state.agents.items() if self._is_listed(agent)}

    def _picture(self, width: int, height: int) -> list[str]:
        if agents := self._listed():
            return tree_table(agents, self._state.wallets, STDOUT, width, height, ids=True)
        return [STDOUT.dim(clip("No live agents. New ones will show here.", width))] if self._state.caught_up else []

    def _forget_old_trees(self) -> None:
        """A watch may run for weeks, so it keeps only the few trees that ended last."""
        state = self._state
        if self._ended or len(state.wallets) <= _ENDED_TREES:
            return
        live = {agent.tree for agent in state.agents.values() if agent.state is not State.ENDED}
        last_end = {agent.tree: agent.ended_at or 0 for agent in reversed(state.agents.values())}
        for tree in sorted(last_end.keys() - live, key=last_end.__getitem__)[:-_ENDED_TREES]:
            del state.wallets[tree]
        state.agents = {id: agent for id, agent in state.agents.items() if agent.tree in state.wallets}
