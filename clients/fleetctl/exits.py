"""Exit statuses."""

from enum import IntEnum

from fleetd.protocol.errors import Code, FleetError
from fleetd_client.errors import ConnectionLost, NoDaemon
from fleetd_client.wire import Json


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    USAGE = 2
    NO_DAEMON = 3
    LIMIT = 4
    CANCELLED = 5
    TIMED_OUT = 124
    INTERRUPTED = 130
    BROKEN_PIPE = 141


class Failure(Exception):
    """Ends the command with a message and a status."""

    def __init__(self, message: str, status: Exit = Exit.FAILED) -> None:
        super().__init__(message)
        self.status = status


_OF_OUTCOME = {"done": Exit.DONE, "cancelled": Exit.CANCELLED, "reaped": Exit.LIMIT, "step_limit": Exit.LIMIT}
_OF_CODE = {Code.INVALID_PARAMS: Exit.USAGE, Code.LIMIT: Exit.LIMIT}


def status_of_agent(agent: Json) -> Exit:
    """What `wait` found."""
    if agent["state"] == "paused":
        return Exit.LIMIT
    if agent["state"] not in ("ended", "idle"):
        return Exit.TIMED_OUT
    return _OF_OUTCOME.get(agent.get("outcome") or agent.get("turn_outcome") or "done", Exit.FAILED)


def status_of_error(error: Exception) -> Exit:
    if isinstance(error, Failure):
        return error.status
    if isinstance(error, FleetError):
        return _OF_CODE.get(error.code, Exit.FAILED)
    return Exit.NO_DAEMON if isinstance(error, NoDaemon | ConnectionLost) else Exit.FAILED
