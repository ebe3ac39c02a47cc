"""A provider that uses Anthropic's SDK for authentication, headers, HTTP and error types.

Bodies go out as bytes and `stream.py` decodes the events, because the SDK's typed methods walk the whole history on
each request and build a pydantic model for each event.
"""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import anthropic
import httpx2
import msgspec
from aiohttp.abc import AbstractStreamWriter
from aiohttp.http import HttpProcessingError, StreamWriter

from fleetd.model import failures
from fleetd.model.credentials import ANTHROPIC_PREFIX, Endpoint
from fleetd.model.failures import ApiError, Failure, Remedy
from fleetd.model.provider import ModelInfo
from fleetd.model.stream import Response, TokenUsage
from fleetd.protocol.errors import wrong_state

CONNECT_TIMEOUT = 10.0
_DESCRIBE_TIMEOUT = 5.0
_COUNT_TIMEOUT = 30.0
_COUNT_PATH = "/v1/messages/count_tokens"
# Many servers close an idle connection after 5 seconds, and a request that crossed with that would look billed.
_KEEP_ALIVE = 4.0
_END_TIMEOUT = 0.5  # how long to wait for the end of a complete response, which lets its connection be used again
_LOOP_TURNS = 3  # enough for the event loop to report a connection that is closed already, also through TLS
_PAUSE_AFTER_FAILURE = 0.25  # how long a server whose last connection failed gets to hang up before an upload ends
_PASSWORD = re.compile(r"//[^/\s]*@")  # an error can quote a proxy's address with its password
_CUT_OFF = "the response was cut off"
_WEB_PAGE = "a web page answered: check the network's login and the base URL"
_READ_ERRORS = (anthropic.APIConnectionError, httpx2.HTTPError, aiohttp.ClientError, HttpProcessingError, OSError)


class _Upload(httpx2.AsyncByteStream, aiohttp.Payload):
    """A request's body. No server can bill a request before its last byte, so that byte is sent by itself.

    It is also an aiohttp payload, because a payload is handed the connection, which `abort_if_closing` needs.
    """

    def __init__(self, body: bytes, response: Response, pause: float) -> None:
        aiohttp.Payload.__init__(self, body, content_type="application/json")
        self._body, self._response, self._pause = body, response, pause
        self._connection: asyncio.Transport | None = None
        self.finished = False

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield self._body[:-1]
        await asyncio.sleep(self._pause)
        for _ in range(_LOOP_TURNS):
            await asyncio.sleep(0)
        self._response.billable = True
        yield self._body[-1:]
        self.finished = True

    async def write(self, writer: AbstractStreamWriter) -> None:
        self._connection = writer.transport if isinstance(writer, StreamWriter) else None
        async for part in self:
            await writer.write(part)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self._body.decode(encoding, errors)

    def abort_if_closing(self) -> None:
        """aiohttp closes an unfinished request politely. Over TLS, that waits up to 30 seconds for the server."""
        if self._connection is not None and self._connection.is_closing():
            self._connection.abort()


class _HttpClient(anthropic.DefaultAioHttpClient):
    def build_request(self, *args: Any, **parts: Any) -> httpx2.Request:
        request = super().build_request(*args, **parts)
        if isinstance(upload := parts.get("content"), _Upload):
            request.stream = upload  # httpx has wrapped it, and aiohttp must get the payload itself
        return request


def _http_client(base_url: str) -> _HttpClient:
    """It follows no redirect, so that the key reaches no other address, and it does not limit connections."""
    try:
        certificates = httpx2.create_ssl_context()
    except OSError as error:
        raise wrong_state(f"cannot load the certificates that SSL_CERT_FILE names ({error})") from None
    limits = httpx2.Limits(max_connections=0, keepalive_expiry=_KEEP_ALIVE)
    proxy = _proxy_for(base_url)
    return _HttpClient(verify=certificates, proxy=proxy, trust_env=False, limits=limits, follow_redirects=False)


def _proxy_for(base_url: str) -> httpx2.URL | None:
    """Left to itself, httpx would accept a SOCKS proxy, which aiohttp cannot use."""
    url, proxies = urlsplit(base_url), getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(f"{url.hostname}:{url.port or (443 if url.scheme == 'https' else 80)}"):
        return None
    with suppress(httpx2.InvalidURL):
        if (address := httpx2.URL(proxy if "://" in proxy else f"http://{proxy}")).scheme in ("http", "https"):
            return address
    raise wrong_state(f"set {url.scheme}_proxy to an HTTP proxy, as in http://host:3128; SOCKS is not supported")


