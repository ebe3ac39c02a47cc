"""Making a merge one commit on the folder's branch.

The commit is made from the worktree's files, before the folder changes. Git's filters run only in the sandbox.
"""

import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path

from fleetd.protocol.errors import FleetError, wrong_state
from fleetd.workspace.git.filters import for_bash
from fleetd.workspace.git.runner import CHECKOUT_SECONDS, OWN_IDENTITY, UNDER_WAY, Git, nul_terminated, remove_locks
from fleetd.workspace.merges.versions import Checkout
from fleetd.workspace.paths.gitpaths import git_folders

_LOCK_SECONDS = 5.0
_UPDATE_INDEX = "update-index --add --remove --replace -z --stdin"
_START = f"""set -e
cd "$(git rev-parse --show-toplevel)"
git() {{ command git -c core.hooksPath=/dev/null -c core.fsmonitor=false -c commit.gpgSign=false -c gc.auto=0 "$@"; }}
git var GIT_COMMITTER_IDENT >/dev/null 2>&1 || export {" ".join(map("=".join, OWN_IDENTITY.items()))}
"""
SAVE_WORKTREE = f"""{_START}
for name in index HEAD $(git symbolic-ref --quiet HEAD); do rm -f "$(git rev-parse --git-path $name).lock"; done
git add --all && git commit --quiet --allow-empty -m "Take in the folder's changes"
"""
"""Commits all that a worktree holds. Otherwise its agent could drop the work of others with `git checkout .`.

None of the agent's processes is running by then, so a lock there was left by a git that was killed.
"""


def check_branch(git: Git, top: str) -> None:
    own, branch = git_folders(top)[0], git("symbolic-ref", "--quiet", "HEAD", most_status=1)
    if not branch or any(os.path.lexists(f"{own}/{name}") for name in UNDER_WAY):
        raise wrong_state(f"{top} is on no branch, or is in a rebase or a merge: finish that, and check out a branch")


def head_of(folder: Checkout) -> str:
    """The commit to build on."""
    check_branch(folder.real_git, folder.top)
    return folder.real_git("rev-parse", "HEAD")


def tree_of(folder: Checkout, worktree: str, head: str, paths: list[str]) -> str | None:
    """The id of the tree of `head` with these files as the worktree has them. None if one of them needs a filter."""
    git, listed = Git(git_folders(folder.top)[0], worktree, index=f"{folder.folder}.draft"), nul_terminated(paths)
    Path(f"{folder.folder}.draft.lock").unlink(missing_ok=True)
    git("read-tree", head, timeout=CHECKOUT_SECONDS)
    filters = git.filters()
    if filters and filters.intersection(git("check-attr", "-z", "--stdin", "filter", stdin=listed).split("\0")[2::3]):
        return None
    git(*_UPDATE_INDEX.split(), stdin=listed, timeout=CHECKOUT_SECONDS)
    return git("write-tree")


def tree_script(head: str, paths: list[str]) -> str:
    """It does the same in the worktree's sandbox, where filters may run, and prints the id."""
    return f"""{_START}export GIT_INDEX_FILE=/tmp/index
git read-tree {head}
printf '%s\\0' {" ".join(map(for_bash, paths))} | git {_UPDATE_INDEX}
echo "tree $(git write-tree)"
"""


def make_commit(folder: Checkout, head: str, tree: str, message: str, env: dict[str, str]) -> str:
    """That is `head` if it has this tree already. It is in the person's name, or in fleetd's if git knows none."""
    if tree == folder.real_git("rev-parse", f"{head}^{{tree}}"):
        return head

    def by(identity: dict[str, str]) -> str:
        git = Git(git_folders(folder.top)[0], identity=identity)
        return git("commit-tree", "--no-gpg-sign", "-p", head, tree, stdin=message.replace("\0", ""))

    try:
        return by(env)
    except FleetError:
        return by(OWN_IDENTITY)


def move_branch(folder: Checkout, head: str, commit: str, paths: list[str]) -> None:
    """The rest of the index stays as it is, with whatever the person has staged."""
    _locking(folder, "update-ref", "-m", "fleetd: merge", "HEAD", commit, head)
    listed, deadline = nul_terminated(paths), time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            _locking(folder, "reset", "--quiet", "--pathspec-from-file=-", "--pathspec-file-nul", stdin=listed)
            return
        except FleetError:  # An editor's `git status` holds the index for a moment.
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def _locking(folder: Checkout, *arguments: str, stdin: str = "") -> None:
    """Run a git that takes locks in the person's repository. Meanwhile a note exists, which that git keeps locked."""
    note = _note(folder)
    with note.open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            Git(git_folders(folder.top)[0], folder.top, lock=file.fileno())(*arguments, stdin=stdin)
        finally:
            note.unlink()


def remove_stale_locks(folder: Checkout) -> None:
    """If fleetd's git was killed with the daemon, remove the locks that it took."""
    with suppress(FileNotFoundError), _note(folder).open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # If that git is still running, this waits for it.
        began, own = os.fstat(file.fileno()).st_mtime, git_folders(folder.top)[0]
        branch = folder.real_git("symbolic-ref", "--quiet", "HEAD", most_status=1)
        shared = (f"{folder.common}/{name}" for name in (branch, "reftable/tables.list"))
        names = (*shared, *(f"{own}/{name}" for name in ("index", "HEAD", "ORIG_HEAD")))
        remove_locks((f"{name}.lock" for name in names), taken_at=began)
        _note(folder).unlink()


def _note(folder: Checkout) -> Path:
    return Path(f"{folder.folder}.locking")
