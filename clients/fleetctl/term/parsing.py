"""Reading a command's arguments."""

import argparse
import math
import re
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any, NoReturn, Protocol, cast

from fleetctl.exits import Exit, Failure
from fleetctl.term import screen
from fleetd.protocol.durations import parse_duration

Args = argparse.Namespace


class Command(Protocol):
    EXAMPLES: str

    def declare(self, parser: "Parser") -> None: ...
    def run(self, args: Args) -> Exit: ...


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, **options: Any) -> None:
        super().__init__(prog, allow_abbrev=False, formatter_class=_formatter, **options)

    def add_id(self, help: str = "the agent's id, its name, or a prefix of its id", *, optional: bool = False) -> None:
        self.add_argument("id", metavar="ID", type=_id, nargs="?" if optional else None, help=help)

    def add_key(self) -> None:
        self.add_argument("--key", help="a repeat with the same key does nothing twice")

    def read(self, words: list[str]) -> Args:
        """Options may come before, between or after the other arguments."""
        args, extra = self.parse_known_args(words)
        if extra and "--" not in words:
            args, extra = self.parse_known_intermixed_args(words)
        if flags := [word for word in extra if word.startswith("-")]:
            flag = flags[0].partition("=")[0]
            self.error(f"there is no option {flag}.{suggestion(flag, self._option_string_actions)}")
        if extra:
            self.error(f"{extra[0]!r} is one argument too many. Put quotes around text with spaces.")
        return args

    def error(self, message: str) -> NoReturn:
        raise Failure(f"{message}\nSee `{self.prog} --help`.", Exit.USAGE)


def _id(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("it is empty. `fleetctl agents --all` lists the ids")
    return text.strip()


def _formatter(prog: str) -> argparse.HelpFormatter:
    # Left to find the width itself, argparse imports shutil, and with it three compression libraries.
    return argparse.RawDescriptionHelpFormatter(
        prog, max_help_position=26, width=min(screen.STDOUT.width or 80, 100) - 1
    )


def load(name: str, parser: Parser) -> Command:
    """Import a command, and let it declare its arguments."""
    module = import_module(f"fleetctl.commands.{name}")
    command = cast(Command, module)
    parser.description = module.__doc__
    parser.epilog = "examples:\n" + "\n".join(f"  {line}" for line in command.EXAMPLES.splitlines())
    command.declare(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return command


def suggestion(word: str, known: Iterable[str]) -> str:
    from difflib import get_close_matches

    close = [name for name in known if name.startswith(word)] or get_close_matches(word, list(known), 1, 0.7)
    return f" Did you mean {' or '.join(close[:3])}?" if close else ""


def duration(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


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
    """NaN if it is none. A comma must set off thousands: `1,50` read as 150 would be a hundred times the limit."""
    if "," in text and not re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?", text):
        return math.nan
    try:
        number = float(text.replace(",", ""))
    except ValueError:
        return math.nan
    return number if math.isfinite(number) else math.nan
