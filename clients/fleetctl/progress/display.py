"""What shows a run's progress on stderr."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Protocol

from fleetctl.term import sanitise, screen
from fleetctl.term.layout import cells, clip
from fleetctl.term.screen import DIM, PLAIN, RED, STDERR, YELLOW
from fleetd.protocol import events
from fleetd.protocol.agents import Agent, State, WaitingFor
from fleetd.protocol.figures import dollars, plural
from fleetd_client.feed import Event
from fleetd_client.state import Board, retry_words, state_of

_LINE = 200
_NAME = 24


class Notes(Protocol):
    def note(self, text: str) -> None:
        """Sanitised lines that must stay on the screen."""

    def aside(self) -> AbstractAsyncContextManager[None]:
        """Leave the terminal to a question. Events keep coming meanwhile."""


class Display(Notes, Protocol):
    def show(self, event: Event, board: Board) -> None:
        """The board already includes the event."""

    def close(self) -> None:
        """Nothing is drawn after this."""


class Lines:
    """One plain line for each thing that happens."""

    def __init__(self) -> None:
        self._held: list[str] | None = None

    def show(self, event: Event, board: Board) -> None:
        if (told := describe(event, board.before, is_root=event.agent == board.root_id)) is None:
            return
        text, colour = told
        spent = board.tree_spent
        total = f"{dollars(spent.usd) if spent.usd else f'{spent.tokens:,} tok' if spent.tokens else '':>8}"
        agent = board.agents.get(event.agent)
        name = clip(sanitise.one_line(agent.name), _NAME) if agent else event.agent
        room = (STDERR.width or _LINE) - len(total) - cells(name) - 4
        self.note(f"{STDERR.dim(total)} {STDERR.bold(name)}: {STDERR.paint(colour, clip(text, room))}")

    def note(self, text: str) -> None:
        if self._held is None:
            self.write(text)
        else:
            self._held.append(text)

    def write(self, text: str) -> None:
        screen.err(text)

    @asynccontextmanager
    async def aside(self) -> AsyncIterator[None]:
        self._held = []
        try:
            yield
        finally:
            held, self._held = self._held, None
            if held:
                self.write("\n".join(held))

    def close(self) -> None:
        pass


def describe(event: Event, before: Agent | None, *, is_root: bool = False) -> tuple[str, str] | None:
    """A sanitised line and its colour, for an event that a person cares about. `before` is the tally's."""
    match event:
        case events.StateEvent():
            return _change(before, event.info, is_root=is_root)
        case events.ToolCallEvent():
            return _brief(event.title), PLAIN
        case events.ToolResultEvent(is_error=True):
            return f"error: {_brief(event.text)}", RED
        case events.RetryEvent():
            return _brief(retry_words(event)), YELLOW
        case events.CompactedEvent():
            return "summarised its conversation to make room", DIM
    return None


def _change(before: Agent | None, agent: Agent, *, is_root: bool) -> tuple[str, str] | None:
    if before is None:
        return f"spawned as {agent.id}", DIM
    if (before.state, before.waiting_for) == (agent.state, agent.waiting_for):
        return None
    word, colour = state_of(agent)
    if agent.state is State.ENDED and not is_root:
        detail = f": {_brief(agent.error)}" if agent.error else f" in {plural(agent.steps, 'step')}"
        return word + detail, colour
    if agent.waiting_for is WaitingFor.NETWORK:
        return "waiting for the network; nothing is spent meanwhile", YELLOW
    return ("sleeping until its next wakeup", DIM) if agent.waiting_for is WaitingFor.WAKEUP else None


def _brief(text: str) -> str:
    return sanitise.one_line(text[: 4 * _LINE])
