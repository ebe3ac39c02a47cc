"""Exit statuses, and the last words that go with them."""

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
# The daemon's advice is for any client, so it names methods and params. A person needs commands and flags.
_AS_TYPED = {
    "`agents` lists them": "`fleetctl agents --all` lists them",
    "`approvals` lists them": "`fleetctl approvals` lists them",
    "ask for read access": "pass --read-only",
}


def status_of_agent(agent: Json) -> Exit:
    """What `wait` found."""
    if agent["state"] == "paused":
        return Exit.LIMIT
    if agent["state"] not in ("ended", "idle"):
        return Exit.TIMED_OUT
    return _OF_OUTCOME.get(agent.get("outcome") or agent.get("turn_outcome") or "done", Exit.FAILED)


def message_of(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    message = str(error)
    for advice, typed in _AS_TYPED.items():
        message = message.replace(advice, typed)
    return message


def status_of_error(error: Exception) -> Exit:
    if isinstance(error, Failure):
        return error.status
    if isinstance(error, FleetError):
        return _OF_CODE.get(error.code, Exit.FAILED)
    return Exit.NO_DAEMON if isinstance(error, NoDaemon | ConnectionLost) else Exit.FAILED
