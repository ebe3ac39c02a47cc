"""A git worktree and branch for one agent, so that writers do not collide. Tidying never deletes work."""

import asyncio
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from weakref import WeakValueDictionary

from fleetd.protocol.agents import Worktree
from fleetd.protocol.errors import FleetError, invalid, wrong_state
from fleetd.workspace.git import CHECKOUT_SECONDS, Git
from fleetd.workspace.gitconfig import small_text
from fleetd.workspace.gitpaths import REGENERABLE, belongs, git_folders, repositories_above
from fleetd.workspace.processes import despite_cancellation

T = TypeVar("T")

BRANCHES = "fleetd/"
_TIP = ".tip"
_UNDER_WAY = ("rebase-merge", "rebase-apply", "sequencer", "MERGE_HEAD", "CHERRY_PICK_HEAD", "BISECT_LOG", "locked")
_turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()


async def create(cwd: str, folder: str, label: str) -> tuple[Worktree, str]:
    """A worktree at `folder`, and the place of `cwd` in it. It starts from the last commit."""
    worktree, place = await asyncio.to_thread(_plan, cwd, folder, label)
    try:
        await _in_turn(lambda new: _add(new, new.base), worktree)
    except asyncio.CancelledError:
        await tidy(worktree)
        raise
    if os.path.realpath(place) != place:
        await tidy(worktree)
        raise wrong_state(f"{cwd} is a link in the last commit. Commit the folder first.")
    return worktree, place


async def tidy(worktree: Worktree) -> bool:
    """Remove the worktree and its branch if nothing would be lost. True if they are gone; in any doubt they stay."""
    try:
        return await _in_turn(_tidy, worktree)
    except (FleetError, OSError):
        return False


async def ensure(worktree: Worktree) -> None:
    """Bring a tidied worktree back, at the commit where its branch last stood."""
    await _in_turn(_ensure, worktree)


def tip_files(folder: str) -> dict[str, Path]:
    """The notes of where tidied worktrees last stood, by the agent's id, with which a worktree's name ends."""
    return {file.stem.rpartition("-")[2]: file for file in Path(folder).glob(f"*{_TIP}")}


async def _in_turn(work: Callable[[Worktree], T], worktree: Worktree) -> T:
    """Git fails when it meets another git's half-made worktree."""
    async with _turns.setdefault(worktree.repository, asyncio.Lock()):
        return await despite_cancellation(asyncio.to_thread(work, worktree))


def _plan(cwd: str, folder: str, label: str) -> tuple[Worktree, str]:
    cwd = os.path.realpath(cwd)
    top = next(repositories_above(cwd), None)
    if top is None:
        raise invalid(f"{cwd} is not in a git repository. Run git init and commit there, or do without a worktree.")
    own, common = git_folders(top)
    if not belongs(top, own, common):
        raise invalid(f"{top}/.git leads to a repository that does not lead back. Do without a worktree.")
    git, inside = Git(own), os.path.relpath(cwd, top)
    base = git("rev-list", "--max-count=1", "--ignore-missing", "HEAD", "--")
    if not base:
        raise wrong_state(f"{top} has no commit for a worktree to start from. Commit first, or do without a worktree.")
    if cwd != top and not git("ls-tree", "-d", "--full-tree", base, "--", inside):
        raise wrong_state(f"{cwd} is not in the last commit, so a worktree would lack it. Commit it first.")
    branch = BRANCHES + (re.sub(r"[^\w-]+", "-", label).strip("-") or "agent")
    worktree = Worktree(os.path.realpath(folder), branch, common.removesuffix("/.git"), base)
    if _tip(worktree):
        raise wrong_state(f"The branch {branch} exists already. Delete it, or give the agent another name.")
    return worktree, os.path.normpath(os.path.join(worktree.path, inside))


def _tidy(worktree: Worktree) -> bool:
    git, tip = _repository(worktree), _tip(worktree)
    if (tip and _unmerged(git, worktree, tip)) or (os.path.lexists(worktree.path) and _holds_work(worktree)):
        return False
    if tip and tip != worktree.base and os.path.isdir(os.path.dirname(worktree.path)):
        _last_tip(worktree).write_text(tip)
    _forget(worktree)
    if tip:
        with suppress(FleetError):  # The person has checked the branch out, so it is theirs now.
            git("branch", "--delete", "--force", worktree.branch)
    return True


