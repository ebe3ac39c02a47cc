"""Helper processes for work that may take too long or too much memory, and that only a kill can stop."""

import asyncio
import os
import pickle
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import fleetd
from fleetd.protocol.errors import FleetError, wrong_state
from fleetd.workspace.process.pool_helper import LENGTH, TAKEN
from fleetd.workspace.process.programs import kill_session, start_process
from fleetd.workspace.process.started import STARTED, STARTED_VARIABLE

T = TypeVar("T")

MOST_QUICK_CALLS = 8
SLOW_SECONDS = 0.2
MOST_HELPERS = 64
IDLE_SECONDS = 30.0
_VARIABLES = ("HOME", "PATH", "XDG_CONFIG_HOME", "LANG", "LC_ALL", "LC_CTYPE", "LD_LIBRARY_PATH")
_START = "import sys; sys.path[:] = sys.argv[3:]; from fleetd.workspace.process.pool_helper import serve; serve()"


class Pool:
    """Helpers start when they are needed, and exit by themselves after `idle_seconds` without work.

    A few calls run at once and the rest queue, so a burst of quick calls starts few processes. A call that turns out
    to be slow gives up its place to the next one and runs on, so nobody waits for slow work of another's. An agent
    makes one call at a time, so a tree's slots bound its slow calls. `MOST_HELPERS` bounds the memory of them all.
    """

    def __init__(self, idle_seconds: float = IDLE_SECONDS) -> None:
        self._idle_seconds = idle_seconds
        self._all_helpers = asyncio.Semaphore(MOST_HELPERS)
        self._quick_calls = asyncio.Semaphore(MOST_QUICK_CALLS)
        self._helpers: set[Process] = set()
        self._idle: list[Process] = []
        self._busy: set[Process] = set()
        self._slow: dict[object, Callable[..., object]] = {}  # The function of each slow call.
        self._spare: asyncio.Task[None] | None = None
        self._closed = False
        self.shared: list[int] = []  # Descriptors that each helper inherits. The pool closes them.

    async def call(self, fn: Callable[..., T], *args: Any, timeout: float | None) -> T:
        """Run a module-level function. The timeout starts when the call has a helper, and raises TimeoutError."""
        request, this_call, timers = pickle.dumps((fn, args)), object(), list[asyncio.TimerHandle]()

        def taken() -> None:
            timers.append(asyncio.get_running_loop().call_later(SLOW_SECONDS, self._found_slow, this_call, fn))

        async with self._all_helpers:
            await self._quick_calls.acquire()
            try:
                error, result = pickle.loads(await self._ask(request, timeout, taken))
            finally:
                for timer in timers:
                    timer.cancel()
                if self._slow.pop(this_call, None) is None:
                    self._quick_calls.release()
        if error is not None:
            raise error
        return cast(T, result)

    async def _ask(self, request: bytes, timeout: float | None, taken: Callable[[], None]) -> bytes:
        answer = None
        while answer is None:
            reused = bool(self._idle)
            helper = self._idle.pop() if reused else await self._start()
            self._busy.add(helper)
            try:
                async with asyncio.timeout(timeout):
                    answer = await _exchange(helper, request, taken)
            finally:
                self._busy.remove(helper)
                if answer is None:
                    await self._stop(helper)
            if answer is None and not reused:
                raise wrong_state("A helper process of fleetd could not start. See the daemon's log.")
        self._idle.append(helper)
        return answer

    def _found_slow(self, call: object, fn: Callable[..., object]) -> None:
        self._slow[call] = fn
        self._quick_calls.release()
        if len(self._slow) > 1 and not self._idle and not self._closed and (not self._spare or self._spare.done()):
            self._spare = asyncio.create_task(self._start_spare())

    async def _start_spare(self) -> None:
        """While several helpers are taken, have one ready. To unpickle the functions, it imports their modules."""
        with suppress(FleetError, OSError):
            await self.call(len, list(self._slow.values()), timeout=None)

    async def close(self) -> None:
        self._closed = True
        if self._spare:
            self._spare.cancel()
            await asyncio.wait([self._spare])
        self._idle.clear()
        await asyncio.gather(*map(self._stop, list(self._helpers)))
        while self.shared:
            os.close(self.shared.pop())

    async def _start(self) -> Process:
        if not self._closed:
            helper = await start_process(
                *(sys.executable, "-I", "-X", f"utf8={sys.flags.utf8_mode}", "-c", _START),
                *(str(os.getpid()), str(self._idle_seconds), *_import_path()),
                stdin=PIPE,
                stdout=PIPE,
                cwd="/",
                env={name: os.environ[name] for name in _VARIABLES if name in os.environ}
                | {STARTED_VARIABLE: str(STARTED)},
                pass_fds=self.shared,
                limit=1 << 20,
            )
            self._helpers.add(helper)
            if not self._closed:
                return helper
            await self._stop(helper)
        raise wrong_state("fleetd is stopping. Try again when it is back.")

    async def _stop(self, helper: Process) -> None:
        assert helper.stdout
        kill_session(helper)
        # Until its output is read to the end, a process does not count as gone. A call in progress reads it itself.
        if helper not in self._busy:
            with suppress(RuntimeError):  # Another task is stopping it too.
                await helper.stdout.read()
        await helper.wait()
        self._helpers.discard(helper)


async def _exchange(helper: Process, request: bytes, taken: Callable[[], None]) -> bytes | None:
    """The answer, or None if the helper left before it took the request, which is then safe to send again."""
    assert helper.stdin
    assert helper.stdout
    if helper.returncode is not None or helper.stdin.is_closing():
        return None
    helper.stdin.write(LENGTH.pack(len(request)) + request)
    if await helper.stdout.read(len(TAKEN)) != TAKEN:
        return None
    taken()
    try:
        (length,) = LENGTH.unpack(await helper.stdout.readexactly(LENGTH.size))
        return await helper.stdout.readexactly(length)
    except asyncio.IncompleteReadError:
        raise wrong_state("The helper process doing this was killed. Try again, or try a smaller job.") from None


def _import_path() -> list[str]:
    """The daemon's `sys.path` without the folder that it was started in, because that may be a workspace."""
    installed = os.path.dirname(os.path.abspath(fleetd.__path__[0]))
    here = os.path.realpath("/proc/self/cwd")
    return [*(path for path in sys.path if os.path.isabs(path) and path != here), installed]
