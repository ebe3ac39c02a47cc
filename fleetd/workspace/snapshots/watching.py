"""Knowing which folders have changed since the last scan, so that a scan costs what changed and not what exists.

The daemon holds one queue of kernel notifications. Its helper processes share it, and add a watch to each folder that
they scan. A folder that cannot be watched is scanned every time, which is slower and just as right.
"""

import os
import re
from contextlib import suppress
from functools import cache

from msgspec import Struct

from fleetd.workspace.paths import inotify

# Another machine can change the files of these without this kernel hearing of it.
_REMOTE = re.compile(r"nfs|cifs|smb|fuse|9p|virtiofs|ceph|afs|lustre|gpfs|vboxsf|prl_fs|drvfs")


class Watches(Struct):
    """What one scan is told, and the watches that it adds. `changed` is None if any folder may have changed."""

    queue: int | None = None
    room: int = 0
    changed: set[str] | None = None
    added: dict[str, int | None] = {}

    def may_have_changed(self, folder: str) -> bool:
        return self.changed is None or folder in self.changed

    def add(self, folder: str) -> None:
        self.added[folder] = None
        with suppress(OSError):
            if self.queue is not None and len(self.added) <= self.room and not _is_remote(os.stat(folder).st_dev):
                self.added[folder] = inotify.add_watch(self.queue, folder, inotify.ANYTHING_CHANGED)


class _Watched(Struct):
    folders: dict[str, int | None] = {}
    watches: set[int] = set()
    heard: set[int] = set()
    is_complete: bool = False  # The last scan finished, and no notification has been lost since.


class FolderWatcher:
    """Keeps the watches between scans, in the daemon. A key names one tree's turn in one workspace."""

    def __init__(self) -> None:
        self.queue = inotify.open_queue()
        self._watched: dict[tuple[str, str], _Watched] = {}

    def covers(self, key: tuple[str, str], folder: str) -> bool:
        return key in self._watched and self._watched[key].folders.get(folder) is not None

    def begin_scan(self, key: tuple[str, str]) -> Watches:
        """The folders to scan: those that changed, and those above them. Call `end_scan` if the scan succeeds."""
        self._listen()
        watched = self._watched.setdefault(key, _Watched())
        heard, watched.heard = watched.heard, set()
        was_complete, watched.is_complete = watched.is_complete, False
        room = _most_watches() - sum(len(other.watches) for other in self._watched.values() if other is not watched)
        if not was_complete or inotify.OVERFLOWED in heard:
            return Watches(self.queue, room)
        changed = set()
        for folder in [folder for folder, watch in watched.folders.items() if watch is None or watch in heard]:
            del watched.folders[folder]
            while folder not in changed:
                changed.add(folder)
                folder = os.path.dirname(folder)
        return Watches(self.queue, room - len(watched.folders), changed)

    def end_scan(self, key: tuple[str, str], added: dict[str, int | None]) -> None:
        watched = self._watched[key]
        watched.folders.update(added)
        watched.watches.update(watch for watch in added.values() if watch is not None)
        watched.is_complete = True

    def forget(self, key: tuple[str, str]) -> None:
        """If another scan has just been given one of these watches, it hears of the removal and scans again."""
        watched = self._watched.pop(key, None)
        if watched is not None and self.queue is not None:
            for watch in watched.watches.difference(*(other.watches for other in self._watched.values())):
                inotify.remove_watch(self.queue, watch)

    def _listen(self) -> None:
        if self.queue is not None and (heard := {watch for watch, _ in inotify.read_events(self.queue)}):
            for watched in self._watched.values():
                watched.heard |= heard


@cache
def _most_watches() -> int:
    """A quarter of what the user may have, because their editor needs watches too."""
    with suppress(OSError, ValueError), open("/proc/sys/fs/inotify/max_user_watches") as setting:
        return int(setting.read()) // 4
    return 0


@cache
def _is_remote(device: int) -> bool:
    number = f"{os.major(device)}:{os.minor(device)}"
    with open("/proc/self/mountinfo", errors="replace") as mounts:
        return any(line.split()[2] == number and _REMOTE.match(line.partition(" - ")[2]) for line in mounts)
