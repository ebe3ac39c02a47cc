"""Showing a sandbox the person's toolchains. Finding them is slow, so the agents in one folder share a search."""

import os

from fleetd.workspace.paths import lookups
from fleetd.workspace.paths.names import within
from fleetd.workspace.process.programs import PYTHON
from fleetd.workspace.sandbox.command import Command
from fleetd.workspace.sandbox.mounts import Mounts, follow
from fleetd.workspace.sandbox.scratch import FLEETCTL_NEEDS
from fleetd.workspace.sandbox.toolchains import installation, toolchain_paths

_Found = list[tuple[str, dict[str, str]]]
"""Each real path, with the links on the way to it."""


def mount_toolchains(mounts: Mounts, command: Command, private: list[str], hidden: list[str]) -> None:
    """Nothing is shown that holds one of the `private` folders, or that lies in a `hidden` one."""
    ws = command.workspace
    key = dict(command.env), ws.hidden, ws.copies, os.path.expanduser("~")
    for real, links in _last_search(ws.root).get(lambda: _search(command), key):
        if not any(within(folder, real) for folder in private) and not any(within(real, other) for other in hidden):
            for link, target in links.items():
                mounts.link(link, target)
            if not mounts.shows(real):
                mounts.bind(real, writable=False)


_last_search = lookups.RememberedByKey[_Found]()


def _search(command: Command) -> _Found:
    wanted = {*toolchain_paths(command), *FLEETCTL_NEEDS, *installation(os.path.dirname(PYTHON))}
    return sorted(map(follow, filter(lookups.exists, wanted)), key=lambda each: each[0])
