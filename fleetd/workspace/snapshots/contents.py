"""Keeping a file's content in the store, comparing a file with what was kept, and getting the content back."""

import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from msgspec.structs import replace

from fleetd.workspace.paths.atomic import closing_descriptor, fill, reflink, version
from fleetd.workspace.paths.closed_folders import permitted
from fleetd.workspace.paths.confine import open_folder
from fleetd.workspace.snapshots.git_blobs import blob_name
from fleetd.workspace.snapshots.git_index import as_in_index
from fleetd.workspace.snapshots.git_mirror import HeldByGit
from fleetd.workspace.snapshots.records import ANY_TIME, SETTLED_NANOSECONDS, Gap, Node, State, Zone, file_in, same
from fleetd.workspace.snapshots.store import SMALL_BYTES, Store, digest_of

COPY_BYTES = 256 << 20
"""A larger file is kept by a reflink or a hard link."""

# What one scan may copy of each kind of file. The kinds are apart so that a folder of data cannot crowd out the source.
SOURCE_BYTES = 2 << 30
IGNORED_BYTES = 512 << 20
RECOPY_BYTES = 2 << 30  # What a turn may copy of large files after its first scan, such as a log that keeps growing.
SPARE_BYTES = 1 << 30  # A large copy leaves this much of the disk free, because the journal is on it too.


class ContentSaver:
    """Turns the files of one scan into entries. `recopied` counts the turn's bytes against RECOPY_BYTES."""

    def __init__(
        self, store: Store, *, is_first: bool = False, recopied: int = 0, held: HeldByGit | None = None
    ) -> None:
        self.held = held
        self._store, self.is_first, self.recopied = store, is_first, recopied
        self._settled = time.time_ns() - SETTLED_NANOSECONDS
        self._copied: dict[tuple[Zone, bool], int] = {}

    def unread(self, status: os.stat_result, zone: Zone, old: State) -> Node | None:
        """The entry of a file that has not changed, or that git holds. `zone` is the usual one in its folder.

        Most files of a large workspace need no more than this, so it must be quick.
        """
        now = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if type(old) is Node:
            if old.version != now or not (old.zone is zone or (old.zone, zone) == (Zone.IGNORED, Zone.SOURCE)):
                return None
            if not old.in_git:
                self._may_copy(status.st_size, old.zone)
            return old
        blob = self.held and self.held.blobs.get(as_in_index(now))
        return Node(status.st_mode, blob, None, now, zone, True) if blob and stat.S_ISREG(status.st_mode) else None

    def keep(self, folder: int, name: bytes, status: os.stat_result, zone: Zone, old: State = None) -> State:
        """`old` is what the last scan found under this name."""
        known = file_in(old)
        if stat.S_ISREG(status.st_mode):
            may_copy = self._may_copy(status.st_size, zone)
            if known and known.version == version(status) and not known.stamp:
                return replace(known, zone=zone)
            if known and is_mirrored(known) and _has_stamp(status, known):
                return replace(known, mode=status.st_mode)
            # Within a turn, a linked file stays linked and a copied one copied, or it would seem to have changed.
            if known and _has_stamp(status, known) and not self.is_first:
                return replace(known, mode=status.st_mode, zone=zone)
            was_read = bool(known and not known.stamp and not self.is_first and status.st_size <= COPY_BYTES)
            return self._keep_file(folder, name, status, zone, may_copy or was_read, known if was_read else None)
        if not stat.S_ISLNK(status.st_mode):
            return Gap.SPECIAL
        try:
            target = os.readlink(name, dir_fd=folder)
        except OSError:
            return None
        return Node(status.st_mode, self._store.put(target), zone=zone)

    def keep_path(self, path: bytes) -> State:
        """Keep whatever is at a path. A folder's entry has no listing."""
        with _look_at(path) as (folder, name, status):
            if status is None:
                return None
            return (
                Node(status.st_mode) if stat.S_ISDIR(status.st_mode) else self.keep(folder, name, status, Zone.SOURCE)
            )

    def _may_copy(self, size: int, zone: Zone) -> bool:
        if size > COPY_BYTES:
            return False
        is_ignored = zone in (Zone.IGNORED, Zone.IN_IGNORED)
        kind = (Zone.IGNORED if is_ignored else zone, size > SMALL_BYTES)
        self._copied[kind] = self._copied.get(kind, 0) + size
        return self._copied[kind] <= (IGNORED_BYTES if is_ignored else SOURCE_BYTES)

    def _keep_file(
        self, folder: int, name: bytes, status: os.stat_result, zone: Zone, may_copy: bool, read_before: Node | None
    ) -> State:
        try:
            fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        except FileNotFoundError:
            return None
        except OSError:
            return Node(status.st_mode, self._hard_link(folder, name, status), _stamp(status), (), zone)
        with closing_descriptor(fd):
            status = os.fstat(fd)  # An editor may have replaced the file since.
            if not stat.S_ISREG(status.st_mode):
                return Gap.SPECIAL
            link = b""
            if status.st_size > SMALL_BYTES and may_copy:
                may_copy = status.st_size <= shutil.disk_usage(self._store.folder).free - SPARE_BYTES
                may_copy &= self.recopied + status.st_size <= RECOPY_BYTES
            if not may_copy or (status.st_size > SMALL_BYTES and not read_before):
                link = self._reflink(fd, status)
                # Git never overwrites its files, so a hard link is as good as a copy of one.
                if not link and (zone is Zone.GIT or not may_copy):
                    link = self._hard_link(folder, name, status)
            if link or not may_copy:
                is_pack = zone is Zone.GIT and name.startswith(b"pack-")
                return Node(status.st_mode, link, (status.st_size, ANY_TIME) if is_pack else _stamp(status), (), zone)
            with open(fd, "rb", closefd=False) as file:
                data = file.read(status.st_size)
            is_settled = status.st_ctime_ns < self._settled
            blobs = self.held.names if self.held else {read_before.digest} if read_before and read_before.in_git else ()
            if blobs and (blob := blob_name(data)) in blobs:
                # Its size is needed later, so a version that is not to be trusted gets a time that never matches.
                now = version(status) if is_settled else (*version(status)[:3], 0)
                return Node(status.st_mode, blob, None, now, zone, True)
            if status.st_size > SMALL_BYTES and not self.is_first:
                self.recopied += status.st_size
            return Node(status.st_mode, self._store.put(data), None, version(status) if is_settled else (), zone)

    def _reflink(self, fd: int, status: os.stat_result) -> bytes:
        """The name of a reflink to this file in the store. Empty if it is small, or none can be made."""
        link = b"%d-%d-%d" % (status.st_dev, status.st_ino, status.st_ctime_ns)
        if status.st_size <= SMALL_BYTES:
            return b""
        if not os.path.exists(path := self._store.link_path(link)):
            try:
                with tempfile.NamedTemporaryFile(dir=self._store.links) as clone, suppress(FileExistsError):
                    reflink(fd, clone.fileno())
                    os.utime(clone.name, ns=(status.st_atime_ns, status.st_mtime_ns))
                    os.link(clone.name, path)
            except OSError:
                return b""
            self._store.unsynced.add(self._store.links)
        return link

    def _hard_link(self, folder: int, name: bytes, status: os.stat_result) -> bytes:
        link = b"%d-%d" % (status.st_dev, status.st_ino)
        try:
            with suppress(FileExistsError):
                os.link(name, self._store.link_path(link), src_dir_fd=folder, follow_symlinks=False)
                self._store.unsynced.add(self._store.links)
        except OSError:
            return b""
        return link


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _has_stamp(status: os.stat_result, entry: Node) -> bool:
    return entry.stamp in (_stamp(status), (status.st_size, ANY_TIME))


