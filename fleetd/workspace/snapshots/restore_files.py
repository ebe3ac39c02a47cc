"""Putting files and folders back, without losing anything that came later."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager

from fleetd.protocol.errors import wrong_state
from fleetd.workspace.paths.atomic import closing_descriptor, staging
from fleetd.workspace.paths.closed_folders import permitted
from fleetd.workspace.paths.confine import open_folder
from fleetd.workspace.paths.names import one_line
from fleetd.workspace.snapshots.contents import Present, write_out
from fleetd.workspace.snapshots.records import Change, Node, State, file_in, is_folder
from fleetd.workspace.snapshots.store import Store


class Move:
    """A change in the direction that it is to be made now: back for an undo, and forward again for a redo."""

    def __init__(self, change: Change) -> None:
        self.change, self.path, self.name = change, change.path, change.name
        self.source, self.target = (change.before, change.after) if change.undone else (change.after, change.before)
        self.present = Present(change.path) if not change.name else _NOT_A_FILE
        self.is_done = not change.name and self.present.matches(self.target)

    def set_source(self, state: State) -> None:
        """Record what this move replaces, which the opposite move brings back."""
        if self.change.undone:
            self.change.before = state
        else:
            self.change.after = state

    @property
    def is_as_left(self) -> bool:
        """Whether nobody has changed it since. A folder's mode is no reason to leave its files alone."""
        only_folders = not file_in(self.source) and not file_in(self.target)
        return self.present.matches(self.source) or (only_folders and self.present.is_folder)

    @property
    def is_missing(self) -> bool:
        return self.present.status is None


_NOT_A_FILE = Present(b"/")


def blocked(moves: list[Move]) -> dict[bytes, bytes]:
    """The moves that cannot be made without removing something else, each with the path that is in its way."""
    by_path, found = {move.path: move for move in moves}, {}
    parents: dict[bytes, Present] = {}
    for move in moves:
        if move.present.is_folder and file_in(move.target):
            inside = (path for path in everything_in(move.path) if path not in by_path)
            if stranger := next(inside, None):
                found[move.path] = stranger
        parent = os.path.dirname(move.path)
        while move.target and parent != b"/" and parent not in by_path:
            present = parents[parent] = parents.get(parent) or Present(parent)
            if present.status is not None:
                if not present.is_folder:
                    found[move.path] = parent
                break
            parent = os.path.dirname(parent)
    return found


def everything_in(folder: bytes) -> Iterator[bytes]:
    for parent, folders, files in os.walk(folder):
        yield from (os.path.join(parent, name) for name in (*folders, *files))


def make_moves(store: Store, moves: list[Move]) -> None:
    """Make them, in order of path. One that is made already is skipped, so an undo that broke off can go on."""
    todo = [move for move in moves if not move.is_done]
    for move in todo:
        if (entry := file_in(move.target)) and not entry.stamp:
            store.get(entry.digest)  # A damaged store shows before any file is touched.
    # A folder is emptied before it is removed, made before it is filled, and made read-only last.
    for step, order in ((_remove, todo[::-1]), (_make, todo), (_set_folder_mode, todo[::-1])):
        for move in order:
            try:
                step(store, move)
            except OSError as error:
                where = one_line(os.fsdecode(move.path))
                raise wrong_state(
                    f"Undo stopped at {where}: {error.strerror}. Mend that, and undo again to finish."
                ) from None


def _remove(_store: Store, move: Move) -> None:
    if move.is_missing or (move.target and is_folder(move.target) == move.present.is_folder):
        return
    with _parent(move.path) as (folder, name):
        try:
            (os.rmdir if move.present.is_folder else os.unlink)(name, dir_fd=folder)
        except OSError as error:
            # What is still in a folder that the run made is a cache, or is not the run's.
            if error.errno != errno.ENOTEMPTY or move.target:
                raise


def _make(store: Store, move: Move) -> None:
    entry: State = move.target
    if not isinstance(entry, Node) or (is_folder(entry) and move.present.is_folder):
        return
    with _parent(move.path) as (folder, name), staging(folder) as staged:
        if is_folder(entry):
            os.mkdir(name, stat.S_IMODE(entry.mode) | 0o700, dir_fd=folder)
        else:
            write_out(store, entry, folder, staged, None if move.is_missing or move.present.is_folder else name)
            os.rename(staged, name, src_dir_fd=folder, dst_dir_fd=folder)


def _set_folder_mode(_store: Store, move: Move) -> None:
    entry = move.target
    is_untouched = move.present.matches(move.source) or not move.present.is_folder
    if isinstance(entry, Node) and is_folder(entry) and is_untouched:
        flags = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
        with _parent(move.path) as (folder, name), closing_descriptor(os.open(name, flags, dir_fd=folder)) as pinned:
            os.chmod(f"/proc/self/fd/{pinned}", stat.S_IMODE(entry.mode))


@contextmanager
def _parent(path: bytes) -> Iterator[tuple[int, str]]:
    """A path's folder, writable for the moment even if the run made it read-only."""
    parent, name = os.path.split(os.fsdecode(path))
    with permitted(parent, os.R_OK | os.W_OK | os.X_OK), closing_descriptor(open_folder(parent, create=True)) as folder:
        yield folder, name
        os.fsync(folder)
