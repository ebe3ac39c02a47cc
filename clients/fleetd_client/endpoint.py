"""Where the daemon is, and what the blocking and the async client both do when it does not answer."""

import os
import socket
import time
from contextlib import closing

from fleetd.protocol import places
from fleetd_client.errors import ConnectionLost, NoDaemon, NotListening
from fleetd_client.wire import BlockingConnection, Json, request

PATIENCE = 60.0
DELAY = 0.1

_KEYED = frozenset(("spawn", "guest", "message", "resume"))
_REPEATABLE = _KEYED | {
    "agents", "agent_cancel", "approvals", "diff", "get", "lease", "limits", "log", "release", "rpc.discover", "status",
    "usage", "wait", "watch", "configure", "models", "storage",
}  # fmt: skip
# Whoever supervises the daemon gets this long to bring it back, before a client does.
_GRACE_SECONDS = 2.0
# A failure that comes this long after the one before it starts a new outage.
_NEW_OUTAGE_SECONDS = 10.0


class DaemonEndpoint:
    """A daemon is started only for the owner's usual socket, and never from a sandbox."""

    def __init__(self, path: str | os.PathLike[str] | None, *, start: bool, patience: float) -> None:
        self.path = places.socket_path() if path is None else os.path.abspath(path)
        # If a daemon were started on the socket of a guest that has ended, the guest's program would be its owner.
        usual = self.path == places.socket_path() and not places.is_agents_socket(self.path)
        self.may_start = start and usual and not os.environ.get("FLEETD_AGENT")
        self.patience = patience
        self.answered = False
        # Set this for calls that events cause, and not a person. They never start a daemon that was stopped on purpose.
        self.following = False

    def dial(self, timeout: float | None = None) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        try:
            with places.socket_address(self.path) as address:
                connection.settimeout(timeout)
                connection.connect(address)
        except OSError as error:
            connection.close()
            if isinstance(error, FileNotFoundError | ConnectionRefusedError):
                raise NotListening(self.path, stale=isinstance(error, ConnectionRefusedError)) from None
            raise NoDaemon(f"cannot connect to {self.path}: {error.strerror or error}") from None
        return connection

    def answers(self) -> bool:
        """A daemon listens before it opens its journal, so a connection alone does not show that it has started."""
        try:
            with closing(BlockingConnection(self.dial(PATIENCE))) as connection:
                connection.send(request(1, "approvals", {}))
                connection.receive()
        except (NotListening, ConnectionLost):
            return False
        return True

    def start(self) -> None:
        from fleetd_client.launch import start_daemon  # Only a cold start pays for importing subprocess.

        start_daemon(self.answers)


class Retries:
    """Decides whether one call is tried again, and whether to start the daemon first."""

    def __init__(self, endpoint: DaemonEndpoint, method: str, params: Json) -> None:
        self._endpoint, self._method = endpoint, method
        self._params = {name: value for name, value in params.items() if value is not None}
        if method in _KEYED:
            self._params.setdefault("key", os.urandom(16).hex())
        self._began = self._failed = time.monotonic()
        self._outage: float | None = None

    @property
    def params(self) -> Json:
        if self._outage is None or "timeout" not in self._params:
            return self._params
        return self._params | {"timeout": max(self._params["timeout"] - (time.monotonic() - self._began), 0)}

    def should_start(self, error: NotListening | ConnectionLost) -> bool:
        """True to start the daemon and try again, False to try again after `DELAY`. Raises to give up.

        A daemon that crashed under a call is started again. One that was stopped on purpose is only waited for.
        """
        endpoint, now, first = self._endpoint, time.monotonic(), self._outage is None
        if self._outage is None or now - self._failed > _NEW_OUTAGE_SECONDS:
            self._outage = now
        self._failed = now
        if isinstance(error, ConnectionLost) and self._method not in _REPEATABLE:
            raise ConnectionLost(
                f"the daemon hung up during `{self._method}`, which is not safe to repeat: check whether it took effect"
            ) from error
        # A daemon that hangs up on a new client at once was shutting down, so treat it as if none had been running.
        new = not endpoint.answered and now - self._began < _GRACE_SECONDS
        if (first or new) and isinstance(error, NotListening) and not endpoint.following:
            if endpoint.may_start:
                return True
            if not endpoint.answered:
                raise error
        if now - self._outage >= endpoint.patience:
            raise NoDaemon(
                f"the daemon on {endpoint.path} went away and has not come back. Its trees go on when it next starts"
            ) from error
        return (
            endpoint.may_start
            and isinstance(error, NotListening)
            and error.stale
            and now - self._outage > _GRACE_SECONDS
        )
