"""Letting commands use git, while keeping them from the files that would make it run their code outside."""

import os
import stat
import uuid
from contextlib import suppress
from pathlib import PurePath

from fleetd.workspace.confine import git_protected
from fleetd.workspace.gitconfig import Config, small_text
from fleetd.workspace.gitpaths import git_folders
from fleetd.workspace.mounts import Mounts


def mount_repository(mounts: Mounts, root: str, writable: bool) -> None:
    """Show the repository of a linked worktree or a submodule, which lies outside the workspace.

    An agent could write a `.git` file that names any repository, so the repository must name the workspace back.
    """
    if not os.path.isfile(f"{root}/.git"):
        return
    own, common = git_folders(root)
    if own == common:
        if root in map(os.path.realpath, Config([f"{own}/config"]).paths("core.worktree", own)):
            mounts.bind(own, writable=writable)
        return
    named_back = os.path.realpath(os.path.join(own, small_text(f"{own}/gitdir").strip()))
    if named_back != f"{root}/.git" or os.path.dirname(own) != f"{common}/worktrees":
        return
    mounts.bind(common, writable=writable)
    # What is staged and checked out in the other worktrees is not this agent's.
    for name in ("worktrees", "modules", "index", "HEAD"):
        if os.path.exists(path := f"{common}/{name}") and not os.path.islink(path):
            mounts.freeze(path)
    mounts.bind(own, writable=writable)


def protect(mounts: Mounts, root: str, masked: list[str]) -> list[str]:
    """Make git's hooks and config read-only. Returns those, and the masked paths, that a command could create."""
    forbidden = []
    for path in filter(mounts.can_change, (*git_protected(root), *masked)):
        if os.path.basename(path) == "hooks":
            with suppress(OSError):
                os.mkdir(path)
        if os.path.exists(path):
            mounts.freeze(path)
        else:
            mounts.pin_folders_above(path)
            forbidden.append(path)
    return forbidden


def set_aside(forbidden: list[str]) -> list[str]:
    """Rename those that a command created, and return them. Nothing is deleted: the person may have made one."""
    renamed = []
    for path in forbidden:
        # The path was real, so a link on the way is new. It goes instead, because it may lead out of the workspace.
        for step in map(str, (*reversed(PurePath(path).parents), path)):
            if os.path.islink(step) or (step == path and os.path.exists(step)):
                _unlock(os.path.dirname(step), os.W_OK)
                os.rename(step, f"{step}.refused-{uuid.uuid4().hex[:8]}")
                renamed.append(step)
                break
            _unlock(step, os.X_OK)
    return renamed


def _unlock(folder: str, access: int) -> None:
    """A command could shield what it made by taking away the owner's permissions."""
    if os.path.isdir(folder) and not os.access(folder, access):
        os.chmod(folder, os.stat(folder).st_mode | stat.S_IRWXU)
