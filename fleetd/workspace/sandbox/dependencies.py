"""The dependency folders that a worktree shares with its checkout, as commands get them."""

import os
import re

from fleetd.workspace.paths import lookups
from fleetd.workspace.ready.layers import Layer, supplies_of
from fleetd.workspace.sandbox.command import Command
from fleetd.workspace.sandbox.mounts import MountKind, Mounts

_REMOVES = (
    r"\b(?:rm|rmdir|mv|rimraf|venv|virtualenv)\s[^;&|\n]*(?<![\w.-]){name}/?(?![\w./-])|\bgit\s+clean\b|\buv\s+venv\b"
)
_BUSY = "{name} was a mount point, which cannot be removed. It is an ordinary folder now, so run the command again"


def to_copy(command: Command) -> list[Layer]:
    """Outside a sandbox there is no overlay, and inside one a mount point cannot be removed."""

    def is_needed(layer: Layer) -> bool:
        removes = _REMOVES.format(name=re.escape(os.path.basename(layer.place)))
        return not command.sandboxed or (command.writable and bool(re.search(removes, command.text)))

    return list(filter(is_needed, supplies_of(command.workspace).shared()))


def copy_where_needed(command: Command) -> None:
    """This blocks."""
    for layer in to_copy(command):
        supplies_of(command.workspace).copy_out(layer)


def copy_if_busy(command: Command, output: str) -> list[str]:
    """The same for a program that tried to remove such a folder. Returns notes for the model. This blocks."""
    supplies, names = supplies_of(command.workspace), set()
    for layer in supplies.shared():
        name = os.path.basename(layer.place)
        if command.writable and any(name in line and "busy" in line.lower() for line in output.splitlines()):
            supplies.copy_out(layer)
            names.add(name)
    return [_BUSY.format(name=name) for name in sorted(names)]


def mount_dependencies(mounts: Mounts, command: Command, *, overlays: bool, alone: bool) -> dict[str, str]:
    """Returns variables for the command. Where the workspace is read-only, changes go with the sandbox.

    Two overlays would not see each other's changes, so an agent's second sandbox makes the folders ordinary ones.
    """
    supplies = supplies_of(command.workspace)
    for layer in supplies.shared():
        is_writable = mounts.can_change(layer.place)
        if not overlays or (is_writable and not alone):
            supplies.copy_out(layer)
        elif is_writable:
            os.makedirs(work := f"{layer.folder}/work-{os.path.basename(command.scratch)}", exist_ok=True)
            mounts.put(layer.place, MountKind.OVERLAY, layer.lower, (layer.upper, work))
        elif mounts.shows(layer.place):
            mounts.put(layer.place, MountKind.OVERLAY, layer.lower, above=layer.upper)
    # uv builds a project again when its files are newer than its install. With no overlays, it has no cache for that.
    has_virtualenv = any(lookups.exists(f"{folder}/pyvenv.cfg") for folder in supplies.folders)
    return {"UV_NO_SYNC": "1"} if has_virtualenv and not overlays and not command.may_download else {}
