"""What a worktree holds that a merge does not take: ignored files, empty folders and changes to shared dependencies.

All of it is moved aside while a check runs, so that work cannot pass because of something that will not arrive. Nothing
is copied, and all of it comes back wherever a crash cuts in. Every call blocks.
"""

import os
from contextlib import ExitStack, suppress
from pathlib import Path

from fleetd.workspace.git.leftovers import is_leftover
from fleetd.workspace.git.worktree_notes import aside_folder, layers_folder
from fleetd.workspace.merges.versions import Checkout
from fleetd.workspace.paths.closed_folders import permitted, remove_tree
from fleetd.workspace.paths.dependency_folders import holds_dependencies
from fleetd.workspace.paths.gitpaths import has_cache_tag
from fleetd.workspace.paths.names import folders_holding
from fleetd.workspace.ready.copying import items
from fleetd.workspace.ready.layers import supplies_at

_ALL_ACCESS = os.R_OK | os.W_OK | os.X_OK


def move_aside(worktree: Checkout, version: str, folder: str) -> None:
    """Leave only the files of `version`, which the worktree holds. `folder` is the checkout that it will arrive in."""
    aside, supplied = aside_folder(worktree.top), supplies_at(worktree.top).folders
    os.makedirs(aside, 0o700, exist_ok=True)
    for name in _others(worktree, version):
        path, place = f"{worktree.top}/{name}", f"{aside}/files/{name}"
        os.makedirs(os.path.dirname(place), exist_ok=True)
        is_in_both = path not in supplied and _is_empty(path) and _is_empty(f"{folder}/{name}")
        _move(path, place)
        # An empty folder that the checkout has too, as for a submodule that is not checked out, is no difference.
        if is_in_both:
            os.mkdir(path)
    with suppress(FileNotFoundError):
        os.rename(layers_folder(worktree.top), f"{aside}/layers")
    _all_aside(worktree).touch()


def clear(worktree: Checkout, version: str) -> None:
    """If all is aside, delete whatever is no part of `version`. The check was given that, or has made it."""
    if _all_aside(worktree).exists():
        os.makedirs(discarded := f"{aside_folder(worktree.top)}/discarded", exist_ok=True)
        for name in _others(worktree, version):
            _move(f"{worktree.top}/{name}", f"{discarded}/{os.urandom(8).hex()}")
        remove_tree(layers_folder(worktree.top))


def finish_cut_move(worktree: Checkout) -> None:
    """If a crash left only some of the files aside, move them back."""
    if not _all_aside(worktree).exists():
        move_back(worktree)


def move_back(worktree: Checkout) -> None:
    """If all is aside, the worktree must have been cleared."""
    if os.path.isdir(aside := aside_folder(worktree.top)):
        _all_aside(worktree).unlink(missing_ok=True)
        if os.path.isdir(f"{aside}/files"):
            _move_into(f"{aside}/files", worktree.top)
        with suppress(FileNotFoundError):
            os.rename(f"{aside}/layers", layers_folder(worktree.top))
        remove_tree(aside)


def written_since(worktree: Checkout, version: str, since_ns: int) -> list[str]:
    """The paths outside `version` in which a file has been written since then, other than tools' caches."""
    top, uppers = worktree.top, {layer.place: layer.upper for layer in supplies_at(worktree.top).shared()}

    def is_written(name: str) -> bool:
        path = f"{top}/{name}"
        if not _is_folder(path):  # Moving it aside has changed its other time.
            return os.lstat(path).st_mtime_ns > since_ns and not is_leftover(top, name, ignored=False)
        if has_cache_tag(path) and not holds_dependencies(path, ignored=True):
            return False
        inner = items([uppers.get(path, path)], lambda each: is_leftover(top, f"{name}/{each}", ignored=False))
        files = (item.entry for item in inner if not item.entry.is_dir(follow_symlinks=False))
        return any(file.stat(follow_symlinks=False).st_ctime_ns > since_ns for file in files)

    return sorted(filter(is_written, _others(worktree, version)))


def _others(worktree: Checkout, version: str) -> list[str]:
    """The topmost paths that are no part of the version. Git would pass over pipes, and all that is named `.git`."""
    files = worktree.files(version)
    folders = folders_holding(files)
    ahead, others = [""], []
    while ahead:
        prefix = ahead.pop()
        with permitted(folder := f"{worktree.top}/{prefix}"[:-1]), os.scandir(folder) as listing:
            entries = [(prefix + entry.name, entry.is_dir(follow_symlinks=False)) for entry in listing]
        for name, is_folder in entries:
            if is_folder and name in folders:
                ahead.append(f"{name}/")
            elif is_folder or not (name in files or name == f"{prefix}.git"):  # That leads to its git folder.
                others.append(name)
    return others


def _move_into(source: str, target: str) -> None:
    """Where both have a file, the target's stays, because that one is part of the version."""
    with permitted(source), permitted(target):
        for name in os.listdir(source):
            old, new = f"{source}/{name}", f"{target}/{name}"
            if not os.path.lexists(new):
                _move(old, new)
            elif _is_folder(old) and _is_folder(new):
                _move_into(old, new)


def _move(source: str, target: str) -> None:
    """Tools leave folders that cannot be written to, as Go does, and such a folder cannot be moved."""
    with ExitStack() as stack:
        for folder in (os.path.dirname(source), os.path.dirname(target), *[source] * _is_folder(source)):
            stack.enter_context(permitted(folder, _ALL_ACCESS))
        os.rename(source, target)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _is_empty(path: str) -> bool:
    with suppress(OSError), os.scandir(path) as listing:
        return _is_folder(path) and not any(listing)
    return False


def _all_aside(worktree: Checkout) -> Path:
    """While this file exists, whatever else is in the worktree is the check's, and may be deleted."""
    return Path(aside_folder(worktree.top), "complete")
