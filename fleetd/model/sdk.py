"""Calls to the API through the SDK, for its authentication, headers and error types.

Bodies go out as bytes and events are decoded by `stream`, because the SDK's own path walks the whole history on each
request and builds a pydantic model for each event.
"""

import asyncio
import re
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
from fleetd.model.credentials import Key
from fleetd.model.failures import ApiError, Failure, Remedy
from fleetd.model.stream import Response

_DESCRIBE_TIMEOUT = 5.0
_LOGIN = re.compile(r"//[^/\s]*@")  # aiohttp quotes a proxy's address with its password
_LINGER = 0.5  # how long to wait for the end of a complete response, which lets its connection be used again


class _ErrorBody(Struct):
    error: ApiError


class Api:
    """One key at one address."""

    def __init__(self, carrier: Carrier, key: Key, base_url: str, stall_timeout: float) -> None:
        is_token = key.source == "ANTHROPIC_AUTH_TOKEN"
        self._client = anthropic.AsyncAnthropic(
            api_key=None if is_token else key.secret,
            auth_token=key.secret if is_token else None,
            base_url=base_url,
            max_retries=0,
            timeout=httpx2.Timeout(stall_timeout),
            open_telemetry=False,
            http_client=carrier,
        )
        self._messages: Any = self._client.base_url.join("v1/messages")  # a path would be parsed on each request
        self._stall_timeout = stall_timeout
        self._stalled = Failure(Remedy.RETRY, f"the response stalled for {stall_timeout:g} seconds")

    async def describe(self, model: str) -> bytes | None:
        """The Models API's answer, which is empty on a server that has none. None if it could not be asked."""
        try:
            async with asyncio.timeout(_DESCRIBE_TIMEOUT):
                return (await self._client.get(f"/v1/models/{quote(model, safe='')}", cast_to=httpx2.Response)).content
        except anthropic.NotFoundError:
            return b""
        except (anthropic.APIError, TimeoutError):
            return None

    async def send(self, body: bytes, response: Response) -> None:
        response.billable = True
        try:
            # The HTTP stack does not time an upload that the network has stopped taking.
            async with asyncio.timeout(CONNECT_TIMEOUT + self._stall_timeout):
                begun = await self._client.post(self._messages, cast_to=httpx2.Response, content=body, stream=True)
        except anthropic.APIStatusError as error:
            response.billable = False
            response.failure = failures.from_status(error.status_code, _error_in(error), error.response.headers)
        except (anthropic.APIConnectionError, TimeoutError) as error:
            went_quiet = isinstance(error, TimeoutError) or isinstance(error.__cause__, aiohttp.SocketTimeoutError)
            response.billable = went_quiet
            response.failure = self._stalled if went_quiet else _unreachable(_cause_of(error))
        else:
            async with begun.extensions["answer"] as answer:
                try:
                    await self._read(answer, response)
                finally:
                    hang_up(answer)

    async def _read(self, answer: aiohttp.ClientResponse, response: Response) -> None:
        if answer.headers.get("content-type", "").startswith("text/html"):
            response.billable = False
            response.failure = _unreachable("a web page answered: check the network's login and the base URL")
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