class SdkProvider:
    def __init__(self, endpoint: Endpoint, stall_timeout: float) -> None:
        self._endpoint, self._stall_timeout = endpoint, stall_timeout
        self._client = anthropic.AsyncAnthropic(
            api_key=endpoint.key.secret if endpoint.key else "",  # given None, the SDK would look for a key itself
            base_url=endpoint.base_url,
            max_retries=0,
            timeout=httpx2.Timeout(stall_timeout, connect=CONNECT_TIMEOUT),
            open_telemetry=False,
            http_client=_http_client(endpoint.base_url),
        )
        # Leave out the header of an empty key, and an Anthropic key that the SDK took from ANTHROPIC_CUSTOM_HEADERS.
        self._headers: dict[str, Any] = {
            name: anthropic.omit
            for name, value in {**self._client.auth_headers, **self._client.default_headers}.items()
            if value == "Bearer " or (not endpoint.trusted and ANTHROPIC_PREFIX in str(value))
        }
        self._messages_url: Any = self._client.base_url.join("v1/messages")  # a path would be parsed each time
        self._connection_failed = False

    async def describe(self, model: str) -> ModelInfo | None:
        path = f"/v1/models/{quote(model, safe='')}"
        try:
            async with asyncio.timeout(_DESCRIBE_TIMEOUT):
                answer = await self._client.get(path, cast_to=httpx2.Response, options={"headers": self._headers})
            return msgspec.json.decode(answer.content, type=ModelInfo)
        except (anthropic.NotFoundError, msgspec.DecodeError, UnicodeDecodeError):
            return ModelInfo()
        except (anthropic.APIError, TimeoutError) as error:
            self._connection_failed = isinstance(error, anthropic.APIConnectionError)
            return None

    async def count_tokens(self, body: bytes) -> int | None:
        options: Any = {"headers": self._headers}
        with suppress(anthropic.APIError, TimeoutError, msgspec.DecodeError, UnicodeDecodeError):
            async with asyncio.timeout(_COUNT_TIMEOUT):
                answer = await self._client.post(_COUNT_PATH, cast_to=httpx2.Response, content=body, options=options)
            return msgspec.json.decode(answer.content, type=TokenUsage).input_tokens or None
        return None

    async def send(self, body: bytes, response: Response) -> None:
        await self._post(body, response, streams=True)

    async def renew_cache(self, body: bytes, response: Response) -> None:
        await self._post(body, response, streams=False)

    async def _post(self, body: bytes, response: Response, *, streams: bool) -> None:
        upload = _Upload(body, response, _PAUSE_AFTER_FAILURE if self._connection_failed else 0)
        options: Any = {"headers": {**self._headers, "Content-Length": str(len(body))}}
        try:
            # aiohttp does not time an upload that the network has stopped taking.
            async with asyncio.timeout(CONNECT_TIMEOUT + self._stall_timeout):
                answer = await self._client.post(
                    self._messages_url, cast_to=httpx2.Response, content=upload, options=options, stream=True
                )
        except anthropic.APIStatusError as error:
            response.billable = self._connection_failed = False
            response.failure = self._refusal(error)
        except (anthropic.APIConnectionError, TimeoutError) as error:
            self._connection_failed = True
            if _is_stall(error) or upload.finished:
                response.failure = self._interruption("the server took the request and hung up", error)
            else:
                response.billable = False
                response.failure = Failure(Remedy.RETRY_TOGETHER, f"cannot reach the API ({_cause_of(error)})")
        else:
            response.billable, self._connection_failed = True, False
            await self._read(answer, response, streams=streams)
        finally:
            upload.abort_if_closing()

    async def _read(self, answer: httpx2.Response, response: Response, *, streams: bool) -> None:
        failure, chunks = Failure(Remedy.RETRY, _CUT_OFF), answer.aiter_bytes()
        try:
            if answer.headers.get("content-type", "").startswith("text/html"):
                response.failure = Failure(Remedy.RETRY, _WEB_PAGE)
                return
            if not streams:
                response.feed_whole(await answer.aread())
                return
            async for chunk in chunks:
                response.feed(chunk)
                if response.failure or response.complete:
                    break
            if response.complete:
                async with asyncio.timeout(_END_TIMEOUT):
                    async for _ in chunks:
                        pass
        except _READ_ERRORS as error:
            failure = self._interruption(_CUT_OFF, error)
        finally:
            await answer.aclose()
        if not response.complete:
            response.failure = response.failure or failure

    def _interruption(self, what: str, error: BaseException) -> Failure:
        stalled = f"the response stalled for {self._stall_timeout:g} seconds"
        return Failure(Remedy.RETRY, stalled if _is_stall(error) else f"{what} ({_cause_of(error)})")

    def _refusal(self, error: anthropic.APIStatusError) -> Failure:
        if self._endpoint.key is None and error.status_code in (401, 403):
            return Failure(Remedy.ADD_KEY, f"the server wants a key ({error.status_code}). {self._endpoint.remedy}")
        try:
            said = msgspec.convert(error.body.get("error") if isinstance(error.body, dict) else None, ApiError)
        except msgspec.ValidationError:
            said = ApiError(message=str(error.body or ""))
        return failures.from_status(error.status_code, said, error.response.headers)

    async def close(self) -> None:
        await self._client.close()


def _is_stall(error: BaseException) -> bool:
    return isinstance(error, TimeoutError) or isinstance(error.__cause__, httpx2.ReadTimeout)


def _cause_of(error: BaseException) -> str:
    cause = error.__cause__ or error
    return _PASSWORD.sub("//", str(cause)) or type(cause).__name__
