"""What an agent's workspace is, and the only ways in which the file tools open something in it.

A command may swap any name for a link at any moment, so a name is never checked and then used. It is opened first,
and the kernel is asked what was really opened.
"""

import errno
import os
import stat
from contextlib import suppress
from functools import lru_cache

from msgspec import Struct

from fleetd.protocol.agents import Access
from fleetd.protocol.errors import Code, ErrorReason, FleetError, invalid, with_advice, wrong_state
from fleetd.workspace.paths import lookups
from fleetd.workspace.paths.atomic import closing_descriptor
from fleetd.workspace.paths.gitconfig import personal_configs
from fleetd.workspace.paths.gitpaths import git_protected, in_dot_git, project_top, repositories, repositories_above
from fleetd.workspace.paths.hiding import Hiding, is_among
from fleetd.workspace.paths.names import moved, prefix_of, printable, within

_KERNEL = ("/proc", "/sys", "/dev")
_MASKED = (*_KERNEL, "/run", "/tmp", "/var/tmp")
_PATH_CHARS = 4096
_MOST_LINKS = 40
HIDDEN_BY_OWNER = "hidden from agents by `hide`. Only the owner can open it, by starting a run without that pattern"
PROTECTED = "protected by the owner (`protect`), so no agent can change it. Say in your result what should change there"
OWN_TMP = "Your /tmp is your own, and the owner's is outside it. They can add a folder of theirs with --add-dir"

_Masks = tuple[tuple[str, ...], tuple[str, ...]]


class Shown(Struct, frozen=True):
    """The agent finds the host's folder `real` at `path`."""

    path: str
    real: str
    writable: bool = False


class Workspace(Struct, frozen=True):
    """What an agent sees where. Every path is the host's, except for `Shown.path`."""

    root: str  # a real path, which is seen where it is unless `shown` gives it another place
    hidden: tuple[str, ...] = ()  # fleetd's own files; a path that holds `root` does not hide it
    shown: tuple[Shown, ...] = ()  # the added folders, the agent's /tmp, and any folder that is seen at another path
    hide: tuple[str, ...] = ()  # the owner's globs
    protected: tuple[str, ...] = ()  # absolute paths that may not be changed; they may be missing, or be links
    project: str = ""  # the folder below which the globs that begin with `**/` match, as they do in added folders
    copies: tuple[tuple[str, str], ...] = ()  # each worktree and the checkout that it came from, the nearest first
    aliases: tuple[str, ...] = ()  # paths that lead into `project` through links


def check_workspace(cwd: str, access: Access, hidden: tuple[str, ...]) -> str:
    """The real path of a folder that an agent may work in. For a child, pass `hidden_within` its parent's workspace."""
    _check_name(cwd)
    shown = printable(cwd)
    if not os.path.isabs(cwd):
        raise invalid(f"cwd must be an absolute path, and {shown!r} is not.")
    real = os.path.realpath(cwd)
    if any(within(real, os.path.realpath(path)) for path in hidden):
        raise invalid(f"cwd {shown} is in a folder that is hidden from agents. Choose a project folder.")
    if is_system(real) or (real != "/" and within(f"/run/user/{os.getuid()}", real)):
        raise invalid(f"cwd {shown} is a system folder. Choose a project folder.")
    if not os.path.isdir(real):
        problem = "is not a folder" if os.path.exists(real) else "does not exist"
        raise invalid(f"cwd {shown} {problem}. Choose an existing folder.")
    if printable(real) != real:
        raise invalid(f"cwd {printable(real)} has a name that is not UTF-8. Rename the folder.")
    if not os.access(real, os.R_OK | os.X_OK):
        raise invalid(f"cwd {shown} cannot be read. Check its permissions.")
    if access == Access.WRITE and within(os.path.realpath(os.path.expanduser("~")), real):
        problem = f"cwd {shown} is your home folder or holds it, so write access is refused"
        advice = "choose a project folder, or ask for read access"
        raise with_advice(Code.INVALID_PARAMS, ErrorReason.HOME_NOT_WRITABLE, problem, advice)
    if access == Access.WRITE and in_dot_git(real):
        raise invalid(f"cwd {shown} is inside .git, so write access is refused. Choose the repository's own folder.")
    return real


