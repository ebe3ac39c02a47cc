"""A cgroup for each tree's commands, below the one that systemd has delegated to the daemon."""

import os
import re
from contextlib import suppress
from pathlib import Path

import structlog

DELEGATED = "FLEETD_OWNS_CGROUP"
"""The unit sets this beside `Delegate=`. A user can write to many cgroups that are not theirs to change."""
_MOUNT = Path("/sys/fs/cgroup")
log = structlog.get_logger()


def take_over() -> Path | None:
    """Return the delegated cgroup, if any. Call this before starting any process.

    A cgroup that limits its children can hold no process itself, so the daemon moves into a child.
    """
    if not os.environ.pop(DELEGATED, None):
        return None
    try:
        own: str = re.findall(r"^0::/(.+)$", Path("/proc/self/cgroup").read_text(), re.MULTILINE)[0]
        top = _MOUNT / own
        available = (top / "cgroup.controllers").read_text().split()
        (top / "daemon").mkdir(exist_ok=True)
        (top / "daemon/cgroup.procs").write_text(str(os.getpid()))
        for controller in {"memory", "pids"}.intersection(available):
            (top / "cgroup.subtree_control").write_text(f"+{controller}")
    except (OSError, IndexError) as error:
        log.info("commands get no cgroup, so only fleetd's own watch limits them", why=str(error))
        return None
    return top


class Cgroup:
    """The kernel may lack any controller, so every step here is allowed to fail."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._kills = 0

    def add(self, pid: int, memory: int, threads: int) -> None:
        with suppress(OSError):
            self._folder.mkdir()
            self._kills = 0
        for name, value in (
            ("memory.max", memory),
            ("memory.swap.max", 0),
            ("pids.max", threads),
            ("cgroup.procs", pid),
        ):
            with suppress(OSError), open(self._folder / name, "r+") as file:
                file.write(str(value))

    def has_new_kills(self) -> bool:
        """Whether the kernel has killed a process here for lack of memory since this was last asked."""
        before = self._kills
        with suppress(OSError, IndexError):
            self._kills = int(re.findall(r"oom_kill (\d+)", (self._folder / "memory.events").read_text())[0])
        return self._kills > before

    def remove(self) -> None:
        with suppress(OSError):
            self._folder.rmdir()
