"""A small program that makes mounts in a running sandbox, in place of those that came off.

The sandbox's user namespace belongs to this user, so a process outside may enter it with the right to mount, which no
process inside has. It runs in a bare interpreter, and imports nothing of fleetd.
"""

import ctypes
import errno
import fcntl
import os

_NEW_USER, _NEW_MOUNTS = 0x10000000, 0x20000
_GET_OWNING_NAMESPACE = 0xB701
_RETRIES = 20
_READ_ONLY, _NO_SUID, _NO_DEV, _NO_EXEC, _REMOUNT, _BIND, _RECURSIVE = 1, 2, 4, 8, 32, 4096, 16384


def remount(pid: int, covers: list[tuple[bytes, str]]) -> None:
    """`pid` is a process of the sandbox. Each cover is a path and the name of a `mounts.Cover`, parents first."""
    libc = ctypes.CDLL(None, use_errno=True)

    def check(result: int) -> None:
        if result:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def mount(source: bytes | None, path: bytes, kind: bytes | None, flags: int) -> None:
        check(libc.mount(source, path, kind, ctypes.c_ulong(flags), None))

    mounts = os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)
    if os.path.samestat(os.fstat(mounts), os.stat("/proc/self/ns/mnt")):
        raise OSError(f"process {pid} is in no sandbox")
    check(libc.setns(fcntl.ioctl(mounts, _GET_OWNING_NAMESPACE), _NEW_USER))
    check(libc.setns(mounts, _NEW_MOUNTS))
    for path, cover in covers:
        try:
            if cover == "HIDDEN" and os.path.isdir(path):
                mount(b"tmpfs", path, b"tmpfs", _NO_SUID | _NO_DEV)
                continue
            mount(os.devnull.encode() if cover == "HIDDEN" else path, path, None, _BIND | _RECURSIVE)
            if cover != "PINNED":
                flags = _READ_ONLY | _NO_SUID | _NO_DEV | os.statvfs(path).f_flag & _NO_EXEC
                mount(None, path, None, _BIND | _REMOUNT | flags)
        except FileNotFoundError:
            continue  # It is gone again, and what takes its place is reported in turn.
        except OSError as error:
            # The kernel says this when the path was replaced once more between the two calls.
            if error.errno != errno.EINVAL or covers.count((path, cover)) > _RETRIES:
                raise
            covers.append((path, cover))
