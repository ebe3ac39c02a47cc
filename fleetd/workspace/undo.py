"""Putting paths back as a snapshot had them, without losing anything that came later."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fleetd.protocol.errors import wrong_state
from fleetd.workspace.atomic import fill, staging
from fleetd.workspace.capture import state_now
from fleetd.workspace.confine import Workspace, check_in_place, open_folder
from fleetd.workspace.manifest import Difference, Entry, State, content_of
from fleetd.workspace.names import one_line, some
from fleetd.workspace.snapshot_store import Store, digest_of


def put_back(store: Store, ws: Workspace, differences: list[Difference]) -> list[Difference]:
    """The differences that it undid. A path that is already as it was is skipped, so a broken-off undo can go on."""
    check_in_place(ws.root)
    now = {change.path: state_now(ws, os.fsencode(change.path), digest_of) for change in differences}
    todo = [change for change in differences if now[change.path] != change.before]
    if conflicts := sorted(set(_conflicts(ws, todo, now))):
        raise wrong_state(
            f"Nothing was undone, because that would lose later changes to: {some(conflicts, 20)}. "
            "Move those aside, or put them back as the run left them, and undo again."
        )
    for change in todo:
        if entry := content_of(change.before):
            store.get(entry.digest)  # A damaged store shows before any file is touched.
    # A folder is emptied before it is removed, made before it is filled, and made read-only last.
    for step, order in ((_remove, todo[::-1]), (_make, todo), (_set_folder_mode, todo[::-1])):
        for change in order:
            try:
                step(store, os.path.join(ws.root, change.path), change, now[change.path])
            except OSError as error:
                raise wrong_state(
                    f"Undo stopped at {one_line(change.path)}: {error.strerror}. Mend that, and undo again to finish."
                ) from None
    return todo


def _is_folder(state: State) -> bool:
    return isinstance(state, Entry) and state.is_folder


def _conflicts(ws: Workspace, todo: list[Difference], now: dict[str, State]) -> Iterator[str]:
    paths = {change.path for change in todo}
    for change in todo:
        present = now[change.path]
        only_folders = not any(map(content_of, (change.before, change.after))) and _is_folder(present)
        # Where there is nothing, nothing is lost: the person moved it aside, or an undo broke off in the middle.
        if present not in (None, change.after) and not only_folders:
            yield change.path
        elif _is_folder(present) and content_of(change.before):
            for folder, folders, files in os.walk(os.path.join(ws.root, change.path)):
                inside = (os.path.relpath(os.path.join(folder, name), ws.root) for name in (*folders, *files))
                yield from (path for path in inside if path not in paths)
        parent = os.path.dirname(change.path)
        while change.before and parent and parent not in paths:
            if parent not in now:
                now[parent] = state_now(ws, os.fsencode(parent), digest_of)
            if now[parent] and not _is_folder(now[parent]):
                yield parent
            parent = os.path.dirname(parent)


def _remove(_store: Store, real: str, change: Difference, present: State) -> None:
    if present is None or (change.before and _is_folder(change.before) == _is_folder(present)):
        return
    with _parent(real) as (folder, name):
        try:
            (os.rmdir if _is_folder(present) else os.unlink)(name, dir_fd=folder)
        except OSError as error:
            # What is still in a folder that the run made is ignored, or is not the run's.
            if error.errno != errno.ENOTEMPTY or change.before:
                raise


def _make(store: Store, real: str, change: Difference, present: State) -> None:
    if not (entry := change.before) or (entry.is_folder and _is_folder(present)):
        return
    with _parent(real) as (folder, name), staging(folder) as staged:
        if entry.is_folder:
            os.mkdir(name, stat.S_IMODE(entry.mode) | 0o700, dir_fd=folder)
            return
        if stat.S_ISLNK(entry.mode):
            os.symlink(store.get(entry.digest), staged, dir_fd=folder)
        else:
            fill(folder, staged, store.get(entry.digest), entry.mode, heir_of=name if content_of(present) else None)
        os.rename(staged, name, src_dir_fd=folder, dst_dir_fd=folder)


def _set_folder_mode(_store: Store, real: str, change: Difference, present: State) -> None:
    if change.before and change.before.is_folder and (present == change.after or not _is_folder(present)):
        folder = open_folder(real)
        try:
            os.fchmod(folder, stat.S_IMODE(change.before.mode))
        finally:
            os.close(folder)


@contextmanager
def _parent(real: str) -> Iterator[tuple[int, str]]:
    """A path's folder, writable for the moment even if the run made it read-only."""
    parent, name = os.path.split(real)
    folder = open_folder(parent, create=True)
    mode = stat.S_IMODE(os.fstat(folder).st_mode)
    try:
        if not mode & stat.S_IWUSR:
            os.fchmod(folder, mode | stat.S_IWUSR)
        yield folder, name
        os.fsync(folder)
    finally:
        if not mode & stat.S_IWUSR:
            with suppress(OSError):
                os.fchmod(folder, mode)
        os.close(folder)
