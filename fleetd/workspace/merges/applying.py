"""Writing the difference between two versions into a folder. A file that someone else has changed is never overwritten.

Each file is replaced in one step, and one that is already as it should be is passed over. So after a crash, the same
call finishes the job. Every call blocks.
"""

import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fleetd.workspace.git.runner import CHECKOUT_SECONDS
from fleetd.workspace.merges.versions import LINK, Blob, Checkout, FileEdit
from fleetd.workspace.paths.atomic import STAGED_PREFIX, fill, staging
from fleetd.workspace.paths.confine import open_folder

_BATCH = 200
_OTHER = Blob("", "")  # stands for a folder, a pipe or the like


def apply(checkout: Checkout, edits: list[FileEdit], *, is_resumed: bool = False) -> list[str]:
    """Make all of the edits, or none. Returns the paths that are in the way, because they are in neither state.

    `is_resumed` says that an earlier try may have made some, which are taken back if the rest cannot follow.
    """
    if is_resumed:
        for folder in {os.path.dirname(edit.path) for edit in edits}:
            for staged in Path(checkout.top, folder).glob(f"{STAGED_PREFIX}*"):
                staged.unlink()
    present = {edit.path: _present(checkout.top, edit) for edit in edits}
    removed = {edit.path for edit in edits if edit.new is None}
    in_the_way = [edit.path for edit in edits if _is_blocked(checkout.top, edit, present[edit.path], removed)]
    made = [edit for edit in edits if is_resumed and present[edit.path] == edit.new]
    try:
        in_the_way = in_the_way or _make(checkout, [edit for edit in edits if present[edit.path] != edit.new], made)
    except BaseException:
        _take_back(checkout, made)
        raise
    if in_the_way:
        _take_back(checkout, made)
    else:
        checkout.note_written(edits)
    return in_the_way


def _take_back(checkout: Checkout, made: list[FileEdit]) -> None:
    _make(checkout, [FileEdit(edit.path, edit.new, edit.old) for edit in made], [])


def _is_blocked(top: str, edit: FileEdit, present: Blob | None, removed: set[str]) -> bool:
    if present not in (edit.old, edit.new):
        return True
    if edit.new is None or present is not None:
        return False
    # A new file needs its own place and its folders' places, once the files that are to be removed have gone.
    for parent in map(str, Path(edit.path).parents[:-1]):
        if os.path.islink(real := f"{top}/{parent}") or (os.path.exists(real) and not os.path.isdir(real)):
            return parent not in removed
    below = (path for path in Path(top, edit.path).rglob("*") if path.is_symlink() or not path.is_dir())
    return any(str(path.relative_to(top)) not in removed for path in below)


def _make(checkout: Checkout, edits: list[FileEdit], made: list[FileEdit]) -> list[str]:
    """Removals come first, since they may make room. Each file is looked at once more just before it is replaced."""
    edits, in_the_way = sorted(edits, key=lambda edit: edit.new is not None), []
    for start in range(0, len(edits), _BATCH):
        batch = edits[start : start + _BATCH]
        contents = _contents(checkout, [edit.new.id for edit in batch if edit.new])
        for edit in batch:
            if _present(checkout.top, edit) != edit.old:
                in_the_way.append(edit.path)
                continue
            if edit.new is None:
                _remove(checkout.top, edit.path)
            else:
                _write(f"{checkout.top}/{edit.path}", edit.new.mode, contents[edit.new.id])
            made.append(edit)
    return in_the_way


def _contents(checkout: Checkout, ids: list[str]) -> dict[str, bytes]:
    asked = "".join(f"{id}\n" for id in ids)
    output = os.fsencode(checkout.git("cat-file", "--batch", stdin=asked, timeout=CHECKOUT_SECONDS)) if ids else b""
    contents, position = {}, 0
    for id in ids:
        start = output.index(b"\n", position) + 1
        end = start + int(output[position:start].split()[2])
        contents[id], position = output[start:end], end + 1
    return contents


def _present(top: str, edit: FileEdit) -> Blob | None:
    """What is at the edit's path, as git would record it. A folder is not a file, so it counts as nothing."""
    known = edit.old or edit.new
    assert known is not None
    try:
        with _folder_of(f"{top}/{edit.path}") as (folder, name):
            status = os.lstat(name, dir_fd=folder)
            if stat.S_ISLNK(status.st_mode):
                mode, data = LINK, os.fsencode(os.readlink(name, dir_fd=folder))
            elif stat.S_ISREG(status.st_mode):
                with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb") as file:
                    mode, data = "100755" if status.st_mode & stat.S_IXUSR else "100644", file.read()
            else:
                return None if stat.S_ISDIR(status.st_mode) else _OTHER
    except (FileNotFoundError, NotADirectoryError):
        return None
    digest = hashlib.new("sha1" if len(known.id) == 40 else "sha256", b"blob %d\0" % len(data))
    digest.update(data)
    return Blob(mode, digest.hexdigest())


def _write(path: str, mode: str, data: bytes) -> None:
    """A file keeps its owner and its permissions, except for whether it can be run."""
    with _folder_of(path, create=True) as (folder, name), staging(folder) as staged:
        old = os.lstat(name, dir_fd=folder).st_mode if os.path.lexists(path) else 0
        if stat.S_ISDIR(old):
            for empty, _, _ in os.walk(path, topdown=False):
                os.rmdir(empty)
        if mode == LINK:
            os.symlink(data, staged, dir_fd=folder)
        else:
            fill(folder, staged, data, old if stat.S_ISREG(old) else None, name if stat.S_ISREG(old) else None)
            bits = stat.S_IMODE(os.lstat(staged, dir_fd=folder).st_mode)
            if bool(bits & stat.S_IXUSR) != (mode == "100755"):
                os.chmod(staged, bits | (bits & 0o444) >> 2 if mode == "100755" else bits & ~0o111, dir_fd=folder)
        os.rename(staged, name, src_dir_fd=folder, dst_dir_fd=folder)
        os.fsync(folder)


def _remove(top: str, path: str) -> None:
    with _folder_of(f"{top}/{path}") as (folder, name):
        os.unlink(name, dir_fd=folder)
        os.fsync(folder)
    with suppress(OSError):
        for parent in Path(path).parents[:-1]:
            with _folder_of(f"{top}/{parent}") as (folder, name):
                os.rmdir(name, dir_fd=folder)


@contextmanager
def _folder_of(path: str, *, create: bool = False) -> Iterator[tuple[int, str]]:
    folder = open_folder(os.path.dirname(path), create=create)
    try:
        yield folder, os.path.basename(path)
    finally:
        os.close(folder)
