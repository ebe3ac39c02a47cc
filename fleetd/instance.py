"""Making sure of exactly one daemon for a socket, and for a state folder."""

import fcntl
import os
import socket
import stat
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from fleetd.protocol.places import socket_address, socket_lock
from fleetd.rpc.listeners import listen, peer_of
from fleetd.runtime.places import Places

_HANDOVER = 2.0


class AlreadyRunning(Exception):
    pass


def claim(places: Places, held: ExitStack, *, activated: bool) -> None:
    """Lock the state folder and the socket. The kernel drops these locks when the daemon dies, even in a crash."""
    if not activated:
        _check_vacant(places.socket)
    for folder in (places.state, os.path.dirname(places.socket)):
        os.makedirs(folder, 0o700, exist_ok=True)
    if not os.stat(places.state).st_mode & stat.S_ISVTX:
        os.chmod(places.state, 0o700)
    held.callback(os.close, _lock(os.path.join(places.state, "lock"), f"the state folder {places.state}"))
    held.callback(os.close, _lock(socket_lock(places.socket), f"the socket {places.socket}"))
    for stale in Path(places.agent_sockets).glob("*.sock"):  # a crash leaves those of the commands that were running
        _remove(stale)


def open_socket(places: Places, held: ExitStack) -> socket.socket:
    listener = held.enter_context(listen(places.socket))
    held.callback(_remove, places.socket)
    return listener


def _check_vacant(path: str) -> None:
    """systemd holds the socket of a service that has not started, and takes no lock."""
    with suppress(FileNotFoundError, ConnectionRefusedError), socket.socket(socket.AF_UNIX) as probe:
        if not stat.S_ISSOCK(os.stat(path).st_mode):
            raise FileExistsError(f"{path} is not a socket: move it, or set FLEETD_SOCKET to another path")
        with socket_address(path) as address:
            probe.connect(address)
        pid, _, _ = peer_of(probe)
        if not _is_gone(pid):
            raise AlreadyRunning(f"another fleetd is listening on {path}")


def _is_gone(pid: int) -> bool:
    """A process that a daemon forked just before it crashed keeps the socket open for a moment longer."""
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _lock(path: str, what: str) -> int:
    """A daemon that has just closed its socket gets a moment to exit."""
    lock, deadline = os.open(path, os.O_CREAT | os.O_RDWR, 0o600), time.monotonic() + _HANDOVER
    while True:
        is_last_try = time.monotonic() >= deadline
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return lock
        if is_last_try:
            os.close(lock)
            raise AlreadyRunning(f"another fleetd is using {what}")
        time.sleep(0.02)


def _remove(path: str | Path) -> None:
    with suppress(OSError):
        os.unlink(path)
