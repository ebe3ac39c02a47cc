"""A small program that changes the mounts of a running sandbox.

The sandbox's user namespace belongs to this user, so a process outside may enter it with the right to mount, which no
process inside has. It runs in a bare interpreter, and imports nothing of fleetd.
"""

import ctypes
import errno
import fcntl
import os
import stat

_NEW_USER, _NEW_MOUNTS = 0x10000000, 0x20000
_GET_OWNING_NAMESPACE = 0xB701
_RETRIES = 20
_READ_ONLY, _NO_SUID, _NO_DEV, _NO_EXEC, _REMOUNT, _BIND, _RECURSIVE = 1, 2, 4, 8, 32, 4096, 16384
_DETACH, _NO_FOLLOW = 2, 8
_OPEN_TREE, _MOVE_MOUNT, _CLONE, _EMPTY_PATH, _FROM_DESCRIPTOR, _HERE = 428, 429, 1, 0x1000, 4, -100
_libc = ctypes.CDLL(None, use_errno=True)

Step = tuple[bytes, str, bytes, bool]
"""A path, an action, a host path to mount there or nothing, and whether a failure matters.

The actions are REMOVE, HIDDEN, READ_ONLY and WRITABLE. With no host path, the last two mount the path on itself.
"""


def remount(pid: int, steps: list[Step]) -> None:
    """`pid` is a process of the sandbox."""
    mounts = os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)
    if os.path.samestat(os.fstat(mounts), os.stat("/proc/self/ns/mnt")):
        raise OSError(f"process {pid} is in no sandbox")
    _check(_libc.setns(fcntl.ioctl(mounts, _GET_OWNING_NAMESPACE), _NEW_USER))
    if any(step[2] for step in steps):
        _check(_libc.unshare(_NEW_MOUNTS))  # Only in a copy of the host's mounts may this process clone one.
    clones = [_clone(source) if source else -1 for _, _, source, _ in steps]
    _check(_libc.setns(mounts, _NEW_MOUNTS))
    for (path, action, source, is_required), clone in zip(steps, clones, strict=True):
        for tries_left in reversed(range(1 if source else _RETRIES)):
            try:
                _take_step(path, action, clone if source else None)
                break
            except FileNotFoundError:
                break  # It is gone again, and what takes its place is reported in turn.
            except OSError as error:
                # The kernel says EINVAL when the path was replaced once more between two calls.
                if is_required and (error.errno != errno.EINVAL or not tries_left):
                    raise


def _clone(source: bytes) -> int:
    """A mount of the host's path that is attached nowhere yet, or -1."""
    try:
        opened = os.open(source, os.O_PATH)
    except OSError:
        return -1
    if os.readlink(b"/proc/self/fd/%d" % opened) != source:
        return -1  # A link has been put in its way.
    return int(_libc.syscall(_OPEN_TREE, opened, b"", _CLONE | _EMPTY_PATH))


def _take_step(path: bytes, action: str, clone: int | None) -> None:
    if os.path.realpath(path) != path:
        raise OSError(errno.ELOOP, "a link is in the way")
    if action == "REMOVE":
        _libc.umount2(path, _DETACH | _NO_FOLLOW)
        return
    if action == "HIDDEN" and os.path.isdir(path):
        _check(_libc.mount(b"tmpfs", path, b"tmpfs", ctypes.c_ulong(_NO_SUID | _NO_DEV), b"size=1m"))
        return
    if clone is None:
        _bind(os.devnull.encode() if action == "HIDDEN" else path, path, _RECURSIVE)
    else:
        if stat.S_ISDIR(os.fstat(clone).st_mode) and not os.path.exists(path):
            os.makedirs(path)
        _check(_libc.syscall(_MOVE_MOUNT, clone, b"", _HERE, path, _FROM_DESCRIPTOR))
    if clone is not None or action != "WRITABLE":
        try:
            kept = os.statvfs(path).f_flag & (_NO_EXEC | _READ_ONLY)
            _bind(None, path, _REMOUNT | _NO_SUID | _NO_DEV | kept | (0 if action == "WRITABLE" else _READ_ONLY))
        except OSError:
            if clone is not None:
                _libc.umount2(path, _DETACH | _NO_FOLLOW)  # It must not stay writable.
            raise


def _bind(source: bytes | None, path: bytes, flags: int) -> None:
    _check(_libc.mount(source, path, None, ctypes.c_ulong(_BIND | flags), None))


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
