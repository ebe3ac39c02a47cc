"""The daemon's side of a command server. It believes nothing that a server says, beyond a command's own result.

The kernel supplies each process id, and all signals are sent from outside.
"""

import asyncio
import inspect
import marshal
import os
import re
import signal
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache

from fleetd.workspace.process import command_server, subreaper
from fleetd.workspace.process.command_server import EXITED, FAILED, LEFT_PROCESSES, STARTED
from fleetd.workspace.process.programs import Program, despite_cancellation, readable
from fleetd.workspace.process.subreaper import GRACE, descendants, process_status, send_signal

_CODE = marshal.dumps(compile(inspect.getsource(subreaper) + inspect.getsource(command_server), "init.py", "exec"))
_BOOT = f"import marshal,os; exec(marshal.loads(os.read(0,{len(_CODE)}))); serve(children)"
PYTHON_ARGUMENTS = ("-I", "-S", "-c", _BOOT)
_CREDENTIALS = struct.Struct("iII")
_ANSWER_BYTES = 1000
_ANSWER_SECONDS = 120
_KILL_AGAIN_SECONDS = 0.02
_GONE_SECONDS = 10.0
_PARENT_SECONDS = 2.0
_PENDING_SIGNALS = re.compile(rb"\nState:\s+[RS].*\nShdPnd:\s+(\w+)", re.DOTALL)


class Processes:
    """All the processes of one command.

    `exited` gives its shell's exit status, or None if there is none. `gone` is done when the last process is.
    """

    def __init__(self, channel: socket.socket, supervisor: int | None, server: "CommandServer") -> None:
        self._loop, self._channel, self._server = asyncio.get_running_loop(), channel, server
        self.supervisor = supervisor
        self.exited: asyncio.Future[int | None] = self._loop.create_future()
        self.gone: asyncio.Future[None] = self._loop.create_future()
        self.left_some = False  # processes lived on when the shell exited
        self.is_killed = False
        self.why_stopped: str | None = None  # in words for the model
        self._loop.add_reader(channel.fileno(), self._read)

    def pids(self) -> list[int]:
        return [] if self.supervisor is None or self.gone.done() else descendants(self.supervisor)

    async def stop(self, why: str) -> None:
        """Send SIGTERM, so that programs such as git can remove their lock files, and SIGKILL a moment later."""
        if not self.gone.done():
            self.why_stopped = self.why_stopped or why
            self._signal(signal.SIGTERM)
            self._loop.call_later(GRACE if self.supervisor else 0, self.kill, why)
            await despite_cancellation(self.gone)

    def kill(self, why: str) -> None:
        if not self.gone.done():
            self.why_stopped = self.why_stopped or why
            if not self.is_killed:  # A server that has stopped working must not hold up a cancel.
                last_resort = self._loop.call_later(_GONE_SECONDS, self._server.kill)
                self.gone.add_done_callback(lambda _: last_resort.cancel())
            self.is_killed = True
            self._signal(signal.SIGSTOP)  # A process that has stopped cannot fork while the others are killed.
            self._signal(signal.SIGKILL)
            if self.supervisor is not None:
                send_signal(self.supervisor, signal.SIGKILL)  # The server then kills whatever was missed.
            self._loop.call_later(_KILL_AGAIN_SECONDS, self.kill, why)

    def _signal(self, number: int) -> None:
        for pid in self.pids():
            send_signal(pid, number)

    def _read(self) -> None:
        with suppress(BlockingIOError):
            while (answer := _receive(self._channel))[0]:
                (kind, rest), sender = (answer[0][:1], answer[0][1:]), answer[1]
                if kind == STARTED:
                    self.supervisor = self.supervisor or sender
                elif kind == FAILED:
                    self.why_stopped = f"could not start: {rest.decode(errors='replace')}"
                elif kind in (EXITED, LEFT_PROCESSES) and rest.isdigit() and not self.exited.done():
                    self.left_some = kind == LEFT_PROCESSES
                    self.exited.set_result(int(rest))
                    if not self.left_some:
                        break
            self._loop.remove_reader(self._channel.fileno())
            if answer[0] and not self.why_stopped:  # A supervisor that may have been sent a signal is not used again.
                self._server.keep_spare(self._channel, sender)
            else:
                self._channel.close()
            if not self.exited.done():
                self.exited.set_result(None)
            self.gone.set_result(None)


