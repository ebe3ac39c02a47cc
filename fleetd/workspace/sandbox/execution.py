"""One command that has started: its output, its timeout and its result."""

import asyncio
import fcntl
import os
import sys
import termios
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fleetd.protocol.figures import format_duration
from fleetd.workspace.process.programs import readable
from fleetd.workspace.results import ToolResult
from fleetd.workspace.sandbox.command import Command
from fleetd.workspace.sandbox.output import MOST_BYTES, Output
from fleetd.workspace.sandbox.output_log import OutputLog
from fleetd.workspace.sandbox.sandbox import Sandbox

_SHORTEST_WAIT = 0.05
_READ_BYTES = 1 << 16
_LOG_PAUSE = 0.002  # It keeps a process that floods its log from taking the daemon's time.
_KEPT_FOR_TAIL = 20_000
_SUPERVISOR_KILLED = "killed: a signal to every process, such as `kill -9 -1`, also ends the commands in the sandbox"
_STOPPED_LEFTOVERS = "\n[What it left running was stopped. To keep such a command running, use run_in_background]"


class Execution:
    """A command with a `log` is a job. It has no timeout, and its result has only the end of its output."""

    def __init__(
        self, command: Command, sandbox: Sandbox, argv: list[str], env: dict[str, str], cwd: str, log: OutputLog | None
    ) -> None:
        self.command, self.sandbox, self.log = command, sandbox, log
        self._output, self._tail = Output(command), bytearray()
        self._ending, self._note = "", ""
        self._pipe, writing = os.pipe()
        os.set_blocking(self._pipe, False)
        try:
            self.processes = sandbox.spawn(argv, env, cwd, writing)
        except BaseException:
            os.close(self._pipe)
            raise
        finally:
            os.close(writing)

    async def wait(self, on_hold: Callable[[], float], *, may_leave_processes: bool) -> bool:
        """Wait until the shell has exited. Returns whether it left processes, whose output the caller must `drain`."""
        processes = self.processes
        timer = asyncio.create_task(self._stop_when_late(on_hold))
        is_leaving = False
        try:
            while not processes.exited.done() and self._output.size < MOST_BYTES:
                await self._add(await self._read(processes.exited))
            if self._output.size >= MOST_BYTES:
                await processes.stop(f"stopped after {MOST_BYTES >> 30} GiB of output")
            timer.cancel()
            status = processes.exited.result()
            if status:
                self.command.limits.explain_failure(processes)
            if processes.left_some:  # Git's upkeep and `tee >(...)` outlive their shell by only a moment.
                await asyncio.wait([processes.gone], timeout=_SHORTEST_WAIT)
            # What is left may write without end, so this reads only what the pipe holds now.
            if unread := int.from_bytes(fcntl.ioctl(self._pipe, termios.FIONREAD, bytes(4)), sys.byteorder):
                await self._add(os.read(self._pipe, unread))
            self._ending = processes.why_stopped or (_SUPERVISOR_KILLED if status is None else f"exit status {status}")
            if processes.left_some and not processes.gone.done() and not processes.why_stopped:
                is_leaving = may_leave_processes
                self._note = self._leave() if is_leaving else _STOPPED_LEFTOVERS
            elif not processes.why_stopped:
                await asyncio.shield(processes.gone)
        finally:
            timer.cancel()
            if not is_leaving:
                try:
                    await processes.stop("killed")
                finally:
                    os.close(self._pipe)
        return is_leaving

    def _leave(self) -> str:
        with suppress(OSError):
            self.log = self.log or OutputLog(self.command, f"left-{os.urandom(3).hex()}")
        return f"\n[It left processes running{f'. Their output goes to {self.log.path}' if self.log else ''}]"

    async def drain(self) -> None:
        """Keep the pipe open and empty, so that what the command left is neither blocked nor killed by SIGPIPE."""
        try:
            while (data := await self._read(self.processes.gone)) or not self.processes.gone.done():
                if self.log and data:
                    self.log.add(data)
                await asyncio.sleep(_LOG_PAUSE)
        finally:
            os.close(self._pipe)

    async def result(self) -> ToolResult:
        await self._output.add(bytes(self._tail))
        text = f"{(await self._output.text()).rstrip()}\n[{self._ending}]".lstrip("\n")
        return ToolResult(text + self._note, is_error=self._ending != "exit status 0")

    async def _read(self, until: asyncio.Future[Any]) -> bytes:
        """The next bytes, or none once `until` is done."""
        await asyncio.sleep(0)  # A flood must not starve the loop.
        while True:
            with suppress(BlockingIOError):
                if not (data := os.read(self._pipe, _READ_BYTES)):
                    await asyncio.wait([until])
                return data
            if until.done():
                return b""
            await readable(self._pipe, until)

    async def _add(self, data: bytes) -> None:
        if self.log is None:
            await self._output.add(data)
        elif data:
            self.log.add(data)
            self._tail += data
            del self._tail[:-_KEPT_FOR_TAIL]
            await asyncio.sleep(_LOG_PAUSE)

    async def _stop_when_late(self, on_hold: Callable[[], float]) -> None:
        clock, timeout = asyncio.get_running_loop().time, self.command.timeout
        started = clock()
        if self.log is not None:
            return
        await asyncio.sleep(timeout)
        while (left := started + timeout + on_hold() - clock()) > 0:
            await asyncio.sleep(max(left, _SHORTEST_WAIT))
        await self.processes.stop(f"timed out after {format_duration(timeout)}, and was stopped")
