"""Starting the daemon: through systemd where its unit is installed, else detached."""

import fcntl
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fleetd.protocol import places
from fleetd_client.errors import NoDaemon

SOCKET_UNIT, SERVICE_UNIT = "fleetd.socket", "fleetd.service"
_PLACES = {
    "FLEETD_SOCKET": places.socket_path,
    "FLEETD_STATE_DIR": places.state_dir,
    "FLEETD_CONFIG": places.config_file,
}
_ANOTHER_DAEMON = 3
_START_SECONDS = 60.0
_HANDOVER_SECONDS = 20.0
_LOG_BYTES = 5_000_000
_private = partial(os.open, mode=0o600)


def log_file() -> Path:
    """Where a detached daemon writes."""
    return Path(places.state_dir(), "daemon.log")


def systemctl(*arguments: str) -> subprocess.CompletedProcess[str]:
    command = ["systemctl", "--user", *arguments]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)


def uses_systemd() -> bool:
    """Whether a user manager has the unit, and the unit serves the places that this client uses."""
    if any(os.environ.get(variable) for variable in _PLACES) or not shutil.which("systemctl"):
        return False
    return systemctl("show", "--property=LoadState", "--value", SOCKET_UNIT).stdout.strip() == "loaded"


def start_daemon(answers: Callable[[], bool]) -> None:
    """Return once a daemon answers. Clients that start together take turns, so only the first launches one."""
    try:
        os.makedirs(places.state_dir(), mode=0o700, exist_ok=True)
        with open(Path(places.state_dir(), "start.lock"), "ab", opener=_private) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if answers():
                return
            if uses_systemd():
                _start_unit(answers)
            else:
                _start_detached(answers)
    except NoDaemon:
        raise
    except OSError as error:
        raise NoDaemon(f"cannot start the daemon: {error}. Check FLEETD_STATE_DIR and the free space") from error


def _start_unit(answers: Callable[[], bool]) -> None:
    # The service is named too, so that a failure to start is reported here and not as a silent socket.
    started = systemctl("start", SOCKET_UNIT, SERVICE_UNIT)
    if started.returncode or not answers():
        cause = started.stderr.strip() or f"{SOCKET_UNIT} does not listen on {places.socket_path()}"
        raise NoDaemon(f"systemd could not start the daemon: {cause}\nSee: journalctl --user -u {SERVICE_UNIT} -e")


def _start_detached(answers: Callable[[], bool]) -> None:
    began = time.monotonic()
    daemon, offset = _launch()
    while not answers():
        waited = time.monotonic() - began
        if daemon.returncode == _ANOTHER_DAEMON and waited < _HANDOVER_SECONDS:
            # The one that holds the lock is about to listen, or about to exit.
            time.sleep(0.5)
            if not answers():
                daemon, offset = _launch()
        elif daemon.returncode is not None:
            raise NoDaemon(f"the daemon could not start: {_last_words(offset, daemon.returncode)}")
        elif waited > _START_SECONDS:
            raise NoDaemon(f"the daemon is not listening after {_START_SECONDS:.0f} seconds: see {log_file()}")
        time.sleep(0.01)


def _launch() -> tuple[subprocess.Popen[bytes], int]:
    """The new process, and where its part of the log begins."""
    path = log_file()
    if path.exists() and path.stat().st_size > _LOG_BYTES:
        path.replace(path.with_suffix(".log.1"))
    chosen = {variable: place() for variable, place in _PLACES.items() if os.environ.get(variable)}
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


def _last_words(offset: int, status: int) -> str:
    with log_file().open("rb") as log:
        log.seek(offset)
        lines = log.read().decode(errors="replace").splitlines()
    for line in reversed(lines):
        if line.startswith("fleetd: "):
            return line.removeprefix("fleetd: ")
    return f"{lines[-1] if lines else f'it exited with status {status}'} (see {log_file()})"