class CommandServer:
    """`argv` must run Python with `PYTHON_ARGUMENTS`. `watched` and `stopped` are as for a `Program`."""

    def __init__(self, argv: list[str], watched: bytes | None, stopped: str) -> None:
        self._control, theirs = _socket_pair()
        self._complaints = os.memfd_create("complaints")
        self.pid = 0
        self._paused: list[int] = []
        self._pauses = 0
        self._spare: tuple[socket.socket, int] | None = None  # a supervisor that waits for another command
        with theirs:
            try:
                self._control.send(_CODE)
                streams = {"stdin": theirs.fileno(), "stdout": self._complaints, "stderr": self._complaints}
                self._program = Program(argv, {}, "/", **streams, watched=watched, stopped=stopped, low_priority=True)
            except BaseException:
                self._release()
                raise
        self.ended = self._program.ended

    async def ready(self) -> None:
        """Raises OSError with what the program printed, if it ends instead."""
        try:
            await self._answered(self._control)
            self.pid = _receive(self._control)[1]
        except BlockingIOError:
            pass
        if not self.pid:
            raise OSError(os.pread(self._complaints, 2000, 0).decode(errors="replace").strip() or "it was killed")

    def spawn(self, argv: list[str], env: dict[str, str], cwd: str, output: int) -> Processes:
        request = marshal.dumps((list(map(os.fsencode, argv)), _encoded(*env.items()), os.fsencode(cwd)))
        # An environment can be larger than a socket's largest message.
        with open(os.memfd_create("command"), "wb") as file:
            file.write(request)
            file.flush()
            size, files = b"%d" % len(request), [output, file.fileno()]
            if spare := self._take_spare():
                try:
                    socket.send_fds(spare[0], [size], files)
                    return Processes(*spare, self)
                except OSError:
                    spare[0].close()
            return Processes(self._request(size, *files), None, self)

    def keep_spare(self, channel: socket.socket, supervisor: int) -> None:
        if self._spare or self._control.fileno() < 0:
            channel.close()
        else:
            self._spare = channel, supervisor

    def _take_spare(self) -> tuple[socket.socket, int] | None:
        """Another command may have killed or stopped it meanwhile."""
        spare, self._spare = self._spare, None
        if spare and process_status(spare[1])[0] in (b"T", b"Z", b"X"):
            spare[0].close()
            return None
        return spare

    async def open_socket(self, address: str, port: int | None = None) -> socket.socket:
        """A socket in the server's network, for the address's family. With a port it listens, or raises OSError."""
        with self._request(marshal.dumps((address, port))) as channel:
            channel.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 0)
            await self._answered(channel)
            answer, descriptors, _, _ = socket.recv_fds(channel, _ANSWER_BYTES, 1)
        if not descriptors:
            raise OSError(answer[1:].decode(errors="replace") or "the sandbox has ended")
        made = socket.socket(fileno=descriptors[0])
        made.set_inheritable(False)
        made.setblocking(False)
        return made

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Parents are paused first and go on last, so that no shell sees its job stop. Pauses may overlap."""
        self._pauses += 1
        seen = set(self._paused)
        while not self.ended.done() and (new := [pid for pid in descendants(self._program.pid) if pid not in seen]):
            seen.update(new)
            self._paused += filter(_pause, new)
        try:
            yield
        finally:
            self._pauses -= 1
            while self._paused and not self._pauses:
                send_signal(self._paused.pop(), signal.SIGCONT)

    def kill(self) -> None:
        if not self.ended.done():
            for pid in descendants(self._program.pid):
                send_signal(pid, signal.SIGKILL)
            self._program.stop()

    async def close(self) -> None:
        self.kill()
        try:
            await despite_cancellation(self.ended)
        finally:
            self._release()

    def _release(self) -> None:
        if self._spare:
            self._spare[0].close()
        self._control.close()
        os.close(self._complaints)

    def _request(self, request: bytes, *descriptors: int) -> socket.socket:
        channel, theirs = _socket_pair()
        with theirs:
            try:
                socket.send_fds(self._control, [request], [theirs.fileno(), *descriptors])
            except OSError:
                channel.close()
                raise
        return channel

    async def _answered(self, channel: socket.socket) -> None:
        async with asyncio.timeout(_ANSWER_SECONDS):
            await readable(channel.fileno(), self.ended)


@lru_cache(maxsize=64)
def _encoded(*variables: tuple[str, str]) -> dict[bytes, bytes]:
    return {os.fsencode(name): os.fsencode(value) for name, value in variables}


def _pause(pid: int) -> bool:
    """False if the process was not running. A signal takes a moment, and a job's shell must have stopped before it."""
    state, parent = process_status(pid)
    deadline = time.monotonic() + _PARENT_SECONDS
    with suppress(OSError):
        is_job = os.getpgid(pid) != os.getpgid(parent) != os.getsid(pid) != pid
        while is_job and _has_yet_to_stop(parent) and time.monotonic() < deadline:
            time.sleep(0.0002)
    return state != b"T" and send_signal(pid, signal.SIGSTOP)


def _has_yet_to_stop(pid: int) -> bool:
    """Whether the process has been sent SIGSTOP, and only waits for a core to act on it."""
    with open(f"/proc/{pid}/status", "rb") as status:
        pending = _PENDING_SIGNALS.search(status.read())
    return bool(pending and int(pending[1], 16) & 1 << (signal.SIGSTOP - 1))


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    ours.setblocking(False)
    return ours, theirs


def _receive(channel: socket.socket) -> tuple[bytes, int]:
    """A message and the process that sent it. Both are empty once the other side has closed."""
    try:
        message, extra, _, _ = channel.recvmsg(_ANSWER_BYTES, socket.CMSG_SPACE(_CREDENTIALS.size))
    except ConnectionError:
        return b"", 0
    return message, _CREDENTIALS.unpack(extra[0][2])[0] if message else 0
