"""The files that `grep` has to read, and their text. They are those of the walk that ripgrep does not rule out."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from itertools import chain, compress

from msgspec import Struct

from fleetd.workspace.encoding import BOM, HEAD_BYTES, decode, decode_blocks, is_binary, plain
from fleetd.workspace.files.reading import contents
from fleetd.workspace.files.ripgrep import Ripgrep, Run
from fleetd.workspace.paths.walk import Folder, version_of

FILE_BYTES = 256 << 20
_WHOLE_BYTES = 4 << 20
_SMALL_BYTES = 1 << 16
FEWEST_FILES = 64
"""Python reads fewer files than this in the time that ripgrep takes to start."""
# Two batches are open at once, and a process may be limited to 1,024 descriptors.
_BATCH_FOLDERS = 400
_USUAL_SECONDS = 2.0


class _Chosen(Struct):
    folder: Folder
    fd: int
    names: list[str]


def candidates(
    folders: Iterator[Folder], choose: Callable[[Folder], list[str]], ripgrep: Ripgrep | None
) -> Iterator[tuple[int, str, str]]:
    """An open folder, the name of a file in it, and that file's path from the root, in the order of the walk."""
    if ripgrep is None:
        yield from ((folder.fd, name, folder.prefix + name) for folder in folders for name in choose(folder))
        return
    with ExitStack() as stack:
        batch = stack.enter_context(closing(_Batch(folders, choose, ripgrep)))
        batch.start()
        # The walk goes on while ripgrep works on one batch, and ripgrep works on the next while this one is read.
        while batch.chosen:
            following = stack.enter_context(closing(_Batch(folders, choose, ripgrep)))
            remaining = batch.finish()
            following.start()
            yield from remaining
            batch.close()
            batch = following


def text_of(folder: int, name: str) -> Iterator[str]:
    """A text file in parts that are whole lines, each ended by LF. A binary file has none."""
    fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    try:
        status = os.fstat(fd)
        size = status.st_size if stat.S_ISREG(status.st_mode) else 0
        if not size or (size > _SMALL_BYTES and is_binary(os.pread(fd, HEAD_BYTES, 0))):
            return
        if size > FILE_BYTES:
            raise OSError
        if size > _WHOLE_BYTES:
            with open(fd, "rb", closefd=False) as file:
                yield from _whole_lines(decode_blocks(file) or iter(()))
        elif decoded := decode(contents(fd, size)):
            yield _ended(decoded.text.removeprefix(BOM))
    finally:
        os.close(fd)


def _whole_lines(blocks: Iterator[str]) -> Iterator[str]:
    unended: list[str] = []
    for block in chain([next(blocks, "").removeprefix(BOM)], blocks):
        if end := block.rfind("\n") + 1:
            yield _ended("".join((*unended, block[:end])))
            unended = []
        if end < len(block):
            unended.append(block[end:])
    if unended:
        yield _ended("".join(unended))


def _ended(text: str) -> str:
    text = plain(text)
    return text if text.endswith("\n") else text + "\n"


class _Batch:
    """Some folders, which are held open so that no link can take the place of one."""

    def __init__(self, folders: Iterator[Folder], choose: Callable[[Folder], list[str]], ripgrep: Ripgrep) -> None:
        self._ripgrep = ripgrep
        self.chosen: list[_Chosen] = []
        self._run: Run | None = None
        try:
            for folder in folders:
                if names := choose(folder):
                    self.chosen.append(_Chosen(folder, os.dup(folder.fd), names))
                    if len(self.chosen) == _BATCH_FOLDERS:
                        break
        except BaseException:
            self.close()
            raise

    def start(self, most_bytes: int | None = None) -> None:
        if sum(len(each.names) for each in self.chosen) >= FEWEST_FILES:
            self._run = self._ripgrep.start_ruling_out([each.fd for each in self.chosen], self._left_out(), most_bytes)

    def finish(self) -> list[tuple[int, str, str]]:
        """The files that may match."""
        paths = [list(map(f"{each.fd}/".__add__, each.names)) for each in self.chosen]
        # Asking for each file's size slows ripgrep by a quarter, so that waits until there seems to be a huge one.
        if self._run and not self._run.ends_within(_USUAL_SECONDS):
            self._run.close()
            self.start(FILE_BYTES)
        ruled_out = set(os.fsdecode(self._run.finish()[0]).split("\0")[:-1]) if self._run else set()
        remaining: list[tuple[int, str, str]] = []
        for each, in_folder in zip(self.chosen, paths, strict=True):
            # Where names have changed meanwhile, ripgrep may have judged another file, or followed a link.
            is_same = each.folder.version is not None and each.folder.version == version_of(each.fd)
            if not (is_same and ruled_out.issuperset(in_folder)):
                names = compress(each.names, (not is_same or path not in ruled_out for path in in_folder))
                remaining += ((each.fd, name, each.folder.prefix + name) for name in names)
        self._ripgrep.is_thorough |= self._run is not None and len(remaining) > sum(map(len, paths)) / 10
        return remaining

    def close(self) -> None:
        if self._run:
            self._run.close()
        while self.chosen:
            os.close(self.chosen.pop().fd)
        self._run = None

    def _left_out(self) -> set[str]:
        """The other files in these folders. A bare name is cheaper for ripgrep, where no chosen file has it."""
        others = [(each.fd, name) for each in self.chosen for name in each.folder.left_out]
        for each in self.chosen:
            if len(each.names) < len(each.folder.files):
                others += ((each.fd, name) for name in set(each.folder.files).difference(each.names))
        chosen = {name for each in self.chosen for name in each.names} if others else set()
        return {f"{fd}/{name}" if name in chosen else name for fd, name in others}
