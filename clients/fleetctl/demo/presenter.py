"""What each scene of the demo uses to run a tree, show it and explain it."""

import asyncio
import random
from collections.abc import Callable

from fleetctl.exits import CommandError
from fleetctl.progress.display import LiveTree
from fleetctl.term import layout, sanitise, screen
from fleetctl.term.screen import GREEN, PLAIN, STDOUT
from fleetctl.term.tree_table import tree_table
from fleetd.protocol.agents import Agent
from fleetd_client.async_client import AsyncClient
from fleetd_client.state import TreeState
from fleetd_scripted import Reply, ScriptedModel, ScriptedRequest

_WIDTH = 100
_BEAT_SECONDS = 0.3


class Presenter:
    def __init__(self, fleet: AsyncClient, model: ScriptedModel, *, silent: bool) -> None:
        self.fleet, self.model, self._silent = fleet, model, silent
        self._watched = STDOUT.can_redraw and not silent

    async def start(self, script: Callable[[ScriptedRequest], Reply], name: str, task: str, **limits: int) -> Agent:
        async def at_a_pace_to_follow(request: ScriptedRequest) -> Reply:
            await asyncio.sleep(_BEAT_SECONDS * random.uniform(0.5, 1.5) * self._watched)
            return script(request)

        self.model.script = at_a_pace_to_follow
        self.model.requests.clear()
        return await self.fleet.spawn(task, name=name, access="read", limits=limits)

    async def follow(self, agent: Agent) -> TreeState:
        """Show the tree until it ends or pauses, and return its state."""
        state = TreeState(agent)
        live = LiveTree(STDOUT) if self._watched else None
        try:
            async with self.fleet.follow(agent.id, text=False) as events:
                async for event in state.follow(events):
                    if live:
                        live.show(event, state)
            state.update(await self.fleet.all_agents(agent.id, ended=True))
        finally:
            if live:
                live.close()
        if not live and not self._silent:
            screen.out("\n".join(["", *tree_table(state.agents, state.wallets, STDOUT, _WIDTH, _WIDTH), ""]))
        return state

    def say(self, text: str, colour: str = PLAIN, mark: str = "") -> None:
        if not self._silent:
            narrate(text, colour, mark)

    def confirm(self, holds: object, claim: str, state: TreeState) -> None:
        """Show a claim if it holds, and fail if not, so that the demo never claims something that did not happen."""
        if not holds:
            errors = "".join(f" {agent.name}: {agent.error}." for agent in state.agents.values() if agent.error)
            raise CommandError(f"the demo went wrong. It should have shown this: {claim}{errors}")
        self.say(claim, GREEN, "✓ ")


def narrate(text: str, colour: str = PLAIN, mark: str = "") -> None:
    """`mark` goes before each line, and its rows after the first are indented."""
    width = min(STDOUT.width or _WIDTH, _WIDTH) - len(mark) - 1
    for line in sanitise.prose(text).expandtabs().split("\n"):
        for index, row in enumerate(layout.wrap(line, width)):
            screen.out(STDOUT.paint(colour, (" " * len(mark) if index else mark) + row))
