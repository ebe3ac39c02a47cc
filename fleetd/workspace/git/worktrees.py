"""A git worktree and branch for one agent, so that writers do not collide. Tidying never deletes work."""

import asyncio
import fcntl
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from weakref import WeakValueDictionary

from fleetd.protocol.agents import Worktree
from fleetd.protocol.errors import FleetError, invalid, wrong_state
from fleetd.workspace.git import baseline, filters, submodules
from fleetd.workspace.git.filters import InSandbox, no_sandbox
from fleetd.workspace.git.runner import CHECKOUT_SECONDS, UNDER_WAY, Git, remove_locks
from fleetd.workspace.git.worktree_notes import (
    FILTERS,
    PARTIAL,
    WHOLE,
    aside_folder,
    changing,
    layers_folder,
    mark_whole,
    note,
    noted,
)
from fleetd.workspace.paths.closed_folders import remove_tree
from fleetd.workspace.paths.gitconfig import small_text
from fleetd.workspace.paths.gitpaths import belongs, checkout_of, git_folders, repositories_above, submodule_folders
from fleetd.workspace.process.programs import finish_in_thread

T = TypeVar("T")

BRANCHES, OTHER_BRANCHES = "fleetd/", "fleetd-agents/"
_TIP = ".tip"
_TAKEN_TO_DELETE = ("packed-refs.lock", "packed-refs.new", "config.lock", "reftable/tables.list.lock")
_KEEP_A_WORKTREE = (*UNDER_WAY, "BISECT_LOG", "locked")
_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()


async def tidy(worktree: Worktree, in_sandbox: InSandbox = no_sandbox) -> bool:
    """Remove the worktree and its branch if nothing would be lost. True if they are gone; in any doubt they stay."""
    try:
        if _is_being_smudged(worktree) and not note(worktree, PARTIAL).exists():
            await _smudge(worktree, in_sandbox)
        doubtful = await _one_at_a_time(lambda each: _tidy(each, set()), worktree)
        if doubtful and await filters.matches_index(worktree.path, in_sandbox):
            doubtful = await _one_at_a_time(lambda each: _tidy(each, doubtful or set()), worktree)
    except (FleetError, OSError):
        return False
    return doubtful is None


async def remove(worktree: Worktree) -> None:
    """Remove the worktree and its branch, whatever they hold."""
    await _one_at_a_time(_remove, worktree)


async def ensure(
    worktree: Worktree,
    in_sandbox: InSandbox = no_sandbox,
    prepare: Callable[[], Awaitable[None]] | None = None,
    *,
    in_use: bool = False,
) -> None:
    """Make a worktree whole. A tidied one comes back at the commit where its branch last stood.

    A fresh checkout counts as partial until `prepare` has finished with it. One that somebody else removed while it was
    `in_use` does not come back, since it would lack uncommitted work.
    """
    exists = os.path.lexists(worktree.path)
    if in_use and note(worktree, WHOLE).exists() and not exists:
        raise wrong_state(f"The worktree {worktree.path} no longer exists. If it was moved, move it back.")
    if not exists or note(worktree, PARTIAL).exists():
        await _one_at_a_time(_add, worktree)
        await _smudge(worktree, in_sandbox)
        await _smudge_submodules(worktree, in_sandbox)
        if prepare:
            await prepare()
        await finish_in_thread(_record_baseline, worktree)
        await finish_in_thread(mark_whole, worktree)
    elif not note(worktree, FILTERS).exists() or _is_being_smudged(worktree):
        await _one_at_a_time(_finish_old_checkout, worktree)
        await _smudge(worktree, in_sandbox)


def is_whole(worktree: Worktree) -> bool:
    return os.path.lexists(worktree.path) and not note(worktree, PARTIAL).exists()


def _is_being_smudged(worktree: Worktree) -> bool:
    return os.path.isdir(worktree.path) and bool(small_text(str(note(worktree, FILTERS))))


