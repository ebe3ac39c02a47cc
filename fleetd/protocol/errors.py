"""Error codes, and the exception that carries one across the socket."""

from enum import IntEnum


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


class FleetError(Exception):
    """A refusal that names its cause. A client gets it as an error, and a model as a failed tool call."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


def invalid(message: str) -> FleetError:
    return FleetError(Code.INVALID_PARAMS, message)


def over_limit(message: str) -> FleetError:
    return FleetError(Code.LIMIT, message)


def wrong_state(message: str) -> FleetError:
    return FleetError(Code.WRONG_STATE, message)
