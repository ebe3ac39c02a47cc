"""What an agent's workspace is, and the only ways in which the file tools open something in it.

A command may swap any name for a link at any moment, so a name is never checked and then used. It is opened first,
and the kernel is asked what was really opened.
"""

import errno
import os
import stat
import time
from contextlib import suppress
from functools import lru_cache

from msgspec import Struct

from fleetd.protocol.agents import Access
from fleetd.protocol.errors import Code, ErrorReason, FleetError, invalid, with_advice, wrong_state
from fleetd.workspace.paths.atomic import closing_descriptor
from fleetd.workspace.paths.gitpaths import git_protected, in_dot_git, repositories, repositories_above
from fleetd.workspace.paths.names import printable, within

_KERNEL = ("/proc", "/sys", "/dev")
_MASKED = (*_KERNEL, "/run", "/tmp", "/var/tmp")
_PATH_CHARS = 4096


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


def check_workspace(cwd: str, access: Access, hidden: tuple[str, ...]) -> str:
    """The real path of a folder that an agent may work in. For a child, pass `hidden_within` its parent's workspace."""
    _check_name(cwd)
    shown = printable(cwd)
    if not os.path.isabs(cwd):
        raise invalid(f"cwd must be an absolute path, and {shown!r} is not.")
    real = os.path.realpath(cwd)
    if any(within(real, os.path.realpath(path)) for path in hidden):
        raise invalid(f"cwd {shown} is in a folder that is hidden from agents. Choose a project folder.")
    kernel = any(within(real, path) for path in _KERNEL) and not real.startswith("/dev/shm/")
    if kernel or (real != "/" and within(f"/run/user/{os.getuid()}", real)):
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


def _masks(ws: Workspace) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The hidden paths below the root, and the prefixes of whatever else is hidden."""
    return _masks_at(ws, os.path.expanduser("~"), int(time.monotonic()))


@lru_cache(maxsize=256)
def _masks_at(ws: Workspace, home: str, _second: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Remembered only for a moment: the person may turn the config file into a link into this workspace."""
    home = os.path.realpath(home)
    real = {os.path.realpath(path) for path in (*ws.hidden, *_MASKED)} | {home}
    paths = tuple(sorted(path for path in real if path != ws.root and within(path, ws.root)))
    # Credentials live in the dot-files of the home folder, and a person's own work seldom does.
    dots = (os.path.join(home, "."),) if home == ws.root else ()
    return paths, (*(path + "/" for path in paths), *dots)


def is_hidden(ws: Workspace, real: str) -> bool:
    paths, prefixes = _masks(ws)
    return real in paths or real.startswith(prefixes)


def hidden_within(ws: Workspace) -> list[str]:
    """The outermost real paths below the root that an agent must not see. Some may not exist."""
    paths = set(_masks(ws)[0])
    with suppress(OSError):
        dots = (os.path.join(ws.root, name) for name in os.listdir(ws.root) if name.startswith("."))
        paths.update(path for path in dots if is_hidden(ws, path) and not os.path.islink(path))
    return sorted(path for path in paths if not is_hidden(ws, os.path.dirname(path)))


def check_in_place(root: str) -> None:
    """A parent can swap its child's workspace for a link to any folder of the person's."""
    if not os.path.isdir(root):
        raise wrong_state(f"the workspace {root} no longer exists. If it was moved or renamed, move it back.")
    if os.path.realpath(root) != root:
        raise wrong_state(f"the workspace {root} has been replaced by a link, which is not followed")


def locate(ws: Workspace, path: str) -> str:
    """Where a path leads at this moment, if that is in the workspace. It need not exist, but the workspace must."""
    check_in_place(ws.root)
    try:
        real = os.path.realpath(_absolute(ws, path))
    except OSError as error:
        raise refusal(path, error) from None
    return _admit(ws, path, real)


def locate_writable(ws: Workspace, path: str) -> str:
    """Like `locate`, but never a place from which git would later run something outside the sandbox."""
    real = locate(ws, path)
    if in_dot_git(real) or in_dot_git(os.path.normpath(path)):
        raise invalid(f"{printable(path)} is part of .git, which the file tools never change. Use git commands.")
    tops = {*repositories(ws.root), *repositories_above(os.path.dirname(real))}
    if any(within(real, os.path.realpath(protected)) for protected in git_protected(tops)):
        raise invalid(
            f"{printable(path)} is part of git's hooks or configuration, which agents cannot change. "
            "Say in your result what should change there."
        )
    return real


def pin(ws: Workspace, path: str) -> tuple[int, str, os.stat_result]:
    """An O_PATH descriptor for a file or folder of the workspace, its real path and its status."""
    absolute = _absolute(ws, path)
    for _ in range(5):
        try:
            # O_PATH opens nothing, so a FIFO cannot block and a device is never touched.
            fd = os.open(absolute, os.O_PATH)
        except OSError as error:
            locate(ws, path)  # What exists outside is not the agent's to learn.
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


def _absolute(ws: Workspace, path: str) -> str:
    _check_name(path)
    if path.startswith("~/"):
        return os.path.expanduser(path)
    return path if path.startswith("/") else f"{ws.root}/{path}"


def _admit(ws: Workspace, path: str, real: str) -> str:
    if not within(real, ws.root):
        raise invalid(f"{printable(path)} leads outside the workspace. Use a path within {printable(ws.root)}.")
    if is_hidden(ws, real):
        raise invalid(f"{printable(path)} is hidden from agents. Do without it.")
    return real
