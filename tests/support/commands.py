"""A home, a workspace and a state folder side by side, to run commands in."""

import contextlib
import fcntl
import os
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from fleetd.workspace.paths.closed_folders import remove_tree
from fleetd.workspace.paths.confine import Workspace
from fleetd.workspace.sandbox.bubblewrap import sandbox_problem
from fleetd.workspace.sandbox.command import Command
from fleetd.workspace.sandbox.machine_limits import MachineLimits
from fleetd.workspace.sandbox.shell import Shell, run
from tests.support.programs import need
from tests.support.waiting import SECONDS


class Bench:
    def __init__(self, root):
        self.root, self.home, self.work, self.state = root, root / "home", root / "work", root / "state"
        for folder in (self.home, self.work, self.state):
            folder.mkdir()
        self.shells, self.limits = {}, MachineLimits()
        self.hidden = [str(self.state), str(root / "main.sock")]

    def command(self, text, *, cwd=None, agent="a1", **changes):
        usual = {
            "workspace": Workspace(str(cwd or self.work), tuple(self.hidden)),
            "writable": True,
            "env": {"PATH": os.defpath},
            "network": False,
            "sandboxed": True,
            "scratch": str(self.state / "scratch" / agent),
            "caches": str(self.state / "caches"),
            "socket": str(self.state / f"{agent}.sock"),
            "timeout": 60,
            "limits": self.limits,
            "config": str(self.root / "config.toml"),
        }
        return Command(text=text, agent=agent, **usual | changes)

    async def run(self, text, **changes):
        """In the agent's lasting shell if `keep_shells` is open, and otherwise in a shell of its own."""
        command = self.command(text, **changes)
        return await (self.shells[command.agent].run if command.agent in self.shells else run)(command)

    @contextlib.asynccontextmanager
    async def keep_shells(self, *agents):
        self.shells = {agent: Shell() for agent in agents or ["a1"]}
        try:
            yield self
        finally:
            for shell in self.shells.values():
                await shell.close()

    async def output(self, text, **changes):
        """What a command that must succeed printed."""
        finished = await self.run(text, **changes)
        assert not finished.is_error, finished.text
        return finished.text.removesuffix("[exit status 0]").strip()

    def write(self, path, text, mode=0o644):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(mode)
        return file

    def git(self, *args, cwd=None):
        env = {"PATH": os.defpath, "HOME": str(self.home)}
        argv = [need("git", "git"), *map(str, args)]
        return subprocess.run(
            argv, cwd=cwd or self.work, env=env, check=True, capture_output=True, text=True, timeout=SECONDS
        ).stdout


@contextlib.contextmanager
def open_bench(monkeypatch, under="/var/tmp"):
    root = Path(tempfile.mkdtemp(prefix="fleetd é ", dir=under)).resolve()
    monkeypatch.setenv("HOME", str(root / "home"))
    try:
        yield Bench(root)
    finally:
        remove_tree(str(root))


async def need_sandbox():
    need("bwrap", "bubblewrap")
    if problem := await sandbox_problem():
        pytest.skip(f"needs a sandbox: {problem}")


@contextlib.contextmanager
def listening(path):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(path))
        server.listen()
        yield server


def is_locked(path):
    """Whether any process still holds the lock that `flock` took. It works across pid namespaces."""
    with open(path, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough if another thread has forked meanwhile.
    return False
