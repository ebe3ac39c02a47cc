"""Keeping a command's writes from leaving the workspace through a hard link.

Before each command, a file that also has a name outside is replaced by an equal copy. The kernel cannot do that at the
moment of a write, except in an overlay, from which the write would not reach the person's folder. What cannot be copied
is read-only for that command.
"""

import ctypes
import errno
import fcntl
import os
import shutil
import signal
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from fleetd.workspace.paths.atomic import closing_descriptor, copy_metadata, reflink, version
from fleetd.workspace.paths.closed_folders import permitted
from fleetd.workspace.paths.confine import hidden_within, open_folder
from fleetd.workspace.paths.names import prefix_of, some
from fleetd.workspace.paths.undo_links import count_links
from fleetd.workspace.sandbox.command import Command
from fleetd.workspace.sandbox.link_index import COPY_PREFIX, Inode, link_index
from fleetd.workspace.sandbox.mounts import Mounts

SPARE_BYTES = 256 << 20
_MOST_READ_ONLY = 50
_BATCH_FILES, _BATCH_BYTES, _FEW_FILES = 10_000, 512 << 20, 20
_OURS = f"{COPY_PREFIX}{os.urandom(4).hex()}-"
_libc = ctypes.CDLL(None, use_errno=True)

_Copy = tuple[list[str], str, os.stat_result]
"""A file's paths, the name of its copy beside the first of them, and its status when it was copied."""


def look_ahead(command: Command) -> None:
    """Read the workspace for `separate` while undo's first scan runs, but not git's objects, which that may link."""
    ws = command.workspace
    with link_index(ws.root, frozenset(hidden_within(ws)), _kept_for_undo(command), with_objects=False):
        pass


def _kept_for_undo(command: Command) -> str:
    return os.path.join(os.path.dirname(command.caches), "snapshots", "links")


def separate(mounts: Mounts, command: Command, stop: threading.Event) -> list[str]:
    """Deal with each linked file that these mounts let a command change. Returns notes for the model. Blocks."""
    problems: dict[str, str] = {}
    kept_for_undo = _kept_for_undo(command)
    for root in mounts.writable_roots():
        with (
            link_index(root, frozenset(hidden_within(command.workspace)), kept_for_undo) as index,
            ExitStack() as stack,
        ):
            tried: set[str] = set()
            while closed := index.closed - tried:
                for folder in closed:
                    stack.enter_context(permitted(folder))
                tried |= closed
                index.refresh()
            while index.copies:
                if not os.path.basename(left := index.copies.pop()).startswith(_OURS):
                    _delete(left)  # An earlier daemon died before it could put this one in place.
            undo_links, shared = count_links(kept_for_undo) if index.linked else Counter[Inode](), []
            fixed = mounts.fixed_below(root) if index.linked else ()
            for inode, count, paths in index.names():
                if len(paths) + undo_links[inode] < count:
                    shared.append((inode, paths))
                # A write to one name of a hook would change the hook.
                if any(path.startswith(fixed) and not mounts.can_change(path) for path in paths):
                    for path in paths:
                        mounts.freeze(path)
            problems |= _copy_all([each for each in shared if any(map(mounts.can_change, each[1]))], stop)
            problems |= dict.fromkeys(index.closed, "a folder that cannot be read may hold such files")
            if shared and index.is_watching:
                index.refresh()
    if not problems:
        return []
    covers = _covers(set(problems), mounts.writable_roots())
    for path in covers:
        mounts.freeze(path)
    shown = some([prefix_of(path, command.workspace.root).rstrip("/") or "." for path in covers])
    why = "; ".join(sorted(set(problems.values())))
    return [f"read-only for this command: {shown}. Hard links to files outside could not be copied: {why}"]


def _covers(paths: set[str], roots: list[str]) -> list[str]:
    """Each mount slows the sandbox's start, so the deepest paths give way to their folders until few are left."""
    while len(paths) > _MOST_READ_ONLY:
        deepest = max(path.count("/") for path in paths if path not in roots)
        paths = {os.path.dirname(path) if path.count("/") == deepest and path not in roots else path for path in paths}
    return sorted(paths)


