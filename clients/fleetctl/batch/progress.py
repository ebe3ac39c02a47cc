"""A batch's output: a JSON line for each result on stdout, and its progress on stderr."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec

from fleetctl.batch.record import Item, Row
from fleetctl.progress.display import Lines
from fleetctl.term import layout, sanitise, screen
from fleetctl.term.layout import clip
from fleetctl.term.screen import CYAN, RED, STDERR, STDOUT
from fleetd.protocol.agents import Agent, Outcome, Spend, State, WaitingFor
from fleetd.protocol.events import RetryEvent, StateEvent
from fleetd.protocol.figures import dollars
from fleetd_client.feed import Event
from fleetd_client.state import Board

_BAR = 30
_REDRAW_SECONDS = 0.1


class Progress(Lines):
    """On a terminal the last row is a bar. Elsewhere each result is one plain line."""

    def __init__(self, total: int) -> None:
        super().__init__()
        self._total = total
        self._guest = ""
        self._over: set[str] = set()
        self._spent = Spend()
        self._redraw: asyncio.TimerHandle | None = None
        self._has_bar = False
        self._held_rows: list[Row] = []
        self.waiting: dict[str, Item] = {}
        self.done: dict[str, Row] = {}
        self.failed: list[Row] = []

    def expect(self, guest: str, items: list[Item], over: set[str]) -> None:
        self._guest, self._over, self._has_bar = guest, over, STDERR.can_redraw
        self.waiting = {item.worker_name: item for item in items}
        self._draw()

    def show(self, event: Event, board: Board) -> None:
        self._spent = board.tree_spent
        if isinstance(event, StateEvent) and event.state is State.ENDED:
            self.settle(event.info)
        elif isinstance(event, RetryEvent) or (
            isinstance(event, StateEvent) and event.info.waiting_for is WaitingFor.NETWORK
        ):
            super().show(event, board)
        self._draw_soon()

    def settle(self, worker: Agent) -> None:
        if worker.parent != self._guest or worker.id in self._over or worker.name not in self.waiting:
            return
        item = self.waiting.pop(worker.name)
        row = Row.of(item, worker)
        self.emit(item, row)
        count = f"[{len(self.done) + len(self.failed):,}/{self._total:,}]"
        label = f"{count} {clip(sanitise.one_line(item.text), 60)}"
        if row.outcome is not Outcome.DONE:
            self.note(f"{label}: {STDERR.paint(RED, str(row.outcome))}: {sanitise.one_line(row.error or '')}")
        elif not self._has_bar:
            self.note(f"{label}: done")

    def emit(self, item: Item, row: Row) -> None:
        if row.outcome is Outcome.DONE:
            self.done[item.key] = row
        else:
            self.failed.append(row)
        if self._held is not None and STDOUT.is_terminal:
            self._held_rows.append(row)
        else:
            self._print(row)

    def note(self, text: str) -> None:
        self._erase()
        super().note(text)
        self._draw_soon()

    @asynccontextmanager
    async def aside(self) -> AsyncIterator[None]:
        self._erase()
        try:
            async with super().aside():
                yield
        finally:
            while self._held_rows:
                self._print(self._held_rows.pop(0))
            self._draw_soon()

    def close(self) -> None:
        self._erase()
        self._has_bar = False

    def _print(self, row: Row) -> None:
        if STDOUT.is_terminal:
            self._erase()
        screen.out(sanitise.as_json(msgspec.to_builtins(row)))

    def _erase(self) -> None:
        if self._has_bar and self._held is None:
            screen.err("\r\x1b[K", end="")

    def _draw_soon(self) -> None:
        if self._has_bar and self._redraw is None:
            self._redraw = asyncio.get_running_loop().call_later(_REDRAW_SECONDS, self._draw)

    def _draw(self) -> None:
        self._redraw = None
        if not self._has_bar or self._held is not None:
            return
        finished, width = len(self.done) + len(self.failed), (STDERR.width or 80) - 1
        words = f" {finished:,}/{self._total:,}" + (f", {len(self.failed):,} failed" if self.failed else "")
        words += f", {dollars(self._spent.usd)}" if self._spent.usd else ""
        words += f", {self._spent.tokens:,} tokens"
        length = min(max(width - len(words), 5), _BAR)
        bar = layout.bar(finished / self._total, length, STDERR, CYAN)
        screen.err(f"\r{bar}{clip(words, width - length)}\x1b[K", end="")