def _ensure(worktree: Worktree) -> None:
    if os.path.lexists(worktree.path):
        return
    _forget(worktree)
    last = small_text(str(_last_tip(worktree))) or worktree.base
    start = _repository(worktree)("rev-list", "--max-count=1", "--ignore-missing", last, "--")
    _add(worktree, None if _tip(worktree) else start or "HEAD")
    _last_tip(worktree).unlink(missing_ok=True)


def _shared_folder(worktree: Worktree) -> str:
    inner = os.path.join(worktree.repository, ".git")
    return inner if os.path.isdir(inner) else worktree.repository


def _repository(worktree: Worktree) -> Git:
    return Git(_shared_folder(worktree))


def _checkout(worktree: Worktree) -> Git:
    own, common = git_folders(worktree.path)
    if common != _shared_folder(worktree) or not belongs(worktree.path, own, common):
        raise wrong_state(f"{worktree.path} is no longer a worktree of {worktree.repository}.")
    return Git(own, worktree.path)


def _last_tip(worktree: Worktree) -> Path:
    return Path(worktree.path + _TIP)


def _tip(worktree: Worktree) -> str:
    return _repository(worktree)("for-each-ref", "--format=%(objectname)", f"refs/heads/{worktree.branch}")


def _add(worktree: Worktree, start: str | None) -> None:
    """`start` is where a new branch begins. With None the branch exists."""
    if os.path.lexists(worktree.path):
        raise wrong_state(f"{worktree.path} exists already. Move it aside.")
    os.makedirs(os.path.dirname(worktree.path), 0o700, exist_ok=True)
    git = _repository(worktree)
    if start:
        git("branch", "--no-track", worktree.branch, start)
    try:
        # The new worktree may have settings of its own, so its files are written by a git that has looked at those.
        git("worktree", "add", "--no-checkout", worktree.path, worktree.branch)
        _checkout(worktree)("reset", "--hard", "--quiet", timeout=CHECKOUT_SECONDS)
    except (FleetError, OSError):
        with suppress(FleetError):
            _forget(worktree)
            if start:
                git("branch", "--delete", "--force", worktree.branch)
        raise


def _forget(worktree: Worktree) -> None:
    """Remove the folder, and git's record of it. `git worktree prune` would also drop the person's unmounted ones."""
    git = _repository(worktree)
    if os.path.lexists(worktree.path):
        git("worktree", "remove", "--force", worktree.path, timeout=CHECKOUT_SECONDS)
    else:
        with suppress(FleetError):
            git("worktree", "remove", "--force", worktree.path)


def _unmerged(git: Git, worktree: Worktree, commit: str) -> bool:
    """Another agent's branch does not count as a home for a commit, since it may be tidied next."""
    homes = (worktree.base, f"--exclude={BRANCHES}*", "--branches", "--tags", "--remotes")
    return bool(git("rev-list", "--max-count=1", "--ignore-missing", commit, "--not", *homes, "--"))


def _holds_work(worktree: Worktree) -> bool:
    git, own = _checkout(worktree), git_folders(worktree.path)[0]
    if any(os.path.lexists(os.path.join(own, name)) for name in (*_UNDER_WAY, "modules")):
        return True
    if _unmerged(git, worktree, "HEAD"):
        return True
    # To look inside a submodule, git would obey that submodule's configuration. One with any content is work.
    status = git(
        "status", "--porcelain", "-z", "--untracked-files=normal", "--ignored=matching", "--ignore-submodules=dirty"
    )
    index = git("ls-files", "--stage", "-v", "-z")
    return _shows_work(worktree.path, status, index)


def _shows_work(root: str, status: str, index: str) -> bool:
    for line in filter(None, status.split("\0")):
        if not line.startswith("!! ") or not _is_regenerable(root, line[3:]):
            return True
    for line in filter(None, index.split("\0")):
        path = os.path.join(root, line.partition("\t")[2])
        if line[2:].startswith("160000") and os.path.isdir(path) and os.listdir(path):
            return True
        # git status does not look at a file that is marked assume-unchanged or skip-worktree.
        if not line.startswith("H") and os.path.lexists(path):
            return True
    return False


def _is_regenerable(root: str, path: str) -> bool:
    if path.endswith(".pyc") or not REGENERABLE.isdisjoint(path.split("/")[:-1]):
        return True
    return small_text(os.path.join(root, path, "CACHEDIR.TAG")).startswith(
        "Signature: 8a477f597d28d172789f06886806bc55"
    )
