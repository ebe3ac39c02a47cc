"""Asking after the daemon without starting one, and stopping it."""

import time
from contextlib import suppress
from pathlib import Path

from fleetctl.exits import Failure
from fleetd_client import launch
from fleetd_client.errors import ConnectionLost, NotListening
from fleetd_client.link import Link
from fleetd_client.wire import Json

_ANSWER_SECONDS = 10.0
_STOP_SECONDS = 90.0


def probe() -> Link:
    return Link(start=False, patience=0, timeout=_ANSWER_SECONDS)


def running() -> Json | None:
    """The daemon's `status`, or None if there is no daemon."""
    try:
        return probe().status
    except NotListening:
        return None


def stop() -> Json | None:
    """Return once the process is gone, with the `status` that it had."""
    if (status := running()) is None:
        return None
    if status.get("caller") is not None:
        raise Failure("only the owner can stop the daemon, and this is an agent's socket")
    if launch.uses_systemd():
        # With the socket unit left on, the next client that reconnects would start the daemon again.
        launch.systemctl("stop", launch.SOCKET_UNIT, launch.SERVICE_UNIT)
    with suppress(ConnectionLost, NotListening):
        probe().call("shutdown")
    deadline = time.monotonic() + _STOP_SECONDS
    while _alive(status["pid"]):
        if time.monotonic() > deadline:
            raise Failure(f"the daemon (pid {status['pid']}) is still there after {_STOP_SECONDS:.0f} seconds")
        time.sleep(0.02)
    return status


def _alive(pid: int) -> bool:
    """Going by its arguments rules out a zombie, and a stranger with the pid of a daemon on a forwarded socket."""
    try:
        return b"fleetd" in Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return False
