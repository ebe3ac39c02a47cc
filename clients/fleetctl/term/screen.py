"""The two output streams: their colour, their width, and writing to them. Callers sanitise first, then style."""

import os
import sys
from argparse import Namespace
from functools import cached_property

from fleetctl.term import sanitise


class Screen:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    @cached_property
    def is_terminal(self) -> bool:
        return os.isatty(self._descriptor)

    @cached_property
    def can_redraw(self) -> bool:
        return self.is_terminal and os.environ.get("TERM") != "dumb"

    @cached_property
    def has_colour(self) -> bool:
        return self.can_redraw and not os.environ.get("NO_COLOR")

    @property
    def size(self) -> os.terminal_size | None:
        """None for a pipe or a file, where nothing is cut to fit."""
        try:
            columns, lines = os.get_terminal_size(self._descriptor)
        except OSError:
            return None
        return os.terminal_size((columns or 80, lines or 24))

    @property
    def width(self) -> int | None:
        return size.columns if (size := self.size) else None

    @property
    def in_foreground(self) -> bool:
        """False for a background job, which must neither read the terminal nor draw over the shell's prompt."""
        try:
            return os.tcgetpgrp(self._descriptor) == os.getpgrp()
        except OSError:
            return os.isatty(0)

    def write(self, text: str) -> None:
        (out if self._descriptor == 1 else err)(text, end="")

    def write_rows(self, rows: list[str]) -> None:
        self.write("".join(f"{row}\n" for row in rows))

    def paint(self, colour: str, text: str) -> str:
        return f"\x1b[{colour}m{text}\x1b[0m" if self.has_colour and colour and text else text

    def bold(self, text: str) -> str:
        return self.paint(BOLD, text)

    def dim(self, text: str) -> str:
        return self.paint(DIM, text)


PLAIN, BOLD, DIM, RED, GREEN, YELLOW, CYAN = "", "1", "2", "31", "32", "33", "36"
STDOUT, STDERR = Screen(1), Screen(2)


def out(text: str, end: str = "\n") -> None:
    try:
        print(text, end=end, flush=True)
    except OSError as error:
        # Python would try the same bytes again as it exits, and change the exit status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        error.filename = "stdout"
        raise


def err(text: str, end: str = "\n") -> None:
    if sys.stderr is not None:
        print(text, end=end, file=sys.stderr, flush=True)


def out_json(value: object) -> None:
    out(sanitise.as_json(value, indent=2 if STDOUT.is_terminal else None))


def out_result(args: Namespace, value: object, text: str) -> None:
    """Print the value as JSON if `--json` was given, and otherwise print the text."""
    if args.json:
        out_json(value)
    else:
        out(text)


def complain(message: str) -> None:
    explain("fleetctl:", RED, f" {sanitise.prose(message)}")


def explain(label: str, colour: str, rest: str) -> None:
    """Say what went wrong, in a coloured label and the sanitised text that follows it. A pipe gets whole lines."""
    text = label + rest
    if width := STDERR.width:
        from fleetctl.term.error_text import wrapped  # Importing wcwidth would slow a quick command down.

        text = wrapped(text, width)
    err(text.replace(label, STDERR.paint(colour, label), 1))
