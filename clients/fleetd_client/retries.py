"""When a call is tried again. There is no I/O here, so the blocking and the async client share it."""

import os
import time

from fleetd_client.endpoint import DaemonEndpoint
from fleetd_client.errors import ConnectionLost, NoDaemon, NotListening
from fleetd_client.wire import Json

DELAY = 0.1

_KEYED = frozenset(("spawn", "guest", "message", "resume"))
_REPEATABLE = _KEYED | {
    "agents", "agent_cancel", "approvals", "diff", "get", "lease", "limits", "log", "release", "rpc.discover", "status",
    "usage", "wait", "watch",
}  # fmt: skip
# Whoever supervises the daemon gets this long to bring it back, before a client does.
_GRACE_SECONDS = 2.0
# A failure that comes this long after the one before it starts a new outage.
_NEW_OUTAGE_SECONDS = 10.0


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
