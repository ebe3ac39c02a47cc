"""HTTP to the API.

The SDK supplies authentication, headers, proxies and error types. Bodies go out as bytes and events are decoded here,
because the SDK's own path walks the whole history on each request and builds a pydantic model for each event.
"""

import asyncio
import importlib
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import msgspec
from msgspec import Struct

from fleetd.model import failures
from fleetd.model.credentials import Credentials, Key
from fleetd.model.failures import ApiError, Failure, Remedy
from fleetd.model.stream import Response

if TYPE_CHECKING:
    import anthropic
    import httpx2

DEFAULT_BASE_URL = "https://api.anthropic.com"
_CONNECT_TIMEOUT = 10.0
_DESCRIBE_TIMEOUT = 5.0


class ModelInfo(Struct, frozen=True):
    max_input_tokens: int | None = None
    max_tokens: int | None = None
    capabilities: dict[str, Any] | None = None

    @property
    def thinks_adaptively(self) -> bool:
        match self.capabilities:
            case {"thinking": {"types": {"adaptive": {"supported": True}}}}:
                return True
        return False


class _ErrorBody(Struct):
    error: ApiError


class Transport:
    def __init__(self, credentials: Credentials, base_url: str, stall_timeout: float) -> None:
        self.credentials = credentials
        self.base_url = base_url
        self.stall_timeout = stall_timeout
        self._loading: asyncio.Future[Any] | None = None
        self._http: httpx2.AsyncClient | None = None
        self._client: tuple[tuple[Key, str, float], anthropic.AsyncAnthropic] | None = None

    def load(self) -> asyncio.Future[Any]:
        """Importing the SDK takes seconds, so it happens in a thread while the socket already answers."""
        if self._loading is None:
            self._loading = asyncio.ensure_future(asyncio.to_thread(importlib.import_module, "anthropic"))
        return self._loading

    async def _connect(self) -> "anthropic.AsyncAnthropic":
        if not self.load().done():
            await asyncio.shield(self.load())
        key = self.credentials.require()
        wanted = (key, self.base_url, self.stall_timeout)
        if self._client is None or self._client[0] != wanted:
            import anthropic
            import httpx2

            # aiohttp reads 0 as no limit: trees do not compete, not even for connections.
            self._http = self._http or anthropic.DefaultAioHttpClient(limits=httpx2.Limits(max_connections=0))
            is_token = key.source == "ANTHROPIC_AUTH_TOKEN"
            client = anthropic.AsyncAnthropic(
                api_key=None if is_token else key.secret,
                auth_token=key.secret if is_token else None,
                base_url=self.base_url,
                max_retries=0,
                timeout=httpx2.Timeout(self.stall_timeout, connect=_CONNECT_TIMEOUT, pool=None),
                open_telemetry=False,
                http_client=self._http,
            )
            self._client = (wanted, client)
        return self._client[1]

    async def describe(self, model: str) -> ModelInfo:
        """What the Models API says. Other servers have none, so silence is no error."""
        client = await self._connect()
        import anthropic
        import httpx2

        with suppress(anthropic.APIError, msgspec.DecodeError, UnicodeDecodeError, TimeoutError):
            async with asyncio.timeout(_DESCRIBE_TIMEOUT):
                answer = await client.get(f"/v1/models/{quote(model, safe='')}", cast_to=httpx2.Response)
            return msgspec.json.decode(answer.content, type=ModelInfo)
        return ModelInfo()

    async def send(self, body: bytes, response: Response) -> None:
        """One attempt. Afterwards `response` is complete or has a failure, and the request is closed."""
        client = await self._connect()
        import anthropic
        import httpx2

        response.billable = True
        try:
            stream = await client.post("/v1/messages", cast_to=httpx2.Response, content=body, stream=True)
        except anthropic.APIStatusError as error:
            response.billable = False
            response.failure = failures.from_status(error.status_code, _error_in(error), error.response.headers)
            return
        except anthropic.APIConnectionError as error:
            response.billable = isinstance(error.__cause__, httpx2.ReadTimeout)
            response.failure = self._unreachable(error.__cause__ or error, stalled=response.billable)
            return
        try:
            async for chunk in stream.aiter_bytes():
                response.feed(chunk)
                if response.failure:
                    break
        except Exception as error:  # the SDK passes on whatever the HTTP stack raises in the middle of a body
            if not response.complete:
                response.failure = self._broken(error, stalled=isinstance(error, httpx2.TimeoutException))
        finally:
            await stream.aclose()
        if not response.complete and response.failure is None:
            response.failure = Failure(Remedy.RETRY, "the response was cut off")

    def _unreachable(self, error: BaseException, *, stalled: bool) -> Failure:
        if stalled:
            return self._broken(error, stalled=True)
        return Failure(Remedy.RETRY_TOGETHER, f"cannot reach the API ({error or type(error).__name__})")

    def _broken(self, error: BaseException, *, stalled: bool) -> Failure:
        how = f"stalled for {self.stall_timeout:g} seconds" if stalled else f"was cut off ({error})"
        return Failure(Remedy.RETRY, f"the response {how}")

    async def close(self) -> None:
        if self._http is not None:
            await self._http.aclose()


def _error_in(error: "anthropic.APIStatusError") -> ApiError:
    try:
        return msgspec.convert(error.body, _ErrorBody).error
    except msgspec.ValidationError:
        return ApiError(message=" ".join(str(error.body or "").split())[:200])
