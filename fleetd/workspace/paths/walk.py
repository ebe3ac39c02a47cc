"""A walk over a workspace that follows no link, and leaves out what is ignored or hidden."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress

from msgspec import Struct

from fleetd.workspace.paths.atomic import STAGED_PREFIX
from fleetd.workspace.paths.confine import (
    Workspace,
    hidden_by_owner,
    hidden_within,
    is_hidden,
    open_folder,
    place_of,
    prefix_in,
)
from fleetd.workspace.paths.gitconfig import small_text
from fleetd.workspace.paths.gitpaths import repositories_above
from fleetd.workspace.paths.ignore import Rules, rules_of_repository
from fleetd.workspace.paths.names import prefix_of

_NEVER = (".git", "__pycache__")


class Folder(Struct):
    """`prefix` is its path from the root, as "" or "a/b/", or else its whole path. `fd` is open until the walk goes on.

    `files` are all that is not a folder. Take a name out of `folders` to keep the walk out of it.
    """

    prefix: str
    fd: int
    files: list[os.DirEntry[str]]
    folders: list[str]


def walk(ws: Workspace, start: str, on_unreadable: Callable[[str], None] | None = None) -> Iterator[Folder]:
    """Each folder from a real `start` down, parents first and in order of name. Ignored and hidden ones are skipped."""
    top = place.real if (place := place_of(ws, start)) else ws.root
    hiding, by_owner = {top, *map(os.path.dirname, hidden_within(ws, top))}, hidden_by_owner(ws)
    ahead = [(start, rules_above(top, start))]
    while ahead:
        real, rules = ahead.pop()
        prefix, base = prefix_in(ws, real), real.rstrip("/") + "/"
        fd = None
        try:
            try:
                fd = open_folder(real)
                with os.scandir(fd) as listing:
                    entries = {entry.name: entry for entry in listing}
            except OSError:
                if on_unreadable:
                    on_unreadable(prefix)
                continue
            if ".git" in entries:
                rules = rules_of_repository(real)
            if ".gitignore" in entries:
                rules = rules.adding(real, small_text(".gitignore", fd))
            folder, hides = Folder(prefix, fd, [], []), real in hiding
            for name, entry in sorted(entries.items()):
                if name.startswith(STAGED_PREFIX) or base + name in by_owner:
                    continue
                is_folder = entry.is_dir(follow_symlinks=False)
                if name in _NEVER or rules.ignore(base, name, is_folder) or (hides and is_hidden(ws, base + name)):
                    continue
                if is_folder:
                    folder.folders.append(name)
                else:
                    folder.files.append(entry)
            yield folder
            ahead += ((base + name, rules) for name in reversed(folder.folders))
        finally:
            if fd is not None:
                os.close(fd)


def rules_above(root: str, start: str) -> Rules:
    """The rules that reach `start` from above. None do if they ignore it: it was asked for by name."""
    top = next(repositories_above(start), None)
    rules = rules_of_repository(top) if top else Rules()
    folder = top or root
    for name in prefix_of(start, folder).split("/")[:-1]:
        with suppress(OSError):
            fd = open_folder(folder)
            rules = rules.adding(folder, small_text(".gitignore", fd))
            os.close(fd)
        if rules.ignore(folder.rstrip("/") + "/", name, True):
            rules = Rules()
        folder = os.path.join(folder, name)
    return rules
