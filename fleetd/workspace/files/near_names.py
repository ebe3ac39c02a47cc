"""Finding a file whose name differs from the given one only by something invisible."""

import os
from contextlib import suppress
from itertools import islice

from fleetd.protocol.errors import FleetError, invalid
from fleetd.workspace.files.invisible import difference, folded
from fleetd.workspace.paths.atomic import closing_descriptor
from fleetd.workspace.paths.confine import Workspace, locate, pin, reopen

_MOST_ENTRIES = 100_000


def as_on_disk(ws: Workspace, path: str) -> str:
    """The path, where each name that does not exist is replaced by the one look-alike that the agent may see."""
    if not _is_missing(ws, path):
        return path
    names = path.split("/")
    for index, name in enumerate(names):
        folder = "/".join([*names[:index], ""])
        if not _is_missing(ws, folder + name):
            continue
        found = [each for each in _look_alikes(ws, folder or ".", name) if _real(ws, folder + each)]
        if len(found) > 1:
            raise invalid(
                f"{folder}{name} does not exist, and several names there look like it: "
                f"{', '.join(map(ascii, found[:10]))}. Give one of them exactly."
            )
        if not found:
            break
        names[index] = found[0]
    return "/".join(names)


def note_on(given: str, actual: str) -> str:
    """A line for the model, or nothing if the path was right."""
    return "" if given == actual else f"\n[The path on disk has {difference(given, actual)}. Commands need it exactly.]"


def _real(ws: Workspace, path: str) -> str | None:
    with suppress(FleetError):
        return locate(ws, path)
    return None


def _is_missing(ws: Workspace, path: str) -> bool:
    real = _real(ws, path)
    return real is not None and not os.path.lexists(real)


def _look_alikes(ws: Workspace, folder: str, name: str) -> list[str]:
    wanted = folded(name)
    try:
        with (
            closing_descriptor(pin(ws, folder)[0]) as pinned,
            closing_descriptor(reopen(pinned)) as fd,
            os.scandir(fd) as entries,
        ):
            return sorted(entry.name for entry in islice(entries, _MOST_ENTRIES) if folded(entry.name) == wanted)
    except (FleetError, OSError):
        return []  # The tool that uses the path will say what is wrong with it.
