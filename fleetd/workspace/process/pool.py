"""Helper processes for work that may take too long or too much memory, and that only a kill can stop."""

import asyncio
import os
import pickle
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import fleetd
from fleetd.protocol.errors import wrong_state
from fleetd.workspace.process.pool_helper import LENGTH, TAKEN
from fleetd.workspace.process.started import STARTED, STARTED_VARIABLE

T = TypeVar("T")

MOST_HELPERS = 16
# No one function can take every helper, so runaway searches never hold up a snapshot or a validation.
MOST_PER_FUNCTION = 6
IDLE_SECONDS = 30.0
_VARIABLES = ("HOME", "PATH", "XDG_CONFIG_HOME", "LANG", "LC_ALL", "LC_CTYPE", "LD_LIBRARY_PATH")
_START = "import sys; sys.path[:] = sys.argv[3:]; from fleetd.workspace.process.pool_helper import serve; serve()"


class Pool:
    """Helpers start when they are needed, and exit by themselves after `idle_seconds` without work."""

    def __init__(self, idle_seconds: float = IDLE_SECONDS) -> None:
        self._idle_seconds = idle_seconds
        self._all_helpers = asyncio.Semaphore(MOST_HELPERS)
        self._shares: dict[object, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(MOST_PER_FUNCTION))
        self._helpers: set[Process] = set()
        self._idle: list[Process] = []
        self._closed = False
        self.shared: list[int] = []  # Descriptors that each helper inherits. The pool closes them.

    async def call(self, fn: Callable[..., T], *args: Any, timeout: float | None) -> T:
        """Run a module-level function. The timeout starts when the call has a helper, and raises TimeoutError."""
        request = pickle.dumps((fn, args))
        async with self._shares[fn], self._all_helpers:
            answer = None
            while answer is None:
                reused = bool(self._idle)
                helper = self._idle.pop() if reused else await self._start()
                try:
                    async with asyncio.timeout(timeout):
                        answer = await _exchange(helper, request)
                finally:
                    if answer is None:
                        await self._stop(helper)
                if answer is None and not reused:
                    raise wrong_state("A helper process of fleetd could not start. See the daemon's log.")
            self._idle.append(helper)
        error, result = pickle.loads(answer)
        if error is not None:
            raise error
        return cast(T, result)

    async def close(self) -> None:
        self._closed = True
        self._idle.clear()
        await asyncio.gather(*map(self._stop, list(self._helpers)))
        while self.shared:
            os.close(self.shared.pop())

    async def _start(self) -> Process:
        if not self._closed:
            helper = await asyncio.create_subprocess_exec(
                *(sys.executable, "-I", "-X", f"utf8={sys.flags.utf8_mode}", "-c", _START),
                *(str(os.getpid()), str(self._idle_seconds), *_import_path()),
                stdin=PIPE,
                stdout=PIPE,
                cwd="/",
                env={name: os.environ[name] for name in _VARIABLES if name in os.environ}
                | {STARTED_VARIABLE: str(STARTED)},
                pass_fds=self.shared,
                start_new_session=True,
                limit=1 << 20,
            )
            self._helpers.add(helper)
            if not self._closed:
                return helper
            await self._stop(helper)
        raise wrong_state("fleetd is stopping. Try again when it is back.")

    async def _stop(self, helper: Process) -> None:
        assert helper.stdin
        assert helper.stdout
        with suppress(ProcessLookupError):
            if helper.returncode is None:
                os.killpg(helper.pid, signal.SIGKILL)  # It may have started a program, such as ripgrep.
        helper.stdin.close()
        # Until its output is read to the end, a process does not count as gone. A call in progress reads it itself.
        with suppress(RuntimeError):
            await helper.stdout.read()
        await helper.wait()
        self._helpers.discard(helper)


async def _exchange(helper: Process, request: bytes) -> bytes | None:
    """The answer, or None if the helper left before it took the request, which is then safe to send again."""
    assert helper.stdin
    assert helper.stdout
    if helper.returncode is not None or helper.stdin.is_closing():
        return None
    helper.stdin.write(LENGTH.pack(len(request)) + request)
    if await helper.stdout.read(len(TAKEN)) != TAKEN:
        return None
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
