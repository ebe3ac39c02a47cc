"""Putting a file in place so that a reader, or a crash, finds the old one or the new one and never a part."""

import fcntl
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

STAGED_PREFIX = ".fleetd-staged-"
_FICLONE = 0x40049409
_CLOCK_TICK_NS = 20_000_000


@contextmanager
def closing_descriptor(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


@contextmanager
def staging(folder: int) -> Iterator[str]:
    """An unused name in a folder. Whatever still has that name afterwards is removed."""
    name = STAGED_PREFIX + os.urandom(6).hex()
    try:
        yield name
    finally:
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=folder)


def fill(folder: int, name: str, data: bytes, mode: int | None, copy_metadata_from: str | None = None) -> None:
    """Create a file and sync it.

    `copy_metadata_from` names a file in the same folder, whose owner and extended attributes the new one gets.
    """
    fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 if mode is None else 0o600, dir_fd=folder)
    with open(fd, "wb") as file:
        file.write(data)
        file.flush()
        if copy_metadata_from is not None:
            copy_metadata(fd, f"/proc/self/fd/{folder}/{copy_metadata_from}")
        if mode is not None:
            os.fchmod(fd, stat.S_IMODE(mode))
        os.fsync(fd)


def reflink(source: int, target: int) -> None:
    """Make one open file a copy of another that shares its blocks. Most file systems cannot, and raise OSError."""
    fcntl.ioctl(target, _FICLONE, source)


def copy_metadata(fd: int, source: str) -> None:
    """Give an open file the owner and the extended attributes of another."""
    old, new = os.lstat(source), os.fstat(fd)
    if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
        os.fchown(fd, old.st_uid, old.st_gid)
    with suppress(OSError):
        for attribute in os.listxattr(source, follow_symlinks=False):
            if attribute != "security.capability":
                with suppress(OSError):
                    os.setxattr(fd, attribute, os.getxattr(source, attribute, follow_symlinks=False))


def version(status: os.stat_result) -> tuple[int, int, int, int]:
    """What changes when a file does. No program can set the last of these back."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def settled_version(status: os.stat_result) -> object:
    """What has just changed can change again and keep its time, so it gets a version that equals no other."""
    return object() if 0 <= time.time_ns() - status.st_ctime_ns < _CLOCK_TICK_NS else version(status)
