"""The file system of a sandbox as a table of mounts. It says nothing about how they are made."""

import os
from collections.abc import Iterator
from enum import Enum

from msgspec import Struct

from fleetd.workspace.paths import lookups
from fleetd.workspace.paths.closed_folders import remove_tree
from fleetd.workspace.paths.names import within

_MOST_LINKS = 40


class MountKind(Enum):
    HOST_READ = "a path of the host's, read-only"
    HOST_WRITE = "a path of the host's, which commands can change"
    OWN_READ = "a file or folder that fleetd supplies, read-only"
    OWN_WRITE = "a folder of fleetd's, which commands can change and which outlasts them"
    OVERLAY = "a folder of the host's under a writable layer"
    EMPTY = "an empty folder, made anew for each sandbox"
    PROC = "the sandbox's own /proc"
    DEV = "the sandbox's own /dev"
    LINK = "a symbolic link"


class Cover(Enum):
    PINNED = "it cannot be renamed"
    READ_ONLY = "it cannot be changed"
    HIDDEN = "it cannot be read"


class Mount(Struct, frozen=True):
    """`source` is a host path, or a link's target. An overlay with no `layer` loses its changes with its sandbox."""

    kind: MountKind
    source: str = ""
    layer: tuple[str, str] | None = None  # the folder that takes an overlay's changes, and its work folder
    hides: bool = False
    size: int = 0  # the bytes that an empty folder may take, if that is more than a little
    above: str = ""  # a folder of changes that an overlay with no `layer` starts from

    @property
    def is_hosts(self) -> bool:
        return self.kind in (MountKind.HOST_READ, MountKind.HOST_WRITE)


def follow(path: str) -> tuple[str, dict[str, str]]:
    """The real path, and the target of each link on the way to it."""
    lookups.depend_on(path)
    real, ahead, links, hops = "/", path.split("/"), {}, 0
    while ahead:
        step = os.path.normpath(f"{real.rstrip('/')}/{ahead.pop(0)}")
        if hops < _MOST_LINKS and os.path.islink(step):
            target = links[step] = os.readlink(step)
            real, ahead, hops = "/" if os.path.isabs(target) else real, target.split("/") + ahead, hops + 1
        else:
            real = step
    return real, links


