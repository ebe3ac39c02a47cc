"""What can go wrong between a client and the daemon. The daemon's own refusals are `FleetError`."""


class NoDaemon(ConnectionError):
    """No daemon answers, and none could be started."""


class NotListening(NoDaemon):
    """Nobody listens on the socket. `stale` says that its file is still there, as it is after a crash."""

    def __init__(self, path: str, *, stale: bool) -> None:
        super().__init__(f"no daemon is listening on {path}")
        self.stale = stale


class ConnectionLost(ConnectionError):
    """The daemon hung up after a call was sent, so the call may or may not have taken effect."""
