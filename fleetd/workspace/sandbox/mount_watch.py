"""Keeping protected and hidden paths covered while a command runs.

The kernel takes a sandbox's mount off a path when someone outside replaces that path, as `git config` and most editors
do. The command's processes are then paused, the mount is made again, and they go on.
"""

import asyncio
import inspect
import marshal
import os
import signal
import subprocess
from collections import defaultdict
from contextlib import suppress
from typing import Self

from fleetd.workspace.paths import inotify
from fleetd.workspace.paths.names import some
from fleetd.workspace.process.programs import PYTHON, Program, despite_cancellation, finish_in_thread
from fleetd.workspace.process.subreaper import children, descendants, process_status, send_signal
from fleetd.workspace.sandbox import remount
from fleetd.workspace.sandbox.mounts import Mounts

_REMOUNT = compile(inspect.getsource(remount), "remount.py", "exec")
_BOOT = "import marshal,sys;code,job=marshal.load(sys.stdin.buffer);exec(code);remount(*job)"
_REMOUNT_SECONDS = 20
_COMES_BACK_SECONDS = 1.0
_POLL_SECONDS = 0.02


class _Events:
    """All commands share one inotify queue, because a user may have only 128, and closing one takes milliseconds."""

    def __init__(self) -> None:
        self._queue: int | None = None
        self._listeners: dict[int, dict[MountWatch, str]] = {}

    def add(self, listener: "MountWatch", folder: str) -> bool:
        if self._queue is None:
            self._queue = inotify.open_queue()
        if self._queue is None or (watch := inotify.add_watch(self._queue, folder, inotify.NAMES_CHANGED)) is None:
            return False
        if not self._listeners:
            asyncio.get_running_loop().add_reader(self._queue, self._read, self._queue)
        self._listeners.setdefault(watch, {})[listener] = folder
        return True

    def remove(self, listener: "MountWatch") -> None:
        if self._queue is None or not self._listeners:
            return
        for watch, listeners in list(self._listeners.items()):
            listeners.pop(listener, None)
            if not listeners:
                del self._listeners[watch]
                inotify.remove_watch(self._queue, watch)
        if not self._listeners:
            asyncio.get_running_loop().remove_reader(self._queue)

    def _read(self, queue: int) -> None:
        for watch, name in inotify.read_events(queue):
            if watch == inotify.OVERFLOWED:
                for listener in {listener for group in self._listeners.values() for listener in group}:
                    listener.replaced("/")
            elif name:
                for listener, folder in self._listeners.get(watch, {}).items():
                    listener.replaced(os.path.join(folder, os.fsdecode(name)))


_events = _Events()


