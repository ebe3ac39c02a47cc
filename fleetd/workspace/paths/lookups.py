"""Remembering a result for as long as the paths that it was worked out from stay as they are.

Code that may run inside `Remembered.get` looks at the file system through the functions here, or declares what it is
about to look at with a `depend_on` function. Outside `Remembered.get`, they cost almost nothing.
"""

import errno
import os
import threading
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from functools import lru_cache
from typing import Generic, TypeVar

from fleetd.workspace.paths.path_events import Mark, NameFilter, PathEvents, Watch

_T = TypeVar("_T")
_MOST_STEPS = 200
_TEMPORARY_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO)


class _Dependencies:
    """What one result depends on. It `is_unwatched` if some of that can change unnoticed."""

    def __init__(self, events: PathEvents) -> None:
        self.events, self.is_unwatched = events, False
        self.marks: list[Mark] = []
        self.parts: set[_Dependencies] = set()
        self._folders: dict[str, Watch | None] = {}
        self._files: list[Watch] = []
        self._real = {"/": "/"}
        self._current_at = -1

    def is_current(self, changes: int) -> bool:
        if self.is_unwatched:
            return False
        if changes != self._current_at:
            if any(mark.has_changed for mark in self.marks) or not all(part.is_current(changes) for part in self.parts):
                return False
            self._current_at = changes
        return True

    def add(self, path: str, names: NameFilter | None = None, *, content: bool = False) -> None:
        if self.is_unwatched or not path:
            return
        try:
            real = self._follow(path, _MOST_STEPS)
            if names:
                self._in_folder(real, names)
            elif content and os.path.isfile(real) and (watch := self.events.watch(real, is_folder=False)):
                self._files.append(watch)
                self.marks.append(self.events.mark(watch, any_name))
        except (OSError, ValueError):
            self.is_unwatched = True

    def _follow(self, path: str, steps_left: int) -> str:
        """The real path. Each name on the way to it is watched before it is looked at."""
        if (real := self._real.get(path)) is not None:
            return real
        if not steps_left or not path.startswith("/"):
            raise ValueError(path)
        folder, _, name = path.rpartition("/")
        real = parent = self._follow(folder or "/", steps_left - 1)
        if name == "..":
            real = os.path.dirname(parent)
        elif name not in ("", "."):
            self._in_folder(parent, name)
            real = f"{parent.rstrip('/')}/{name}"
            if os.path.islink(real):
                real = self._follow(os.path.join(parent, os.readlink(real)), steps_left - 1)
        self._real[path] = real
        return real

    def _in_folder(self, real: str, what: str | NameFilter) -> None:
        if real not in self._folders:
            self._folders[real] = self.events.watch(real, is_folder=True)
        if watch := self._folders[real]:
            self.marks.append(self.events.mark(watch, what))

    def finish(self) -> None:
        self._real.clear()
        self.is_unwatched |= any(part.is_unwatched for part in self.parts)


_recording: ContextVar[_Dependencies | None] = ContextVar("recording", default=None)
_events: list[PathEvents] = []
_opening = threading.Lock()


def _shared_events() -> PathEvents:
    with _opening:
        if not _events:
            _events.append(PathEvents())
        return _events[0]


class Remembered(Generic[_T]):
    """The last result of some work, with a key that stands for all its inputs other than the file system."""

    def __init__(self) -> None:
        self._last: tuple[object, _T, _Dependencies] | None = None

    @property
    def is_unwatched(self) -> bool:
        """Whether the last result can never be known to hold, as on a network file system."""
        return self._last is not None and self._last[2].is_unwatched

    def is_current(self) -> bool:
        """This does not block."""
        return (last := self._last) is not None and last[2].is_current(last[2].events.catch_up())

    def get(self, work: Callable[[], _T], key: object = None) -> _T:
        events, last, outer = _shared_events(), self._last, _recording.get()
        changes = events.catch_up()
        if last is None or last[0] != key or not last[2].is_current(changes):
            token = _recording.set(dependencies := _Dependencies(events))
            try:
                result = work()
            except BaseException:
                if outer:  # It may go on without this result, and does not know what the failure depended on.
                    outer.is_unwatched = True
                raise
            finally:
                _recording.reset(token)
            dependencies.finish()
            last = self._last = key, result, dependencies
        if outer:
            outer.parts.add(last[2])
        return last[1]


class RememberedByKey(Generic[_T]):
    """Call it with what a result is about, such as a folder, to get its `Remembered`. Only the `most` recent stay."""

    def __init__(self, most: int = 64) -> None:
        self._of: Callable[[Hashable], Remembered[_T]] = lru_cache(most)(lambda _about: Remembered())

    def __call__(self, *about: Hashable) -> Remembered[_T]:
        return self._of(about)


def depend_on(path: str) -> None:
    """On what the path leads to: whether it exists, which file or folder it is, and its permissions."""
    if dependencies := _recording.get():
        dependencies.add(path)


def depend_on_content(file: str) -> None:
    if dependencies := _recording.get():
        dependencies.add(file, content=True)


def any_name(_name: str, _is_folder: bool) -> bool:
    return True


def depend_on_names(folder: str, matters: NameFilter = any_name) -> None:
    """`matters` must be the same function each time."""
    if dependencies := _recording.get():
        dependencies.add(folder, matters)


def catch_up() -> None:
    """Call this between making a path and depending on it, so that its making does not count as a change."""
    if dependencies := _recording.get():
        dependencies.events.catch_up()


def depend_on_unknown() -> None:
    """The result must be worked out again each time."""
    if dependencies := _recording.get():
        dependencies.is_unwatched = True


def note_failure(error: OSError) -> None:
    """Call this when an error is taken to mean that nothing is there. Some errors go away with no change to a path."""
    if error.errno in _TEMPORARY_ERRORS:
        depend_on_unknown()


def _depending(look: Callable[[str], _T]) -> Callable[[str], _T]:
    def looked(path: str) -> _T:
        depend_on(path)
        return look(path)

    return looked


exists, lexists = _depending(os.path.exists), _depending(os.path.lexists)
isdir, isfile, islink = _depending(os.path.isdir), _depending(os.path.isfile), _depending(os.path.islink)
realpath: Callable[[str], str] = _depending(os.path.realpath)


def entries(folder: str, matters: NameFilter = any_name) -> list[os.DirEntry[str]]:
    """What a folder holds, or nothing if it cannot be listed."""
    depend_on_names(folder, matters)
    try:
        with os.scandir(folder) as found:
            return list(found)
    except OSError as error:
        note_failure(error)
        return []
