"""The subreaper: a small process that runs one program, and outlives everything that the program starts.

The kernel makes it the parent of every orphan below it, so a process that forks twice or calls setsid still belongs to
it. It kills them all when the program exits, when the daemon writes to the control socket, or when the daemon's death
closes that socket. If the daemon has died, it also restores the protected paths, and notes the time for the next one.

This module runs in a bare interpreter, once for each sandbox. It imports nothing of fleetd, and little else.
"""

import _signal as signal  # type: ignore[import-not-found]  # `signal` loads `enum`, which slows every start.
import ctypes
import os
import select
import sys
import time

TYPE_CHECKING = False  # Importing `typing` would slow every start.
if TYPE_CHECKING:
    from collections.abc import Callable

GRACE = 0.5
CANNOT_START = 127
NICENESS, OOM_SCORE = 5, 800

_HANG_UP_MILLISECONDS = 10_000
_SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVS = 36, 38
_LANDLOCK_CREATE_RULESET, _LANDLOCK_RESTRICT_SELF = 444, 446
_SCOPE_ABSTRACT_UNIX_SOCKET = 1
_KEYCTL = {"x86_64": 250, "aarch64": 219, "riscv64": 219}
_JOIN_SESSION_KEYRING = 1


def supervise(
    restore: "Callable[[bytes], object]",
    control: int,
    argv: list[bytes],
    env: dict[bytes, bytes],
    cwd: bytes,
    watched: bytes | None,
    stopped: bytes | None,
    low_priority: bool,
) -> None:
    """Run the program, end its descendants, then write its exit status to `control`.

    Only a sandbox has `watched`, the file that lists its protected paths for `restore`.
    """
    is_sandbox = watched is not None
    libc = ctypes.CDLL(None)
    libc.prctl(_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    os.set_inheritable(control, False)
    signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    # Only the daemon stops a subreaper: a `killall python` must not set the program free.
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    program = os.fork()
    if program == 0:
        _exec_program(libc, argv, env, cwd, is_sandbox, low_priority)
    try:
        status = _wait(program, control, signals)
        if status is None and os.read(control, 1):
            _ask_to_stop()
    finally:
        _kill_everything()
        hung_up = select.poll()
        hung_up.register(control, select.POLLHUP)
        # A dying daemon's sockets close one by one, and a command server exits with 0 as soon as its own has.
        if hung_up.poll(_HANG_UP_MILLISECONDS if stopped is not None and status == 0 else 0):
            try:
                if watched is not None:
                    restore(watched)
            finally:
                if stopped is not None:
                    os.close(os.open(stopped, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
    if status is not None:
        os.write(control, b"%d" % status)


def _exec_program(
    libc: ctypes.CDLL, argv: list[bytes], env: dict[bytes, bytes], cwd: bytes, is_sandbox: bool, low_priority: bool
) -> None:
    try:
        os.setsid()
        if low_priority:
            _lower_priority()
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        # Landlock would cost a setuid bubblewrap its privileges.
        if is_sandbox and not os.stat(argv[0]).st_mode & 0o4000:
            _bar_abstract_sockets(libc)
        # The login's keyring may hold Kerberos tickets and passwords, so a sandbox gets an empty one.
        if is_sandbox and (keyctl := _KEYCTL.get(os.uname().machine)):
            libc.syscall(keyctl, _JOIN_SESSION_KEYRING, None)
        os.chdir(cwd)
        os.execve(argv[0], argv, env)
    except (OSError, ValueError) as error:
        print(f"cannot start {os.fsdecode(argv[0])}: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(CANNOT_START)


def _lower_priority() -> None:
    """The program yields the CPU and the disk to the person's own, and is the first to die when memory is short."""
    os.nice(NICENESS)
    # Where the kernel schedules each session as a group, only the group's niceness counts against other sessions.
    for name, value in (("oom_score_adj", OOM_SCORE), ("autogroup", NICENESS)):
        try:
            with open(f"/proc/self/{name}", "wb") as file:
                file.write(b"%d" % value)
        except OSError:
            continue


def _bar_abstract_sockets(libc: ctypes.CDLL) -> None:
    """These sockets (X11 has one) come with the network, and no mount hides them. Linux before 6.12 refuses this."""
    rules = (ctypes.c_uint64 * 3)(0, 0, _SCOPE_ABSTRACT_UNIX_SOCKET)
    ruleset = libc.syscall(_LANDLOCK_CREATE_RULESET, rules, ctypes.c_size_t(ctypes.sizeof(rules)), 0)
    if ruleset >= 0:
        libc.prctl(_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        libc.syscall(_LANDLOCK_RESTRICT_SELF, ruleset, 0)


def _wait(program: int, control: int, signals: int) -> int | None:
    """The program's exit status as a shell gives it, or None if the daemon asked to stop it, or died."""
    ready = select.poll()
    for source in (control, signals):
        ready.register(source, select.POLLIN)
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == program:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code
        if pid == 0:
            if control in dict(ready.poll()):
                return None
            os.read(signals, 4096)


def _ask_to_stop() -> None:
    """Send SIGTERM and wait a moment, so that programs such as git can remove their lock files."""
    asked = descendants(os.getpid())
    for pid in asked:
        send_signal(pid, signal.SIGTERM)
    deadline = time.monotonic() + GRACE
    while any(process_status(pid)[0] != b"Z" for pid in asked) and time.monotonic() < deadline:
        time.sleep(0.005)


def _kill_everything() -> None:
    """A child's children become the subreaper's when it dies, so killing children until none is left misses nobody."""
    try:
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            left = children(os.getpid())
            killed = [pid for pid in left if send_signal(pid, signal.SIGKILL)]
            if left and not killed:
                return  # What is left has become another user's, through sudo.
            for pid in killed:
                os.waitpid(pid, 0)
    except ChildProcessError:
        return


def send_signal(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except OSError:
        return False
    return True


def descendants(ancestor: int) -> list[int]:
    found = children(ancestor)
    for pid in found:
        found.extend(children(pid))
    return found


def children(parent: int) -> list[int]:
    if not os.path.exists("/proc/thread-self/children"):
        return [int(pid) for pid in os.listdir("/proc") if pid.isdigit() and process_status(int(pid))[1] == parent]
    try:
        threads = os.listdir(f"/proc/{parent}/task")
    except OSError:
        return []
    return [int(pid) for thread in threads for pid in _read(f"/proc/{parent}/task/{thread}/children").split()]


def process_status(pid: int) -> tuple[bytes, int]:
    """A process's state and parent. One that is gone counts as a zombie."""
    fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    return (fields[0], int(fields[1])) if fields else (b"Z", 0)


def _read(path: str | bytes) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""
