"""The entry point: find the command, run it, and turn what went wrong into a message and an exit status."""

import io
import os
import sys

from fleetctl.commands import ALIASES, COMMANDS, GROUPS, SYNONYMS, load
from fleetctl.exits import CommandError, Exit, UsageError, message_of, status_of_error
from fleetctl.term import screen
from fleetctl.term.parsing import Parser, suggestion
from fleetd.protocol import VERSION
from fleetd.protocol.errors import FleetError

_INTRO = "Run trees of Claude agents, within exact limits.\n\nusage: fleetctl COMMAND [options]"
_OUTRO = """\
Examples:
  fleetctl login
  fleetctl spawn "Make the failing tests pass"
  fleetctl spawn --max-usd 2 --read-only "Review this package"
  fleetctl spawn --each files.txt "Review {}" > reviews.jsonl

Every command has --help and --json. A name or a unique prefix works as an ID.
Exit status: 0 done, 1 failed, 2 usage, 3 no daemon, 4 stopped by a limit,
5 cancelled, 124 timed out, 130 Ctrl-C."""


def main() -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A terminal has the locale's encoding. What is piped is data, and is UTF-8 even under cron.
            stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors="backslashreplace")
    try:
        return _run(sys.argv[1:])
    except BrokenPipeError:
        # Python flushes both streams again as it exits, and would complain.
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, 1)
        os.dup2(nowhere, 2)
        return Exit.BROKEN_PIPE


def _run(words: list[str]) -> Exit:
    try:
        return _dispatch(words)
    except KeyboardInterrupt:
        screen.err("")
        return Exit.INTERRUPTED
    except BrokenPipeError:
        raise
    except (CommandError, FleetError, OSError) as error:
        screen.complain(_about_a_limit_flag(error) or message_of(error))
        return status_of_error(error)


def _about_a_limit_flag(error: Exception) -> str | None:
    if not (isinstance(error, FleetError) and error.data.get("param", "").startswith("limits.")):
        return None
    from fleetctl.session.tree_flags import LIMIT_FLAGS

    return f"{LIMIT_FLAGS[error.data['param'].removeprefix('limits.')][0]} {error.data['problem']}"


def _dispatch(words: list[str]) -> Exit:
    if words[:1] == ["--json"] and len(words) > 1:
        words = [words[1], "--json", *words[2:]]
    elif words[:1] == ["help"]:
        words = [*words[1:2], "--help"]
    if not words or words[0] in ("-h", "--help"):
        (screen.out if words else screen.err)(_overview())
        return Exit.DONE if words else Exit.USAGE
    if words[0] in ("-V", "--version"):
        screen.out(f"fleetctl {VERSION}")
        return Exit.DONE
    name = ALIASES.get(words[0], words[0])
    if name not in COMMANDS:
        raise UsageError(f"{_no_command(words)} See `fleetctl --help`.")
    parser = Parser(f"fleetctl {name}")
    return load(name, parser).run(parser.read(words[1:])) or Exit.DONE


def _no_command(words: list[str]) -> str:
    first = words[0]
    if " " in first.strip():
        return 'a command comes first. To give agents a task, run `fleetctl spawn "YOUR TASK"`.'
    if first.startswith("-"):
        command = next((word for word in words if word in COMMANDS), "COMMAND")
        return f"options go after the command, as in `fleetctl {command} {first}`."
    return f"there is no command {first!r}.{suggestion(SYNONYMS.get(first, first), COMMANDS)}"


def _overview() -> str:
    groups = [
        "\n".join(
            [screen.STDOUT.bold(f"{title}:"), *(f"  {name:<13}{summary}" for name, (_, summary) in group.items())]
        )
        for title, group in GROUPS.items()
    ]
    return "\n\n".join([_INTRO, *groups, _OUTRO])
