"""How much disk space the state folder takes."""

import os
import stat
import time
from collections import Counter
from contextlib import suppress

from fleetd.protocol.results import Storage

SECONDS = 1.0
"""A worktree can hold a million files, so counting stops after this long."""

_PARTS = {"journal.db": "journal", "daemon.log": "logs"}
_FOLDERS = ("snapshots", "worktrees", "merges", "caches", "scratch", "attachments")


def measure(state: str) -> Storage:
    """A file that also has a hard link outside the folder takes no space of its own, and is left out. This blocks."""
    pending: dict[str, list[str]] = {}
    for name in os.listdir(state):
        part = (
            name if name in _FOLDERS else next((_PARTS[start] for start in _PARTS if name.startswith(start)), "other")
        )
        pending.setdefault(part, []).append(os.path.join(state, name))
    sizes, links_seen = Counter[str](), Counter[int]()
    device, deadline = os.stat(state).st_dev, time.monotonic() + SECONDS
    while pending:
        for part, paths in list(pending.items()):  # The parts take turns, so that a large one does not hide the others.
            with suppress(OSError):
                status = os.lstat(path := paths.pop())
                if stat.S_ISDIR(status.st_mode) and status.st_dev == device:
                    sizes[part] += status.st_blocks * 512
                    paths += (os.path.join(path, name) for name in os.listdir(path))
                elif status.st_dev == device:
                    links_seen[status.st_ino] += 1
                    sizes[part] += status.st_blocks * 512 * (links_seen[status.st_ino] == status.st_nlink)
            if not paths:
                del pending[part]
        if time.monotonic() > deadline:
            break
    return Storage(sizes.total(), dict(sizes.most_common()), list(pending))
