"""What the agent loop needs from a model's server."""

from typing import Any, Protocol

from msgspec import Struct

from fleetd.model.failures import Failure
from fleetd.model.stream import Response


class ModelInfo(Struct, frozen=True):
    """What the Models API says about a model."""

    max_input_tokens: int | None = None
    max_tokens: int | None = None
    capabilities: dict[str, Any] | None = None


class Provider(Protocol):
    """One server, with its own key and headers. It never retries, and reports a failure instead of raising it."""

    async def send(self, body: bytes, response: Response) -> None:
        """Send one Messages API request, and fill in `response` until it is complete or has a failure.

        When this returns or is cancelled, the request is closed and `response.billable` says if it may cost money.
        """

    async def renew_cache(self, body: bytes, response: Response) -> None:
        """Like `send`, for a request with `max_tokens: 0`, which does not stream."""

    async def count_tokens(self, body: bytes) -> int | None:
        """The input tokens of a request, by a free call. None if the server cannot or will not say."""

    async def describe(self, model: str) -> ModelInfo | None:
        """The answer is empty if the server has no Models API, and None if the server could not be asked."""

    async def try_key(self, model: str | None) -> Failure | None:
        """Make a free call. None if the server took it, and a failure to retry if that shows nothing about the key."""

    async def close(self) -> None: ...
