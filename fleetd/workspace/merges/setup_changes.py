"""What a project's `setup` changed in a worktree. It stays there, and is not merged unless the agent changes it too.

`base` is the version of the folder that the worktree has last taken in. A file that the folder has changed since the
setup is no longer the setup's. Every call blocks.
"""

import os
from pathlib import Path

from fleetd.workspace.merges.versions import Checkout, FileEdit
from fleetd.workspace.paths.gitconfig import small_text


def note(worktree: Checkout, before: str) -> bool:
    """`before` is the version that the worktree held before the setup. Returns whether that changed anything."""
    if (after := worktree.record()) != before:
        with _note(worktree).open("w") as file:
            print(before, after, file=file, flush=True)
            os.fsync(file.fileno())
    return after != before


def forget(worktree: Checkout) -> None:
    _note(worktree).unlink(missing_ok=True)


def taken_from(version: str, worktree: Checkout, base: str | None) -> str:
    return worktree.edited(version, [FileEdit(edit.path, edit.new, edit.old) for edit in _edits(worktree, base)])


def added_to(version: str, worktree: Checkout, base: str | None) -> str:
    return worktree.edited(version, _edits(worktree, base))


def _edits(worktree: Checkout, base: str | None) -> list[FileEdit]:
    if base is None or not (versions := small_text(str(_note(worktree))).split()):
        return []
    return worktree.open().edits(base, worktree.edited(base, worktree.edits(*versions)))


def _note(worktree: Checkout) -> Path:
    return Path(f"{worktree.folder}.setup")
