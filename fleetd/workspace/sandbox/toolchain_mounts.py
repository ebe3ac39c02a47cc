"""Showing a sandbox the person's toolchains. Finding them is slow, so one search serves a run of quick commands."""

import os
import time
from contextlib import suppress
from functools import lru_cache

from msgspec import Struct

from fleetd.workspace.paths.names import within
from fleetd.workspace.process.programs import PYTHON
from fleetd.workspace.sandbox.command import Command
from fleetd.workspace.sandbox.mounts import Mounts, follow
from fleetd.workspace.sandbox.scratch import FLEETCTL_NEEDS
from fleetd.workspace.sandbox.toolchains import installation, toolchain_paths

_FRESH_SECONDS = 2.0


class _Search(Struct):
    found: list[tuple[str, dict[str, str]]] = []  # each real path, with the links on the way to it
    state: object = None
    until: float = 0.0


def mount_toolchains(mounts: Mounts, command: Command, private: list[str], hidden: list[str]) -> None:
    """Nothing is shown that holds one of the `private` folders, or that lies in a `hidden` one."""
    search = _last_search(command.scratch)
    if time.monotonic() > search.until or search.state != _state(command, search):
        wanted = {*toolchain_paths(command), *FLEETCTL_NEEDS, *installation(os.path.dirname(PYTHON))}
        search.found = sorted(map(follow, filter(os.path.exists, wanted)), key=lambda each: each[0])
        search.state, search.until = _state(command, search), time.monotonic() + _FRESH_SECONDS
    for real, links in search.found:
        if not any(within(folder, real) for folder in private) and not any(within(real, other) for other in hidden):
            for link, target in links.items():
                mounts.link(link, target)
            if not mounts.shows(real):
                mounts.bind(real, writable=False)


@lru_cache(maxsize=256)
def _last_search(_scratch: str) -> _Search:
    return _Search()


def _state(command: Command, search: _Search) -> object:
    """It changes when a path that was found is replaced, a program is installed, or a virtualenv is made."""
    root = command.workspace.root
    folders = (*command.env.get("PATH", "").split(":"), f"{root}/.venv/bin", f"{root}/venv/bin")
    return root, dict(command.env), list(map(_version, (*folders, *(real for real, _ in search.found))))


def _version(path: str) -> tuple[int, int, int] | None:
    with suppress(OSError):
        status = os.stat(path)
        return status.st_dev, status.st_ino, status.st_ctime_ns
    return None
