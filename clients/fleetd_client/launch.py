"""Starting the daemon: through systemd where its unit is installed, else detached."""

import fcntl
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from fleetd.protocol import places
from fleetd_client.errors import NoDaemon

SOCKET_UNIT, SERVICE_UNIT = "fleetd.socket", "fleetd.service"
UNITS = (SOCKET_UNIT, SERVICE_UNIT)
JOURNAL = f"journalctl --user-unit {SERVICE_UNIT} -e"
PLACES = {
    "FLEETD_SOCKET": places.socket_path,
    "FLEETD_STATE_DIR": places.state_dir,
    "FLEETD_CONFIG": places.config_file,
}
_ANOTHER_DAEMON = 3
_UNFLUSHED = 120  # Python's own status when it cannot write out stderr
_NO_PROGRAM = ("127", "203")
_START_SECONDS = 60.0
_HANDOVER_SECONDS = 20.0
_LOG_BYTES = 5_000_000
_private = partial(os.open, mode=0o600)


def log_file() -> Path:
    """Where a detached daemon writes."""
    return Path(places.state_dir(), "daemon.log")


def systemctl(*arguments: str) -> subprocess.CompletedProcess[str]:
    command = ["systemctl", "--user", *arguments]
    # cron and `su` leave the variable unset, and systemctl finds the manager by it.
    env = os.environ | {"XDG_RUNTIME_DIR": os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"}
    try:
        return subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, errors="surrogateescape", check=False
        )
    except (FileNotFoundError, PermissionError):
        return subprocess.CompletedProcess(command, 127, "", "systemctl is not installed")


def show(unit: str) -> dict[str, str]:
    """Return a unit's properties. The result is empty where there is no user manager."""
    wanted = "LoadState,ActiveState,UnitFileState,Listen,MainPID,Result,StatusText,ExecMainStatus"
    lines = systemctl("show", f"--property={wanted}", unit).stdout.splitlines()
    return {name: value for name, _, value in (line.partition("=") for line in lines)}


def unit_socket() -> str | None:
    """The path that the installed unit listens on."""
    return show(SOCKET_UNIT).get("Listen", "").removesuffix(" (Stream)") or None


def uses_systemd() -> bool:
    """Whether a user manager has the unit, for the socket that this client uses."""
    return (path := unit_socket()) is not None and os.path.realpath(path) == os.path.realpath(places.socket_path())


@contextmanager
def start_lock() -> Iterator[None]:
    """No other client starts a daemon while the block lasts."""
    os.makedirs(places.state_dir(), mode=0o700, exist_ok=True)
    with open(Path(places.state_dir(), "start.lock"), "ab", opener=_private) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def start_daemon(answers: Callable[[], bool]) -> None:
    """Return once a daemon answers. Clients that start together take turns, so only the first launches one."""
    try:
        with start_lock():
            if answers():
                return
            if uses_systemd():
                start_service()
                if not answers():  # somebody has deleted the socket's file
                    systemctl("stop", *UNITS)
                    start_service()
            else:
                _start_detached(answers)
    except NoDaemon:
        raise
    except OSError as error:
        raise NoDaemon(f"cannot start the daemon: {error}. Check FLEETD_STATE_DIR and the free space") from error


def start_service(*, again: bool = False) -> None:
    """Return once the daemon is ready. systemd starts the socket unit too, and a restart leaves it open."""
    systemctl("reset-failed", *UNITS)
    started = systemctl("restart" if again else "start", SERVICE_UNIT)
    if started.returncode:
        cause = service_failure() or started.stderr.strip()
        raise NoDaemon(f"systemd could not start the daemon: {cause}\nSee: {JOURNAL}")


def service_failure() -> str | None:
    """Why the service last failed, in the daemon's own words if it left any."""
    service = show(SERVICE_UNIT)
    if service.get("Result", "success") == "success":
        return None
    if service["ExecMainStatus"] in _NO_PROGRAM:
        return "its program is gone, as after a move or a reinstall: run `fleetctl service install` again"
    return service["StatusText"] or f"{SERVICE_UNIT} failed ({service['Result']}, status {service['ExecMainStatus']})"


def _start_detached(answers: Callable[[], bool]) -> None:
    began = time.monotonic()
    daemon, offset = _launch()
    while not answers():
        waited = time.monotonic() - began
        if daemon.returncode == _ANOTHER_DAEMON and waited < _HANDOVER_SECONDS:
            # Another daemon holds the lock. It is about to listen, or about to exit.
            time.sleep(0.5)
            if not answers():
                daemon, offset = _launch()
        elif daemon.returncode is not None:
            raise NoDaemon(f"the daemon could not start: {_why_it_exited(offset, daemon.returncode)}")
        elif waited > _START_SECONDS:
            raise NoDaemon(f"the daemon is not listening after {_START_SECONDS:.0f} seconds: see {log_file()}")
        time.sleep(0.01)


def _launch() -> tuple[subprocess.Popen[bytes], int]:
    """Start the daemon. Return its process, and the offset in the log at which its output begins."""
    path = log_file()
    if path.exists() and path.stat().st_size > _LOG_BYTES:
        path.replace(path.with_suffix(".log.1"))
    chosen = {variable: place() for variable, place in PLACES.items() if os.environ.get(variable)}
    with open(path, "ab", opener=_private) as log:
        offset = log.tell()
        daemon = subprocess.Popen(
            [sys.executable, "-P", "-m", "fleetd.daemon"],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            env=os.environ | chosen,
            start_new_session=True,
        )
    # Sets `returncode`, and leaves no zombie in a client that outlives the daemon.
    threading.Thread(target=daemon.wait, daemon=True).start()
    return daemon, offset


def _why_it_exited(offset: int, status: int) -> str:
    if status == _UNFLUSHED:
        return (
            f"it cannot write to {log_file()}, so its reason is lost. Free some space there, or run `fleetd` to see it"
        )
    with log_file().open("rb") as log:
        log.seek(offset)
        lines = log.read().decode(errors="replace").splitlines()
    for line in reversed(lines):
        if line.startswith("fleetd: "):
            return line.removeprefix("fleetd: ")
    return f"{lines[-1] if lines else f'it exited with status {status}'} (see {log_file()})"
