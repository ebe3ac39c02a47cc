"""The kernel's notifications of changes in folders.

An event is queued before the system call that caused it returns. So reading the queue until it is empty shows every
change so far, with no waiting. The functions take a plain descriptor, so that helper processes can share one.
"""

import ctypes
import os
import struct
from collections.abc import Iterator
from contextlib import suppress

MODIFY, ATTRIB, CLOSE_WRITE, MOVED_FROM, MOVED_TO = 0x2, 0x4, 0x8, 0x40, 0x80
CREATE, DELETE, DELETE_SELF, MOVE_SELF = 0x100, 0x200, 0x400, 0x800
NAMES_CHANGED = CREATE | DELETE | MOVED_FROM | MOVED_TO | DELETE_SELF | MOVE_SELF
ANYTHING_CHANGED = NAMES_CHANGED | MODIFY | ATTRIB | CLOSE_WRITE
OVERFLOWED = -1
"""The watch of the event which says that the queue was full, and that other events were dropped."""

_HEADER = struct.Struct("iIII")
_libc = ctypes.CDLL(None)


def open_queue() -> int | None:
    """A descriptor that never blocks, or None if the user has as many as the kernel allows."""
    queue: int = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    return queue if queue >= 0 else None


def add_watch(queue: int, folder: str, events: int) -> int | None:
    """The number of the watch, which is the same each time for one folder. None if it cannot be watched."""
    watch: int = _libc.inotify_add_watch(queue, os.fsencode(folder), events)
    return watch if watch >= 0 else None


def remove_watch(queue: int, watch: int) -> None:
    _libc.inotify_rm_watch(queue, watch)


def read_events(queue: int) -> Iterator[tuple[int, bytes]]:
    """Empty the queue. Each event is a watch and a name in its folder, which is empty for the folder itself."""
    with suppress(BlockingIOError):
        while data := os.read(queue, 1 << 16):
            place = 0
            while place < len(data):
                watch, _, _, length = _HEADER.unpack_from(data, place)
                place += _HEADER.size + length
                yield watch, data[place - length : place].rstrip(b"\0")
