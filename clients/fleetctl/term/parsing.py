"""Reading a command's arguments."""

import argparse
import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from fleetctl.exits import Exit, UsageError
from fleetctl.term import screen
from fleetd.protocol.figures import parse_bytes, parse_duration

Args = argparse.Namespace


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, **options: Any) -> None:
        super().__init__(prog, allow_abbrev=False, formatter_class=_formatter, **options)
        self.completed: list[argparse.Action] = []  # the arguments that a shell can complete

    def add_id(self, help: str = "the agent's id, its name, or a prefix of its id", *, optional: bool = False) -> None:
        self.completed.append(
            self.add_argument("id", metavar="ID", type=_id, nargs="?" if optional else None, help=help)
        )

    def add_file(self, *flags: str, help: str) -> None:
        self.completed.append(self.add_argument(*flags, metavar="FILE", help=help))

    def add_files(self, help: str) -> None:
        self.completed.append(self.add_argument("-f", "--file", action="append", default=[], metavar="FILE", help=help))

    def add_switch(self, *flags: str, help: str) -> None:
        self.add_argument(*flags, action="store_true", help=help)

    def add_key(self) -> None:
        self.add_argument("--key", help="a repeat with the same key does nothing twice")

    def read(self, words: list[str]) -> Args:
        """Options may come before, between or after the other arguments."""
        args, extra = self.parse_known_args(words)
        if extra and "--" not in words:
            args, extra = self.parse_known_intermixed_args(words)
        if flags := [word for word in extra if word.startswith("-")]:
            flag = flags[0].partition("=")[0]
            self.error(f"there is no option {flag}.{suggestion(flag, self._flags())}")
        if extra:
            self.error(f"{extra[0]!r} is one argument too many. Put quotes around text with spaces.")
        return args

    def _flags(self) -> list[str]:
        """argparse has no public list of its options, so they are read from the help."""
        return list(dict.fromkeys(re.findall(r"(?:^  |, )(--?[a-zA-Z][\w-]*)", self.format_help(), re.MULTILINE)))

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\nSee `{self.prog} --help`.")


class Subcommand:
    """One command of fleetctl. The docstring of a subclass is its description in `--help`."""

    examples: str

    def declare(self, parser: Parser) -> None:
        """Add the command's arguments, if it has any."""

    def run(self, args: Args) -> Exit | None:
        """Returns the exit status, or None for success."""
        raise NotImplementedError


class AgentSubcommand(Subcommand):
    """A command whose only argument is an agent."""

    def declare(self, parser: Parser) -> None:
        parser.add_id()


def _id(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("it is empty. `fleetctl agents --all` lists the ids")
    return text.strip()


def _formatter(prog: str) -> argparse.HelpFormatter:
    # Left to find the width itself, argparse imports shutil, and with it three compression libraries.
    return argparse.RawDescriptionHelpFormatter(
        prog, max_help_position=26, width=min(screen.STDOUT.width or 80, 100) - 1
    )


def suggestion(word: str, known: Iterable[str]) -> str:
    from difflib import get_close_matches

    close = [name for name in known if name.startswith(word)] or get_close_matches(word, list(known), 1, 0.7)
    return f" Did you mean {' or '.join(close[:3])}?" if close else ""


def duration(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def memory(text: str) -> int:
    try:
        size = parse_bytes(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if size < 1 << 20:
        raise argparse.ArgumentTypeError(f"{text!r} is less than 1M, in which nothing runs: write a unit, as in 4G")
    return size


def count(least: int) -> Callable[[str], int]:
    """A whole number, also as `600,000`, `600k` or `1.5m`."""

    def parse(text: str) -> int:
        scale = {"k": 10**3, "m": 10**6}.get(text[-1:].lower(), 1)
        number = round(_number(text[:-1] if scale > 1 else text) * scale, 6)
        if not (number >= least and number.is_integer()):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
        return int(number)

    return parse


def usd(text: str) -> float:
    if not (amount := _number(text.removeprefix("$"))) > 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not an amount of dollars above 0, such as 5 or 0.50")
    return amount


def _number(text: str) -> float:
    """NaN if it is not a number. A comma must separate thousands, because `1,50` must never be read as 150."""
    if "," in text and not re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?", text):
        return math.nan
    try:
        number = float(text.replace(",", ""))
    except ValueError:
        return math.nan
    return number if math.isfinite(number) else math.nan
