"""Which files of a folder tree have more than one name, kept up to date without reading the whole tree each time.

A new hard link is reported only to a watch on the file itself, and not to one on its folder. So a large tree gets a
watch on every file. What has no watch is read again each time, which is slower and just as correct. Git's loose
objects are too many for that. They are linked all together, as by a local clone, so a few in each folder are watched.
"""

import os
import stat
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from weakref import WeakValueDictionary

from msgspec import Struct

from fleetd.workspace.paths import inotify
from fleetd.workspace.paths.atomic import STAGED_PREFIX
from fleetd.workspace.paths.undo_links import count_mirrored, holds_objects

Inode = tuple[int, int]

WORTH_WATCHING = 500
COPY_PREFIX = f"{STAGED_PREFIX}copy-"
_MOST_TREES = 16
_WATCHED_OBJECTS = 16
_IDLE_SECONDS = 900
_NO_FOLLOW = 0x02000000


class LinkFolder(Struct):
    inode: Inode | None = None
    subfolders: frozenset[str] = frozenset()
    watches: frozenset[int] = frozenset()
    entries: int = 0


class LinkIndex:
    """What is known about one folder tree.

    `linked` has, for each folder, the name, inode and link count of each file with several names. `closed` has the
    user's own folders that could not be read. `copies` has the copies that were never put in place. The names that
    git's objects have in the mirrors in `undo_links` are not counted.
    """

    def __init__(self, root: str, skipped: frozenset[str], undo_links: str) -> None:
        self.root, self._skipped, self._undo_links = root, skipped, undo_links
        self.lock = threading.Lock()
        self.last_used = 0.0
        self.linked: dict[str, list[tuple[str, Inode, int]]] = {}
        self.closed: set[str] = set()
        self.copies: set[str] = set()
        self._names: list[tuple[Inode, int, list[str]]] | None = None
        self._queue: int | None = None
        self._folders = {root: LinkFolder()}
        self._unwatched = {root}
        self._watchers: dict[int, tuple[str, ...]] = {}

    def refresh(self, *, with_objects: bool = True) -> None:
        stale = set(self._unwatched)
        if _inode_at(self.root) != self._folders[self.root].inode:  # No event tells that a folder above was replaced.
            stale.add(self.root)
        for watch, _ in inotify.read_events(self._queue) if self._queue is not None else ():
            stale.update(self._folders if watch == inotify.OVERFLOWED else self._watchers.get(watch, ()))
        self._unwatched |= stale & self._folders.keys()  # Until they are read.
        ahead, entries = sorted(stale, reverse=True), 0
        while ahead:
            if (path := ahead.pop()) in self._folders and (with_objects or not holds_objects(path)):
                ahead += self._read(path) - stale
                entries += self._folders[path].entries
            if self._queue is None and entries >= WORTH_WATCHING:
                with _registry_lock:
                    if len(_watching) < _MOST_TREES and (queue := inotify.open_queue()) is not None:
                        self._queue = queue
                        _watching.add(self)
                        threading.Thread(target=self._stop_when_idle, daemon=True).start()

    def names(self) -> list[tuple[Inode, int, list[str]]]:
        """Each file that has several names: its link count, and its paths in this tree."""
        if self._names is not None:
            return self._names
        paths, counts = defaultdict(list), dict[Inode, int]()
        for folder, files in self.linked.items():
            for name, inode, count in files:
                paths[inode].append(f"{folder}/{name}")
                counts[inode] = max(count, counts.get(inode, 0))
        self._names = [(inode, counts[inode], found) for inode, found in paths.items()]
        return self._names

    @property
    def is_watching(self) -> bool:
        return self._queue is not None

    def _stop_when_idle(self) -> None:
        left = float(_IDLE_SECONDS)
        while left > 0:
            time.sleep(left)
            left = self.last_used + _IDLE_SECONDS - time.monotonic()
        self.stop_watching()

    def stop_watching(self) -> None:
        with self.lock:
            if self._queue is not None:
                os.close(self._queue)
            self._queue, self._watchers, self._unwatched = None, {}, set(self._folders)
            for folder in self._folders.values():
                folder.watches = frozenset()
            with _registry_lock:
                _watching.discard(self)

    def _read(self, path: str) -> set[str]:
        """Returns the subfolders that must be read too. Each watch is set before its file is looked at."""
        with _registry_lock:
            room = _most_watches() - sum(len(index._watchers) for index in _watching)
        watches: set[int | None] = set()

        def watch(target: str, events: int) -> None:
            if self._queue is None or len(watches) >= room + len(old.watches):
                watches.add(None)
            else:
                watches.add(inotify.add_watch(self._queue, target, events | _NO_FOLLOW))

        old, inode, subfolders, linked, entries = self._folders[path], None, set(), [], []
        watch(path, inotify.NAMES_CHANGED)
        self.closed.discard(path)
        try:
            status = os.lstat(path)
            if stat.S_ISDIR(status.st_mode):
                inode = status.st_dev, status.st_ino
                with os.scandir(path) as listing:
                    entries = [entry for entry in listing if entry.path not in self._skipped]
            most_watches = _WATCHED_OBJECTS if holds_objects(path) else len(entries)
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    subfolders.add(entry.path)
                elif entry.name.startswith(COPY_PREFIX):
                    self.copies.add(entry.path)
                elif entry.is_file(follow_symlinks=False):
                    if len(watches) <= most_watches:
                        watch(entry.path, inotify.ATTRIB)
                    try:
                        file = entry.stat(follow_symlinks=False)
                    except FileNotFoundError:
                        continue
                    if file.st_nlink > 1:
                        linked.append((entry.name, (file.st_dev, file.st_ino), file.st_nlink))
        except OSError as error:
            watches.add(None)
            if isinstance(error, PermissionError) and inode and status.st_uid == os.geteuid():
                self.closed.add(path)

        if linked and holds_objects(path):
            ours = count_mirrored(self._undo_links, path)
            linked = [(name, file, others) for name, file, count in linked if (others := count - ours.get(file, 0)) > 1]
        self._set_watches(path, frozenset(each for each in watches if each is not None))
        (self._unwatched.add if None in watches else self._unwatched.discard)(path)
        if self.linked.pop(path, []) != linked:
            self._names = None
        if linked:
            self.linked[path] = linked
        for gone in old.subfolders - subfolders:
            self._drop(gone)
        added = subfolders - old.subfolders
        self._folders.update((each, LinkFolder()) for each in added)
        self._unwatched |= added
        is_same = inode == old.inode
        old.inode, old.subfolders, old.entries = inode, frozenset(subfolders), len(entries)
        return added if is_same else subfolders

    def _drop(self, top: str) -> None:
        ahead, self._names = [top], None
        for path in ahead:
            self._set_watches(path, frozenset())
            ahead += self._folders.pop(path).subfolders
            self.linked.pop(path, None)
            self.closed.discard(path)
            self._unwatched.discard(path)

    def _set_watches(self, path: str, watches: frozenset[int]) -> None:
        """Several folders share the watch of a file that has a name in each."""
        folder, alone = self._folders[path], (path,)
        for watch in watches - folder.watches:
            self._watchers[watch] = self._watchers.get(watch, ()) + alone
        for watch in folder.watches - watches:
            if others := tuple(other for other in self._watchers.pop(watch) if other != path):
                self._watchers[watch] = others
            elif self._queue is not None:
                inotify.remove_watch(self._queue, watch)
        folder.watches = watches


_registry_lock = threading.Lock()
_indexes: WeakValueDictionary[tuple[str, frozenset[str], str], LinkIndex] = WeakValueDictionary()
_watching: set[LinkIndex] = set()


@contextmanager
def link_index(
    root: str, skipped: frozenset[str], undo_links: str, *, with_objects: bool = True
) -> Iterator[LinkIndex]:
    """The index of a tree, up to date and for this thread alone. Its watches are given back when it falls idle."""
    with _registry_lock:
        index = _indexes.setdefault((root, skipped, undo_links), LinkIndex(root, skipped, undo_links))
    with index.lock:
        try:
            index.refresh(with_objects=with_objects)
            yield index
        finally:
            index.last_used = time.monotonic()


def _inode_at(path: str) -> Inode | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


@cache
def _most_watches() -> int:
    """Half of what the user may have, which leaves the rest to their editor."""
    return inotify.allowed_watches() // 2
