"""A provider that uses Anthropic's SDK for authentication, headers, HTTP and error types.

Bodies go out as bytes and `stream.py` decodes the events, because the SDK's typed methods walk the whole history on
each request and build a pydantic model for each event.
"""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, cast
from urllib.parse import quote

import aiohttp
import anthropic
import httpx2
import msgspec
from aiohttp.http import HttpProcessingError
from msgspec import Struct
from msgspec.structs import replace

from fleetd.model import failures
from fleetd.model.endpoints import WORKSPACE_HEADER, Endpoint, ProviderKind
from fleetd.model.failures import Failure, Remedy
from fleetd.model.http_client import UPLOAD, Envelope, Upload, http_client
from fleetd.model.provider import ModelInfo
from fleetd.model.stream import Count, Response

CONNECT_TIMEOUT = 10.0
_DESCRIBE_TIMEOUT = 5.0
_COUNT_TIMEOUT = 30.0
_COUNT_PATH = "/v1/messages/count_tokens"
_MESSAGES_PATH = "/v1/messages"
_END_TIMEOUT = 0.5  # how long to wait for the end of a complete response, which lets its connection be used again
_PAUSE_AFTER_FAILURE = 0.25  # how long a server whose last connection failed gets to hang up before an upload ends
_PASSWORD = re.compile(r"//[^/\s]*@")  # an error can quote a proxy's address with its password
_CUT_OFF = "the response was cut off"
_WEB_PAGE = "a web page answered: check the network's login and the base URL"
_READ_ERRORS = (anthropic.APIConnectionError, httpx2.HTTPError, aiohttp.ClientError, HttpProcessingError, OSError)


class _Counted(Struct):
    input_tokens: Count = 0
    on_bedrock: Count = msgspec.field(name="inputTokens", default=0)