def is_system(real: str) -> bool:
    return any(within(real, path) for path in _KERNEL) and not real.startswith("/dev/shm/")


def _masks(folder: str, hidden: tuple[str, ...]) -> _Masks:
    """The hidden paths below a folder that an agent sees, and the prefixes of whatever else is hidden there."""
    home = os.path.expanduser("~")
    return _last_masks(folder, hidden).get(lambda: _masks_now(folder, hidden, home), home)


_last_masks = lookups.RememberedByKey[_Masks](most=256)


def _masks_now(folder: str, hidden: tuple[str, ...], home: str) -> _Masks:
    home = lookups.realpath(home)
    real = {lookups.realpath(path) for path in (*hidden, *_MASKED)} | {home}
    paths = tuple(sorted(path for path in real if path != folder and within(path, folder)))
    # Credentials live in the dot-files of the home folder, and a person's own work seldom does.
    dots = (os.path.join(home, "."),) if home == folder else ()
    return paths, (*(path + "/" for path in paths), *dots)


def is_hidden(ws: Workspace, real: str) -> bool:
    """Whether fleetd itself hides the path. `hidden_by_owner` has the rest."""
    paths, prefixes = _masks(place.real if (place := place_of(ws, real)) else ws.root, ws.hidden)
    return real in paths or real.startswith(prefixes)


def hidden_within(ws: Workspace, folder: str | None = None) -> list[str]:
    """The outermost real paths that fleetd hides below the root, or below a shown folder. Some may not exist."""
    alone = Workspace(folder or ws.root, ws.hidden)
    found, prefixes = _masks(alone.root, ws.hidden)
    paths = set(found)
    if os.path.join(alone.root, ".") in prefixes:
        entries = lookups.entries(alone.root)
        paths.update(entry.path for entry in entries if entry.name.startswith(".") and not entry.is_symlink())
    return sorted(path for path in paths if not is_hidden(alone, os.path.dirname(path)))


def added_folders(ws: Workspace) -> list[str]:
    return [place.real for place in ws.shown if place.path == place.real]


def hiding_of(ws: Workspace) -> Hiding:
    return Hiding(ws.hide, (ws.project or ws.root, *added_folders(ws)), ws.copies)


def hidden_by_owner(ws: Workspace) -> frozenset[str]:
    """The real paths that `hide` means at this moment, in the repository and the added folders. This reads them all."""
    if not ws.hide:
        return frozenset()
    top = project_top(ws.root) or ws.root
    folders = {top, ws.root, *added_folders(ws)}
    skipped = {path for folder in folders for path in hidden_within(ws, folder)} - folders
    return hiding_of(ws).find(folders, skipped)


def is_protected(ws: Workspace, path: str) -> bool:
    return any(within(path, form) for each in ws.protected for form in (each, os.path.realpath(each)))


def place_of(ws: Workspace, real: str) -> Shown | None:
    """The innermost of the folders that the agent sees which holds this path of the host's."""
    holders = [place for place in _places(ws) if within(real, place.real)]
    return max(holders, key=lambda place: len(place.real), default=None)


def seen_at(ws: Workspace, real: str) -> str:
    """Where the agent's commands find a path of the host's."""
    place = place_of(ws, real)
    return moved(real, place.real, place.path) if place else real


def prefix_in(ws: Workspace, folder: str) -> str:
    """What goes before a name in a real folder for the model: "" or "a/b/" in the workspace, else a whole path."""
    place = place_of(ws, folder)
    return prefix_of(folder, ws.root) if place and place.real == ws.root else os.path.join(seen_at(ws, folder), "")


