"""Calls to the API through the SDK, for its authentication, headers and error types.

Bodies go out as bytes and events are decoded by `stream`, because the SDK's own path walks the whole history on each
request and builds a pydantic model for each event.
"""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any
from urllib.parse import quote

import aiohttp
import anthropic
import httpx2
import msgspec
from aiohttp.http import HttpProcessingError
from msgspec import Struct

from fleetd.model import failures
from fleetd.model.carrier import CONNECT_TIMEOUT, Carrier, chunks, hang_up
from fleetd.model.credentials import ANTHROPIC_PREFIX, Endpoint
from fleetd.model.failures import ApiError, Failure, Remedy
from fleetd.model.stream import Response

_DESCRIBE_TIMEOUT = 5.0
_LOGIN = re.compile(r"//[^/\s]*@")  # aiohttp quotes a proxy's address with its password
_LINGER = 0.5  # how long to wait for the end of a complete response, which lets its connection be used again
_LOOP_TURNS = 3  # enough for the event loop to report a connection that is closed already, also through TLS
_DOUBT = 0.25  # how long a server whose last connection failed gets to hang up before an upload is finished


class _Upload:
    """A request's body. No server can bill a request before its last byte, so that byte is sent by itself."""

    def __init__(self, body: bytes, response: Response, pause: float) -> None:
        self._body, self._response, self._pause = body, response, pause
        self.finished = False

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield self._body[:-1]
        await asyncio.sleep(self._pause)
        for _ in range(_LOOP_TURNS):
            await asyncio.sleep(0)
        self._response.billable = True
        yield self._body[-1:]
        self.finished = True


class _ErrorBody(Struct):
    error: ApiError


class Api:
    """One key at one address."""

    def __init__(self, carrier: Carrier, endpoint: Endpoint, stall_timeout: float) -> None:
        self._endpoint, key = endpoint, endpoint.key
        self._client = anthropic.AsyncAnthropic(
            api_key=key.secret if key else "",  # given None, the SDK would look for credentials of its own
            base_url=endpoint.base_url,
            max_retries=0,
            timeout=httpx2.Timeout(stall_timeout),
            open_telemetry=False,
            http_client=carrier,
        )
        # The SDK adds the headers in ANTHROPIC_CUSTOM_HEADERS, which can hold a key too.
        self._omitted: dict[str, Any] = {
            name: anthropic.omit
            for name, value in {**self._client.auth_headers, **self._client.default_headers}.items()
            if value == "Bearer " or (not endpoint.trusted and ANTHROPIC_PREFIX in str(value))
        }
        self._connection_failed = False
        self._messages: Any = self._client.base_url.join("v1/messages")  # a path would be parsed on each request
        self._stall_timeout = stall_timeout
        self._stalled = Failure(Remedy.RETRY, f"the response stalled for {stall_timeout:g} seconds")

    async def describe(self, model: str) -> bytes | None:
        """The Models API's answer, which is empty on a server that has none. None if it could not be asked."""
        try:
            async with asyncio.timeout(_DESCRIBE_TIMEOUT):
                path = f"/v1/models/{quote(model, safe='')}"
                answer = await self._client.get(path, cast_to=httpx2.Response, options={"headers": self._omitted})
                return answer.content
        except anthropic.NotFoundError:
            return b""
        except (anthropic.APIError, TimeoutError) as error:
            self._connection_failed = isinstance(error, anthropic.APIConnectionError)
            return None

    async def send(self, body: bytes, response: Response) -> None:
        upload = _Upload(body, response, _DOUBT if self._connection_failed else 0)
        headers = {**self._omitted, "Content-Length": str(len(body))}
        try:
            # The HTTP stack does not time an upload that the network has stopped taking.
            async with asyncio.timeout(CONNECT_TIMEOUT + self._stall_timeout):
                begun = await self._client.post(
                    self._messages, cast_to=httpx2.Response, content=upload, options={"headers": headers}, stream=True
                )
        except anthropic.APIStatusError as error:
            response.billable = self._connection_failed = False
            response.failure = self._refusal(error)
        except (anthropic.APIConnectionError, TimeoutError) as error:
            self._connection_failed = True
            if isinstance(error, TimeoutError) or isinstance(error.__cause__, aiohttp.SocketTimeoutError):
                response.failure = self._stalled
            elif upload.finished:
                response.failure = Failure(
                    Remedy.RETRY, f"the server took the request and hung up ({_cause_of(error)})"
                )
            else:
                response.billable, response.failure = False, _unreachable(_cause_of(error))
        else:
            response.billable, self._connection_failed = True, False
            async with begun.extensions["answer"] as answer:
                try:
                    await self._read(answer, response)
                finally:
                    hang_up(answer)

    def _refusal(self, error: anthropic.APIStatusError) -> Failure:
        if self._endpoint.key is None and error.status_code in (401, 403):
            return Failure(Remedy.ADD_KEY, f"the server wants a key ({error.status_code}). {self._endpoint.remedy}")
        return failures.from_status(error.status_code, _error_in(error), error.response.headers)

    async def _read(self, answer: aiohttp.ClientResponse, response: Response) -> None:
        if answer.headers.get("content-type", "").startswith("text/html"):
            response.failure = Failure(Remedy.RETRY, "a web page answered: check the network's login and the base URL")
            return
        failure = None
        try:
            async with aclosing(chunks(answer)) as stream:
                async for chunk in stream:
                    response.feed(chunk)
                    if response.failure or response.complete:
                        break
            if response.complete and not answer.content.is_eof():
                async with asyncio.timeout(_LINGER):
                    await answer.content.wait_eof()
        except TimeoutError:
            failure = self._stalled
        except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
            failure = Failure(Remedy.RETRY, f"the response was cut off ({_cause_of(error)})")
        if not response.complete:
            response.failure = response.failure or failure or Failure(Remedy.RETRY, "the response was cut off")


def _unreachable(cause: str) -> Failure:
    return Failure(Remedy.RETRY_TOGETHER, f"cannot reach the API ({cause})")


def _cause_of(error: BaseException) -> str:
    cause = error.__cause__ or error
    return _LOGIN.sub("//", str(cause)) or type(cause).__name__


def _error_in(error: anthropic.APIStatusError) -> ApiError:
    try:
        return msgspec.convert(error.body, _ErrorBody).error
    except msgspec.ValidationError:
        return ApiError(message=str(error.body or ""))
