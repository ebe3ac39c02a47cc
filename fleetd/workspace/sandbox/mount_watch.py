"""Keeping protected and hidden paths covered while a sandbox runs.

The kernel takes a sandbox's mount off a path when someone outside replaces that path, as `git config` and most editors
do. The sandbox's processes are then paused, the mount is made again, and they go on.
"""

import asyncio
import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress

from fleetd.workspace.paths import inotify
from fleetd.workspace.paths.names import some
from fleetd.workspace.process.programs import finish_in_thread
from fleetd.workspace.process.server_client import CommandServer
from fleetd.workspace.sandbox import live_mounts
from fleetd.workspace.sandbox.mounts import Mounts

_COMES_BACK_SECONDS = 1.0
_POLL_SECONDS = 0.02


class _Events:
    """All sandboxes share one inotify queue, because a user may have only 128, and closing one takes milliseconds."""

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
    """Make it before the mounts are made, and call `follow` afterwards. `fail` ends the sandbox, with a reason.

    `needed` are the paths that a command must not be able to make anew, so it cannot go on while one is missing.
    """

    def __init__(
        self, mounts: Mounts, needed: frozenset[str], server: CommandServer, fail: Callable[[str], None]
    ) -> None:
        self._mounts, self._server, self._fail = mounts, server, fail
        covers = mounts.covers()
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
        self._polled: dict[str, tuple[int, int] | None] = {}
        self._paused = ExitStack()
        self._wake = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._watch_folders()

    def follow(self) -> None:
        self._task = asyncio.create_task(self._keep_covered())

    async def close(self) -> None:
        _events.remove(self)
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        self._paused.close()

    def replaced(self, path: str) -> None:
        if path in self._below:
            self._bare |= self._below[path]
            self._pause()
            self._wake.set()

    def spoiled_the_start(self, output: str) -> bool:
        """Whether bubblewrap gave up on a path that may have been replaced, perhaps before this watch began."""
        is_complaint = output.startswith("bwrap: Can't ") and "\n" not in output.rstrip()
        return is_complaint and any(path in output for path in self._below["/"])

    def _watch_folders(self) -> None:
        """Paths in a folder that cannot be watched are polled instead."""
        unwatched = {folder for folder in self._folders if not _events.add(self, folder) and os.path.isdir(folder)}
        for path in self._below:
            if path not in self._polled and os.path.dirname(path) in unwatched:
                self._polled[path] = _identity(path)

    async def _keep_covered(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS if self._polled else None):
                    await self._wake.wait()
            self._wake.clear()
            for path, was in self._polled.items():
                if (now := _identity(path)) != was:
                    self._polled[path] = now
                    self.replaced(path)
            with self._paused:
                try:
                    while self._bare and not self._server.ended.done():
                        await self._cover()
                except OSError as error:
                    self._fail(str(error))
                    return

    async def _cover(self) -> None:
        self._pause()
        # Git and some editors remove a file before they write the new one.
        deadline = asyncio.get_running_loop().time() + _COMES_BACK_SECONDS
        while missing := sorted(path for path in self._bare & self._needed if not os.path.lexists(path)):
            if asyncio.get_running_loop().time() > deadline:
                raise OSError(f"the protected path {some(missing)} was removed from outside the sandbox")
            await asyncio.sleep(0.005)
        bare, self._bare = self._bare, set()
        self._watch_folders()
        if any(map(os.path.islink, bare)):
            raise OSError(f"{some(sorted(bare))} has become a link, and could not be protected again")
        await finish_in_thread(live_mounts.change, self._server.pid, Mounts(), self._mounts, bare)

    def _pause(self) -> None:
        if self._task is not None:  # Until then bubblewrap is making the mounts, and no command has started.
            self._paused.enter_context(self._server.paused())


def _identity(path: str) -> tuple[int, int] | None:
    """A new file may get the inode of the one before the last."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_ino, 0 if os.path.isdir(path) else status.st_ctime_ns