def is_mirrored(entry: Node) -> bool:
    """Whether it is one of git's objects, kept by a link in a mirror."""
    return entry.stamp is not None and b"/" in entry.digest


def is_kept(store: Store, state: State) -> bool:
    """Whether this state can be brought back. A hard link loses its content when the file is overwritten in place."""
    if not isinstance(state, Node) or not state.stamp:
        return not isinstance(state, Gap)
    with suppress(OSError):
        return bool(state.digest) and _has_stamp(os.lstat(store.link_path(state.digest)), state)
    return False


def write_out(store: Store, entry: Node, folder: int, name: str, replaces: str | None) -> None:
    """Create `name` in a folder from a kept file. It gets the owner and attributes of the file that it replaces."""
    if stat.S_ISLNK(entry.mode):
        os.symlink(store.get(entry.digest), name, dir_fd=folder)
    elif not entry.stamp:
        fill(folder, name, store.get(entry.digest), entry.mode, replaces)
    else:
        kept, path = store.link_path(entry.digest), f"/proc/self/fd/{folder}/{name}"
        if is_mirrored(entry) or entry.digest.count(b"-") == 1:  # A hard link: this is the original file.
            os.link(kept, path)
        else:
            with open(kept, "rb") as source, open(path, "xb") as clone:
                reflink(source.fileno(), clone.fileno())
            os.utime(path, ns=(time.time_ns(), os.stat(kept).st_mtime_ns))
        os.chmod(path, stat.S_IMODE(entry.mode))


class Present:
    """What is at a path now. Its content is read only if a comparison needs it."""

    def __init__(self, path: bytes) -> None:
        self._path = path
        self._digest: bytes | None = None
        with _look_at(path) as (_, _, status):
            self.status = status

    @property
    def is_folder(self) -> bool:
        return self.status is not None and stat.S_ISDIR(self.status.st_mode)

    def matches(self, state: State) -> bool:
        if self.status is None or not isinstance(state, Node):
            return self.status is None and state is None
        if self.is_folder or state.stamp or self.status.st_mode != state.mode:
            return same(Node(self.status.st_mode, stamp=state.stamp if _has_stamp(self.status, state) else None), state)
        if self._digest is None:
            self._digest = b""
            with suppress(OSError), _look_at(self._path) as (folder, name, status):
                if status and status.st_size <= COPY_BYTES:
                    self._digest = digest_of(_read(folder, name, status))
        return self._digest == state.digest


@contextmanager
def _look_at(path: bytes) -> Iterator[tuple[int, bytes, os.stat_result | None]]:
    """A path's open folder, its name, and its status. That is None if it is missing, or lies behind a symbolic link."""
    parent, name = os.path.split(path)
    folder, status = -1, None
    with permitted(os.fsdecode(parent)), ExitStack() as stack:
        with suppress(OSError):
            stack.callback(os.close, folder := open_folder(os.fsdecode(parent)))
            status = os.lstat(name, dir_fd=folder)
        yield folder, name, status


def _read(folder: int, name: bytes, status: os.stat_result) -> bytes:
    if stat.S_ISLNK(status.st_mode):
        return os.readlink(name, dir_fd=folder)
    with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb") as file:
        return file.read()
