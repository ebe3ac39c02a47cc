"""What can go wrong between a client and the daemon. The daemon's own refusals are `FleetError`."""

import re

from fleetd.protocol import VERSION
from fleetd.protocol.errors import Code, FleetError

# A daemon that is older than this client, as it is after an upgrade, refuses new methods and params with these codes.
MAYBE_OUTDATED = (Code.NO_SUCH_METHOD, Code.INVALID_PARAMS)


class NoDaemon(ConnectionError):
    """No daemon answers, and none could be started."""


class NotListening(NoDaemon):
    """Nobody listens on the socket. `stale` says that its file is still there, as it is after a crash."""

    def __init__(self, path: str, *, stale: bool) -> None:
        super().__init__(f"no daemon is listening on {path}")
        self.stale = stale


class ConnectionLost(ConnectionError):
    """The daemon hung up after a call was sent, so the call may or may not have taken effect."""


def restart_advice(daemon_version: str) -> str | None:
    """What to tell the person if the daemon is older than this client."""
    if _release(daemon_version) >= _release(VERSION):
        return None
    return (
        f"the daemon is version {daemon_version} and this client is {VERSION}. "
        "Run `fleetctl restart`: live trees carry on"
    )


def with_restart_advice(error: FleetError, daemon_version: str) -> FleetError:
    advice = restart_advice(daemon_version)
    return FleetError(error.code, f"{error.message}\nNote: {advice}", error.data) if advice else error


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall("[0-9]+", version)[:3]]
