"""All that fleetd knows about bubblewrap: the command line for a policy, and whether it works on this machine."""

import asyncio
import os
import shutil
import stat
import subprocess
import tempfile

from fleetd.workspace.paths.closed_folders import remove_tree
from fleetd.workspace.process.programs import finish_in_thread
from fleetd.workspace.sandbox.mounts import MountKind
from fleetd.workspace.sandbox.policy import Policy

# The subreaper has already started a session with no terminal, which is all that --new-session would add.
_ISOLATION = ("--unshare-all", "--die-with-parent", "--cap-drop", "ALL", "--as-pid-1")
_FLAGS = {
    MountKind.HOST_READ: "--ro-bind-try",
    MountKind.HOST_WRITE: "--bind",
    MountKind.OWN_READ: "--ro-bind",
    MountKind.OWN_WRITE: "--bind",
    MountKind.OVERLAY: "--overlay-src",
    MountKind.EMPTY: "--tmpfs",
    MountKind.PROC: "--proc",
    MountKind.DEV: "--dev",
    MountKind.LINK: "--symlink",
}

_INSTALL = "bubblewrap is not installed. Install the package bubblewrap (for example: sudo apt install bubblewrap)."
_APPARMOR = """AppArmor keeps bubblewrap from making a user namespace, as it does on Ubuntu 24.04. Allow it with:
  echo 'abi <abi/4.0>, profile bwrap {bwrap} flags=(unconfined) {{ userns, }}' | sudo tee /etc/apparmor.d/bwrap
  sudo apparmor_parser --replace /etc/apparmor.d/bwrap"""
# A kernel setting, the value of it that stops bubblewrap, and the remedy.
_CAUSES = (
    ("kernel/apparmor_restrict_unprivileged_userns", "1", _APPARMOR),
    ("kernel/unprivileged_userns_clone", "0", "Allow user namespaces: sudo sysctl kernel.unprivileged_userns_clone=1"),
    ("user/max_user_namespaces", "0", "Allow user namespaces: sudo sysctl user.max_user_namespaces=15000"),
)
_OTHERWISE = (
    "It needs to make namespaces: check that no container or systemd setting (RestrictNamespaces) forbids that."
)
_EMPTY_BYTES = 16 << 20  # Such a folder is kept in memory.
_SYSCTL = "/proc/sys"
_PROBE_SECONDS = 20

_working: list[str] = []
_overlays: dict[str, bool] = {}


async def sandbox_problem() -> str | None:
    """None if bubblewrap works here, else the cause and its remedy. A failure is not cached, so a fix is noticed."""
    return None if _working else await asyncio.to_thread(_diagnose)


def arguments(policy: Policy, argv: list[str], env: dict[str, str], layers: str) -> list[str]:
    """The command line that runs `argv` under a policy, with the bubblewrap that `sandbox_problem` found.

    An overlay with no layer of its own gets one in the folder `layers`. bubblewrap's own would be unbounded memory.
    """
    options = [*_ISOLATION, *(["--share-net"] if policy.network else [])]
    can_size = not os.stat(_working[0]).st_mode & stat.S_ISUID
    for path, mount in policy.mounts.in_order():
        if mount.kind is MountKind.EMPTY and can_size:
            options += ("--size", str(mount.size or _EMPTY_BYTES))
        options += filter(None, (_FLAGS[mount.kind], mount.source))
        if mount.kind is MountKind.OVERLAY:
            options += ("--overlay-src", mount.above) if mount.above else ()
            options += ("--overlay", *(mount.layer or (tempfile.mkdtemp(dir=layers) for _ in range(2))))
        options.append(path)
    if os.geteuid() == 0:
        options += ("--remount-ro", "/proc")  # The kernel's settings ask only for uid 0, not for a capability.
    options += ("--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/")
    options += (word for name, value in env.items() for word in ("--setenv", name, value))
    return [_working[0], *options, "--", *argv]


async def overlays_work(caches: str) -> bool:
    """Overlays need a recent bubblewrap and kernel, and a file system at `caches` that can hold a writable layer."""
    if caches not in _overlays:
        _overlays[caches] = await finish_in_thread(_try_overlay, caches)
    return _overlays[caches]


def _diagnose() -> str | None:
    found = shutil.which("bwrap")
    if found is None:
        return _INSTALL
    bwrap = os.path.realpath(found)
    complaint = _try(bwrap)
    if complaint is None:
        _working.append(bwrap)
        return None
    remedy = next((remedy for setting, value, remedy in _CAUSES if _sysctl(setting) == value), _OTHERWISE)
    return f"bubblewrap cannot start a sandbox ({complaint}). {remedy.format(bwrap=bwrap)}"


def _try_overlay(caches: str) -> bool:
    os.makedirs(caches, mode=0o700, exist_ok=True)
    folder = tempfile.mkdtemp(dir=caches)
    try:
        lower, upper, work = (tempfile.mkdtemp(dir=folder) for _ in range(3))
        return _try(_working[0], "--overlay-src", lower, "--overlay", upper, work, lower) is None
    finally:
        remove_tree(folder)


def _try(bwrap: str, *options: str) -> str | None:
    """bubblewrap's complaint, if it cannot start a sandbox with these options."""
    mounts = ("--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev")
    argv = [bwrap, *_ISOLATION, *mounts, *options, "/bin/sh", "-c", ":"]
    try:
        tried = subprocess.run(argv, env={}, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROBE_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    if tried.returncode == 0:
        return None
    return tried.stderr.decode(errors="replace").strip()[:300] or f"exit status {tried.returncode}"


def _sysctl(setting: str) -> str | None:
    try:
        with open(os.path.join(_SYSCTL, setting)) as file:
            return file.read().strip()
    except OSError:
        return None
