"""Checking on the daemon without starting one, and stopping or restarting it."""

import time
from contextlib import suppress
from pathlib import Path

from fleetctl.exits import CommandError
from fleetctl.term import screen
from fleetd.protocol.errors import FleetError
from fleetd_client import launch
from fleetd_client.errors import ConnectionLost, NoDaemon, NotListening
from fleetd_client.link import Link
from fleetd_client.wire import Json

_ANSWER_SECONDS = 10.0
_QUIET_SECONDS = 1.0
_STOP_SECONDS = 90.0


def probe() -> Link:
    return Link(start=False, patience=0, timeout=_ANSWER_SECONDS)


def running() -> Json | None:
    """The daemon's `status`, or None if there is no daemon."""
    if _systemd_listens() and launch.show(launch.SERVICE_UNIT)["MainPID"] == "0":
        return None  # Connecting would make systemd start the daemon.
    try:
        return probe().status
    except NotListening:
        return None


def stop() -> Json | None:
    """Stop the daemon and wait for it to exit. Return its last `status`: empty if it was stuck, None if none ran."""
    status = _owners_status()
    if _systemd_listens():
        # With the socket unit left on, the next client that reconnects would start the daemon again.
        ask_systemd("stop", *launch.UNITS)
    elif status:
        _shut_down(status)
    return status


def restart() -> bool:
    """Return whether a daemon was running. Outside systemd this only stops it, and the next call starts a new one."""
    if status := _owners_status():
        check_can_come_back(status)
    if _systemd_listens():
        launch.start_service(again=True)
    elif status:
        _shut_down(status)
    return status is not None


def is_the_service(status: Json) -> bool:
    return launch.show(launch.SERVICE_UNIT).get("MainPID") == str(status["pid"])


def check_can_come_back(status: Json) -> None:
    if problem := status["config_problem"]:
        raise CommandError(
            f"{problem}\nA new daemon could not start, so this one was left running. Mend the file first."
        )


def ask_systemd(*arguments: str) -> None:
    if (asked := launch.systemctl(*arguments)).returncode:
        raise CommandError(f"`systemctl --user {' '.join(arguments)}` failed: {asked.stderr.strip()}")


def _systemd_listens() -> bool:
    return launch.uses_systemd() and launch.show(launch.SOCKET_UNIT)["ActiveState"] == "active"


def _owners_status() -> Json | None:
    try:
        status = running()
    except (NoDaemon, FleetError):
        if _systemd_listens():
            return {}  # systemd can end a daemon that is stuck
        raise
    if status and status.get("caller") is not None:
        raise CommandError("only the owner can stop the daemon, and this is an agent's socket")
    return status


def _shut_down(status: Json) -> None:
    with suppress(ConnectionLost, NotListening):
        probe().call("shutdown")
    if _ends_within(status["pid"], _QUIET_SECONDS):
        return
    if screen.STDERR.is_terminal:
        screen.err("waiting for the daemon, which lets requests in flight finish")
    if not _ends_within(status["pid"], _STOP_SECONDS):
        raise CommandError(f"the daemon (pid {status['pid']}) is still there after {_STOP_SECONDS:.0f} seconds")


def _ends_within(pid: int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while _alive(pid):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def _alive(pid: int) -> bool:
    """The command line is checked, because the pid may be a zombie's, or be from a daemon on another machine."""
    try:
        return b"fleetd" in Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return False
