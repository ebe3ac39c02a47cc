"""Merging two versions that have a common base, and telling when the conflicts have been resolved."""

import os
import re
from pathlib import Path

from msgspec import Struct

from fleetd.workspace.git.runner import CHECKOUT_SECONDS
from fleetd.workspace.merges.versions import Checkout
from fleetd.workspace.paths.atomic import version

HAS_MARKERS = "markers"
_MARKER = re.compile(rb"^(?:<{7,} YOURS|>{7,} FOLDER)\b", re.MULTILINE)


class Combined(Struct, frozen=True):
    """`version` holds conflict markers where git can write them. `messages` are git's words for the conflicts."""

    version: str
    conflicts: list[str] = []
    messages: list[str] = []


def combine(checkout: Checkout, base: str, yours: str, folder: str) -> Combined:
    """Merge the worker's version with the folder's. This only writes objects, and changes no file."""
    if folder in (base, yours) or yours == base:
        return Combined(folder if yours == base else yours)
    git = checkout.git
    parent = git("commit-tree", "-m", "base", base)
    for label, tree in (("YOURS", yours), ("FOLDER", folder)):  # Git writes these names into its markers.
        Path(checkout.folder, "refs", label).write_text(git("commit-tree", "-m", label, "-p", parent, tree))
    output = git(
        "merge-tree", "--write-tree", "--name-only", "-z", "YOURS", "FOLDER", timeout=CHECKOUT_SECONDS, most_status=1
    )
    files, _, details = output.partition("\0\0")
    tree, *conflicts = filter(None, files.split("\0"))
    messages = [field.strip() for field in details.split("\0") if field.startswith("CONFLICT (") and ": " in field]
    return Combined(tree, conflicts, messages)


def conflict_state(top: str, path: str) -> str:
    """`HAS_MARKERS`, or for a conflict that has none, something that changes when the file is written or removed."""
    file = Path(top, path)
    if not os.path.lexists(file):
        return ""
    if file.is_file() and file.resolve() == file and _MARKER.search(file.read_bytes()):
        return HAS_MARKERS
    return "-".join(map(str, version(file.lstat())))


def with_markers(checkout: Checkout, version: str, paths: list[str]) -> list[str]:
    found = (
        checkout.git("grep", "-lzE", "^(<{7,} YOURS|>{7,} FOLDER)", version, "--", *paths, most_status=1)
        if paths
        else ""
    )
    return [name.partition(":")[2] for name in found.split("\0")[:-1]]


def unresolved(top: str, conflicts: dict[str, str]) -> list[str]:
    """`conflicts` has each path's state from when the conflict was written."""
    return [path for path, was in conflicts.items() if was and conflict_state(top, path) in (was, HAS_MARKERS)]
