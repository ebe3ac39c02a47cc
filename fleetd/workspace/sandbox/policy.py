"""What a sandboxed command can see and change. Nothing of the host is there unless this module shows it."""

import functools
import os
import pwd
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress

from msgspec import Struct

from fleetd.protocol.errors import over_limit
from fleetd.workspace.network.variables import offline_mode
from fleetd.workspace.paths import lookups
from fleetd.workspace.paths.confine import hidden_within
from fleetd.workspace.paths.names import within
from fleetd.workspace.sandbox.caches import mount_caches
from fleetd.workspace.sandbox.command import Command
from fleetd.workspace.sandbox.dependencies import mount_dependencies
from fleetd.workspace.sandbox.granted_paths import mount_added, mount_hidden
from fleetd.workspace.sandbox.hidden_in_git import with_filter
from fleetd.workspace.sandbox.mounts import MountKind, Mounts
from fleetd.workspace.sandbox.protected import Protection, protect, reserve_config
from fleetd.workspace.sandbox.repository import mount_repository
from fleetd.workspace.sandbox.scratch import shared_folder
from fleetd.workspace.sandbox.tool_settings import settings_places
from fleetd.workspace.sandbox.toolchain_mounts import mount_toolchains

SHARED = "/.fleetd"
MOST_MOUNTS = 1500
_SYSTEM = (
    "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/etc", "/opt", "/sys", "/nix/store", "/gnu/store",
)  # fmt: skip
_SOCKET_PATH = re.compile(rb"^(?:\S+ +){7}(/.*)$", re.MULTILINE)
_PRIVATE = ("/tmp", "/var/tmp", "/run")


class Policy(Struct, frozen=True):
    """All that a sandbox allows. `bubblewrap.arguments` turns it into a command line."""

    mounts: Mounts
    env: dict[str, str]
    cwd: str
    network: bool
    protection: Protection  # the paths to look after while the command runs, and when it has ended
    notes: list[str]  # what the model should know about this sandbox
    hidden: frozenset[str] = frozenset()  # what the owner's `hide` covers


def build_policy(
    command: Command, env: dict[str, str], sockets: Iterable[bytes], *, overlays: bool, alone: bool
) -> Policy:
    """All but what hard links need. `mount_caches` explains `overlays` and `alone`. This blocks.

    The result is remembered, so all that it calls must look at the file system through `lookups`.
    """
    mounts, home = Mounts(), os.path.expanduser("~")
    root = command.workspace.root
    private = _mount_system(mounts, command, home)
    if root != "/":
        mounts.bind(root, writable=command.writable)
    reserve_config(mounts, command.config)
    for path in hidden_within(command.workspace):
        mounts.hide(path)
    hidden = [real for real in map(lookups.realpath, command.workspace.hidden) if not within(root, real)]
    mount_added(mounts, command.workspace)
    mount_toolchains(mounts, command, private, hidden)
    moved = mount_caches(mounts, command, overlays=overlays, alone=alone)
    _mount_own(mounts, command)
    for_git, notes = mount_repository(mounts, command, hidden, SHARED)
    for path in sorted((*hidden, *_shown_sockets(sockets, mounts), *_system_secrets())):
        mounts.hide(path)
    by_owner = frozenset(mount_hidden(mounts, command))
    protection = protect(mounts, command) if command.writable else Protection()
    for_dependencies = mount_dependencies(mounts, command, overlays=overlays, alone=alone)
    if len(mounts) > MOST_MOUNTS:
        raise over_limit(
            f"the sandbox would need more than {MOST_MOUNTS} mounts, because the workspace holds too many git "
            "repositories or other paths to protect. Work in a smaller folder."
        )

    env = {
        **({} if command.network else offline_mode(command.online_tools)),
        "UV_LINK_MODE": "copy",
        **for_dependencies,
        **_user(),
        **env,
        **moved,
        **for_git,
        "HOME": home,
        "TMPDIR": "/tmp",
        "FLEETD_SOCKET": f"{SHARED}/socket",
    }
    return Policy(mounts, with_filter(env) if by_owner else env, root, command.network, protection, notes, by_owner)


def _mount_system(mounts: Mounts, command: Command, home: str) -> list[str]:
    """Returns the folders that are replaced by empty ones."""
    system = [entry.path for entry in lookups.entries("/")] if command.workspace.root == "/" else _SYSTEM
    for folder in (*system, *(["/etc/resolv.conf"] if command.network else [])):
        mounts.show(folder)
    mounts.put("/proc", MountKind.PROC)
    mounts.put("/dev", MountKind.DEV)
    mounts.put_memory("/dev/shm", command.limits.max_memory // 2)
    private = [real for folder in (*_PRIVATE, home) if (real := mounts.trace(folder)) != "/"]
    for folder in private:
        mounts.put(folder, MountKind.EMPTY)
    for folder, name in ((home, "home"), ("/var/tmp", "var-tmp"), ("/tmp", "tmp")):
        if (real := mounts.trace(folder)) != "/":
            mounts.put(real, MountKind.OWN_WRITE, os.path.join(command.scratch, name))
    return [*private, "/proc", "/dev"]


def _mount_own(mounts: Mounts, command: Command) -> None:
    shared = shared_folder(command)
    mounts.put(SHARED, MountKind.OWN_READ, shared)
    if lookups.exists(command.socket):
        mounts.put(f"{SHARED}/socket", MountKind.OWN_READ, command.socket)
    for name, place in settings_places(command).items():
        if lookups.exists(os.path.join(shared, name)):
            folder, file = os.path.split(place)
            mounts.link(os.path.join(mounts.trace(folder), file), f"{SHARED}/{name}")


def host_sockets() -> frozenset[bytes]:
    """The paths that sockets were bound to."""
    with suppress(OSError), open("/proc/net/unix", "rb") as table:
        return frozenset(_SOCKET_PATH.findall(table.read()))
    return frozenset()


def shown_among(paths: Iterable[bytes], mounts: Mounts) -> list[str]:
    return list(filter(mounts.shows, map(os.path.realpath, map(os.fsdecode, paths))))


def _shown_sockets(paths: Iterable[bytes], mounts: Mounts) -> Iterator[str]:
    """A socket can be reached through a read-only mount, so those in folders that are shown are covered one by one."""
    for real in shown_among(paths, mounts):
        lookups.depend_on(real)
        with suppress(OSError):
            if stat.S_ISSOCK(os.stat(real).st_mode):
                yield real


@functools.cache
def _system_secrets() -> list[str]:
    """What this user, but not every user, can read in /etc. For root that is /etc/shadow and the host's keys."""
    found = []
    for folder, folders, files in os.walk("/etc"):
        for name in (*folders, *files):
            path = os.path.join(folder, name)
            with suppress(OSError):
                if not os.lstat(path).st_mode & stat.S_IROTH and os.access(path, os.R_OK):
                    found.append(path)
                    if name in folders:
                        folders.remove(name)
    return found


@functools.cache
def _user() -> dict[str, str]:
    try:
        name = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return {}
    return {"USER": name, "LOGNAME": name}
