"""Telling when a file can be read on the event loop, since handing it to a thread costs more than the read."""

import ctypes
import os
import stat

from fleetd.workspace.confine import reopen
from fleetd.workspace.images import SIGNATURE

MOST_BYTES = 64 * 1024

_OPENAT2, _AT_FDCWD, _RESOLVE_CACHED = map(ctypes.c_long, (437, -100, 0x20))
_HOW = (ctypes.c_uint64 * 3)(os.O_PATH | os.O_CLOEXEC, 0, _RESOLVE_CACHED.value)
_HOW_SIZE = ctypes.c_size_t(ctypes.sizeof(_HOW))
_syscall = ctypes.CDLL(None).syscall


def is_quick(path: str, device: int) -> bool:
    """Whether this is a small file of UTF-8 on `device`, by a path that the kernel has in its cache.

    The look-up fails sooner than wait for a disk or a network, and always fails before Linux 5.12.
    """
    pinned = _syscall(_OPENAT2, _AT_FDCWD, path.encode(), _HOW, _HOW_SIZE)
    if pinned < 0:
        return False
    try:
        status = os.fstat(pinned)
        if status.st_dev != device or not stat.S_ISREG(status.st_mode) or status.st_size > MOST_BYTES:
            return False
        fd = reopen(pinned)
        try:
            data = os.read(fd, status.st_size)
            return not SIGNATURE.match(data) and "\0" not in data.decode()
        finally:
            os.close(fd)
    except (OSError, UnicodeDecodeError):
        return False
    finally:
        os.close(pinned)
