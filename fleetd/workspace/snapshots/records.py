"""The objects that the snapshot store holds. Paths are absolute, and are bytes because a name need not be UTF-8."""

import os
import stat
import time
from enum import IntEnum

from msgspec import Struct


class Gap(IntEnum):
    """Why nothing is known about a path, or about anything below it."""

    REGENERABLE = 1
    TOO_LARGE = 2  # Only snapshots of format 1 have this.
    OVER_BUDGET = 3
    UNREADABLE = 4
    SPECIAL = 5


class Zone(IntEnum):
    """What kind of place a path is in."""

    SOURCE = 0
    IGNORED = 1  # Git ignores the path itself.
    IN_IGNORED = 2  # Git ignores a folder above it.
    GIT = 3


class Node(Struct, frozen=True, array_like=True, gc=False):
    """A file, a symbolic link or a folder. It also holds the value of a ref, a stash or an entry of git's index.

    `digest` names the stored content, or the listing of a folder. A file that was too large to read is known by its
    `stamp` (size and modification time) instead, and its `digest` is the name of a link to it, or empty if none could
    be made. `version` lets the next scan skip what has not changed. With `in_git`, `digest` names a blob in the
    recording's mirror.
    """

    mode: int
    digest: bytes = b""
    stamp: tuple[int, int] | None = None
    version: tuple[int, ...] = ()
    zone: Zone = Zone.SOURCE
    in_git: bool = False


SETTLED_NANOSECONDS = 2_000_000_000
"""A file's times are coarse. One that changed this recently could change again without a trace in them."""

ANY_TIME = -1
"""The time in the stamp of one of git's objects. Git sets an object's time whenever it would have written it again."""

State = Node | Gap | None
"""None means that the path is known not to exist."""

Listing = dict[bytes, Node | Gap]


def folder_version(status: os.stat_result) -> tuple[int, ...]:
    """While a folder's time stays the same, so do its names. A recent time is left out, because times are coarse."""
    is_settled = status.st_ctime_ns < time.time_ns() - SETTLED_NANOSECONDS
    return (status.st_ino, status.st_ctime_ns) if is_settled else (status.st_ino,)


def is_folder(state: State) -> bool:
    return isinstance(state, Node) and stat.S_ISDIR(state.mode)


def file_in(state: State) -> Node | None:
    """The entry, if it is a file or a symbolic link."""
    return state if isinstance(state, Node) and not stat.S_ISDIR(state.mode) else None


def same(one: State, other: State) -> bool:
    """Whether nothing differs that undo would put back. A folder is compared without what it holds."""
    if not (isinstance(one, Node) and isinstance(other, Node)):
        return one == other
    if one.mode != other.mode or one.stamp != other.stamp:
        return False
    return stat.S_ISDIR(one.mode) or one.stamp is not None or one.digest == other.digest


class Author(IntEnum):
    RUN = 0
    UNCERTAIN = 1
    OTHER = 2


HEAD, INDEX, STASH = b"HEAD", b"index/", b"stash/"


class Change(Struct, omit_defaults=True):
    """A change to a file or folder or, if it has a `name`, to something in the git folder at `path`.

    A name is that of a ref, or `HEAD`, or `index/` and a path, or `stash/` and a commit.
    """

    path: bytes
    before: State
    after: State
    name: bytes = b""
    git_folder: bytes = b""  # The git folder that holds the path, if one does.
    author: Author = Author.RUN
    zone: Zone = Zone.SOURCE
    is_damage: bool = False  # A git object was deleted, or git could not read the repository afterwards.
    changed_again: bool = False  # Someone else changed it later in the same turn.
    earliest: list[State] = []  # The state before the run's first change, if someone else's change came after that.
    undone: bool = False
    was_reverted: bool = False  # Someone had put it back before the undo, so a redo does not make it again.

    @property
    def is_file(self) -> bool:
        """Whether people see it as a changed file, and not as a folder or as part of git."""
        return self.zone is not Zone.GIT and bool(file_in(self.before) or file_in(self.after))

    @property
    def is_output(self) -> bool:
        """Whether it is something new that git ignores, such as what a build makes."""
        return self.before is None and self.zone in (Zone.IGNORED, Zone.IN_IGNORED)


class ScanChanges(Struct):
    """The changes that one scan found. `previous` is the digest of the step before it."""

    previous: bytes
    changes: list[Change]


class Repository(Struct):
    """A working tree's git folder as git last read it. `refs` is the digest of its refs, stashes and HEAD."""

    common: bytes
    refs: bytes
    index: Node | None
    head: bytes
    commit: bytes


class Head(Struct):
    """A repository's HEAD during a turn."""

    name: bytes  # The branch that the run left checked out, or the commit if HEAD was detached.
    commit: bytes  # The commit that the run left it at.
    first_commit: bytes  # The commit before the run's first change.
    others_commit: bytes  # The commit that someone else last left it at.


class Mirror(Struct):
    """Links to the folder of git's `objects`, under a `name` among the store's links. `packs` has inodes and sizes."""

    name: bytes
    objects: bytes
    packs: dict[bytes, tuple[int, int]]


class Recording(Struct, tag=True):
    """A turn that is under way: the workspace as it was last scanned, and the changes so far.

    `tops` holds the workspace, and its git folder if that lies outside. `pinned` holds the paths that a file tool has
    written inside folders which are not scanned. `last_step` is the digest of the newest `ScanChanges`.
    """

    root: bytes
    tops: dict[bytes, State] = {}
    pinned: dict[bytes, State] = {}
    repositories: dict[bytes, Repository] = {}
    heads: dict[bytes, Head] = {}
    gaps: dict[Gap, list[bytes]] = {}
    last_step: bytes = b""
    recopied: int = 0
    mirror: Mirror | None = None


class Checkpoint(Struct, tag=True):
    """A turn that is over, with one change for each path or name."""

    root: bytes
    changes: list[Change]
    heads: dict[bytes, Head] = {}
    gaps: dict[Gap, list[bytes]] = {}
    undone: bool = False
    is_rewind: bool = False  # It is no turn, but several earlier ones that were undone together.
