"""Keeping what a worktree held after it has been removed, so that it can be shown and brought back.

Every call blocks.
"""

import os
from collections.abc import Sequence

from fleetd.protocol.results import ChangeKind, Changes, FileChange, LineCount
from fleetd.workspace.git.runner import CHECKOUT_SECONDS, Git
from fleetd.workspace.merges.versions import Checkout, FileEdit
from fleetd.workspace.paths.names import printable, within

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


def changes(checkout: Checkout, old: str, new: str, *, with_patch: bool, paths: Sequence[str] = ()) -> Changes:
    """The difference between two versions, as `diff` gives it: all of it, or what lies in `paths`."""
    places = [os.path.normpath(os.path.join(checkout.top, path)) for path in paths]
    places = [checkout.top if within(checkout.top, place) else place for place in places]
    names = [os.path.relpath(place, checkout.top) for place in places if within(place, checkout.top)]
    edits = [
        edit
        for edit in checkout.edits(old, new)
        if not paths or any(within(os.path.join(checkout.top, edit.path), place) for place in places)
    ]
    files, patch, lines = [file_change(edit) for edit in edits], "" if with_patch else None, {}
    if with_patch and files:
        compare = ("--literal-pathspecs", "-c", "core.bigFileThreshold=4m", "diff-tree", "-r")
        chosen = (old, new, "--", *(() if "." in names else names))
        counted = (
            line.split("\t", 2) for line in checkout.git(*compare, "--numstat", "-z", *chosen).split("\0") if line
        )
        lines = {printable(path): LineCount(int(added), int(gone)) for added, gone, path in counted if added != "-"}
        patch = printable(checkout.git(*compare, "-p", *chosen) + "\n")
        if len(patch) > PATCH_CHARS:
            patch = patch[: patch.rfind("\ndiff --git ", 0, PATCH_CHARS) + 1] + "# The rest is too large to show.\n"
    return Changes(checkout.top, 1 if files else None, files, patch, [], lines=lines)


def file_change(edit: FileEdit) -> FileChange:
    kind = ChangeKind.MODIFIED if edit.old and edit.new else ChangeKind.ADDED if edit.new else ChangeKind.DELETED
    return FileChange(printable(edit.path), kind)