class _NoCredentials(Exception):
    """A cloud's library could not find or renew its credentials, so nothing was sent."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class SdkProvider:
    """Anthropic's API, or a server that is compatible with it. `clouds.py` has the subclasses."""

    has_models_api = True

    def __init__(self, endpoint: Endpoint, stall_timeout: float) -> None:
        self._endpoint, self._stall_timeout = endpoint, stall_timeout
        self._http = http_client(endpoint.base_url)
        self._client_options: dict[str, Any] = {
            "base_url": endpoint.base_url,
            "default_headers": dict(endpoint.headers),
            "max_retries": 0,
            # The limit for the pool covers connecting too, which a short stall timeout must not cut off.
            "timeout": httpx2.Timeout(stall_timeout, connect=CONNECT_TIMEOUT, pool=max(stall_timeout, CONNECT_TIMEOUT)),
            "open_telemetry": False,
            "http_client": self._http,
        }
        has_own = endpoint.key or any(name.lower() == "authorization" for name, _ in endpoint.headers)
        is_keyless = endpoint.kind is ProviderKind.ANTHROPIC and not has_own
        self._options = {"headers": {"Authorization": anthropic.omit} if is_keyless else {}}
        self._messages_url = httpx2.URL(endpoint.base_url.rstrip("/") + _MESSAGES_PATH)  # a path is parsed each time
        self._made: Any = None
        self._envelope: Envelope | None = None  # that of the first streamed request which succeeded
        self._connection_failed = False

    def _make_client(self) -> Any:
        key = self._endpoint.key.secret if self._endpoint.key else ""  # given None, the SDK would look for one itself
        return anthropic.AsyncAnthropic(api_key=key, **self._client_options)

    async def _client(self) -> Any:
        self._made = self._made or self._make_client()
        return self._made

    def _arguments(self, path: str, body: bytes) -> dict[str, Any]:
        return {"path": self._messages_url if path == _MESSAGES_PATH else path, "content": body}

    def _stream_errors(self) -> tuple[type[Exception], ...]:
        return _READ_ERRORS

    async def _request(self, path: str, body: bytes | None = None, *, stream: bool = False) -> httpx2.Response:
        try:
            client = await self._client()
            if body is None:
                answer = await client.get(path, cast_to=httpx2.Response, options=self._options)
            else:
                arguments = self._arguments(path, body)
                answer = await client.post(**arguments, cast_to=httpx2.Response, options=self._options, stream=stream)
        except anthropic.APIError:
            raise
        except Exception as error:  # the clouds' libraries have no error type in common
            if self._endpoint.kind is ProviderKind.ANTHROPIC:
                raise
            remedy = Remedy.RETRY_TOGETHER if _is_network_trouble(error) else Remedy.ADD_KEY
            cause = " ".join(_PASSWORD.sub("//", str(error)).split())[:300]
            reason = f"the provider {self._endpoint.name} has no credentials ({cause}). {self._endpoint.remedy}"
            raise _NoCredentials(Failure(remedy, reason)) from None
        return cast(httpx2.Response, answer)

    async def describe(self, model: str) -> ModelInfo | None:
        try:
            async with asyncio.timeout(_DESCRIBE_TIMEOUT):
                answer = await self._request(f"/v1/models/{quote(model, safe='')}")
            return msgspec.json.decode(answer.content, type=ModelInfo)
        except (anthropic.NotFoundError, msgspec.DecodeError, UnicodeDecodeError):
            return ModelInfo()
        except (anthropic.APIError, TimeoutError) as error:
            self._connection_failed = isinstance(error, anthropic.APIConnectionError)
            return None

    async def count_tokens(self, body: bytes) -> int | None:
        with suppress(anthropic.APIError, _NoCredentials, TimeoutError, msgspec.DecodeError, UnicodeDecodeError):
            async with asyncio.timeout(_COUNT_TIMEOUT):
                answer = await self._request(_COUNT_PATH, body)
            counted = msgspec.json.decode(answer.content, type=_Counted)
            return counted.input_tokens or counted.on_bedrock or None
        return None

    async def try_key(self, model: str | None) -> Failure | None:
        """Counting tokens is most like a real request. A server that cannot count may still list its models."""
        question = msgspec.json.encode({"model": model, "messages": [{"role": "user", "content": "Hello"}]})
        calls: list[tuple[str, bytes | None]] = [(_COUNT_PATH, question)] if model else []
        calls += [("/v1/models", None)] * self.has_models_api
        why = "no model is sent to it"
        for path, body in calls:
            try:
                answer = await self._request(path, body)
            except _NoCredentials as error:
                return error.failure
            except anthropic.APIConnectionError as error:
                return Failure(Remedy.RETRY, f"cannot reach it ({_cause_of(error)}). Check the network and base_url")
            except anthropic.APIStatusError as error:
                if (failure := self._refusal(error)).status in (401, 402, 403) or _lacks_workspace(error):
                    return failure
                why = failure.reason if path == _COUNT_PATH or not model else why
            else:
                return Failure(Remedy.RETRY, _WEB_PAGE) if _is_web_page(answer) else None
        return Failure(Remedy.RETRY, f"no free call worked: {why}")

    async def send(self, body: bytes, response: Response) -> None:
        await self._post(body, response, streams=True)

    async def renew_cache(self, body: bytes, response: Response) -> None:
        await self._post(body, response, streams=False)

    async def _post(self, body: bytes, response: Response, *, streams: bool) -> None:
        upload = Upload(response, _PAUSE_AFTER_FAILURE if self._connection_failed else 0)
        token = UPLOAD.set(upload)
        try:
            # aiohttp does not time an upload that the network has stopped taking.
            async with asyncio.timeout(CONNECT_TIMEOUT + self._stall_timeout):
                if streams and self._envelope is not None:
                    upload.body = body
                    answer = await self._http.send_in(self._envelope, upload)
                else:
                    answer = await self._request(_MESSAGES_PATH, body, stream=streams)
                    if streams and self._endpoint.kind is ProviderKind.ANTHROPIC:  # A cloud signs each request anew.
                        self._envelope = upload.envelope
        except _NoCredentials as error:
            response.failure = error.failure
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
            UPLOAD.reset(token)
            upload.release()

    async def _read(self, answer: httpx2.Response, response: Response, *, streams: bool) -> None:
        failure, chunks = Failure(Remedy.RETRY, _CUT_OFF), _chunks_of(answer)
        try:
            if _is_web_page(answer):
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
        except self._stream_errors() as error:
            failure = self._interruption(_CUT_OFF, error)
        finally:
            await answer.aclose()
        if not response.complete:
            response.failure = response.failure or failure

    def _interruption(self, what: str, error: BaseException) -> Failure:
        stalled = f"the response stalled for {self._stall_timeout:g} seconds"
        return Failure(Remedy.RETRY, stalled if _is_stall(error) else f"{what} ({_cause_of(error)})")

    def _refusal(self, error: anthropic.APIStatusError) -> Failure:
        endpoint, status, said = self._endpoint, error.status_code, failures.error_in(error.body)
        quoted = failures.quote(status, said)
        if _lacks_workspace(error):
            return Failure(Remedy.NONE, f"the key needs a workspace. {endpoint.workspace_remedy} ({quoted})")
        if endpoint.key is None and status in (401, 403):
            trouble = "wants a key" if endpoint.kind is ProviderKind.ANTHROPIC else "refused the credentials"
            quoted = str(status) if endpoint.kind is ProviderKind.ANTHROPIC else quoted
            return Failure(Remedy.ADD_KEY, f"the server {trouble} ({quoted}). {endpoint.remedy}", status=status)
        failure = failures.from_status(status, said, error.response.headers)
        return replace(failure, reason=failure.reason.replace("`fleetctl login`", endpoint.login))

    async def close(self) -> None:
        await self._http.aclose()


def _chunks_of(answer: httpx2.Response) -> AsyncIterator[bytes]:
    """Each layer of httpx costs CPU for every event, so a stream that needs no decoding is read as it is."""
    if isinstance(answer.stream, httpx2.AsyncByteStream) and "content-encoding" not in answer.headers:
        return aiter(answer.stream)
    return answer.aiter_bytes()


def _lacks_workspace(error: anthropic.APIStatusError) -> bool:
    return error.status_code in (400, 403, 404) and WORKSPACE_HEADER in str(error.body).lower()


def _is_web_page(answer: httpx2.Response) -> bool:
    return str(answer.headers.get("content-type", "")).startswith("text/html")


def _is_network_trouble(error: BaseException) -> bool:
    """The clouds' libraries are optional, so their errors are known by name."""
    names = {kind.__name__ for kind in type(error).__mro__}
    return not names.isdisjoint(("ConnectionError", "HTTPClientError", "TransportError", "ServiceRequestError"))


def _is_stall(error: BaseException) -> bool:
    return isinstance(error, TimeoutError | httpx2.ReadTimeout) or isinstance(error.__cause__, httpx2.ReadTimeout)


def _cause_of(error: BaseException) -> str:
    cause = error.__cause__ or error
    return _PASSWORD.sub("//", str(cause)) or type(cause).__name__
