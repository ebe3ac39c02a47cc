"""systemd's side of a service: socket activation, readiness and the watchdog."""

import asyncio
import os
import socket
from contextlib import suppress

from fleetd.protocol.errors import Code, ErrorReason
from fleetd.rpc.listeners import refuse

_FIRST_PASSED_FD = 3


class Systemd:
    """It takes its variables out of the environment, so that no child takes them for its own."""

    def __init__(self) -> None:
        names = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID", "LISTEN_PID", "LISTEN_FDS", "LISTEN_FDNAMES")
        self._given = {name: os.environ.pop(name, "") for name in names}

    def activated_socket(self) -> socket.socket | None:
        if self._given["LISTEN_PID"] != str(os.getpid()) or self._given["LISTEN_FDS"] in ("", "0"):
            return None
        os.set_inheritable(_FIRST_PASSED_FD, False)
        return socket.socket(fileno=_FIRST_PASSED_FD)

    def cannot_start(self, error: Exception, activated: socket.socket | None) -> None:
        """Tell systemd why, and the clients that wait at its socket."""
        why = " ".join(str(error).splitlines())
        self.notify(f"STATUS={why}")
        if activated is not None:
            _turn_away_all(activated, f"the daemon could not start: {why}")

    def notify(self, state: str) -> None:
        if address := self._given["NOTIFY_SOCKET"]:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, suppress(OSError):
                abstract = address.startswith("@")
                sender.sendto(
                    state.encode(errors="replace"), socket.MSG_DONTWAIT, f"\0{address[1:]}" if abstract else address
                )

    async def feed_watchdog(self) -> None:
        """This runs on the event loop, so that systemd restarts the daemon if the loop is stuck."""
        period, pid = self._given["WATCHDOG_USEC"], self._given["WATCHDOG_PID"]
        while period.isdigit() and int(period) and pid in ("", str(os.getpid())):
            self.notify("WATCHDOG=1")
            await asyncio.sleep(int(period) / 3e6)


def _turn_away_all(listener: socket.socket, why: str) -> None:
    """A client that was left in the backlog would make systemd start the daemon again at once, without end."""
    data = {"reason": ErrorReason.CANNOT_START, "problem": why}
    with listener, suppress(OSError):
        listener.setblocking(False)
        while True:
            refuse(listener.accept()[0], Code.WRONG_STATE, why, data)
