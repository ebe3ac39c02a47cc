"""Why an attempt gave no response, and whether to try again."""

import random
import re
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from time import time

from msgspec import Struct

_LONGEST_BACKOFF = 30.0
_LONGEST_RETRY_AFTER = 3600.0
_STATUS_OF_TYPE = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "overloaded_error": 529,
    "validationException": 400,  # this and the next two are Bedrock's
    "throttlingException": 429,
    "serviceUnavailableException": 529,
}
_TOO_LONG = (
    "prompt is too long",
    "input is too long",
    "maximum context length",
    "contextwindowexceeded",
    "context_length_exceeded",
    "json_values_limit_exceeded",
)
_MAYBE_TOO_LONG = ("context window", "context size", "context limit")  # these count only in an invalid request
_INVALID = (400, 422)
# LiteLLM passes an overload on as a 500, and answers an unknown key with a 400 if it has no database of keys.
_DISGUISED = {(500, "overloaded_error"): 529, (400, "no connected db"): 401}
_GATEWAY_TIMEOUTS = (504, 524)
_NO_MONEY = ("spend_limit_reached", "credit balance")


class Remedy(Enum):
    RETRY = auto()
    RETRY_TOGETHER = auto()  # the trouble is the account's or the network's, so every agent of the model waits
    RETRY_A_FEW_TIMES = auto()  # a gateway gave up waiting, and the model behind it may have gone on
    ADD_KEY = auto()  # the server wants a key and got none: an agent that has begun its work waits for one
    SEND_AGAIN = auto()  # the server refused an optional feature, which the next request leaves out
    SHORTEN = auto()  # the conversation must be compacted
    NONE = auto()


class Blame(Enum):
    """The part of a conversation that the server objects to. It would refuse every later request that holds it."""

    TOO_MANY_IMAGES = re.compile(
        r"too (?:much media|many images)|many-image|images? per (?:request|prompt)|most \d+ image"
    )
    IMAGE = re.compile(r"\bimages?(?:\b|_)")
    THINKING = re.compile(r"signature|thinking`? blocks?")
    MESSAGE = re.compile(r"messages[.\[]\d")


class Failure(Struct, frozen=True):
    remedy: Remedy
    reason: str
    retry_after: float = 0.0
    blame: Blame | None = None
    status: int | None = None  # given where the key or the account is at fault
    invalid: str | None = None  # what the server said, if it found the request invalid


class ApiError(Struct):
    type: str | None = None
    message: str | None = None
    details: object = None
    code: object = None


def error_in(body: object) -> ApiError:
    """Gateways and clouds each put the message in a place of their own."""
    match body:
        case [inner] | {"error": dict() | str() as inner} | {"detail": dict() | str() as inner}:
            return error_in(inner)
        case {"message": str(message), **rest} | {"Message": str(message), **rest}:
            kind = rest.get("type")
            return ApiError(kind if isinstance(kind, str) else None, message, rest.get("details"), rest.get("code"))
        case {"type": str(kind), **rest}:
            return ApiError(kind, None, rest.get("details"))
    return ApiError(message=str(body or ""))


def quote(status: int, error: ApiError) -> str:
    return f"{status}: {' '.join(error.message.split())}" if error.message else str(status)


def from_event(error: ApiError) -> Failure:
    """A gateway gives the status of the server behind it as the `code`."""
    code = int(str(error.code)) if re.fullmatch(r"[45]\d\d", str(error.code)) else 500
    return from_status(_STATUS_OF_TYPE.get(error.type or "", code), error, {})


def from_status(status: int, error: ApiError, headers: Mapping[str, str]) -> Failure:
    """The reason quotes the server in full, because a key in it must be masked before the text is shortened."""
    said = quote(status, error)
    signs = f"{error.type} {error.code} {error.details} {error.message}".lower()
    status = next((meant for (given, sign), meant in _DISGUISED.items() if status == given and sign in signs), status)
    if status == 401:
        reason = f"the API refused the key ({said}). Store a good one with `fleetctl login`"
        return Failure(Remedy.NONE, reason, status=401)
    if status == 402 or any(sign in signs for sign in _NO_MONEY):
        reason = f"the account cannot spend more ({said}). See its billing in the Claude Console"
        return Failure(Remedy.NONE, reason, status=402)
    if status == 403:
        reason = f"the API key is not allowed to do this ({said}). Check its permissions, or run `fleetctl login`"
        return Failure(Remedy.NONE, reason, status=403)
    if status == 404:
        return Failure(Remedy.NONE, f"the API has no such model or address ({said}). Check the model and the base URL")
    if status == 413 or any(sign in signs for sign in _TOO_LONG + _MAYBE_TOO_LONG * (status in _INVALID)):
        return Failure(Remedy.SHORTEN, f"the conversation is too long for the model ({said})")
    # llama.cpp answers 500 to an image that its model cannot take.
    blame = next((blame for blame in Blame if status in (400, 422, 500) and blame.value.search(signs)), None)
    verdict = headers.get("x-should-retry")
    if verdict == "false" or (verdict != "true" and status < 500 and status not in (408, 409, 429)):
        invalid = said if status in _INVALID else None
        return Failure(Remedy.NONE, f"the API refused the request ({said})", blame=blame, invalid=invalid)
    if status in (429, 529):
        trouble = "limiting the rate" if status == 429 else "overloaded"
        return Failure(Remedy.RETRY_TOGETHER, f"the API is {trouble} ({said})", _retry_after(headers))
    remedy = Remedy.RETRY_A_FEW_TIMES if status in _GATEWAY_TIMEOUTS else Remedy.RETRY
    return Failure(remedy, f"the API failed ({said})", _retry_after(headers), blame)


def _retry_after(headers: Mapping[str, str]) -> float:
    seconds = 0.0
    with suppress(KeyError, ValueError, OverflowError):
        seconds = parsedate_to_datetime(headers["retry-after"]).timestamp() - time()
    with suppress(KeyError, ValueError):
        seconds = float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        seconds = max(seconds, float(headers["retry-after-ms"]) / 1000)
    return min(seconds, _LONGEST_RETRY_AFTER) if seconds > 0 else 0.0


def backoff(failure: Failure, failures_so_far: int) -> float:
    """Seconds before the next attempt. It doubles each time, varies a little, and is at least `retry-after`."""
    doubled = min(0.5 * 2.0 ** min(failures_so_far, 10), _LONGEST_BACKOFF)
    return max(failure.retry_after, doubled * random.uniform(0.75, 1.0))
