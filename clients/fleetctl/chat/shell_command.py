"""`!command`: the person's own command, in their own shell. The daemon knows nothing of it until the next message."""

import asyncio
import os
import re
import signal
import subprocess
from collections.abc import Callable
from contextlib import suppress

from fleetd.protocol.params import Attachment

_HEAD_BYTES = 8_000
_TAIL_BYTES = 16_000
_READ_BYTES = 1 << 20  # as much as a pipe can hold
_COMMAND_CHARS = 4_000
_GRACE_SECONDS = 2.0
_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b\(B|\0")
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)
_SHORTEST_SECRET = 12


class ShellCommand:
    """`ending` is empty until the command is over."""

    def __init__(self, text: str) -> None:
        self.text, self.ending = text, ""
        self.has_started = self.has_failed = False
        self._head, self._tail, self._size = bytearray(), bytearray(), 0
        self._stop = asyncio.Event()

    @property
    def output(self) -> str:
        """Long output keeps its head and tail. It is cut between lines, so that no secret is left half recognisable."""
        data = self._head + self._tail
        if self._size > len(data):
            head, tail = self._head.rpartition(b"\n")[0], self._tail.partition(b"\n")[2]
            data = head + f"\n[{self._size - len(head) - len(tail):,} bytes left out]\n".encode() + tail
        lines = _TERMINAL_CODES.sub("", data.decode(errors="replace")).split("\n")
        return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines).strip("\n")

    def as_attachment(self) -> Attachment:
        """The daemon masks the secrets that it knows. Those in this terminal's variables are known only here."""
        command = _without_variables(self.text)[:_COMMAND_CHARS]
        text = (
            f"The owner ran this in their own shell:\n$ {command}\n{_without_variables(self.output)}\n[{self.ending}]"
        )
        return Attachment(name=f"the output of `{command}`", text=text)

    def interrupt(self) -> None:
        self._stop.set()

    async def run(self, folder: str, on_output: Callable[[], None]) -> None:
        """It has no terminal and no input, so it cannot take the person's keys. Cancelling this kills it."""
        loop, (reading, writing) = asyncio.get_running_loop(), os.pipe()
        os.set_blocking(reading, False)

        def read() -> None:
            with suppress(BlockingIOError):
                if data := os.read(reading, _READ_BYTES):
                    self._keep(data)
                    on_output()
                else:
                    loop.remove_reader(reading)

        try:
            try:
                process = await asyncio.create_subprocess_exec(
                    *(os.environ.get("SHELL") or "/bin/sh", "-c", self.text),
                    cwd=folder,
                    stdin=subprocess.DEVNULL,
                    stdout=writing,
                    stderr=writing,
                    start_new_session=True,
                )
            finally:
                os.close(writing)
            self.has_started = True
            loop.add_reader(reading, read)
            status = await self._wait(process)
            read()
        finally:
            loop.remove_reader(reading)
            os.close(reading)
        self.has_failed = status != 0 or self._stop.is_set()
        self.ending = "interrupted" if self._stop.is_set() else f"exit status {status if status >= 0 else 128 - status}"

    async def _wait(self, process: asyncio.subprocess.Process) -> int:
        exited, stopped = asyncio.create_task(process.wait()), asyncio.create_task(self._stop.wait())
        try:
            await asyncio.wait([exited, stopped], return_when=asyncio.FIRST_COMPLETED)
            if not exited.done():
                _signal(process.pid, signal.SIGINT)
                await asyncio.wait([exited], timeout=_GRACE_SECONDS)
        finally:
            stopped.cancel()
            if self._stop.is_set() or not exited.done():
                _signal(process.pid, signal.SIGKILL)
            status = await exited
        return status

    def _keep(self, data: bytes) -> None:
        room = _HEAD_BYTES - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[:-_TAIL_BYTES]
        self._size += len(data)


def _signal(group: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


def _without_variables(text: str) -> str:
    for name, value in sorted(os.environ.items(), key=lambda variable: -len(variable[1])):
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET and not os.path.exists(value):
            text = text.replace(value, f"[the value of ${name}]")
    return text