@lru_cache(maxsize=256)
def _places(ws: Workspace) -> tuple[Shown, ...]:
    """Of two at one path, the first counts. So the workspace comes first, and the added folders last."""
    elsewhere = [place for place in ws.shown if place.path != place.real]
    seen = (moved(ws.root, place.real, place.path) for place in elsewhere if within(ws.root, place.real))
    added = (Shown(folder, folder) for folder in added_folders(ws) if not within(folder, ws.root))
    return (*(Shown(path, ws.root, writable=True) for path in (*seen, ws.root)), *elsewhere, *added)


def _on_host(ws: Workspace, seen: str) -> str:
    holders = [place for place in _places(ws) if within(seen, place.path)]
    place = max(holders, key=lambda place: len(place.path), default=None)
    if place is None:
        return seen
    real = moved(seen, place.path, place.real)
    return seen if place.path == "/tmp" != ws.root and _means_the_hosts(ws, seen, real) else real


def _means_the_hosts(ws: Workspace, seen: str, own: str) -> bool:
    """With a workspace at /tmp/a/b, `../c` is outside it and no part of the agent's /tmp, unless a command made it."""
    top = "/".join(seen.split("/")[:3])
    mounted = (*(place.path for place in _places(ws)), *ws.hidden, os.path.expanduser("~"))
    if top == "/tmp" or not any(within(path, top) for path in mounted):
        return False
    return not os.path.lexists(own) or any(within(path, seen) for path in mounted)


def resolve(ws: Workspace, path: str) -> str:
    """The path of the host's that this one would lead a command to. A link's target means what it means to commands."""
    _check_name(path)
    path = os.path.expanduser(path) if path.startswith("~/") else path
    if len(_places(ws)) == 1:
        return os.path.realpath(os.path.join(ws.root, path))
    seen, ahead, links = "/" if os.path.isabs(path) else seen_at(ws, ws.root), path.split("/")[::-1], 0
    while ahead:
        step = os.path.normpath(f"{seen.rstrip('/')}/{ahead.pop()}")
        try:
            target = os.readlink(_on_host(ws, step))
        except OSError:
            seen = step
            continue
        if (links := links + 1) > _MOST_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
        seen = "/" if os.path.isabs(target) else seen
        ahead += target.split("/")[::-1]
    return _on_host(ws, seen)


def check_in_place(root: str) -> None:
    """A parent can swap its child's workspace for a link to any folder of the person's."""
    if not lookups.isdir(root):
        raise wrong_state(f"the workspace {root} no longer exists. If it was moved or renamed, move it back.")
    if lookups.realpath(root) != root:
        raise wrong_state(f"the workspace {root} has been replaced by a link, which is not followed")


def locate(ws: Workspace, path: str) -> str:
    """Where a path leads at this moment, if the agent may see that. It need not exist, but the workspace must."""
    check_in_place(ws.root)
    return _admit(ws, path, _resolved(ws, path))


def locate_writable(ws: Workspace, path: str) -> str:
    """Like `locate`, but nothing read-only or protected, and nothing that git would later run outside the sandbox."""
    real = locate(ws, path)
    place = place_of(ws, real)
    if place is None or not place.writable or (place.real != ws.root and within(ws.root, place.real)):
        raise invalid(f"{printable(path)} is outside the workspace, in a folder that you may only read.")
    if place.real != ws.root:
        return real
    if is_protected(ws, real):
        raise invalid(f"{printable(path)} is {PROTECTED}.")
    if in_dot_git(real) or in_dot_git(os.path.normpath(path)):
        raise invalid(f"{printable(path)} is part of .git, which the file tools never change. Use git commands.")
    tops = frozenset((*repositories(ws.root), *repositories_above(os.path.dirname(real))))
    of_git = _last_of_git(tops).get(lambda: frozenset(map(lookups.realpath, git_protected(tops))), personal_configs())
    if is_among(real, of_git):
        raise invalid(
            f"{printable(path)} is part of git's hooks or configuration, which agents cannot change. "
            "Say in your result what should change there."
        )
    return real


