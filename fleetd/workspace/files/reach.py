"""Letting the file tools reach what commands do: a worktree's shared dependencies, and the rest of a repository."""

import os
import re
from contextlib import suppress

from msgspec.structs import replace

from fleetd.protocol.errors import FleetError, invalid
from fleetd.workspace.files import near_names, reading
from fleetd.workspace.git.surroundings import repository_of, withheld
from fleetd.workspace.paths.confine import Shown, Workspace, added_folders, locate, locate_writable, place_of, resolve
from fleetd.workspace.paths.hiding import is_among
from fleetd.workspace.paths.names import printable, within
from fleetd.workspace.ready.layers import Layer, supplies_of
from fleetd.workspace.results import ToolResult
from fleetd.workspace.secrets.masking import Secrets

_MOST_NAMES = 1_000


def read(ws: Workspace, path: str, offset: int, limit: int | None, secrets: Secrets) -> ToolResult | reading.Document:
    """`reading.read`, for any file that a command could read."""
    real, layer = _in_layer(ws, path)
    if layer is None:
        return reading.read(_widened(ws, real), real, offset, limit, secrets)
    locate(_widened(ws, real), real)
    holders = layer.holders(real)
    if not holders:
        raise invalid(f"{printable(path)} does not exist.")
    if os.path.isdir(holders[0]):
        return ToolResult(_listing(layer, real, holders))
    root = layer.upper if within(holders[0], layer.upper) else layer.lower
    found = reading.read(Workspace(root, ws.hidden), os.path.relpath(holders[0], root), offset, limit, secrets)
    if isinstance(found, reading.Document):
        return replace(found, known_as=printable(real))
    return replace(found, saw=found.saw and (printable(real), found.saw[1]))


def read_quickly(
    ws: Workspace, path: str, offset: int, limit: int | None, secrets: Secrets
) -> ToolResult | reading.Document | None:
    """An ordinary source file is read in less time than it takes to wake a thread. For all else, this gives None."""
    if not ws.hide and not ws.copies:
        with suppress(BlockingIOError, FleetError):
            return reading.read(ws, path, offset, limit, secrets, only_quickly=True)
    return None


def as_on_disk(ws: Workspace, path: str) -> str:
    """`near_names.as_on_disk`, also for the rest of the repository."""
    try:
        ws = _widened(ws, path)
    except FleetError:
        return path  # The tool that uses the path will refuse it.
    return near_names.as_on_disk(ws, path)


def opened_for(ws: Workspace, path: str | None, pattern: str = "") -> Workspace:
    """The workspace in which to search or change a path. A shared folder that holds it becomes an ordinary one."""
    plain = os.path.dirname(re.split(r"[*?\[{]", pattern)[0])
    real, layer = _in_layer(ws, os.path.join(path or ".", plain))
    ws = _widened(ws, real)
    if layer is not None:
        locate(ws, real)
        supplies_of(ws).copy_out(layer)
    return ws


def opened_to_change(ws: Workspace, path: str) -> tuple[Workspace, str]:
    """`opened_for`, and where the path leads there if it may be changed."""
    ws = opened_for(ws, path)
    return ws, locate_writable(ws, path)


def _in_layer(ws: Workspace, path: str) -> tuple[str, Layer | None]:
    """A path that does not pass through a shared folder is returned as it is."""
    supplies = supplies_of(ws)
    if not supplies.layers or "\0" in path or printable(path) != path:
        return path, None
    real, layer = supplies.resolve(absolute := os.path.join(ws.root, path))
    return (real, layer) if layer or real != os.path.realpath(absolute) else (path, None)


def _listing(layer: Layer, real: str, folders: list[str]) -> str:
    names = sorted({name for folder in folders for name in os.listdir(folder)})
    found = ((name, layer.holders(f"{real}/{name}")) for name in names[:_MOST_NAMES])
    lines = [printable(name) + "/" * os.path.isdir(holders[0]) for name, holders in found if holders]
    return "\n".join([*lines, *[f"[and {len(names) - _MOST_NAMES:,} more]"] * (len(names) > _MOST_NAMES)]) or "[empty]"


def _widened(ws: Workspace, path: str) -> Workspace:
    try:
        real = resolve(ws, path)
    except OSError:
        return ws
    top = None if place_of(ws, real) else repository_of(ws.root)
    if top is None or not within(real, top):
        return ws
    untracked = withheld(top, [ws.root, *added_folders(ws), *supplies_of(ws).folders])
    if is_among(real, untracked):
        raise invalid(
            f"{printable(path)} is outside the workspace, where you may read only what git tracks, and dependencies. "
            "The owner can add a folder to read with --add-dir."
        )
    return replace(ws, shown=(*ws.shown, Shown(top, top)), hidden=(*ws.hidden, *untracked))
