"""Starting a program under a subreaper, and knowing when all of its processes are gone."""

import asyncio
import functools
import inspect
import marshal
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, Self, TypeVar

from fleetd.protocol.errors import over_limit, wrong_state
from fleetd.workspace.process import protected_paths, subreaper

_T = TypeVar("_T")

# Both are fixed at import, because fleetd's own checkout and virtualenv may be a workspace that an agent can write to.
PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
_CODE = compile(inspect.getsource(protected_paths) + inspect.getsource(subreaper), "subreaper.py", "exec")

# This reads no more than the job from the socket, because a request to stop may already follow it there.
_BOOT = (
    "import marshal,os,sys; control,size=map(int,sys.argv[1:]); code,job=marshal.loads(os.read(control,size)); "
    "exec(code); supervise(restore_protected_paths,control,*job); os._exit(0)"
)
_JOB_BYTES = 180_000  # What a socket's buffer takes without waiting.
_SESSION = (
    "HOME", "USER", "LOGNAME", "SHELL", "TMPDIR", "SSH_AUTH_SOCK", "GNUPGHOME", "DISPLAY", "WAYLAND_DISPLAY",
    "XAUTHORITY", "DBUS_SESSION_BUS_ADDRESS", "XDG_RUNTIME_DIR", "XDG_STATE_HOME", "DOCKER_HOST", "KUBECONFIG",
)  # fmt: skip


def owner_env(toolchain: Mapping[str, str]) -> dict[str, str]:
    """The environment of a program outside the sandbox: the owner's session, and a tree's toolchain."""
    session = {name: os.environ[name] for name in _SESSION if name in os.environ}
    return {"PATH": os.defpath, **session, **toolchain}


def python_env() -> dict[str, str]:
    """All that a bare interpreter needs of the daemon's environment."""
    return {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}


async def despite_cancellation(work: Awaitable[_T], on_cancel: Callable[[], None] = lambda: None) -> _T:
    """Wait for `work` to end, however often the caller is cancelled. The cancellation is raised afterwards."""
    future = asyncio.ensure_future(work)
    cancelled = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancelled = error
            on_cancel()
    if cancelled is not None:
        if not future.cancelled():
            future.exception()
        raise cancelled
    return future.result()


async def finish_in_thread(function: Callable[..., _T], *args: object) -> _T:
    """A thread cannot be cancelled, so this waits for it even if the caller is."""
    return await despite_cancellation(asyncio.to_thread(function, *args))


async def start_process(*argv: str, **options: Any) -> asyncio.subprocess.Process:
    """Start a process in a session of its own, with no subreaper. If this is cancelled, the process is gone first."""
    starting = asyncio.create_task(asyncio.create_subprocess_exec(*argv, start_new_session=True, **options))
    try:
        return await despite_cancellation(starting)
    except asyncio.CancelledError:
        if not starting.cancelled() and not starting.exception():
            kill_session(starting.result())
            await despite_cancellation(starting.result().wait())
        raise


def kill_session(process: asyncio.subprocess.Process) -> None:
    """Kill a process from `start_process` with the programs that it has started, and close its input."""
    with suppress(ProcessLookupError):
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
    if process.stdin:
        process.stdin.close()


class Program:
    """A running program. Leaving its `async with` block stops it, and waits until its last process is gone.

    `ended` gives the exit status, or None if the program was stopped. A sandbox has `watched`, a file for
    `restore_protected_paths`. If the daemon dies, the file `stopped` is made or emptied once the last process is gone.
    """

    def __init__(
        self,
        argv: list[str],
        env: dict[str, str],
        cwd: str,
        *,
        stdin: int = subprocess.DEVNULL,
        stdout: int,
        stderr: int,
        watched: bytes | None = None,
        stopped: str | None = None,
        low_priority: bool = False,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._status: int | None = None
        self.ended: asyncio.Future[int | None] = self._loop.create_future()
        # As bytes, because the subreaper's locale is not the daemon's. marshal stores a repeated object once.
        encode = functools.cache(os.fsencode)
        encoded = {encode(name): encode(value) for name, value in env.items()}
        files = (watched, stopped and encode(stopped))
        job = marshal.dumps((_CODE, (list(map(encode, argv)), encoded, encode(cwd), *files, low_priority)))
        if len(job) > _JOB_BYTES:
            raise over_limit(f"the arguments and environment of {argv[0]} take more than {_JOB_BYTES:,} bytes")
        self._control, theirs = socket.socketpair()
        with theirs:
            try:
                self._control.setblocking(False)
                self._control.sendall(job)
                # Popen uses vfork, so its cost does not grow with the daemon's heap. The loop's own spawning forks.
                self._subreaper = subprocess.Popen(
                    [PYTHON, "-I", "-S", "-c", _BOOT, str(theirs.fileno()), str(len(job))],
                    env=python_env(),
                    cwd="/",
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stderr,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            except OSError as error:
                self._control.close()
                raise wrong_state(f"cannot start {argv[0]}: {error}") from None
        self.pid = self._subreaper.pid
        self._loop.add_reader(self._control.fileno(), self._read_status)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.stop()
        await despite_cancellation(self.ended)

    def stop(self) -> None:
        with suppress(OSError):
            self._control.send(b".")

    def _read_status(self) -> None:
        # A subreaper that ends with a request to stop unread resets the socket, and uvloop reports that only once.
        try:
            while said := self._control.recv(16):
                self._status = int(said)
        except BlockingIOError:
            return
        except ConnectionError:
            pass
        self._loop.remove_reader(self._control.fileno())
        self._control.close()
        self._reap()

    def _reap(self) -> None:
        # The socket closes an instant before the subreaper can be reaped.
        if self._subreaper.poll() is None:
            self._loop.call_later(0.001, self._reap)
        else:
            self.ended.set_result(self._status)


class Pipe:
    """A pipe that the loop reads. It never waits for end of file, which a stray process could withhold."""

    def __enter__(self) -> Self:
        self._reading, self.writing = os.pipe()
        os.set_blocking(self._reading, False)
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._reading)
        os.close(self.writing)

    async def read(self, program: Program) -> bytes:
        """The next bytes, or none once the program has ended and all that it wrote has been read."""
        await asyncio.sleep(0)  # A flood must not starve the loop.
        while True:
            with suppress(BlockingIOError):
                return os.read(self._reading, 1 << 16)
            if program.ended.done():
                return b""
            await readable(self._reading, program.ended)


async def readable(descriptor: int, unless: asyncio.Future[Any]) -> None:
    """Wait until there is something to read, or the future is done."""
    loop = asyncio.get_running_loop()
    ready: asyncio.Future[None] = loop.create_future()
    loop.add_reader(descriptor, lambda: None if ready.done() else ready.set_result(None))
    try:
        await asyncio.wait([ready, unless], return_when=asyncio.FIRST_COMPLETED)
    finally:
        loop.remove_reader(descriptor)
