"""`fleetctl` as a person or a script runs it: on a pseudo-terminal, or as a process that the test can signal."""

import asyncio
import json
import os
import re
import signal
from contextlib import asynccontextmanager, suppress

import pexpect
import pyte

from tests.support.daemon import BIN
from tests.support.waiting import deadline, eventually

# All that the live tree sends, apart from colour.
REDRAWING = re.compile(r"\x1b\[(K|J|\d+A|\?7[lh])")


class Terminal:
    """`text` is what a person would see, and `raw` all that was written. Nothing here blocks the event loop.

    The screen may be half drawn. Assert only what was printed for good before the text that you last waited for.
    """

    def __init__(self, child, columns, lines):
        self.child, self.raw = child, ""
        self.screen = pyte.Screen(columns, lines)
        self._stream = pyte.Stream(self.screen)

    @property
    def text(self):
        with suppress(pexpect.TIMEOUT, pexpect.EOF):
            while True:
                self.raw += (more := self.child.read_nonblocking(65536, timeout=0))
                self._stream.feed(more)
        return "\n".join(row.rstrip() for row in self.screen.display).rstrip()

    def type(self, keys):
        self.child.send(keys)

    def resize(self, columns, lines):
        self.screen.resize(lines, columns)
        self.child.setwinsize(lines, columns)

    async def shows(self, text, times=1):
        def there():
            alive = self.child.isalive()
            found = self.text.count(text) >= times
            assert found or alive, f"it exited without showing {text!r}:\n{self.text}"
            return found

        await eventually(there, lambda: f"{text!r} to show {times} time(s) on:\n{self.text}")

    async def ends_with(self, text):
        await eventually(lambda: self.text.endswith(text), lambda: f"{text!r} at the end of:\n{self.text}")

    async def exits(self):
        def gone():
            alive = self.child.isalive()
            return self.text is not None and not alive

        await eventually(gone, lambda: f"an exit:\n{self.text}")
        return self.child.exitstatus

    async def hang_up(self):
        """Send the signal that a closed window sends. pexpect's `close` fails unless the program ends at once."""
        self.child.kill(signal.SIGHUP)
        await self.exits()


@asynccontextmanager
async def on_terminal(fleet, *args, columns=100, lines=50, env=None, program=BIN / "fleetctl"):
    environ = fleet.env | {"TERM": "xterm"} | (env or {})
    child = pexpect.spawn(
        str(program),
        list(map(str, args)),
        cwd=fleet.work,
        env=environ,
        dimensions=(lines, columns),
        encoding="utf-8",
        use_poll=True,  # `select` cannot take a descriptor above 1023
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # the tests may run under nohup
    )
    child.delaybeforesend, child.ptyproc.delayafterclose = None, 0
    terminal = Terminal(child, columns, lines)
    try:
        yield terminal
    finally:
        try:
            await terminal.hang_up()
        finally:
            child.close(force=True)


@asynccontextmanager
async def in_background(fleet, *args):
    """The process, with pipes for all three streams. Its stdin is at its end."""
    process = await asyncio.create_subprocess_exec(
        BIN / "fleetctl",
        *map(str, args),
        env=fleet.env,
        cwd=fleet.work,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await finished(process)


async def prints(pipe, text, what=None):
    """What a process writes to one of its pipes, up to the end of `text`."""
    async with deadline(what or f"a process to print {text!r}"):
        return await pipe.readuntil(text)


async def finished(process):
    """The exit status, and what is left of stdout and stderr."""
    async with deadline(f"process {process.pid} to exit"):
        out, err = await process.communicate()
    return process.returncode, out.decode(), err.decode()


async def shell(fleet, script):
    """A line of bash, with `fleetctl` on its PATH."""
    pipes = {"stdin": asyncio.subprocess.DEVNULL, "stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    return await finished(
        await asyncio.create_subprocess_exec("bash", "-c", script, env=fleet.env, cwd=fleet.work, **pipes)
    )


async def kill_started_daemon(fleet):
    """End a daemon that a client started, which is no child of the test."""
    status, out, _ = await fleet.fleetctl("status", "--json")
    if status == 0:
        os.kill(json.loads(out)["pid"], signal.SIGKILL)
