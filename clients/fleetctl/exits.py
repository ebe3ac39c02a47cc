"""How a command ends: its exit status, and the message for an error."""

from __future__ import annotations

from enum import IntEnum
from typing import TYPE_CHECKING

from fleetd.protocol.errors import Code, ErrorReason, FleetError
from fleetd_client.errors import ConnectionLost, NoDaemon

if TYPE_CHECKING:
    from fleetd.protocol.agents import Agent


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


class CommandError(Exception):
    """Ends the command with a message and a status."""

    def __init__(self, message: str, status: Exit = Exit.FAILED) -> None:
        super().__init__(message)
        self.status = status


class UsageError(CommandError):
    """The command's arguments or its input are wrong."""

    def __init__(self, message: str) -> None:
        super().__init__(message, Exit.USAGE)


_OF_OUTCOME = {"done": Exit.DONE, "cancelled": Exit.CANCELLED, "reaped": Exit.LIMIT, "step_limit": Exit.LIMIT}
_OF_CODE = {Code.INVALID_PARAMS: Exit.USAGE, Code.LIMIT: Exit.LIMIT}
# The daemon's own advice names methods and params, where a person needs commands and flags.
_ADVICE: dict[str, str] = {
    ErrorReason.UNKNOWN_AGENT: "`fleetctl agents --all` lists them",
    ErrorReason.UNKNOWN_CARD: "`fleetctl approvals` lists them",
    ErrorReason.HOME_NOT_WRITABLE: "choose a project folder, or pass --read-only",
}


def status_of_agent(agent: Agent) -> Exit:
    """The status for the agent that a `wait` returned."""
    if agent.state == "paused":
        return Exit.LIMIT
    if agent.state not in ("ended", "idle"):
        return Exit.TIMED_OUT
    return status_of_outcome(agent.outcome or agent.turn_outcome or "done")


def status_of_outcome(outcome: str) -> Exit:
    return _OF_OUTCOME.get(outcome, Exit.FAILED)


def status_of_error(error: Exception) -> Exit:
    if isinstance(error, CommandError):
        return error.status
    if isinstance(error, FleetError):
        return _OF_CODE.get(error.code, Exit.FAILED)
    return Exit.NO_DAEMON if isinstance(error, NoDaemon | ConnectionLost) else Exit.FAILED


def message_of(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, FleetError) and (advice := _ADVICE.get(error.data.get("reason", ""))):
        return f"{error.data['problem']}: {advice}"
    return str(error)
