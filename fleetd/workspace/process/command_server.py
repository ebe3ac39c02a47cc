"""The command server: the first process of a sandbox, which forks each command.

Its standard input is a socket on which the daemon sends requests, each with a socket of its own for the answers. A
command runs below a supervisor, which inherits the command's orphans and exits with the last of them. So a command's
processes are exactly its supervisor's descendants, and the command's socket closes when they are all gone. Forking
takes longer than most commands, so a supervisor whose command has left nothing takes another one on the same socket.

The first process of a pid namespace cannot be signalled from inside, and this one cannot be traced either. It runs in
a bare interpreter, and imports nothing of fleetd.
"""

import _signal as signal  # type: ignore[import-not-found]  # `signal` and `socket` load `enum`, which is slow.
import _socket
import ctypes
import marshal
import os
import select
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

STARTED, EXITED, LEFT_PROCESSES, FAILED = b"s", b"x", b"l", b"f"
"""The first byte of each answer. An exit status or an error's text follows it."""

_SET_DUMPABLE, _SET_NAME, _SET_SUBREAPER = 4, 15, 36
_REQUEST_BYTES = 1000
_BACKLOG = 1024


def serve(children: "Callable[[int], list[int]]") -> None:
    libc = ctypes.CDLL(None)
    libc.prctl(_SET_NAME, b"fleetd-init")
    libc.prctl(_SET_DUMPABLE, ctypes.c_ulong(0))
    libc.prctl(_SET_SUBREAPER, ctypes.c_ulong(1))
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    control, channels = _socket.socket(fileno=0), dict[int, int]()
    control.send(STARTED)
    while True:
        if signals in select.select([0, signals], [], [])[0]:
            os.read(signals, 4096)
            _reap(channels, children)
            continue
        request, descriptors = _receive(control)
        if not request:
            return
        channel, *files = descriptors
        try:
            if not files:
                _send_socket(channel, *marshal.loads(request))
            elif supervisor := os.fork():
                channels[supervisor] = os.dup(channel)
            else:
                _supervise(libc, channel, request, files)
        except OSError as error:
            _answer(channel, FAILED + str(error.strerror).encode())
        for descriptor in (channel, *files):
            os.close(descriptor)


def _reap(channels: dict[int, int], children: "Callable[[int], list[int]]") -> None:
    """If a supervisor was killed, so are the processes that it had, since nothing could tell whose they are."""
    ended, was_killed = [], False
    while channels and (found := os.waitpid(-1, os.WNOHANG))[0]:
        was_killed |= found[1] != 0
        if found[0] in channels:
            ended.append(channels.pop(found[0]))
    while was_killed and (orphans := [pid for pid in children(os.getpid()) if pid not in channels]):
        for pid in orphans:
            os.kill(pid, signal.SIGKILL)
        for pid in orphans:
            os.waitpid(pid, 0)
    for channel in ended:
        os.close(channel)


def _receive(source: _socket.socket) -> tuple[bytes, list[int]]:
    request, extra, _, _ = source.recvmsg(_REQUEST_BYTES, _socket.CMSG_SPACE(12), _socket.MSG_CMSG_CLOEXEC)
    return request, list(memoryview(extra[0][2]).cast("i")) if extra else []


def _supervise(libc: ctypes.CDLL, channel: int, request: bytes, files: list[int]) -> None:
    """A request is the size of a command. Its files are the pipe for the output, and the command itself."""
    try:
        libc.prctl(_SET_SUBREAPER, ctypes.c_ulong(1))
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        kept = sorted((2, channel, *files, os.sysconf("SC_OPEN_MAX")))
        for low, high in zip(kept, kept[1:], strict=False):  # noqa: RUF007
            os.closerange(low + 1, high)
        source, all_signals = _socket.socket(fileno=channel), signal.valid_signals()
        while request:
            output, command = files
            argv, env, cwd = marshal.loads(os.pread(command, int(request), 0))
            _answer(channel, STARTED)
            os.chdir(cwd)
            streams = [(os.POSIX_SPAWN_DUP2, output, 1), (os.POSIX_SPAWN_DUP2, output, 2)]
            shell = os.posix_spawn(argv[0], argv, env, file_actions=streams, setpgroup=0, setsigdef=all_signals)
            os.close(command)
            os.chdir("/")
            while (ended := os.wait())[0] != shell:
                pass
            code = os.waitstatus_to_exitcode(ended[1])
            has_children = _reap_children(os.WNOHANG)
            _answer(channel, (LEFT_PROCESSES if has_children else EXITED) + b"%d" % (code if code >= 0 else 128 - code))
            os.close(output)
            if has_children:
                _reap_children(0)
                return
            request, files = _receive(source)
    except (OSError, ValueError) as error:
        _answer(channel, FAILED + str(error).encode(errors="replace"))
    finally:
        os._exit(0)


def _reap_children(options: int) -> bool:
    """Returns whether any are left."""
    try:
        while os.waitpid(-1, options)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _send_socket(channel: int, address: str, port: int | None) -> None:
    made = _socket.socket(_socket.AF_INET6 if ":" in address else _socket.AF_INET)
    answers = _socket.socket(fileno=channel)
    try:
        if port is not None:
            made.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
            made.bind((address, port))
            made.listen(_BACKLOG)
        descriptor = made.fileno().to_bytes(4, sys.byteorder)
        answers.sendmsg([STARTED], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptor)])
    finally:
        made.close()
        answers.detach()


def _answer(channel: int, message: bytes) -> None:
    try:
        os.write(channel, message)
    except OSError:
        return  # The daemon has stopped listening.
