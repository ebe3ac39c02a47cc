"""Prompts, lists and schemas, from files and from stdin."""

import json
import os
import select
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fleetctl.exits import UsageError
from fleetctl.term import screen
from fleetd.protocol import sizes
from fleetd_client.wire import Json

STDIN = "-"
_MOST_BYTES = 4 * sizes.PROMPT_CHARS
_SILENCE_SECONDS = 1.5


def read_text(path: str, errors: str = "strict") -> str:
    """UTF-8, with or without a BOM, and with any line ends."""
    name = "stdin" if path == STDIN else path
    try:
        with open(0 if path == STDIN else path, encoding="utf-8-sig", errors=errors, closefd=path != STDIN) as file:
            text = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{name} is not UTF-8 text: save it with the UTF-8 encoding") from None
    if "\0" in text:
        raise UsageError(f"{name} is binary or UTF-16, not UTF-8 text: save it with the UTF-8 encoding")
    if len(text) > _MOST_BYTES:
        raise UsageError(f"{name} has more than {_MOST_BYTES:,} characters: name it in the prompt instead")
    return text


def prompt(given: str | None, files: Sequence[str], *, use_stdin: bool) -> str:
    """Join the argument, the files and whatever is piped in, in that order. `-` stands for stdin."""
    parts = [read_text(STDIN) if given == STDIN else given]
    for file in files:
        parts.append(content := read_text(file))
        if file != STDIN and not content.strip():
            raise UsageError(f"{file} is empty: write the task in it")
    if use_stdin and STDIN not in (given, *files) and _has_piped_input():
        # Logs and diffs hold stray bytes, which are no reason to refuse them.
        parts.append(read_text(STDIN, errors="replace"))
    text = "\n\n".join(part.strip("\n").rstrip() for part in parts if part and not part.isspace())
    if not text:
        raise UsageError("there is no prompt: give one in quotes, with --file FILE, or on stdin")
    if len(text) > sizes.PROMPT_CHARS:
        raise UsageError(
            f"the prompt has {len(text):,} characters, and the most is {sizes.PROMPT_CHARS:,}: "
            "put the text in the workspace, and name the file"
        )
    return text


def lines(path: str) -> list[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    numbered = [(number, line.strip()) for number, line in enumerate(read_text(path).split("\n"), 1)]
    return [(number, line) for number, line in numbered if line]


def schema(given: str) -> Json:
    """Read a JSON Schema. `given` is either the path of a file or the JSON itself."""
    inline = given.lstrip().startswith("{")
    name = "--schema" if inline else given
    try:
        value = json.loads(given if inline else read_text(given))
    except ValueError as error:
        raise UsageError(f"{name} is not valid JSON: {error}") from None
    except RecursionError:
        raise UsageError(f"{name} is nested more than {sizes.NESTING} levels deep") from None
    if not isinstance(value, dict):
        raise UsageError(f'{name} must be a JSON Schema, which is an object such as {{"type": "string"}}')
    return value


def is_saved_file(path: str) -> bool:
    """False for stdin and for `<(command)`, whose names say nothing about what they hold."""
    return path != STDIN and stat.S_ISREG(os.stat(path).st_mode)


def _has_piped_input() -> bool:
    """Whether stdin carries input.

    A slow command earlier in the pipeline must be waited for. A pipe that was only inherited, from an editor, ssh or a
    CI runner, may stay open and silent for ever, and waiting for it would hang an unattended run. Nothing about the
    pipe itself tells the two apart, so after a short silence this looks in /proc for the process that writes to it.
    """
    if sys.stdin is None:
        return False
    mode = os.fstat(0).st_mode
    if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
        return stat.S_ISREG(mode)
    if _ready():
        return True
    if _fed_by_pipeline():
        screen.err(screen.STDERR.dim("waiting for the piped input (--no-stdin goes on without it)"))
        return True
    if _ready(0):
        return True
    screen.err(screen.STDERR.dim("nothing came on stdin, so it is left out (`--file -` waits for it)"))
    return False


def _ready(seconds: float = _SILENCE_SECONDS) -> bool:
    return bool(select.select([0], [], [], seconds)[0])


def _fed_by_pipeline() -> bool:
    """Whether another child of the shell that started this command writes to its stdin."""
    with suppress(OSError):
        pipe, shell = os.readlink("/proc/self/fd/0"), _shell()
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if os.readlink(process / "fd/1") == pipe and shell in (_parent(process), _parent(_parent(process))):
                    return True
    return False


def _shell() -> Path:
    """The parent, past wrappers such as `timeout` and `uv run`, whose arguments end with this command's."""
    ending = b"".join(b"\0" + os.fsencode(word) for word in sys.argv[1:]) + b"\0"
    process = _parent(Path("/proc/self"))
    while (process / "cmdline").read_bytes().endswith(ending):
        process = _parent(process)
    return process


def _parent(process: Path) -> Path:
    return Path("/proc", (process / "stat").read_bytes().rpartition(b")")[2].split()[1].decode())
