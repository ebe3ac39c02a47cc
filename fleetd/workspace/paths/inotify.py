"""The kernel's notifications of changes in folders.

An event is queued before the system call that caused it returns. So reading the queue until it is empty shows every
change so far, with no waiting. The functions take a plain descriptor, so that helper processes can share one.
"""

import ctypes
import os
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

MODIFY, ATTRIB, CLOSE_WRITE, MOVED_FROM, MOVED_TO = 0x2, 0x4, 0x8, 0x40, 0x80
CREATE, DELETE, DELETE_SELF, MOVE_SELF = 0x100, 0x200, 0x400, 0x800
NAMES_CHANGED = CREATE | DELETE | MOVED_FROM | MOVED_TO | DELETE_SELF | MOVE_SELF
ANYTHING_CHANGED = NAMES_CHANGED | MODIFY | ATTRIB | CLOSE_WRITE
ONLY_FOLDER = 0x01000000
OVERFLOWED = -1
"""The watch of the event which says that the queue was full, and that other events were dropped."""

_IS_FOLDER = 0x40000000
_REMOTE = re.compile(r"nfs|cifs|smb|fuse|9p|virtiofs|ceph|afs|lustre|gpfs|vboxsf|prl_fs|drvfs")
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
    return ((watch, name) for watch, name, _ in read_changes(queue))


def read_changes(queue: int) -> Iterator[tuple[int, bytes, bool]]:
    """The same, and whether each name is that of a folder."""
    with suppress(BlockingIOError):
        while data := os.read(queue, 1 << 16):
            place = 0
            while place < len(data):
                watch, mask, _, length = _HEADER.unpack_from(data, place)
                place += _HEADER.size + length
                yield watch, data[place - length : place].rstrip(b"\0"), bool(mask & _IS_FOLDER)


def allowed_watches() -> int:
    """How many the user may have in all. Their editor needs some too."""
    with suppress(OSError, ValueError), open("/proc/sys/fs/inotify/max_user_watches") as setting:
        return int(setting.read())
    return 0


@cache
def is_remote(device: int) -> bool:
    """Whether another machine can change the files on a device, without this kernel hearing of it."""
    number = f"{os.major(device)}:{os.minor(device)}"
    with suppress(OSError), open("/proc/self/mountinfo", errors="replace") as mounts:
        return any(line.split()[2] == number and _REMOTE.match(line.partition(" - ")[2]) for line in mounts)
    return True
