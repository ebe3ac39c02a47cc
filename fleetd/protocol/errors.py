"""Error codes, and the exception that carries one across the socket."""

from enum import IntEnum, StrEnum


class Code(IntEnum):
    PARSE_ERROR = -32700
    INVALID_REQUEST = -32600
    NO_SUCH_METHOD = -32601
    INVALID_PARAMS = -32602
    INTERNAL = -32603
    NO_SUCH_AGENT = -32001
    LIMIT = -32002
    WRONG_STATE = -32003
    JOURNAL = -32004


class ErrorReason(StrEnum):
    """The refusals for which a client may want to give advice of its own."""

    UNKNOWN_AGENT = "unknown_agent"
    UNKNOWN_CARD = "unknown_card"
    BAD_PARAM = "bad_param"
    HOME_NOT_WRITABLE = "home_not_writable"
    CANNOT_START = "cannot_start"


class FleetError(Exception):
    """A refusal that names its cause. A client gets it as an error, and a model as a failed tool call.

    `data` is for programs. If it is not empty, it has a `reason`, the `problem` without any advice, and for a bad
    param its name as `param`.
    """

    def __init__(self, code: Code, message: str, data: dict[str, str] | None = None) -> None:
        super().__init__(code, message, data)
        self.code = code
        self.message = message
        self.data = data or {}

    def __str__(self) -> str:
        return self.message


def with_advice(code: Code, reason: ErrorReason, problem: str, advice: str) -> FleetError:
    """The advice names methods and params. A client can replace it with advice that names its own commands."""
    return FleetError(code, f"{problem}: {advice}", {"reason": reason, "problem": problem})


def invalid(message: str) -> FleetError:
    return FleetError(Code.INVALID_PARAMS, message)


def over_limit(message: str) -> FleetError:
    return FleetError(Code.LIMIT, message)


def wrong_state(message: str) -> FleetError:
    return FleetError(Code.WRONG_STATE, message)
