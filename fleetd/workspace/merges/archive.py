"""Keeping what a worktree held after it has been removed, so that it can be shown and brought back.

Every call blocks.
"""

from fleetd.protocol.results import ChangeKind, Changes, FileChange
from fleetd.workspace.git.runner import CHECKOUT_SECONDS, Git
from fleetd.workspace.merges.versions import Checkout, FileEdit
from fleetd.workspace.paths.names import printable

PATCH_CHARS = 4 << 20


def keep(checkout: Checkout, wanted: list[str], start: str) -> None:
    """Copy these versions and commits into the store, less what the commit `start` holds.

    The store may only have borrowed them, and the person's repository forgets them once their branch is deleted.
    """
    _pack(checkout.git, f"{checkout.objects}/pack", wanted, start)


def give_back(checkout: Checkout, commit: str, start: str) -> None:
    """Put a kept commit into the repository again."""
    _pack(checkout.git, f"{checkout.common}/objects/pack", [commit], start)


def _pack(git: Git, folder: str, wanted: list[str], start: str) -> None:
    revisions = "".join(f"{line}\n" for line in (*wanted, "--not", start, f"{start}^{{tree}}"))
    git("pack-objects", "--revs", "--quiet", "--non-empty", f"{folder}/pack", stdin=revisions, timeout=CHECKOUT_SECONDS)


def changes(checkout: Checkout, old: str, new: str, *, with_patch: bool) -> Changes:
    """The difference between two versions, as `diff` gives it."""
    files, patch = [file_change(edit) for edit in checkout.edits(old, new)], None
    if with_patch:
        patch = printable(checkout.git("-c", "core.bigFileThreshold=4m", "diff-tree", "-r", "-p", old, new) + "\n")
        if len(patch) > PATCH_CHARS:
            patch = patch[: patch.rfind("\ndiff --git ", 0, PATCH_CHARS) + 1] + "# The rest is too large to show.\n"
    return Changes(checkout.top, 1 if files else None, files, patch, [])


def file_change(edit: FileEdit) -> FileChange:
    kind = ChangeKind.MODIFIED if edit.old and edit.new else ChangeKind.ADDED if edit.new else ChangeKind.DELETED
    return FileChange(printable(edit.path), kind)
