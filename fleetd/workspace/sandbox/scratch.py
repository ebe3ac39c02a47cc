"""An agent's scratch folder: its /tmp and home, and what it may only read (`fleetctl`, settings, scripts, outputs)."""

import importlib.util
import marshal
import os
import shlex
import stat
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from fleetd.workspace.paths import lookups
from fleetd.workspace.process.programs import PYTHON
from fleetd.workspace.process.protected_paths import restore_protected_paths
from fleetd.workspace.sandbox.command import Command
from fleetd.workspace.sandbox.scratch_space import WRITABLE
from fleetd.workspace.sandbox.tool_settings import clean_settings

KEPT_OUTPUTS = 8
STOPPED = "stopped"
"""After the daemon died during a command, this file's mtime says when the command's last process was gone."""
INIT = "init"
"""A link to Python in the shared folder, so that `pkill -f python` does not find the command server."""
_WATCHED = "watched-"

_SPECS = [importlib.util.find_spec(name) for name in ("fleetd", "fleetctl", "fleetd_client")]
_PACKAGES = [folder for spec in _SPECS if spec for folder in spec.submodule_search_locations or ()]
_SITES = [folder for folder in sys.path if os.path.basename(folder) in ("site-packages", "dist-packages")]
FLEETCTL_NEEDS = (*_PACKAGES, *_SITES, PYTHON, os.path.dirname(os.__file__))

_SEARCHED = list(dict.fromkeys((*map(os.path.dirname, _PACKAGES), *_SITES)))
_MAIN = (
    f"import sys; sys.path += {_SEARCHED!a}; sys.argv[0] = 'fleetctl'; from fleetctl.main import main; sys.exit(main())"
)
_FLEETCTL = f'#!/bin/sh\nexec {shlex.quote(PYTHON)} -I -S -c {shlex.quote(_MAIN)} "$@"\n'

_writing = threading.Lock()


def shared_folder(command: Command) -> str:
    return os.path.join(command.scratch, "shared")


def prepare_scratch(command: Command) -> None:
    shared = shared_folder(command)
    os.makedirs(command.scratch, mode=0o700, exist_ok=True)
    own = [os.path.join(command.scratch, name) for name in WRITABLE]
    for folder in (*own, f"{shared}/bin", f"{shared}/output"):
        os.makedirs(folder, mode=0o700, exist_ok=True)
        lookups.depend_on(folder)
        if stat.S_IMODE(os.stat(folder).st_mode) != 0o700:
            os.chmod(folder, 0o700)
    with _writing:
        _write(f"{shared}/bin/fleetctl", os.fsencode(_FLEETCTL), 0o700)
        if command.sandboxed:
            for name, text in clean_settings(command).items():
                _write(f"{shared}/{name}", text.encode(), 0o600)
            _write(f"{shared}/socket", b"", 0o600)  # The mount point of the agent's socket.
            if not os.path.islink(init := f"{shared}/{INIT}") or os.readlink(init) != PYTHON:
                Path(init).unlink(missing_ok=True)
                os.symlink(PYTHON, init)


def write_shared(command: Command, name: str, text: str) -> None:
    with _writing:
        _write(f"{shared_folder(command)}/{name}", os.fsencode(text), 0o600)


def write_script(command: Command, script: bytes) -> str:
    """Returns its name in the shared folder. A file, unlike an argument, has no size limit and is not in `ps`."""
    descriptor, path = tempfile.mkstemp(prefix="command-", dir=shared_folder(command))
    with open(descriptor, "wb") as file:
        file.write(script)
    return os.path.basename(path)


def new_watched(scratch: str) -> bytes:
    """A file for `restore_protected_paths`, so that whoever outlives a sandbox can check those paths."""
    descriptor, path = tempfile.mkstemp(prefix=_WATCHED, dir=scratch)
    os.close(descriptor)
    return os.fsencode(path)


def note_watched(file: bytes, watched: dict[bytes, bytes]) -> None:
    with open(file, "r+b") as opened:  # It is not emptied first, because the daemon may die at any moment.
        marshal.dump(watched, opened)


def restore_after_crash(scratch: str) -> None:
    """For commands whose subreaper died along with the daemon."""
    for file in Path(scratch).glob(f"{_WATCHED}*"):
        restore_protected_paths(bytes(file))


def new_output(command: Command) -> str:
    """Reserve a file for a long output, and drop the oldest ones. Returns its path within the shared folder."""
    folder = os.path.join(shared_folder(command), "output")
    with _writing:
        numbers = sorted(int(name) for name in os.listdir(folder) if name.isdecimal())
        for number in numbers[: -(KEPT_OUTPUTS - 1)]:
            os.unlink(f"{folder}/{number}")
        name = str(max(numbers, default=0) + 1)
        _write(f"{folder}/{name}", b"", 0o600)
    return f"output/{name}"


def _write(path: str, content: bytes, mode: int) -> None:
    with suppress(FileNotFoundError), open(path, "rb") as old:
        if old.read() == content:
            return
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        file.write(content)