def tip_files(folder: str) -> dict[str, Path]:
    """The notes of where tidied worktrees last stood, by the agent's id."""
    return {agent_of(file.stem): file for file in Path(folder).glob(f"*{_TIP}")}


def left_by_a_crash(folder: str, is_known: Callable[[str], bool]) -> list[Worktree]:
    """The worktrees that are partial, and those whose agent never reached the journal."""
    found = {worktree.path: worktree for worktree in noted(folder)}
    for path in map(str, Path(folder).resolve().glob("*")):
        if path not in found and os.path.isfile(f"{path}/.git"):  # fleetd 0.1.0 wrote no notes.
            repository = git_folders(path)[1].removesuffix("/.git")
            found[path] = Worktree(path, BRANCHES + os.path.basename(path), repository, "HEAD")
    return [each for path, each in found.items() if note(each, PARTIAL).exists() or not is_known(agent_of(path))]


def remove_stale_locks(worktree: Worktree) -> None:
    """If git was killed while it deleted this worktree's branch, its locks would stop every later deletion."""
    with suppress(OSError), note(worktree, PARTIAL).open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # This fails while that git still runs.
        locks = (f"{_shared_folder(worktree)}/{name}" for name in _TAKEN_TO_DELETE)
        remove_locks(locks, taken_at=os.fstat(file.fileno()).st_mtime)


def agent_of(path: str) -> str:
    """A worktree's name ends with its agent's id."""
    return os.path.basename(path).rpartition("-")[2]


async def _smudge(worktree: Worktree, in_sandbox: InSandbox) -> None:
    await filters.smudge(_checkout(worktree), worktree.path, note(worktree, FILTERS), in_sandbox)


async def _smudge_submodules(worktree: Worktree, in_sandbox: InSandbox) -> None:
    """Their objects can be seen only from the whole worktree's sandbox."""

    async def from_the_top(folder: str, script: str) -> bool:
        return await in_sandbox(worktree.path, f"cd {filters.for_bash(folder)} || exit\n{script}")

    _, *inner = await finish_in_thread(lambda: list(submodules.working_trees(_checkout(worktree), worktree.path)))
    for git, top in inner:
        with tempfile.TemporaryDirectory() as folder:
            await filters.smudge(git, top, Path(folder, "progress"), from_the_top)


async def _one_at_a_time(work: Callable[[Worktree], T], worktree: Worktree) -> T:
    """Change a repository's worktrees one at a time, because git fails when it meets one that is half made."""
    async with _locks.setdefault(worktree.repository, asyncio.Lock()):
        return await finish_in_thread(work, worktree)


def plan(cwd: str, folder: str, label: str) -> tuple[Worktree, str]:
    """A worktree to make at `folder` from the last commit, and the place of `cwd` in it. This changes nothing."""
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
    # Git cannot have both a branch `fleetd` and branches below it.
    is_taken = "refs/heads/fleetd" in git("for-each-ref", "--format=%(refname)", "refs/heads/fleet[d]").split("\n")
    branch = (OTHER_BRANCHES if is_taken else BRANCHES) + (re.sub(r"[^\w-]+", "-", label).strip("-") or "agent")
    worktree = Worktree(os.path.realpath(folder), branch, common.removesuffix("/.git"), base, top)
    if os.path.lexists(worktree.path):
        raise wrong_state(f"{worktree.path} exists already. Move it aside.")
    if _tip(worktree):
        raise wrong_state(f"The branch {branch} exists already. Delete it, or give the agent another name.")
    return worktree, os.path.normpath(os.path.join(worktree.path, inside))


def _tidy(worktree: Worktree, unchanged: set[str]) -> set[str] | None:
    """None if it is gone. If only filtered files keep it, these are returned, to be compared in the sandbox."""
    tip = _tip(worktree)
    is_merged = not (tip and _unmerged(_repository(worktree), worktree, tip))
    if note(worktree, PARTIAL).exists():
        _remove(worktree, keep_branch=not is_merged)
        return None if is_merged else set()
    if not is_merged:
        return set()
    if os.path.lexists(worktree.path):
        _finish_old_checkout(worktree)
        if (doubtful := _filtered_changes(worktree)) is None or not doubtful <= unchanged:
            return doubtful or set()
    _remove(worktree)
    return None


