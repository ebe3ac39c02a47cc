"""Checking what a new worker is asked to do before it is `done`.

All that can be refused is refused before any spend.
"""

import asyncio
import os

from fleetd.fleet.records import AgentRecord, CheckRecord, MergeRecord, NewAgent
from fleetd.fleet.tree import Tree
from fleetd.protocol.agents import Access, Kind
from fleetd.protocol.errors import invalid, wrong_state
from fleetd.protocol.params import Spawn, SpawnChild
from fleetd.workspace.git import submodules
from fleetd.workspace.git.filters import filtered_files
from fleetd.workspace.git.runner import CHECKOUT_SECONDS, Git, check_can_merge
from fleetd.workspace.merges import committing
from fleetd.workspace.paths.gitpaths import git_folders, project_top
from fleetd.workspace.paths.names import some
from fleetd.workspace.sandbox.bubblewrap import sandbox_problem


def check_attempts(params: Spawn, new: NewAgent) -> None:
    if params.escalate and params.attempts is None:
        raise invalid("escalate: it raises the effort from one attempt to the next, so give `attempts` too")
    if params.escalate and params.effort is not None:
        raise invalid("escalate: it chooses each attempt's effort, so leave out `effort`")
    if params.attempts is not None and new.check is None:
        raise invalid("attempts: give `until` too, or nothing tells a good attempt from a bad one")


async def add_finishing(
    new: NewAgent,
    params: Spawn | SpawnChild,
    usual_until: str | None,
    tree: Tree | None = None,
    parent: AgentRecord | None = None,
) -> None:
    """Give a new worker its check and its merge. `usual_until` is the project's, for a worker that can change files."""
    merges = params.merge or params.commit or (isinstance(params, Spawn) and params.attempts is not None)
    if new.kind is not Kind.WORKER and (merges or params.until):
        raise invalid("a chat is never done, so only a worker can have `until`, `merge` or `attempts`")
    is_usual = params.until is None and new.kind is Kind.WORKER and new.access is Access.WRITE
    if (until := (usual_until if is_usual else params.until) or "").strip():
        if "\0" in until:
            raise invalid("until: a command cannot hold a NUL character")
        new.check = CheckRecord(until, params.check_timeout)
    if (merges or new.check) and (problem := await sandbox_problem()):
        raise wrong_state(f"checks and merges run only in the sandbox. {problem}")
    if not merges:
        return
    if new.access is Access.READ:
        raise invalid("merge: a read-only worker has nothing to merge, so leave out one of the two")
    if (top := project_top(new.cwd)) is None:
        raise invalid(
            f"{new.cwd} is not in a git repository, which merging needs. "
            "Run `git init` and commit there, or use `until` alone"
        )
    # While other workers are merging, the folder is at times between a merge and its commit.
    is_first = not (tree and parent and any(worker.merge for worker in tree.workers_of(parent)))
    if is_first:
        await asyncio.to_thread(_check_folder, top, commits=params.commit)
    new.merge = MergeRecord(folder=new.cwd, top=top, root=parent.root if parent else new.cwd, commits=params.commit)


def _check_folder(top: str, *, commits: bool) -> None:
    check_can_merge()
    if not commits:
        return
    git = Git(git_folders(top)[0], top)
    committing.check_branch(git, top)
    changed = [
        os.path.relpath(f"{place}/{path}", top)
        for inner, place in submodules.working_trees(git, top)
        for path in _uncommitted(inner, untracked_too=place == top)  # A build often leaves files in a submodule.
    ]
    if changed:
        raise wrong_state(
            f"commit: {top} has uncommitted changes ({some(changed, 5)}). Commit or stash them, or use `merge` alone"
        )


def _uncommitted(git: Git, *, untracked_too: bool) -> list[str]:
    """A submodule counts if it is at another commit. To look inside one, this git would obey that one's config."""
    options = ["--no-renames", "--ignore-submodules=dirty", *([] if untracked_too else ["--untracked-files=no"])]
    status = git("status", "--porcelain", "-z", *options, timeout=CHECKOUT_SECONDS)
    # This git runs no filter, so it cannot tell whether a filtered file with a new time has changed.
    filtered = filtered_files(git)
    return [line[3:] for line in status.split("\0") if line and not (line[:2] == " M" and line[3:] in filtered)]