def _copy_all(files: list[tuple[Inode, list[str]]], stop: threading.Event) -> dict[str, str]:
    """Returns the paths that are still linked, each with the reason."""
    problems: dict[str, str] = {}
    batch: list[_Copy] = []
    size = 0

    def put_in_place() -> None:
        _sync(batch)
        for paths, name, status in batch:
            with _noting(problems, paths):
                _replace(paths, name, status)
        batch.clear()

    try:
        for inode, paths in files:
            if stop.is_set():
                raise InterruptedError(errno.EINTR, "it was cancelled")
            with _noting(problems, paths):
                if copy := _copy(inode, paths):
                    batch.append(copy)
                    size += copy[2].st_size
            if len(batch) >= _BATCH_FILES or size >= _BATCH_BYTES:
                put_in_place()
                size = 0
        put_in_place()
    finally:
        for paths, name, _ in batch:
            _delete(os.path.join(os.path.dirname(paths[0]), name))
    return problems


@contextmanager
def _noting(problems: dict[str, str], paths: list[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problems.update((path, error.strerror or str(error)) for path in paths if os.path.lexists(path))


def _copy(inode: Inode, paths: list[str]) -> _Copy | None:
    """None if there is no need: the file has been replaced, or it is another user's and no command can change it."""
    with _beside(paths[0]) as (folder, name):
        status = os.lstat(name, dir_fd=folder)
        if (status.st_dev, status.st_ino) != inode:
            return None
        if status.st_uid != os.geteuid() and not os.access(name, os.W_OK, dir_fd=folder):
            return None
        copy = _OURS + os.urandom(6).hex()
        with _unwritten(folder, name) as source, ExitStack() as on_failure:
            target = os.open(copy, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
            on_failure.callback(os.unlink, copy, dir_fd=folder)
            with closing_descriptor(target):
                _copy_bytes(source, target, status.st_size)
                copy_metadata(target, f"/proc/self/fd/{folder}/{name}")
                os.fchmod(target, status.st_mode & 0o7777)
                os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
            on_failure.pop_all()
    return paths, copy, status


def _copy_bytes(source: int, target: int, size: int) -> None:
    with suppress(OSError):
        reflink(source, target)
        return
    if shutil.disk_usage(f"/proc/self/fd/{target}").free - size < SPARE_BYTES:
        raise OSError(errno.ENOSPC, "the disk is nearly full")
    while os.sendfile(target, source, None, 1 << 30):
        pass


def _sync(batch: list[_Copy]) -> None:
    """A copy must be on the disk before it takes the name. For many, one sync of the file system is quicker."""
    is_few = len(batch) <= _FEW_FILES
    for paths, name, _ in batch if is_few else {copy[2].st_dev: copy for copy in batch}.values():
        with suppress(FileNotFoundError), _beside(paths[0]) as (folder, _):
            if is_few:
                with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb") as file:
                    os.fsync(file)
            elif _libc.syncfs(folder):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _replace(paths: list[str], copy: str, was: os.stat_result) -> None:
    """The names that a file has inside the workspace stay linked to each other."""
    with _beside(paths[0]) as (folder, name), ExitStack() as stack:
        try:
            source = stack.enter_context(_unwritten(folder, name))
            if version(os.fstat(source)) != version(was):
                raise OSError(errno.EBUSY, "it was being changed")
            for path in paths[1:]:
                with _beside(path) as (other_folder, other):
                    if os.path.samestat(os.lstat(other, dir_fd=other_folder), was):
                        os.link(copy, f"{copy}+", src_dir_fd=folder, dst_dir_fd=other_folder, follow_symlinks=False)
                        os.rename(f"{copy}+", other, src_dir_fd=other_folder, dst_dir_fd=other_folder)
            os.rename(copy, name, src_dir_fd=folder, dst_dir_fd=folder)
        except OSError:
            os.unlink(copy, dir_fd=folder)
            raise


@contextmanager
def _unwritten(folder: int, name: str) -> Iterator[int]:
    """Open a file, unless a program has it open for writing: that program would go on writing to the old one."""
    with closing_descriptor(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)) as source:
        try:
            # The kernel refuses a lease on such a file. A lease that is broken sends a signal, and this one is ignored.
            fcntl.fcntl(source, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(source, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(source, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except BlockingIOError:
            raise OSError(errno.EBUSY, "a program has it open for writing") from None
        except OSError:
            pass  # The file system has no leases.
        yield source


@contextmanager
def _beside(path: str) -> Iterator[tuple[int, str]]:
    parent, name = os.path.split(path)
    with closing_descriptor(open_folder(parent)) as folder:
        yield folder, name


def _delete(path: str) -> None:
    with suppress(OSError), _beside(path) as (folder, name):
        os.unlink(name, dir_fd=folder)
