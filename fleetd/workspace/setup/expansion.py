"""Turning `/NAME ARGS` into a prompt. It takes one pass, so no argument or output is ever read as a directive."""

import re
import shlex
from collections.abc import Awaitable, Callable

from fleetd.workspace.setup.found import Prompt, Setup

MOST_COMMANDS = 20
_TYPED = re.compile(r"/(\S+)\s*(.*)", re.DOTALL)
_ARGUMENT = re.compile(r"(?<!\\)\$(?:ARGUMENTS\[(\d{1,3})\]|ARGUMENTS\b|(\d{1,3})(?![.,]?\d))")
_COMMAND = re.compile(r"(?<![^\s(:])!`([^`\n]+)`")


def typed(setup: Setup, text: str) -> tuple[Prompt, str] | None:
    """The saved command or skill that a message starts with, and what follows its name."""
    found = _TYPED.fullmatch(text.rstrip())
    return (prompt, found[2]) if found and (prompt := setup.typed().get(found[1])) else None


async def expanded(body: str, arguments: str, run: Callable[[str], Awaitable[str]]) -> str:
    """`run` gives the output of a shell command. Arguments that the body does not use are added at its end."""
    words, is_used = _words(arguments), False

    def argument(match: re.Match[str]) -> str:
        nonlocal is_used
        index = match[1] or match[2]
        if index is not None and int(index) >= len(words):
            return match[0]
        is_used = True
        return arguments if index is None else words[int(index)]

    parts = []
    for number, part in enumerate(_COMMAND.split(body, MOST_COMMANDS)):
        filled = _ARGUMENT.sub(argument, part)
        parts.append(await run(_script(part, arguments, words)) if number % 2 else filled)
    return "".join(parts) + (f"\n\nARGUMENTS: {arguments}" if arguments and not is_used else "")


def without_commands(body: str, arguments: str) -> str:
    """The text in which `@file` is looked for. A file may be named by an argument, but never by a command's output."""
    words = _words(arguments)

    def argument(match: re.Match[str]) -> str:
        index = match[1] or match[2]
        return arguments if index is None else "".join(words[int(index) : int(index) + 1])

    return _ARGUMENT.sub(argument, _COMMAND.sub("", body))


def _script(command: str, arguments: str, words: list[str]) -> str:
    """The arguments reach the shell as its own variables, so it never runs them."""
    command = re.sub(r"\$ARGUMENTS\[(\d+)\]", r"${\1}", command)
    return shlex.join(["env", f"ARGUMENTS={arguments}", "bash", "-c", command, *(words or [""])])


def _words(arguments: str) -> list[str]:
    try:
        return shlex.split(arguments)
    except ValueError:  # An apostrophe is not a quote.
        return arguments.split()
