"""What shows a run's progress on stderr."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

import msgspec

from fleetctl import sanitise, screen, wording
from fleetctl.attached.board import Board
from fleetctl.layout import cells, clip
from fleetctl.screen import DIM, PLAIN, RED, STDERR, YELLOW
from fleetd.protocol import events
from fleetd.protocol.agents import Agent, State, WaitingFor
from fleetd.protocol.durations import format_duration
from fleetd_client.feed import Event

_LINE = 200
_NAME = 24


class Display(Protocol):
    def show(self, event: Event, board: Board) -> None:
        """The board already includes the event."""

    def note(self, text: str) -> None:
        """Sanitised lines that must stay on the screen."""

    def aside(self) -> AbstractContextManager[None]:
        """Leave the terminal to a question. Events keep coming meanwhile."""

    def close(self) -> None:
        """Nothing is drawn after this."""


class Lines:
    """One plain line for each thing that happens."""

    def __init__(self) -> None:
        self._held: list[str] | None = None

    def show(self, event: Event, board: Board) -> None:
        if (told := describe(event, board)) is None:
            return
        text, colour = told
        spent = board.tree_spent
        total = f"{wording.cost(spent.usd) if spent.usd else f'{spent.tokens:,} tok' if spent.tokens else '':>8}"
        agent = board.agents.get(event.agent)
        name = clip(sanitise.one_line(agent.name), _NAME) if agent else event.agent
        room = (STDERR.width or _LINE) - len(total) - cells(name) - 4
        self.note(f"{STDERR.dim(total)} {STDERR.bold(name)}: {STDERR.paint(colour, clip(text, room))}")

    def note(self, text: str) -> None:
        if self._held is None:
            screen.err(text)
        else:
            self._held.append(text)

    @contextmanager
    def aside(self) -> Iterator[None]:
        self._held = []
        try:
            yield
        finally:
            held, self._held = self._held, None
            if held:
                screen.err("\n".join(held))

    def close(self) -> None:
        pass


def describe(event: Event, board: Board) -> tuple[str, str] | None:
    """A sanitised line and its colour, for an event that a person cares about."""
    match event:
        case events.StateEvent():
            return _change(board.before, event.info, is_root=event.agent == board.root_id)
        case events.ToolCallEvent():
            return _brief(event.title), PLAIN
        case events.ToolResultEvent(is_error=True):
            return f"error: {_brief(event.text)}", RED
        case events.RetryEvent():
            return f"{_brief(event.reason)}; trying again in {format_duration(event.delay)}", YELLOW
        case events.CompactedEvent():
            return "summarised its conversation to make room", DIM
    return None


def _change(before: Agent | None, agent: Agent, *, is_root: bool) -> tuple[str, str] | None:
    if before is None:
        return f"spawned as {agent.id}", DIM
    if (before.state, before.waiting_for) == (agent.state, agent.waiting_for):
        return None
    word, colour = wording.state(msgspec.to_builtins(agent))
    if agent.state is State.ENDED and not is_root:
        detail = f": {_brief(agent.error)}" if agent.error else f" in {wording.plural(agent.steps, 'step')}"
        return word + detail, colour
    if agent.waiting_for is WaitingFor.NETWORK:
        return "waiting for the network; nothing is spent meanwhile", YELLOW
    return ("sleeping until its next wakeup", DIM) if agent.waiting_for is WaitingFor.WAKEUP else None


def _brief(text: str) -> str:
    return sanitise.one_line(text[: 4 * _LINE])
