"""The file system of a sandbox as a table of mounts, and the bubblewrap arguments that build it."""

import os
from enum import Enum

from msgspec import Struct

from fleetd.workspace.names import within

_MOST_LINKS = 40


class Backing(Enum):
    HOST = "the host's own folder"
    KEPT = "a folder of fleetd's that commands write to, and that lasts"
    EMPTY = "made anew for each command"
    LINK = "a symbolic link"


class Cover(Enum):
    PINNED = "it cannot be renamed"
    READ_ONLY = "it cannot be changed"
    HIDDEN = "it cannot be read"


class Mount(Struct, frozen=True):
    backing: Backing
    options: tuple[str, ...]
    hides: bool = False


def follow(path: str) -> tuple[str, dict[str, str]]:
    """The real path, and the target of each link on the way to it."""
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

    def __init__(self) -> None:
        self._table: dict[str, Mount] = {}

    def __len__(self) -> int:
        return sum(mount.backing is not Backing.LINK for mount in self._table.values())

    def put(self, path: str, backing: Backing, *options: str) -> None:
        self._table[path] = Mount(backing, options)

    def link(self, path: str, target: str) -> None:
        self._table.setdefault(path, Mount(Backing.LINK, ("--symlink", target)))

    def trace(self, path: str) -> str:
        """The real path. Each link on the way to it is recreated in the sandbox."""
        real, links = follow(path)
        for link, target in links.items():
            self.link(link, target)
        return real

    def show(self, path: str) -> None:
        """Make a host path readable, unless it already is."""
        if os.path.exists(path) and not self.shows(real := self.trace(path)):
            self.bind(real, writable=False)

    def bind(self, real: str, *, writable: bool) -> None:
        self.put(real, Backing.HOST, "--bind" if writable else "--ro-bind-try", real)

    def freeze(self, real: str) -> None:
        """Make a path read-only and immovable, if commands could otherwise change it."""
        if self.can_change(real):
            self.pin_folders_above(real)
            self.bind(real, writable=False)

    def freeze_names_in(self, folder: str) -> None:
        """Nothing can be mounted on a link, so the folder that holds it becomes read-only. Its subfolders do not."""
        if self.can_change(folder):
            self.freeze(folder)
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False) and entry.path not in self._table:
                        self.bind(entry.path, writable=True)

    def hide(self, real: str) -> None:
        if not self.shows(real) or not os.path.exists(real):
            return
        self.pin_folders_above(real)
        options = ("--tmpfs",) if os.path.isdir(real) else ("--ro-bind", os.devnull)
        self._table[real] = Mount(Backing.EMPTY, options, hides=True)

    def pin_folders_above(self, real: str) -> None:
        """A mount point cannot be renamed. Without this, a command could move a protected path along with a parent."""
        folder = os.path.dirname(real)
        while folder not in self._table and self.can_change(folder):
            if os.path.isdir(folder):
                self.bind(folder, writable=True)
            folder = os.path.dirname(folder)

    def shows(self, real: str) -> bool:
        mount = self._table.get(self._holder(real))
        return mount is not None and mount.backing is Backing.HOST

    def has_mounts_below(self, real: str) -> bool:
        return any(path.startswith(f"{real}/") for path in self._table)

    def can_change(self, real: str) -> bool:
        return self.shows(real) and self._table[self._holder(real)].options[0] == "--bind"

    def writable_roots(self) -> list[str]:
        """The outermost of the host's folders that a command can write to."""
        roots: list[str] = []
        for path in sorted(filter(self.can_change, self._table)):
            if not any(within(path, root) for root in roots):
                roots.append(path)
        return roots

    def fixed_below(self, root: str) -> tuple[str, ...]:
        """The mounts in a folder through which the host's files cannot be changed."""
        return tuple(path for path in self._table if within(path, root) and not self.can_change(path))

    def covers(self) -> dict[str, Cover]:
        """The mounts that keep a command from something of the host's which it could reach if they came off."""
        covers = {}
        for path, mount in self._table.items():
            parent = os.path.dirname(path)
            if mount.hides and self.shows(parent):
                covers[path] = Cover.HIDDEN
            elif mount.backing is not Backing.LINK and self.can_change(parent):
                covers[path] = Cover.PINNED if self.can_change(path) else Cover.READ_ONLY
        return covers

    def arguments(self) -> list[str]:
        arguments: list[str] = []
        for path in sorted(self._table):
            mount, holder = self._table[path], self._holder(os.path.dirname(path))
            outer = self._table.get(holder)
            if outer and outer.backing is Backing.HOST and (mount.backing is Backing.LINK or not os.path.exists(path)):
                continue
            if outer and outer.backing is Backing.KEPT:
                arguments += self._guard(holder, outer.options[-1], path)
            arguments += (*mount.options, path)
        return arguments

    def _guard(self, holder: str, source: str, path: str) -> tuple[str, ...]:
        """bubblewrap follows links as it makes a mount point, so none is made among files that a command left."""
        name = os.path.relpath(path, holder).split("/")[0]
        top, left = os.path.join(holder, name), os.path.join(source, name)
        if os.path.islink(left) or os.path.isfile(left):
            os.unlink(left)
        if top == path:
            return ()
        self.put(top, Backing.EMPTY, "--tmpfs")
        return ("--tmpfs", top)

    def _holder(self, path: str) -> str:
        while path not in self._table and path != "/":
            path = os.path.dirname(path)
        return path
