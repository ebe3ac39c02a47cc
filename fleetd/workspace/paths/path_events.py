"""Marks that say whether something at a path has changed since the mark was handed out.

All marks share one queue of the kernel's notifications. Marks work for as long as someone holds their `Watch`.
"""

import errno
import os
import select
import threading
from collections import deque
from collections.abc import Callable
from functools import cache
from weakref import WeakValueDictionary, finalize

from fleetd.workspace.paths import inotify

NameFilter = Callable[[str, bool], bool]
"""Given a name in a folder and whether it is a folder itself, it says whether a change to that name matters."""

_FOLDER_EVENTS = inotify.NAMES_CHANGED | inotify.ATTRIB | inotify.ONLY_FOLDER


class Mark:
    __slots__ = ("has_changed",)

    def __init__(self) -> None:
        self.has_changed = False


class Watch:
    """The marks of one folder or file. Those of single names are kept apart, because a folder may have thousands."""

    def __init__(self) -> None:
        self.of_names: dict[str, Mark] = {}
        self.of_filters: dict[NameFilter, Mark] = {}

    def take_marks(self, name: str, is_folder: bool) -> list[Mark]:
        """Remove and return the marks that a change to this name concerns. No name means the folder or file itself."""
        if not name:
            taken = [*self.of_names.values(), *self.of_filters.values()]
            self.of_names, self.of_filters = {}, {}
            return taken
        taken = [self.of_filters.pop(matters) for matters in list(self.of_filters) if matters(name, is_folder)]
        return [*taken, self.of_names.pop(name)] if name in self.of_names else taken


class PathEvents:
    """Several threads may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue = inotify.open_queue()
        self._watches: WeakValueDictionary[int, Watch] = WeakValueDictionary()
        self._dropped: deque[int] = deque()  # the numbers of watches that were garbage collected
        self._changes = 0
        self._mounts = select.poll()
        self._mounts.register(os.open("/proc/self/mountinfo", os.O_RDONLY), select.POLLPRI)

    def watch(self, real: str, *, is_folder: bool) -> Watch | None:
        """None if nothing can be found there. It raises OSError if changes would go unnoticed."""
        if self._queue is None or len(self._watches) >= _most_watches():
            raise OSError(errno.ENOSPC, "there are too many watches")
        with self._lock:
            number = inotify.add_watch(self._queue, real, _FOLDER_EVENTS if is_folder else inotify.ANYTHING_CHANGED)
            if number is None:
                if os.access(f"{real}/", os.X_OK) if is_folder else os.access(real, os.R_OK):
                    raise OSError(errno.EPERM, "it cannot be watched")
                return None
            if (watch := self._watches.get(number)) is None:
                finalize(watch := Watch(), self._dropped.append, number)
                if inotify.is_remote(os.stat(real).st_dev):
                    raise OSError(errno.EREMOTE, "another machine can change it")
                self._watches[number] = watch
            return watch

    def mark(self, watch: Watch, what: str | NameFilter) -> Mark:
        with self._lock:
            if isinstance(what, str):
                return watch.of_names.setdefault(what, Mark())
            return watch.of_filters.setdefault(what, Mark())

    def catch_up(self) -> int:
        """Set the marks of all that has changed so far. The result stays the same for as long as no mark is set."""
        with self._lock:
            self._remove_dropped()
            events = list(inotify.read_changes(self._queue)) if self._queue is not None else []
            # A file system that is mounted over a folder changes all that is in it, and no watch is told.
            if self._mounts.poll(0) or any(number == inotify.OVERFLOWED for number, _, _ in events):
                inotify.is_remote.cache_clear()
                events = [(number, b"", False) for number in self._watches]
            for number, name, is_folder in events:
                if watch := self._watches.get(number):
                    for mark in watch.take_marks(os.fsdecode(name), is_folder):
                        mark.has_changed = True
                        self._changes += 1
            return self._changes

    def _remove_dropped(self) -> None:
        """This needs the lock, because the kernel gives the same number to a thread that watches the folder again."""
        while self._dropped and self._queue is not None:
            if (number := self._dropped.popleft()) not in self._watches:
                inotify.remove_watch(self._queue, number)


@cache
def _most_watches() -> int:
    return inotify.allowed_watches() // 8
