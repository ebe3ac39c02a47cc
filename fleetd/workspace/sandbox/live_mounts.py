"""Comparing the mounts of a running sandbox with those that it should have, and changing them."""

import inspect
import marshal
import os
import re
import subprocess

from fleetd.workspace.paths import lookups
from fleetd.workspace.paths.names import some, within
from fleetd.workspace.process.programs import PYTHON, python_env
from fleetd.workspace.sandbox import remount
from fleetd.workspace.sandbox.mounts import Cover, Mount, MountKind, Mounts
from fleetd.workspace.sandbox.remount import Step

_REMOUNT = compile(inspect.getsource(remount), "remount.py", "exec")
_BOOT = "import marshal,sys;code,job=marshal.load(sys.stdin.buffer);exec(code);remount(*job)"
_REMOUNT_SECONDS = 20
_READ_ONLY, _WRITABLE = (MountKind.HOST_READ, MountKind.OWN_READ), (MountKind.HOST_WRITE, MountKind.OWN_WRITE)

Layout = dict[str, tuple[Mount, tuple[int, int] | None]]
"""Each mount with its source's inode. A mount keeps its inode in use, so no new file can have the same number."""


def layout_of(mounts: Mounts) -> Layout:
    return {path: (mount, _inode(mount)) for path, mount in mounts.in_order()}


def listing(pid: int) -> bytes:
    """The kernel's list of the mounts in the sandbox of this process."""
    with open(f"/proc/{pid}/mountinfo", "rb") as table:
        return table.read()


def outdated(table: bytes, made: Layout, wanted: Layout) -> set[str]:
    """The paths whose mounts in a `listing` are not the wanted ones, or have come off."""
    listed = re.findall(rb"^(?:\S+ ){4}([^ ]+)", table, re.MULTILINE)
    mounted = {os.fsdecode(re.sub(rb"\\(\d{3})", lambda digits: bytes([int(digits[1], 8)]), path)) for path in listed}
    bare = {path for path, (mount, _) in wanted.items() if mount.kind is not MountKind.LINK and path not in mounted}
    return bare | {path for path in made.keys() | wanted.keys() if made.get(path) != wanted.get(path)}


def change(pid: int, old: Mounts, new: Mounts, paths: set[str]) -> None:
    """Bring these paths from the old table to the new. Call it with the sandbox paused. It blocks.

    It raises OSError if a path cannot be protected or hidden. What only shows more is left out if it cannot be done.
    """
    was, covers, table = old.covers(), new.covers(), dict(new.in_order())
    lifted = {path for path in paths if was.get(path) in (Cover.READ_ONLY, Cover.HIDDEN)}
    # Other mounts are never removed: a process that works in one would keep it, but lose the covers inside it.
    lifted = {path for path in lifted if not old.has_mounts_below(path)}
    steps: list[Step] = [(os.fsencode(path), "REMOVE", b"", False) for path in lifted]
    pins: list[Step] = []
    redone: list[str] = []
    roots = old.writable_roots()
    for path, mount in table.items():
        if path not in paths and not any(within(path, above) for above in redone):
            continue
        is_cover = path in covers
        is_blank = mount.hides and mount.source in ("", os.devnull)
        source = b"" if is_blank or (is_cover and mount.source == path) else os.fsencode(_real(mount))
        if path in paths and path in roots:
            raise OSError(f"{some([path])} was replaced or moved")
        if is_blank:
            steps.append((os.fsencode(path), "HIDDEN", b"", True))
        elif is_cover and mount.kind is MountKind.HOST_WRITE and not source:
            pins.append((os.fsencode(path), "WRITABLE", b"", True))
        elif mount.kind in (*_READ_ONLY, *_WRITABLE) and (is_cover or redone or not new.has_mounts_below(path)):
            steps.append((os.fsencode(path), "WRITABLE" if mount.kind in _WRITABLE else "READ_ONLY", source, is_cover))
            redone += [path] if source else []
    # Pins come last and take the covers along, so a process that already works in such a folder gets the covers too.
    steps += reversed(pins)
    if steps and not _run(pid, steps):
        raise OSError(f"{some(sorted(paths))} changed, and could not be protected again")


def _run(pid: int, steps: list[Step]) -> bool:
    argv, job = [PYTHON, "-I", "-S", "-c", _BOOT], marshal.dumps((_REMOUNT, (pid, steps)))
    try:
        done = subprocess.run(argv, input=job, env=python_env(), cwd="/", capture_output=True, timeout=_REMOUNT_SECONDS)
    except subprocess.TimeoutExpired:
        return False
    return done.returncode == 0


def _real(mount: Mount) -> str:
    """A path of the host's is real already, and must not be followed if it has just become a link."""
    return mount.source if mount.is_hosts or not mount.source else os.path.realpath(mount.source)


def _inode(mount: Mount) -> tuple[int, int] | None:
    if mount.kind is MountKind.LINK or not mount.source:
        return None
    lookups.depend_on(mount.source)
    try:
        status = os.stat(mount.source)
    except OSError:
        return None
    return status.st_dev, status.st_ino
