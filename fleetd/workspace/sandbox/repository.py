"""Showing a sandbox the repository that its workspace belongs to, where that lies outside the workspace."""

import os
import shutil
import tempfile
from contextlib import suppress

from fleetd.protocol.errors import FleetError
from fleetd.workspace.git.runner import Git
from fleetd.workspace.paths.atomic import version
from fleetd.workspace.paths.gitpaths import belongs, git_folders, project_top
from fleetd.workspace.paths.names import prefix_of, within
from fleetd.workspace.sandbox.command import Command
from fleetd.workspace.sandbox.mounts import MountKind, Mounts

# Git stops looking for .git at a mount point, which the workspace is.
_LOOK_ABOVE = {"GIT_DISCOVERY_ACROSS_FILESYSTEM": "1"}


def mount_repository(mounts: Mounts, command: Command, hidden: list[str]) -> dict[str, str]:
    """Returns the variables that git needs to find it."""
    root = command.workspace.root
    top = project_top(root)
    if top is None:
        return {}
    own, common = git_folders(top)
    if within(common, root) or not belongs(top, own, common) or any(within(common, path) for path in hidden):
        return {}
    if top == root or command.owns_worktree:
        mounts.show(top)
        _mount_for_commits(mounts, own, common, command.writable)
    elif index := _narrowed_index(command, top, own):
        mounts.show(common)
        mounts.show(f"{top}/.git")
        mounts.put(f"{own}/index", MountKind.OWN_READ, index)
    return {} if top == root else _LOOK_ABOVE


def _mount_for_commits(mounts: Mounts, own: str, common: str, writable: bool) -> None:
    if own != common:
        mounts.bind(common, writable=writable)
        # What is staged and checked out in the other worktrees is not this agent's.
        for name in ("worktrees", "modules", "index", "HEAD"):
            if os.path.exists(path := f"{common}/{name}") and not os.path.islink(path):
                mounts.freeze(path)
    mounts.bind(own, writable=writable)


def _narrowed_index(command: Command, top: str, own: str) -> str | None:
    """A copy of the index in which the files outside the workspace count as unchanged, not as deleted.

    None if the repository tracks nothing in the workspace: its history is then no business of this agent's.
    """
    folder, inside = os.path.join(command.scratch, "index"), prefix_of(command.workspace.root, top)
    with suppress(FleetError, OSError):
        if not os.path.isfile(real := f"{own}/index") or os.path.islink(real):
            return None
        copy = os.path.join(folder, "-".join(map(str, version(os.stat(real)))))
        if not os.path.exists(copy):
            shutil.rmtree(folder, ignore_errors=True)
            os.makedirs(folder)
            draft = shutil.copy2(real, tempfile.mkdtemp(dir=folder))
            git = Git(own, top, index=draft)
            entries = [line.split("\t", 1) for line in git("ls-files", "--stage", "-z").split("\0") if line]
            if any(path.startswith(inside) for _, path in entries):
                merged = (path for about, path in entries if about.endswith(" 0"))
                outside = "".join(f"{path}\0" for path in merged if not path.startswith(inside))
                git("update-index", "--skip-worktree", "-z", "--stdin", stdin=outside)
            else:
                os.truncate(draft, 0)
            os.rename(draft, copy)
        return copy if os.path.getsize(copy) else None
    return None