class MountWatch:
    """Enter it before the sandbox starts, and then call `follow`. `problem` says why it had to stop the command.

    `needed` are the paths that a command must not be able to make anew, so it cannot go on while one is missing.
    """

    def __init__(self, mounts: Mounts, needed: frozenset[str]) -> None:
        self._covers = covers = mounts.covers()
        self._needed = needed & covers.keys()
        self._below: dict[str, set[str]] = defaultdict(set)
        for path in covers:
            step = path
            while step != "/" and mounts.shows(os.path.dirname(step)):
                self._below[step].add(path)
                step = os.path.dirname(step)
        self._folders = {os.path.dirname(path) for path in self._below}
        self._below["/"] = set(covers)
        self._bare: set[str] = set()
        self._ever_replaced: set[str] = set()
        self._polled: dict[str, tuple[int, int] | None] = {}
        self._paused: list[int] = []
        self._wake = asyncio.Event()
        self._program: Program | None = None
        self._task: asyncio.Task[None] | None = None
        self.problem: str | None = None

    async def __aenter__(self) -> Self:
        self._watch_folders()
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._task:
            self._task.cancel()
        _events.remove(self)
        if self._task:
            await despite_cancellation(asyncio.wait([self._task]))

    def follow(self, program: Program) -> None:
        self._program = program
        if self._covers:
            self._task = asyncio.create_task(self._keep_covered(program))

    def replaced(self, path: str) -> None:
        if path in self._below:
            self._bare |= self._below[path]
            self._ever_replaced |= self._below[path]
            self._pause()
            self._wake.set()

    def spoiled_the_start(self, output: str) -> bool:
        """Whether bubblewrap gave up before the command began, because a path was replaced as it was being mounted."""
        changed = (path for path, was in self._polled.items() if _identity(path) != was)
        is_complaint = output.startswith("bwrap: Can't ") and "\n" not in output.rstrip()
        return is_complaint and any(path in output for path in (*self._ever_replaced, *changed))

    def _watch_folders(self) -> None:
        """Paths in a folder that cannot be watched are polled instead."""
        unwatched = {folder for folder in self._folders if not _events.add(self, folder) and os.path.isdir(folder)}
        for path in self._below:
            if path not in self._polled and os.path.dirname(path) in unwatched:
                self._polled[path] = _identity(path)

    async def _keep_covered(self, program: Program) -> None:
        while not program.ended.done():
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS if self._polled else None):
                    await self._wake.wait()
            self._wake.clear()
            for path, was in self._polled.items():
                if (now := _identity(path)) != was:
                    self._polled[path] = now
                    self.replaced(path)
            try:
                while self._bare and not program.ended.done():
                    await self._cover(program)
            except (OSError, subprocess.SubprocessError) as error:
                self.problem = f"stopped, because {error}. Run the command again"
                for pid in self._paused:
                    send_signal(pid, signal.SIGKILL)
                program.stop()
                return
            self._resume()

    async def _cover(self, program: Program) -> None:
        self._pause()
        if (inside := _inside(program)) is None:  # bubblewrap is still making its mounts, or the command is over.
            self._resume()
            await asyncio.sleep(0.001)
            return
        # Git and some editors remove a file before they write the new one.
        deadline = asyncio.get_running_loop().time() + _COMES_BACK_SECONDS
        while missing := sorted(path for path in self._bare & self._needed if not os.path.lexists(path)):
            if asyncio.get_running_loop().time() > deadline:
                raise OSError(f"the protected path {some(missing)} was removed from outside the sandbox")
            await asyncio.sleep(0.005)
        bare, self._bare = sorted(self._bare), set()
        self._watch_folders()
        failure = OSError(f"{some(bare)} was replaced from outside the sandbox, and could not be protected again")
        if any(map(os.path.islink, bare)):
            raise failure
        job = [(os.fsencode(path), self._covers[path].name) for path in bare if os.path.exists(path)]
        if job and not await finish_in_thread(_remount, inside, job):
            raise failure

    def _pause(self) -> None:
        """Parents are paused first and go on last, so that no shell sees its job stop."""
        if self._program is None or self._program.ended.done():
            return
        seen = set(self._paused)
        while new := [pid for pid in descendants(self._program.pid) if pid not in seen]:
            seen.update(new)
            self._paused += [pid for pid in new if process_status(pid)[0] != b"T" and send_signal(pid, signal.SIGSTOP)]

    def _resume(self) -> None:
        while self._paused:
            send_signal(self._paused.pop(), signal.SIGCONT)


def _inside(program: Program) -> int | None:
    """The sandbox's first process, once it has made the mounts and started the command."""
    firsts = (first for bubblewrap in children(program.pid) for first in children(bubblewrap))
    return next((first for first in firsts if children(first)), None)


def _remount(pid: int, covers: list[tuple[bytes, str]]) -> bool:
    done = subprocess.run(
        [PYTHON, "-I", "-S", "-c", _BOOT],
        input=marshal.dumps((_REMOUNT, (pid, covers))),
        env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
        cwd="/",
        capture_output=True,
        timeout=_REMOUNT_SECONDS,
    )
    return done.returncode == 0


def _identity(path: str) -> tuple[int, int] | None:
    """A new file may get the inode of the one before the last."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_ino, 0 if os.path.isdir(path) else status.st_ctime_ns
