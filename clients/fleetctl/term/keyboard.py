"""Reading an answer from the person at the terminal."""

import asyncio
import os
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

from fleetctl.term import screen
from fleetctl.term.layout import wrap

# Long enough for a person who was typing something else to see the question and stop.
_SETTLE_SECONDS = 0.4


class Keyboard:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    @classmethod
    @contextmanager
    def if_present(cls) -> Iterator[Self | None]:
        """The terminal that stderr shows on, if a person can answer there. Stdin may be a pipe."""
        descriptor = _open() if screen.STDERR.is_terminal and screen.STDERR.in_foreground else None
        try:
            yield None if descriptor is None else cls(descriptor)
        finally:
            if descriptor is not None:
                os.close(descriptor)

    async def discard_typing(self) -> None:
        """Keys that were typed before a question could be read must not answer it."""
        await asyncio.sleep(_SETTLE_SECONDS)
        with suppress(termios.error):
            termios.tcflush(self._descriptor, termios.TCIFLUSH)

    async def ask(self, question: str) -> str | None:
        """One line, or None for Ctrl-D."""
        loop, typed = asyncio.get_running_loop(), b""
        readable = asyncio.Event()
        rows = [row for line in question.splitlines() for row in wrap(line, max((screen.STDERR.width or 80) - 1, 8))]
        screen.err(screen.STDERR.bold("\n".join(rows)), end=" ")
        loop.add_reader(self._descriptor, readable.set)
        try:
            while not typed.endswith((b"\n", b"\r")):
                await readable.wait()
                readable.clear()
                with suppress(BlockingIOError):
                    if not (more := os.read(self._descriptor, 4096)):
                        return None
                    typed += more
        except OSError:
            return None
        finally:
            loop.remove_reader(self._descriptor)
            if not typed.endswith(b"\n"):
                screen.err("")
        return typed.decode(errors="replace").strip()


def _open() -> int | None:
    try:
        return os.open(os.ttyname(2), os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK)
    except OSError:
        return os.dup(0) if os.isatty(0) else None