def _finish_old_checkout(worktree: Worktree) -> None:
    """Complete a checkout that a crash of fleetd 0.1.0 left without its index. The files that it has are kept."""
    note(worktree, WHOLE).parent.mkdir(0o700, exist_ok=True)
    git, own = _checkout(worktree), git_folders(worktree.path)[0]
    if not note(worktree, WHOLE).exists() and not os.path.exists(f"{own}/index"):
        Path(own, "index.lock").unlink(missing_ok=True)
        draft = Git(own, worktree.path, index=f"{own}/index.draft")
        draft("read-tree", "HEAD")
        missing = draft("ls-files", "--deleted", "-z")
        draft("checkout-index", "-z", "--stdin", stdin=missing, timeout=CHECKOUT_SECONDS)
        os.rename(f"{own}/index.draft", f"{own}/index")
        git("update-index", "-q", "--refresh", timeout=CHECKOUT_SECONDS)


def _shared_folder(worktree: Worktree) -> str:
    inner = os.path.join(worktree.repository, ".git")
    return inner if os.path.isdir(inner) else worktree.repository


def _repository(worktree: Worktree, lock: int | None = None) -> Git:
    if not os.path.isdir(worktree.repository):
        raise wrong_state(f"The repository {worktree.repository} no longer exists. If it was moved, move it back.")
    return Git(_shared_folder(worktree), lock=lock)


def _checkout(worktree: Worktree, lock: int | None = None) -> Git:
    own, common = git_folders(worktree.path)
    if common != _shared_folder(worktree) or not belongs(worktree.path, own, common):
        raise wrong_state(f"{worktree.path} is no longer a worktree of {worktree.repository}.")
    return Git(own, worktree.path, lock=lock)


def _last_tip(worktree: Worktree) -> Path:
    return Path(worktree.path + _TIP)


def _tip(worktree: Worktree) -> str:
    return _repository(worktree)("for-each-ref", "--format=%(objectname)", f"refs/heads/{worktree.branch}")


def _add(worktree: Worktree) -> None:
    last = small_text(str(_last_tip(worktree))) or worktree.base
    start = _repository(worktree)("rev-list", "--max-count=1", "--ignore-missing", last, "--") or "HEAD"
    os.makedirs(os.path.dirname(worktree.path), 0o700, exist_ok=True)
    with changing(worktree) as lock:
        git = _repository(worktree, lock)
        _delete_checkout(worktree)
        if not _tip(worktree):
            git("branch", "--no-track", worktree.branch, start)
        # The new worktree may have settings of its own, so its files are written by a git that has looked at those.
        git("worktree", "add", "--no-checkout", worktree.path, worktree.branch)
        checkout = _checkout(worktree, lock)
        checkout("reset", "--hard", "--quiet", timeout=CHECKOUT_SECONDS)
        source = next((each for each in (worktree.checkout, worktree.repository) if each and os.path.isdir(each)), "/")
        submodules.check_out(checkout, worktree.path, source, _shared_folder(worktree))
    _last_tip(worktree).unlink(missing_ok=True)


def _remove(worktree: Worktree, *, keep_branch: bool = False) -> None:
    with changing(worktree) as lock:
        _delete_checkout(worktree)
        if not keep_branch and (tip := _tip(worktree)):
            if tip != worktree.base and os.path.isdir(os.path.dirname(worktree.path)):
                _last_tip(worktree).write_text(tip)
            with suppress(FleetError):  # The person has checked the branch out, so it is theirs now.
                os.utime(lock)  # for `remove_stale_locks`
                _repository(worktree, lock)("branch", "--delete", "--force", worktree.branch)
        note(worktree, PARTIAL).unlink()


