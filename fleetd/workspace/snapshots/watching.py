"""Knowing which names have changed since the last scan, so that a scan costs what changed and not what exists.

The daemon holds one queue of kernel notifications. Its helper processes share it, and add a watch to each folder that
they scan. A folder that cannot be watched is scanned every time, which is slower and just as right.
"""

import os
from contextlib import suppress
from functools import cache

from msgspec import Struct

from fleetd.workspace.paths import inotify

_MOST_NAMES = 1_000
_WHOLE = b""  # The name in a notification about the folder itself.


class Watches(Struct):
    """What one scan is told, and the watches that it adds.

    `changed` has the names that may have changed in each folder, or None for all of a folder's names. It is None itself
    if any folder may have changed.
    """

    queue: int | None = None
    room: int = 0
    changed: dict[str, set[bytes] | None] | None = None
    added: dict[str, int | None] = {}

    def may_have_changed(self, folder: str) -> bool:
        return self.changed is None or folder in self.changed

    def names_in(self, folder: str) -> set[bytes] | None:
        return None if self.changed is None else self.changed.get(folder)

    def add(self, path: str, device: int) -> None:
        has_room = len(self.added) < self.room and not inotify.is_remote(device)
        queue = self.queue if has_room else None
        self.added[path] = None if queue is None else inotify.add_watch(queue, path, inotify.ANYTHING_CHANGED)

    def add_file(self, path: str) -> None:
        self.added[path] = None
        with suppress(OSError):
            self.add(path, os.stat(path).st_dev)


class _Watched(Struct):
    folders: dict[str, int] = {}
    unwatched: set[str] = set()
    paths: dict[int, tuple[str, ...]] = {}  # Every path at which each watch's folder has been found.
    heard: dict[int, set[bytes]] = {}
    is_complete: bool = False  # The last scan finished.


class FolderWatcher:
    """Keeps the watches between scans, in the daemon. A key names one tree's turn in one workspace."""

    def __init__(self) -> None:
        self.queue = inotify.open_queue()
        self._watched: dict[tuple[str, str], _Watched] = {}

    def covers(self, key: tuple[str, str], folder: str) -> bool:
        return key in self._watched and folder in self._watched[key].folders

    def begin_scan(self, key: tuple[str, str]) -> Watches:
        """What to scan: the names that changed, and the folders above them. Call `end_scan` if the scan succeeds."""
        self._listen()
        watched = self._watched[key] = self._watched.get(key) or _Watched()
        heard, watched.heard = watched.heard, {}
        was_complete, watched.is_complete = watched.is_complete, False
        if was_complete and not heard and not watched.unwatched:
            return Watches(self.queue, 0, {})
        room = _most_watches() - sum(len(other.paths) for other in self._watched.values() if other is not watched)
        changed: dict[str, set[bytes] | None] = dict.fromkeys(watched.unwatched)
        watched.unwatched = set()
        if not was_complete or inotify.OVERFLOWED in heard:
            watched.folders = {}
            return Watches(self.queue, room)
        for watch, names in heard.items():
            for folder in (path for path in watched.paths.get(watch, ()) if watched.folders.get(path) == watch):
                changed[folder] = None if _WHOLE in names else set(names)
                if _WHOLE in names:
                    del watched.folders[folder]
        for folder in list(changed):
            is_new = True
            while is_new and folder != "/":
                folder, _, name = folder.rpartition("/")
                is_new = (folder := folder or "/") not in changed
                if (above := changed.setdefault(folder, set())) is not None:
                    above.add(os.fsencode(name))
        return Watches(self.queue, room - len(watched.folders), changed)

    def end_scan(self, key: tuple[str, str], added: dict[str, int | None]) -> None:
        watched = self._watched[key]
        for path, watch in added.items():
            if watch is None:
                watched.folders.pop(path, None)
                watched.unwatched.add(path)
            else:
                watched.folders[path] = watch
                if path not in (paths := watched.paths.get(watch, ())):
                    watched.paths[watch] = (*paths, path)
        watched.is_complete = True

    def forget(self, key: tuple[str, str]) -> None:
        """If another scan has just been given one of these watches, it hears of the removal and scans again."""
        watched = self._watched.pop(key, None)
        if watched is not None and self.queue is not None:
            for watch in set(watched.paths).difference(*(other.paths for other in self._watched.values())):
                inotify.remove_watch(self.queue, watch)
            self._listen()  # Each removal is a notification, and they must not fill the queue.

    def _listen(self) -> None:
        heard: dict[int, set[bytes]] = {}
        for watch, name in inotify.read_events(self.queue) if self.queue is not None else ():
            heard.setdefault(watch, set()).add(name)
        for watched in self._watched.values() if heard else ():
            # The watches of a scan that is under way are not known yet.
            for watch in heard.keys() & watched.paths.keys() if watched.is_complete else heard:
                (names := watched.heard.setdefault(watch, set())).update(heard[watch])
                if len(names) > _MOST_NAMES:
                    watched.heard[watch] = {_WHOLE}
            if inotify.OVERFLOWED in heard:
                watched.heard[inotify.OVERFLOWED] = set()


@cache
def _most_watches() -> int:
    """A quarter of what the user may have, because their editor needs watches too."""
    return inotify.allowed_watches() // 4
