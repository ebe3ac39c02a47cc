"""The rows at the bottom of a terminal that are drawn again and again.

Between two drawings, the cursor waits on a blank row above them. This has three benefits: resizing the window cannot
move their start, a stray Enter overwrites only that blank row, and a killed process leaves no terminal mode changed.
"""

import asyncio
import os
import signal
from collections.abc import Callable

from fleetctl.term.screen import Screen

_REDRAW_SECONDS = 0.1
_CLEAR_ROW, _CLEAR_BELOW, _NO_WRAP, _WRAP = "\x1b[K", "\x1b[J", "\x1b[?7l", "\x1b[?7h"

Picture = Callable[[int, int], list[str]]


class Region:
    """`picture` is given the width and the height that it may use."""

    def __init__(self, on: Screen, picture: Picture) -> None:
        self._on, self._picture = on, picture
        self._loop = asyncio.get_running_loop()
        self._drawn: list[str] = []
        self._timer: asyncio.TimerHandle | None = None
        self._hidden = False
        self._signals = {signal.SIGWINCH: self.redraw, signal.SIGCONT: self.redraw, signal.SIGTSTP: self._suspend}
        for number, handler in self._signals.items():
            self._loop.add_signal_handler(number, handler)

    def refresh(self) -> None:
        """However often this is called, a frame is made at most ten times a second."""
        if self._timer is None:
            self._timer = self._loop.call_later(_REDRAW_SECONDS, self._draw)

    def hide(self, hidden: bool) -> None:
        self._hidden = hidden
        self.redraw()

    def close(self) -> None:
        """The last picture stays, as ordinary lines."""
        if self._timer is not None:
            self._timer.cancel()
        for number in self._signals:
            self._loop.remove_signal_handler(number)
        self._erase()
        if rows := self._rows():
            self._on.write("\n".join(["", *rows, "\n"]))

    def _rows(self) -> list[str]:
        size = self._on.size
        if size is None or not self._on.in_foreground:
            return []
        return self._picture(size.columns - 1, max(size.lines - 3, 1))

    def _draw(self) -> None:
        self._timer = None
        if self._hidden or (rows := self._rows()) == self._drawn:
            return
        self._drawn = rows
        if rows:
            # Terminals disagree on the width of some characters, and a row that wrapped would break the count.
            body = "".join(f"{_CLEAR_ROW}\n{row}" for row in rows)
            self._on.write(f"\r{_NO_WRAP}{body}{_CLEAR_BELOW}{_WRAP}\r\x1b[{len(rows)}A")

    def _erase(self) -> None:
        if self._drawn:
            self._drawn = []
            self._on.write(f"\r{_CLEAR_BELOW}")

    def redraw(self) -> None:
        """Erase the rows now, so that something can be printed in their place, and draw them again soon."""
        self._erase()
        self.refresh()

    def _suspend(self) -> None:
        self._erase()
        os.kill(os.getpid(), signal.SIGSTOP)
