"""The two ways to show a run's progress: a plain line for each thing that happens, or a live tree."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Protocol

from fleetctl.term import sanitise, wording
from fleetctl.term.layout import cells, clip
from fleetctl.term.region import Picture, Region
from fleetctl.term.screen import DIM, PLAIN, RED, STDERR, YELLOW, Screen
from fleetctl.term.tree_table import jobs, tree_table
from fleetd.protocol import events
from fleetd.protocol.agents import Agent, Stage, State, WaitingFor
from fleetd.protocol.figures import dollars, format_duration, plural
from fleetd.protocol.results import SETUP_FAILED, Mail, Source
from fleetd_client.async_client import AsyncClient
from fleetd_client.endpoint import PATIENCE
from fleetd_client.feed import Event
from fleetd_client.state import TreeState, retry_words

_LINE = 200
_NAME = 24


class Notes(Protocol):
    def note(self, text: str) -> None:
        """Print sanitised lines that must stay on the screen."""

    def suspended(self) -> AbstractAsyncContextManager[None]:
        """Stop drawing while a question is asked. Notes that come meanwhile are printed afterwards."""


class Display:
    """The simplest display, and the base of the others: one plain line for each thing that happens."""

    def __init__(self) -> None:
        self._held: list[tuple[str, Screen]] | None = None

    def show(self, event: Event, state: TreeState) -> None:
        if (told := describe(event, state.before, is_root=event.agent == state.root_id)) is None:
            return
        text, colour = told
        spent = state.wallet.spent
        total = f"{dollars(spent.usd) if spent.usd else f'{spent.tokens:,} tok' if spent.tokens else '':>8}"
        agent = state.agents.get(event.agent)
        name = clip(sanitise.one_line(agent.name), _NAME) if agent else event.agent
        room = (STDERR.width or _LINE) - len(total) - cells(name) - 4
        self.note(f"{STDERR.dim(total)} {STDERR.bold(name)}: {STDERR.paint(colour, clip(text, room))}")

    def note(self, text: str, on: Screen = STDERR) -> None:
        if self._held is None:
            on.write(f"{text}\n")
        else:
            self._held.append((text, on))

    @asynccontextmanager
    async def suspended(self) -> AsyncIterator[None]:
        self._held = []
        try:
            yield
        finally:
            held, self._held = self._held, None
            for text, on in held:
                self.note(text, on)

    def close(self) -> None:
        """Nothing is drawn after this."""


class PinnedDisplay(Display):
    """A display with some rows that stay at the bottom of the terminal. They are hidden while a question is asked."""

    def __init__(self, on: Screen, picture: Picture) -> None:
        super().__init__()
        self.region = Region(on, picture)

    def note(self, text: str, on: Screen = STDERR) -> None:
        self.region.redraw()
        super().note(text, on)

    @asynccontextmanager
    async def suspended(self) -> AsyncIterator[None]:
        self.region.hide(True)
        try:
            async with super().suspended():
                yield
        finally:
            self.region.hide(False)

    def close(self) -> None:
        self.region.close()


class LiveTree(PinnedDisplay):
    def __init__(self, on: Screen) -> None:
        super().__init__(on, self._picture)
        self._on = on
        self._state = TreeState()
        self._began = time.monotonic()
        self._tick()

    def show(self, event: Event, state: TreeState) -> None:
        self._state = state
        self.region.refresh()

    def close(self) -> None:
        self._clock.cancel()
        super().close()

    def _tick(self) -> None:
        self.region.refresh()
        self._clock: asyncio.TimerHandle = asyncio.get_running_loop().call_later(1, self._tick)

    def _picture(self, width: int, height: int) -> list[str]:
        state, elapsed = self._state, format_duration(int(time.monotonic() - self._began))
        return tree_table(state.agents, state.wallets, self._on, width, height, elapsed=elapsed) if state.agents else []


def client_for(display: Notes, patience: float = PATIENCE) -> AsyncClient:
    """A client that tells the person when the daemon goes away."""
    notes = {False: "the daemon went away; waiting for it to come back", True: "the daemon is back"}
    return AsyncClient(patience=patience, on_link=lambda up: display.note(STDERR.paint(YELLOW, notes[up])))


def describe(event: Event, before: Agent | None, *, is_root: bool = False) -> tuple[str, str] | None:
    """Return a sanitised line and its colour, or None if the event is not worth showing to a person.

    `before` is the agent as it was before the event, which `TreeState.before` holds.
    """
    match event:
        case events.StateEvent():
            return _change(before, event.info, is_root=is_root)
        case events.ToolCallEvent():
            return _brief(event.title), PLAIN
        case events.ToolResultEvent(is_error=True) if event.text:
            return f"error: {_brief(event.text)}", RED
        case events.MailEvent() if problem := setup_problem(event.mail):
            return _brief(problem), YELLOW
        case events.SentBackEvent():
            return f"sent back: {_brief(event.reason)}", YELLOW
        case events.RetryEvent():
            return _brief(retry_words(event)), YELLOW
        case events.MailEvent() if event.mail.source is Source.JOB:
            return _brief(wording.job_end(event.mail.text)), DIM
        case events.ConfiguredEvent():
            return f"now: {wording.configuration(event)}", DIM
        case events.CompactedEvent():
            return "summarised its conversation to make room", DIM
    return None


def setup_problem(mail: Mail) -> str | None:
    """One line for the mail that says that a worktree's setup failed. It has the end of the output."""
    if mail.source is not Source.FLEETD or not mail.text.startswith(SETUP_FAILED):
        return None
    return f"the `setup` command failed: {' '.join(mail.text.splitlines()[1:][-2:])}"


def _change(before: Agent | None, agent: Agent, *, is_root: bool) -> tuple[str, str] | None:
    if before is None:
        return f"spawned as {agent.id}", DIM
    if agent.stage is Stage.CHECKING and before.stage is not Stage.CHECKING and agent.check:
        return f"checking: {_brief(agent.check.command)}", PLAIN
    if agent.stage is Stage.MERGING and before.stage is None:
        return "merging", PLAIN
    if (before.state, before.waiting_for) == (agent.state, agent.waiting_for):
        return None
    word, colour = wording.state(agent)
    if agent.state is State.ENDED and not is_root:
        detail = f": {_brief(agent.error)}" if agent.error else f" in {plural(agent.steps, 'step')}"
        return word + detail, colour
    if agent.waiting_for is WaitingFor.JOB:
        return _brief(f"waiting for {jobs(agent)}"), DIM
    if agent.waiting_for is WaitingFor.NETWORK:
        return "waiting for the network; nothing is spent meanwhile", YELLOW
    return ("sleeping until its next wakeup", DIM) if agent.waiting_for is WaitingFor.WAKEUP else None


def _brief(text: str) -> str:
    return sanitise.one_line(text[: 4 * _LINE])
