"""A walk over a workspace that follows no link, and leaves out what is ignored or hidden."""

import os
import time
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
_MOST_LISTINGS = 50_000
_CLOCK_OF_FILES = 5  # CLOCK_REALTIME_COARSE, which moves on every few milliseconds
_UNSURE_NS = 2_000_000_000

Version = tuple[int, int, int, int] | None


class Folder(Struct):
    """`prefix` is its path from the root, as "" or "a/b/", or else its whole path. `fd` is open until the walk goes on.

    Take a name out of `folders` to keep the walk out of it. The other lists must not be changed.
    """

    prefix: str
    fd: int
    version: Version
    files: list[str]  # all that is not a folder
    irregular: list[str]  # those of them that are links, pipes, sockets or devices
    left_out: list[str]  # the files that are ignored or hidden
    folders: list[str]


class _Listing(Struct):
    """A folder's names, sorted into the lists of `Folder` by these ignore rules."""

    version: Version
    rules: Rules
    has_git: bool
    has_ignore_file: bool
    files: list[str] = []
    irregular: list[str] = []
    left_out: list[str] = []
    folders: list[str] = []


_listings: dict[str, _Listing] = {}


def walk(ws: Workspace, start: str, on_unreadable: Callable[[str], None] | None = None) -> Iterator[Folder]:
    """Each folder from a real `start` down, parents first and in order of name. Ignored and hidden ones are skipped."""
    top = place.real if (place := place_of(ws, start)) else ws.root
    by_owner = hidden_by_owner(ws)
    hiding = {top, *map(os.path.dirname, (*hidden_within(ws, top), *by_owner))}
    places = {ws.root, *(place.real for place in ws.shown)}
    ahead = [(start, prefix_in(ws, start), rules_above(top, start))]
    while ahead:
        real, prefix, rules = ahead.pop()
        prefix, base = prefix_in(ws, real) if real in places else prefix, real.rstrip("/") + "/"
        fd = None
        try:
            try:
                fd = open_folder(real)
                found = _listing(real, fd, rules)
            except OSError:
                if on_unreadable:
                    on_unreadable(prefix)
                continue
            folder = Folder(prefix, fd, found.version, found.files, found.irregular, found.left_out, [*found.folders])
            if real in hiding:
                names = (*found.files, *found.folders)
                _leave_out(folder, {name for name in names if base + name in by_owner or is_hidden(ws, base + name)})
            yield folder
            for name in reversed(folder.folders):
                ahead.append((base + name, f"{prefix}{name}/", found.rules))
        finally:
            if fd is not None:
                os.close(fd)


def version_of(folder: int) -> Version:
    """What changes with a folder's names. None if it changed so recently that it could again, and keep its time."""
    now, status = time.clock_gettime_ns(_CLOCK_OF_FILES), os.fstat(folder)
    # A round time suggests a file system that keeps only seconds.
    margin = 0 if status.st_ctime_ns % 10_000_000 else _UNSURE_NS
    if -_UNSURE_NS < now - status.st_ctime_ns <= margin:
        return None
    return status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


def _listing(real: str, fd: int, above: Rules) -> _Listing:
    """A folder is read again only if its names have changed, or the rules for it have."""

    def rules(has_git: bool, has_ignore_file: bool) -> Rules:
        outer = rules_of_repository(real) if has_git else above
        return outer.adding(real, small_text(".gitignore", fd)) if has_ignore_file else outer

    version, known = version_of(fd), _listings.get(real)
    if known and version and known.version == version and known.rules == rules(known.has_git, known.has_ignore_file):
        return known
    with os.scandir(fd) as listing:
        entries = {entry.name: entry for entry in listing}
    marks = ".git" in entries, ".gitignore" in entries
    found, base = _Listing(version, rules(*marks), *marks), real.rstrip("/") + "/"
    for name in sorted(entries):
        is_folder = entries[name].is_dir(follow_symlinks=False)
        if name in _NEVER or name.startswith(STAGED_PREFIX) or found.rules.ignore(base, name, is_folder):
            found.left_out += [name] * (not is_folder)
        elif is_folder:
            found.folders.append(name)
        else:
            found.files.append(name)
            if not entries[name].is_file(follow_symlinks=False):
                found.irregular.append(name)
    if len(_listings) >= _MOST_LISTINGS:
        _listings.clear()
    _listings[real] = found
    return found


def _leave_out(folder: Folder, hidden: set[str]) -> None:
    folder.left_out = [*folder.left_out, *hidden.intersection(folder.files)]
    folder.files = [name for name in folder.files if name not in hidden]
    folder.folders = [name for name in folder.folders if name not in hidden]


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
