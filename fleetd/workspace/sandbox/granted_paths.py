"""The mounts for the owner's `add_dirs` and `hide`."""

import os

from fleetd.protocol.errors import over_limit
from fleetd.workspace.paths import globs, lookups
from fleetd.workspace.paths.confine import Workspace, added_folders, hidden_by_owner, hidden_within, hiding_of
from fleetd.workspace.paths.hiding import is_among
from fleetd.workspace.paths.names import some, within
from fleetd.workspace.ready.layers import supplies_of
from fleetd.workspace.sandbox.command import Command
from fleetd.workspace.sandbox.hidden_in_git import cover_for_git
from fleetd.workspace.sandbox.mounts import Mounts

MOST_HIDDEN = 1000


def mount_added(mounts: Mounts, ws: Workspace) -> None:
    """A folder that has become a link since the spawn is left out: an agent may have made the link."""
    for folder in sorted(added_folders(ws)):
        if not within(folder, ws.root) and lookups.realpath(folder) == folder and lookups.isdir(folder):
            mounts.show(folder)
            for path in hidden_within(ws, folder):
                mounts.hide(path)


def mount_hidden(mounts: Mounts, command: Command) -> list[str]:
    """Cover what `hide` means at this moment, and return those paths. Call it when all else has been shown."""
    ws = command.workspace
    if not ws.hide:
        return []
    supplies = supplies_of(ws)
    for layer in supplies.shared():
        # Covers are made only on the host's own paths, so a folder that a worktree shares must become one of those.
        if not hiding_of(ws).matches(layer.place) and hiding_of(ws).find([layer.lower], ()):
            supplies.copy_out(layer)
    # The home folder is not searched, but a toolchain's files there can be named.
    found = {*hidden_by_owner(ws), *globs.existing_in(lookups.realpath(os.path.expanduser("~")), ws.hide)}
    found = {path for path in found if not within(ws.root, path) and not lookups.islink(path)}
    outermost = sorted(path for path in found if not is_among(os.path.dirname(path), found))
    for path in outermost:
        mounts.drop_below(path)
    shown = [path for path in outermost if mounts.shows(path)]
    if len(shown) > MOST_HIDDEN:
        raise over_limit(
            f"no command can run, because `hide` matches more than {MOST_HIDDEN:,} separate paths, such as "
            f"{some(shown, 2)}. The owner should hide their folders instead."
        )
    stand_ins = cover_for_git(mounts, command, shown)
    for path in shown:
        mounts.hide(path, stand_ins.get(path))
    return outermost
