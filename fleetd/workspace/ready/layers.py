"""The dependency folders that a worktree shares with its checkout.

On the host such a folder is empty. A sandbox mounts an overlay there: the checkout's folder lies below, and above it is
a folder of the worktree's own, which holds the relocated files and takes every change.
"""

import fcntl
import os
import stat
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from fleetd.protocol.errors import wrong_state
from fleetd.workspace.git.worktree_notes import layers_folder
from fleetd.workspace.paths import lookups
from fleetd.workspace.paths.atomic import closing_descriptor
from fleetd.workspace.paths.closed_folders import remove_tree
from fleetd.workspace.paths.confine import Workspace, open_folder
from fleetd.workspace.paths.names import moved, within
from fleetd.workspace.ready.copying import Copier, is_opaque
from fleetd.workspace.ready.relocation import Relocation

_MOST_LINKS = 40


class Layer(Struct, frozen=True):
    place: str  # in the worktree
    lower: str
    folder: str  # in fleetd's state

    @property
    def upper(self) -> str:
        return f"{self.folder}/upper"

    @property
    def is_waiting(self) -> bool:
        """Whether its place is still an empty folder that was never filled with a copy."""
        lookups.depend_on_names(self.place)
        with suppress(OSError), closing_descriptor(open_folder(self.place)) as place, os.scandir(place) as entries:
            return not any(entries) and not lookups.exists(f"{self.folder}/copied")
        return False

    @property
    def has_lower(self) -> bool:
        return lookups.isdir(self.lower) and lookups.realpath(self.lower) == self.lower

    def holders(self, path: str) -> list[str]:
        """The host's paths that make up a path below `place`: none if it is missing, and two for a merged folder."""
        found = [self.upper, self.lower]
        for name in filter(None, path[len(self.place) :].split("/")):
            found = [f"{folder}/{name}" for folder in found if lookups.lexists(f"{folder}/{name}")]
            if not found or stat.S_ISCHR(os.lstat(found[0]).st_mode):
                return []
            if is_opaque(found[0]) or not all(stat.S_ISDIR(os.lstat(each).st_mode) for each in found):
                found = found[:1]
        return found


class Supplies(Struct):
    """What a worktree was given. It is stored beside its layers."""

    worktree: str = ""
    checkouts: list[str] = []  # for `Relocation`
    folders: list[str] = []  # every dependency folder, shared or copied
    layers: list[Layer] = []
    env: dict[str, str] = {}  # the variables that differ from the tree's

    def shared(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.is_waiting and layer.has_lower]

    def save(self) -> None:
        os.makedirs(folder := layers_folder(self.worktree), 0o700, exist_ok=True)
        with open(f"{folder}/supplies.new", "wb") as file:
            file.write(msgspec.json.encode(self))
            file.flush()
            os.fsync(file)
        os.rename(file.name, f"{folder}/supplies.json")

    def resolve(self, path: str) -> tuple[str, Layer | None]:
        """The real path that an absolute one has in a sandbox, and the shared folder that it is in."""
        layers, real, ahead, hops = self.shared(), "/", path.split("/"), 0
        while ahead:
            step = os.path.normpath(f"{real.rstrip('/')}/{ahead.pop(0)}")
            layer = next((layer for layer in layers if within(step, layer.place)), None)
            host = next(iter(layer.holders(step)), "") if layer else step
            if hops < _MOST_LINKS and lookups.islink(host):
                target = os.readlink(host)
                real, ahead, hops = "/" if os.path.isabs(target) else real, target.split("/") + ahead, hops + 1
            else:
                real = step
        return real, next((layer for layer in layers if within(real, layer.place)), None)

    def copy_out(self, layer: Layer) -> None:
        """Turn a shared folder into an ordinary one with the same contents. This blocks for as long as a copy takes.

        The copy is renamed over the empty folder, at which the kernel takes the overlay off in every sandbox.
        """
        draft = f"{layer.folder}/draft"
        with closing_descriptor(open_folder(layer.folder)) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not layer.is_waiting:
                return
            try:
                remove_tree(draft)
                os.mkdir(draft)
                relocation = Relocation(self.checkouts, self.worktree)
                Copier(relocation, self.worktree, layer.place, draft).everything([layer.upper, layer.lower])
                with closing_descriptor(open_folder(os.path.dirname(layer.place))) as parent:
                    os.rename(draft, os.path.basename(layer.place), dst_dir_fd=parent)
            except OSError as error:
                remove_tree(draft)
                name = moved(layer.place, self.worktree, ".")
                raise wrong_state(f"{name} could not be copied into the worktree: {error.strerror}") from None
            Path(layer.folder, "copied").touch()


def supplies_at(worktree: str) -> Supplies:
    lookups.depend_on_content(file := f"{layers_folder(worktree)}/supplies.json")
    try:
        return msgspec.json.decode(Path(file).read_bytes(), type=Supplies)
    except (OSError, msgspec.DecodeError):
        return Supplies(worktree)


def supplies_of(ws: Workspace) -> Supplies:
    """Those of the worktree that holds this workspace. Any other workspace has none."""
    return supplies_at(ws.copies[0][0]) if ws.copies else Supplies()