_last_of_git = lookups.RememberedByKey[frozenset[str]]()


def pin(ws: Workspace, path: str) -> tuple[int, str, os.stat_result]:
    """An O_PATH descriptor for a file or folder of the workspace, its real path and its status."""
    absolute = _resolved(ws, path) + "/" * path.endswith("/")
    for _ in range(5):
        try:
            # O_PATH opens nothing, so a FIFO cannot block and a device is never touched.
            fd = os.open(absolute, os.O_PATH)
        except OSError as error:
            real = locate(ws, path)  # What exists outside is not the agent's to learn.
            if error.errno == errno.ENOENT and (place := place_of(ws, real)) and place.path == "/tmp" != ws.root:
                raise invalid(f"{printable(path)} does not exist. {OWN_TMP}.") from None
            raise refusal(path, error) from None
        try:
            real, status = os.readlink(f"/proc/self/fd/{fd}"), os.fstat(fd)
            if not real.endswith(" (deleted)") or os.path.lexists(real):
                _admit(ws, path, real)
                if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
                    raise invalid(f"{printable(path)} is a pipe, socket or device. Name a regular file.")
                return fd, real, status
        except BaseException:
            os.close(fd)
            raise
        os.close(fd)
    raise wrong_state(f"{printable(path)} keeps being replaced. Try again when it has settled.")


def reopen(pinned: int) -> int:
    """Open for reading the very file that an O_PATH descriptor holds."""
    return os.open(f"/proc/self/fd/{pinned}", os.O_RDONLY)


def open_folder(real: str, *, create: bool = False) -> int:
    """Open a folder by its real path. A link anywhere on the way is an OSError."""
    try:
        fd = os.open(real, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except FileNotFoundError:
        if not create:
            raise
        return _make_folder(real)
    if os.readlink(f"/proc/self/fd/{fd}") != real:
        os.close(fd)
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), real)
    return fd


def _make_folder(real: str) -> int:
    missing = []
    while not os.path.lexists(real):
        real, name = os.path.split(real)
        missing.append(name)
    fd = open_folder(real)
    for name in reversed(missing):
        with closing_descriptor(fd) as parent:
            with suppress(FileExistsError):
                os.mkdir(name, dir_fd=parent)
                os.fsync(parent)
            fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    return fd


def refusal(path: str, error: OSError) -> FleetError:
    shown = printable(path)
    if error.errno == errno.ENOENT:
        return invalid(f"{shown} does not exist. Paths start at the workspace's root; glob finds a file by name.")
    if error.errno == errno.ENOTDIR:
        return invalid(f"A part of {shown} is not a folder. Check the path.")
    return wrong_state(f"{shown} cannot be used: {error.strerror}. Mend that, or use another path.")


def _check_name(path: str) -> None:
    if len(path) > _PATH_CHARS:
        raise invalid(f"The path is longer than {_PATH_CHARS:,} characters. Give a shorter one.")
    if "\0" in path or (not path.isascii() and printable(path) != path):
        raise invalid(f"The path {path!r} holds a character that no path can. Remove it.")


def _resolved(ws: Workspace, path: str) -> str:
    try:
        return resolve(ws, path)
    except OSError as error:
        raise refusal(path, error) from None


def _admit(ws: Workspace, path: str, real: str) -> str:
    shown, place = printable(path), place_of(ws, real)
    if place is None:
        raise invalid(
            f"{shown} leads outside the workspace. Use a path within {printable(seen_at(ws, ws.root))}. "
            "The owner can add a folder to read with --add-dir."
        )
    if is_hidden(ws, real):
        raise invalid(f"{shown} is hidden from agents. Do without it.")
    if ws.hide and (hiding_of(ws).matches(real) or is_among(real, hidden_by_owner(ws))):
        raise invalid(f"{shown} is {HIDDEN_BY_OWNER}.")
    return real
