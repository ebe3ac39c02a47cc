"""HTTP to the API.

The SDK supplies authentication, headers, proxies and error types. Bodies go out as bytes and events are decoded here,
because the SDK's own path walks the whole history on each request and builds a pydantic model for each event.
"""

import asyncio
import importlib
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import msgspec
from msgspec import Struct

from fleetd.model import failures
from fleetd.model.credentials import Credentials, Key
from fleetd.model.failures import ApiError, Failure, Remedy
from fleetd.model.stream import Response
from fleetd.protocol.errors import FleetError

if TYPE_CHECKING:
    import anthropic
    import httpx2

DEFAULT_BASE_URL = "https://api.anthropic.com"
_CONNECT_TIMEOUT = 10.0
_DESCRIBE_TIMEOUT = 5.0
_LINGER = 0.5  # how long to wait for the end of a complete response, which lets its connection be used again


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

    async def describe(self, model: str) -> ModelInfo | None:
        """What the Models API says, which is nothing on a server that has none. None if it could not be asked."""
        try:
            client = await self._connect()
        except FleetError:
            return None
        import anthropic
        import httpx2

        try:
            async with asyncio.timeout(_DESCRIBE_TIMEOUT):
                answer = await client.get(f"/v1/models/{quote(model, safe='')}", cast_to=httpx2.Response)
            return msgspec.json.decode(answer.content, type=ModelInfo)
        except (anthropic.NotFoundError, msgspec.DecodeError, UnicodeDecodeError):
            return ModelInfo()
        except (anthropic.APIError, httpx2.HTTPError, TimeoutError):
            return None

    async def send(self, body: bytes, response: Response) -> None:
        """One attempt. Afterwards `response` is complete or has a failure, and the request is closed."""
        try:
            client = await self._connect()
        except FleetError as error:  # a daemon that comes back without its key must not fail the agents it had
            response.failure = Failure(Remedy.RETRY_TOGETHER, error.message)
            return
        import anthropic
        import httpx2

        response.billable = True
        try:
            # The HTTP stack does not time an upload that the network has stopped taking.
            async with asyncio.timeout(_CONNECT_TIMEOUT + self.stall_timeout):
                stream = await client.post("/v1/messages", cast_to=httpx2.Response, content=body, stream=True)
        except anthropic.APIStatusError as error:
            response.billable = False
            response.failure = failures.from_status(error.status_code, _error_in(error), error.response.headers)
        except (anthropic.APIConnectionError, TimeoutError) as error:
            response.billable = isinstance(error, TimeoutError) or isinstance(error.__cause__, httpx2.ReadTimeout)
            response.failure = self._stalled() if response.billable else _unreachable(_cause_of(error))
        else:
            try:
                await self._read(stream, response)
            finally:
                await stream.aclose()

    async def _read(self, stream: "httpx2.Response", response: Response) -> None:
        import anthropic

        if stream.headers.get("content-type", "").startswith("text/html"):
            response.billable = False
            response.failure = _unreachable("a web page answered: check the network's login and the base URL")
            return
        failure = Failure(Remedy.RETRY, "the response was cut off")
        try:
            async with asyncio.timeout(None) as deadline:
                async for chunk in stream.aiter_bytes():
                    response.feed(chunk)
                    if response.failure:
                        return
                    if response.complete and deadline.when() is None:
                        deadline.reschedule(asyncio.get_running_loop().time() + _LINGER)
        except anthropic.APITimeoutError:
            failure = self._stalled()
        except Exception as error:  # the SDK passes on whatever it does not take for a lost connection
            failure = Failure(Remedy.RETRY, f"the response was cut off ({_cause_of(error)})")
        if not response.complete:
            response.failure = failure

    def _stalled(self) -> Failure:
        return Failure(Remedy.RETRY, f"the response stalled for {self.stall_timeout:g} seconds")

    async def close(self) -> None:
        if self._http is not None:
            await self._http.aclose()


def _unreachable(cause: str) -> Failure:
    return Failure(Remedy.RETRY_TOGETHER, f"cannot reach the API ({cause})")


def _cause_of(error: BaseException) -> str:
    cause = error.__cause__ or error
    return str(cause) or type(cause).__name__


def _error_in(error: "anthropic.APIStatusError") -> ApiError:
    try:
        return msgspec.convert(error.body, _ErrorBody).error
    except msgspec.ValidationError:
        return ApiError(message=str(error.body or ""))
