"""Package caches in a sandbox. Commands read the person's caches, and write only to copies in fleetd's state."""

import hashlib
import os
import shutil
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from fleetd.workspace.paths import lookups
from fleetd.workspace.paths.closed_folders import remove_tree
from fleetd.workspace.paths.names import within
from fleetd.workspace.sandbox.cache_table import caches_of
from fleetd.workspace.sandbox.command import Command
from fleetd.workspace.sandbox.mounts import MountKind, Mounts

_leasing = threading.Lock()


def mount_caches(mounts: Mounts, command: Command, *, overlays: bool, alone: bool) -> dict[str, str]:
    """Returns the variables of caches that had to move.

    `alone` is false while another command of this agent runs: two overlays cannot share a writable layer.
    """
    copies, moved = _lease(command), {}
    project = (command.workspace.root, command.workspace.project or command.workspace.root)
    private = (*command.workspace.hidden, os.path.expanduser("~"))
    for cache in caches_of(command):
        if not (cache.kept or lookups.isdir(cache.path)):
            continue
        place = real = mounts.trace(cache.path)
        if any(within(path, real) for path in private):
            continue
        if within(real, command.workspace.root) and mounts.can_change(real):
            continue
        # A program may be installed in a cache, as fleetd is under uvx. Commands must not write around its mounts.
        if mounts.has_mounts_below(real):
            if cache.variable is None:
                continue
            place = moved[cache.variable] = f"/var/cache/{cache.name}"
        own, exists = os.path.join(copies, cache.name), lookups.isdir(real)
        if exists and overlays:
            layer = (_made(f"{own}.upper"), _made(f"{own}.work")) if alone else None
            mounts.put(place, MountKind.OVERLAY, real, layer)
        elif cache.copied_for:
            if any(lookups.exists(f"{folder}/{name}") for folder in project for name in cache.copied_for):
                mounts.put(place, MountKind.OWN_WRITE, _copied(real, own))
        elif not cache.kept or (exists and cache.readable and not command.may_download and _is_empty(own)):
            mounts.put(place, MountKind.HOST_READ, real)
        else:
            mounts.put(place, MountKind.OWN_WRITE, _made(own))
    return moved


def _copied(real: str, own: str) -> str:
    if not lookups.isdir(own):
        remove_tree(draft := f"{own}.draft")
        with suppress(shutil.Error):  # The person's tool may be at work there.
            shutil.copytree(real, draft, symlinks=True)
        os.rename(draft, own)
    return own


def _lease(command: Command) -> str:
    """The folder of copies that this agent holds until its scratch folder is discarded.

    Copies pass only between agents that can write to the same workspace, who could tamper with each other anyway.
    """
    root = command.workspace.root
    is_worktree = any(within(root, hidden) for hidden in command.workspace.hidden)
    if not command.writable or is_worktree:
        return os.path.join(command.scratch, "caches")
    workspace = os.path.join(command.caches, hashlib.sha256(os.fsencode(root)).hexdigest()[:16])
    with _leasing:
        # Without the last star, glob would pass over a link whose target is gone.
        holders = {link: os.readlink(link) for link in Path(workspace).glob("*/holder*")}
        if held := [link for link, holder in holders.items() if holder == command.scratch]:
            return str(held[0].parent)
        free = (link for link, holder in holders.items() if not lookups.exists(holder))
        link = next(free, None) or Path(tempfile.mkdtemp(dir=_made(workspace)), "holder")
        link.unlink(missing_ok=True)
        link.symlink_to(command.scratch)
        return str(link.parent)


def last_holders(caches: str) -> dict[Path, str]:
    """Each folder of copies, and the name of the scratch folder that it was last leased to."""
    with _leasing:
        return {link.parent: link.readlink().name for link in Path(caches).glob("*/*/holder*")}


def discard_copies(copies: Path) -> int:
    """Delete a folder of copies, unless it has been leased again. Returns the bytes that this freed."""
    with _leasing:
        if (copies / "holder").exists():
            return 0
        # It is moved first, so that nobody can lease it, to a place where it is still found after a crash.
        doomed = copies.rename(Path(_made(str(copies.parents[1] / "discarded")), copies.name))
        with suppress(OSError):
            copies.parent.rmdir()
    return remove_tree(str(doomed))


def _is_empty(folder: str) -> bool:
    return not lookups.entries(_made(folder))


def _made(folder: str) -> str:
    os.makedirs(folder, mode=0o700, exist_ok=True)
    lookups.depend_on(folder)
    return folder