class Mounts:
    """Mounts by destination, in any order. A host path keeps its place, and so do the links that lead to it."""

    def __init__(self, like: "Mounts | None" = None) -> None:
        self._table: dict[str, Mount] = dict(like._table) if like is not None else {}

    def is_like(self, other: "Mounts") -> bool:
        return self._table == other._table

    def __len__(self) -> int:
        return sum(mount.kind is not MountKind.LINK for mount in self._table.values())

    def put(
        self, path: str, kind: MountKind, source: str = "", layer: tuple[str, str] | None = None, above: str = ""
    ) -> None:
        self._table[path] = Mount(kind, source, layer, above=above)

    def put_memory(self, path: str, size: int) -> None:
        self._table[path] = Mount(MountKind.EMPTY, size=size)

    def link(self, path: str, target: str) -> None:
        self._table.setdefault(path, Mount(MountKind.LINK, target))

    def trace(self, path: str) -> str:
        """The real path. Each link on the way to it is recreated in the sandbox."""
        real, links = follow(path)
        for link, target in links.items():
            self.link(link, target)
        return real

    def show(self, path: str) -> None:
        """Make a host path readable, unless it already is."""
        if lookups.exists(path) and not self.shows(real := self.trace(path)):
            self.bind(real, writable=False)

    def bind(self, real: str, *, writable: bool) -> None:
        self.put(real, MountKind.HOST_WRITE if writable else MountKind.HOST_READ, real)

    def freeze(self, real: str) -> None:
        """Make a path read-only and immovable, if commands could otherwise change it."""
        if self.can_change(real):
            self.pin_folders_above(real)
            self.bind(real, writable=False)

    def freeze_names_in(self, folder: str) -> None:
        """Nothing can be mounted on a link, so the folder that holds it becomes read-only. Its subfolders do not."""
        if self.can_change(folder):
            self.freeze(folder)
            for entry in lookups.entries(folder):
                if entry.is_dir(follow_symlinks=False) and entry.path not in self._table:
                    self.bind(entry.path, writable=True)

    def hide(self, real: str, stand_in: str | None = None) -> None:
        if not self.shows(real) or not lookups.exists(real):
            return
        self.pin_folders_above(real)
        kind, source = (MountKind.EMPTY, "") if lookups.isdir(real) else (MountKind.OWN_READ, os.devnull)
        self._table[real] = Mount(MountKind.OWN_READ if stand_in else kind, stand_in or source, hides=True)

    def drop_below(self, real: str) -> None:
        """Take away the mounts that would show a part of this path even when it is hidden."""
        for path in [path for path in self._table if path.startswith(f"{real}/")]:
            del self._table[path]

    def pin_folders_above(self, real: str) -> None:
        """A mount point cannot be renamed. Without this, a command could move a protected path along with a parent."""
        folder = os.path.dirname(real)
        while folder not in self._table and self.can_change(folder):
            if lookups.isdir(folder):
                self.bind(folder, writable=True)
            folder = os.path.dirname(folder)

    def shows(self, real: str) -> bool:
        mount = self._table.get(self._holder(real))
        return mount is not None and mount.is_hosts

    def has_mounts_below(self, real: str) -> bool:
        return any(path.startswith(f"{real}/") for path in self._table)

    def can_change(self, real: str) -> bool:
        return self.shows(real) and self._table[self._holder(real)].kind is MountKind.HOST_WRITE

    def writable_roots(self) -> list[str]:
        """The outermost of the host's folders that a command can write to."""
        roots: list[str] = []
        for path in sorted(path for path, mount in self._table.items() if mount.kind is MountKind.HOST_WRITE):
            if not any(within(path, root) for root in roots):
                roots.append(path)
        return roots

    def fixed_below(self, root: str) -> tuple[str, ...]:
        """The mounts in a folder through which the host's files cannot be changed."""
        return tuple(path for path in self._table if within(path, root) and not self.can_change(path))

    def covers(self) -> dict[str, Cover]:
        """The mounts that hide or protect a host path, which a command could reach if they were removed."""
        covers = {}
        for path, mount in self._table.items():
            parent = os.path.dirname(path)
            if mount.hides and self.shows(parent):
                covers[path] = Cover.HIDDEN
            elif mount.kind not in (MountKind.LINK, MountKind.OVERLAY) and self.can_change(parent):
                covers[path] = Cover.PINNED if self.can_change(path) else Cover.READ_ONLY
        return covers

    def in_order(self) -> Iterator[tuple[str, Mount]]:
        """The mounts to make, each after the folders that hold it."""
        for path in sorted(self._table):
            mount, holder = self._table[path], self._holder(os.path.dirname(path))
            outer = self._table.get(holder)
            if outer and outer.is_hosts and (mount.kind is MountKind.LINK or not lookups.exists(path)):
                continue
            if not (outer and outer.kind is MountKind.OWN_WRITE and mount.kind is MountKind.LINK):
                yield path, mount

    def make_way(self) -> None:
        """Prepare the mount points and links in folders that commands write to. No command may run meanwhile.

        bubblewrap follows links when it makes a mount point, so one that a command left in the way is removed.
        """
        for path, mount in sorted(self._table.items()):
            holder = self._holder(os.path.dirname(path))
            if (outer := self._table.get(holder)) is None or outer.kind is not MountKind.OWN_WRITE:
                continue
            place, (*folders, name) = outer.source, os.path.relpath(path, holder).split("/")
            for folder in folders:
                _make_folder(place := os.path.join(place, folder))
            place = os.path.join(place, name)
            if mount.kind is MountKind.LINK:
                if not os.path.islink(place) or os.readlink(place) != mount.source:
                    _remove(place)
                    os.symlink(mount.source, place)
            elif not mount.source or os.path.isdir(mount.source):
                _make_folder(place)
            elif os.path.islink(place) or not os.path.isfile(place):
                _remove(place)

    def _holder(self, path: str) -> str:
        while path not in self._table and path != "/":
            path = path.rpartition("/")[0] or "/"
        return path


def _make_folder(path: str) -> None:
    if os.path.islink(path) or not os.path.isdir(path):
        _remove(path)
        os.mkdir(path)
    elif not os.access(path, os.R_OK | os.W_OK | os.X_OK):
        os.chmod(path, 0o700)


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        remove_tree(path)
    elif os.path.lexists(path):
        os.unlink(path)