def _delete_checkout(worktree: Worktree) -> None:
    """Delete the folder and git's record of it, in whatever state a crash left them.

    `git worktree remove` refuses a partial one, and `git worktree prune` would also drop the person's unmounted ones.
    """
    if os.path.islink(worktree.path):
        os.unlink(worktree.path)
    remove_tree(worktree.path)
    remove_tree(layers_folder(worktree.path))
    remove_tree(aside_folder(worktree.path))
    shared, name = _shared_folder(worktree), os.path.basename(worktree.path)
    for own in Path(shared, "worktrees").glob("*"):
        is_ours = checkout_of(str(own)) == worktree.path if small_text(f"{own}/gitdir") else own.name == name
        if is_ours and own.resolve() == own:
            shutil.rmtree(own)
    if (stale := Path(shared, "refs/heads", f"{worktree.branch}.lock")).resolve() == stale and stale.is_file():
        stale.unlink()


def _unmerged(git: Git, worktree: Worktree, commit: str) -> bool:
    """Whether a commit is on no other branch or tag. Other agents' branches do not count: they may be removed next."""
    homes = (
        worktree.base,
        f"--exclude={BRANCHES}*",
        f"--exclude={OTHER_BRANCHES}*",
        "--branches",
        "--tags",
        "--remotes",
    )
    return bool(git("rev-list", "--max-count=1", "--ignore-missing", commit, "--not", *homes, "--"))


def _record_baseline(worktree: Worktree) -> None:
    marks = set()
    for git, top in submodules.working_trees(_checkout(worktree), worktree.path):
        marks |= {baseline.mark(top, line) for line in baseline.differences(git, top)}
        if top != worktree.path:
            marks.add(_mark_of_submodule(git, top))
    baseline.record(worktree, marks)


def _mark_of_submodule(git: Git, top: str) -> str:
    return hashlib.sha256(os.fsencode(f"{top}\0{submodules.history(git)}")).hexdigest()


def _filtered_changes(worktree: Worktree) -> set[str] | None:
    """The filtered files that look changed to a git without filters. None if the worktree holds other work."""
    git, given = _checkout(worktree), baseline.recorded(worktree)
    if _unmerged(git, worktree, "HEAD"):
        return None
    _, *inner = trees = list(submodules.working_trees(git, worktree.path))
    modules = {module for _, top in trees for module in submodule_folders(f"{git_folders(top)[0]}/modules")}
    if modules != {git_folders(top)[0] for _, top in inner}:
        return None
    tops = {top for _, top in inner}
    if any(_mark_of_submodule(*each) not in given or _changes(*each, given, tops) != set() for each in inner):
        return None
    return _changes(git, worktree.path, given, tops)


def _changes(git: Git, top: str, given: set[str], known_submodules: set[str]) -> set[str] | None:
    """Like `_filtered_changes`, for one working tree. `given` is the baseline."""
    if any(os.path.lexists(os.path.join(git_folders(top)[0], name)) for name in _KEEP_A_WORKTREE):
        return None
    filtered, doubtful = filters.filtered_files(git), set()
    for line in baseline.differences(git, top):
        if baseline.mark(top, line) in given:
            continue
        if not line.startswith(" M ") or line[3:] not in filtered:
            return None
        doubtful.add(line[3:])
    passed_over = set()
    for line in filter(None, git("ls-files", "--stage", "-v", "-z").split("\0")):
        path = os.path.join(top, name := line.partition("\t")[2])
        if line[2:].startswith("160000") and path not in known_submodules and os.path.isdir(path) and os.listdir(path):
            return None
        # git status does not look at a file that is marked assume-unchanged or skip-worktree.
        if not line.startswith("H") and os.path.lexists(path):
            passed_over.add(name)
    stored = filters.still_stored(git, top, {name: filtered[name] for name in passed_over & filtered.keys()})
    return doubtful if passed_over == stored else None
