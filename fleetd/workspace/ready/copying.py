"""Reading a folder as an overlay shows it, and copying from it. No link is followed, since agents can plant them."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from itertools import islice

from msgspec import Struct

from fleetd.workspace.paths.atomic import closing_descriptor, reflink
from fleetd.workspace.paths.confine import open_folder
from fleetd.workspace.ready.relocation import MOST_BYTES, Relocation

_OPAQUE = "user.overlay.opaque"
_FEW_FILES, _FEW_BYTES = 200, 1 << 20


class Item(Struct):
    """A name in the folder `prefix`, which is "" or ends with a slash. `fd` is that folder, until the walk goes on."""

    prefix: str
    entry: os.DirEntry[str]
    fd: int


def is_opaque(folder: str) -> bool:
    """Whether this folder of an overlay's upper layer hides the one below it."""
    with suppress(OSError):
        return os.getxattr(folder, _OPAQUE, follow_symlinks=False) == b"y"
    return False


def items(stack: list[str], skip: Callable[[str], bool] = lambda _: False) -> Iterator[Item]:
    """All that is in a folder, or in an upper folder over a lower one. A folder comes before what it holds."""
    ahead = [("", stack)]
    while ahead:
        prefix, folders = ahead.pop()
        below: dict[str, list[str]] = {}
        seen: set[str] = set()
        for folder in folders:
            with ExitStack() as opened:
                try:
                    fd = opened.enter_context(closing_descriptor(open_folder(folder)))
                    entries = list(opened.enter_context(os.scandir(fd)))
                except (FileNotFoundError, NotADirectoryError, PermissionError):
                    continue
                for entry in entries:
                    name, is_folder = entry.name, entry.is_dir(follow_symlinks=False)
                    if name not in seen:
                        seen.add(name)
                        if not skip(prefix + name):
                            below |= {name: [f"{folder}/{name}"]} if is_folder else {}
                            yield Item(prefix, entry, fd)
                    elif is_folder and name in below and not is_opaque(below[name][0]):
                        below[name].append(f"{folder}/{name}")
        ahead += ((f"{prefix}{name}/", folders) for name, folders in below.items())


def is_small(stack: list[str]) -> bool:
    sizes = [item.entry.stat(follow_symlinks=False).st_size for item in islice(items(stack), _FEW_FILES)]
    return len(sizes) < _FEW_FILES and sum(sizes) < _FEW_BYTES


class Copier(Struct, frozen=True):
    """Copies from the folder that is known as `source` in the working tree `top`, to the folder `target`."""

    relocation: Relocation
    top: str
    source: str
    target: str

    def everything(self, stack: list[str], skip: Callable[[str], bool] = lambda _: False) -> None:
        for item in items(stack, skip):
            self.copy(item)

    def upper_layer(self, upper: str) -> None:
        """Copy an overlay's changes, with its marks for what has been deleted."""
        for item in items([upper]):
            name = item.prefix + item.entry.name
            if stat.S_ISCHR(item.entry.stat(follow_symlinks=False).st_mode):
                self.mark_deleted(name)
            else:
                self.copy(item)
                if is_opaque(f"{upper}/{name}"):
                    os.setxattr(f"{self.target}/{name}", _OPAQUE, b"y")

    def mark_deleted(self, name: str) -> None:
        os.mknod(self._cleared(name), stat.S_IFCHR, 0)

    def relocate(self, item: Item) -> bool:
        """Copy a link or a file only if it has to differ in the worktree, and say whether it had to."""
        entry, folder = item.entry, f"{self.source}/{item.prefix}"[:-1]
        if entry.is_symlink():
            old = os.readlink(entry.name, dir_fd=item.fd)
            if (new := self.relocation.link(old, folder, self.top)) != old:
                os.symlink(new, self._cleared(item.prefix + entry.name))
            return new != old
        return self.relocation.concerns(folder, entry.name) and self.rewrite(item)

    def rewrite(self, item: Item) -> bool:
        status = item.entry.stat(follow_symlinks=False)
        if not stat.S_ISREG(status.st_mode) or status.st_size > MOST_BYTES:
            return False
        with open(_opened(item), "rb") as file:
            old = file.read(MOST_BYTES)
        if (new := self.relocation.content(old)) != old:
            with open(_created(self._cleared(item.prefix + item.entry.name), status), "wb") as copy:
                copy.write(new)
        return new != old

    def copy(self, item: Item) -> None:
        """Pipes, sockets and devices are left out, and so is what has just gone or cannot be read."""
        entry, target = item.entry, f"{self.target}/{item.prefix}{item.entry.name}"
        with suppress(FileNotFoundError, PermissionError):
            if entry.is_dir(follow_symlinks=False):
                os.mkdir(target)
            elif self.relocate(item):
                return
            elif entry.is_symlink():
                os.symlink(os.readlink(entry.name, dir_fd=item.fd), target)
            elif entry.is_file(follow_symlinks=False):
                with closing_descriptor(_opened(item)) as source:
                    _copy_file(source, target)

    def _cleared(self, name: str) -> str:
        os.makedirs(os.path.dirname(path := f"{self.target}/{name}"), exist_ok=True)
        with suppress(FileNotFoundError):
            os.unlink(path)
        return path


def _opened(item: Item) -> int:
    return os.open(item.entry.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=item.fd)


def _created(path: str, like: os.stat_result) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, like.st_mode & 0o777)


def _copy_file(source: int, path: str) -> None:
    """The time is kept, because Python trusts a compiled file only while its source has the same one."""
    status = os.fstat(source)
    with closing_descriptor(_created(path, status)) as target:
        try:
            reflink(source, target)
        except OSError:
            while os.sendfile(target, source, None, 1 << 30):
                pass
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
