"""Whether stdin carries input.

A slow command earlier in the pipeline must be waited for. A pipe that was only inherited, from an editor, ssh or a CI
runner, may stay open and silent for ever, and waiting for it would hang an unattended run. Nothing about the pipe
itself tells the two apart, so after a short silence this module looks in /proc for the process that writes to it.
"""

import os
import select
import stat
import sys
from contextlib import suppress
from pathlib import Path

from fleetctl.term import screen

_SECONDS = 1.5


def has_input() -> bool:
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


def _ready(seconds: float = _SECONDS) -> bool:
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
