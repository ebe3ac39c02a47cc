"""The HTTP client under the SDK: its proxy, its certificates, and knowing when a request can first be billed."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import anthropic
import httpx2
from aiohttp.abc import AbstractStreamWriter
from aiohttp.http import StreamWriter

from fleetd.model.stream import Response
from fleetd.protocol.errors import wrong_state

# Many servers close an idle connection after 5 seconds, and a request that crossed with that would look billed.
_KEEP_ALIVE = 4.0
_LOOP_TURNS = 3  # enough for the event loop to report a connection that is closed already, also through TLS


class Envelope(NamedTuple):
    """All of a request but its body and that body's length."""

    url: httpx2.URL
    headers: list[tuple[bytes, bytes]]
    extensions: dict[str, Any]

    def around(self, upload: "Upload") -> httpx2.Request:
        headers = [*self.headers, (b"Content-Length", b"%d" % upload.size)]
        return httpx2.Request("POST", self.url, headers=headers, stream=upload, extensions=self.extensions)


class Upload(httpx2.AsyncByteStream, aiohttp.Payload):
    """A request's body. No server can bill a request before its last byte, so that byte is sent by itself.

    It is also an aiohttp payload, because a payload is handed the connection, which `release` needs.
    """

    def __init__(self, response: Response, pause: float) -> None:
        aiohttp.Payload.__init__(self, b"", content_type="application/json")
        self.body, self._pause = b"", pause
        self._response: Response | None = response
        self._connection: asyncio.Transport | None = None
        self.finished = False
        self.envelope: Envelope | None = None  # known once the SDK has built the request

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield self.body[:-1]
        await asyncio.sleep(self._pause)
        for _ in range(_LOOP_TURNS):
            await asyncio.sleep(0)
        if self._response is None:
            return
        self._response.billable = True
        yield self.body[-1:]
        self.finished = True

    async def write(self, writer: AbstractStreamWriter) -> None:
        self._connection = writer.transport if isinstance(writer, StreamWriter) else None
        async for part in self:
            await writer.write(part)

    @property
    def size(self) -> int:
        return len(self.body)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self.body.decode(encoding, errors)

    def release(self) -> None:
        """The request is over. A pooled connection may still refer to this, and must not keep the agent in memory."""
        self.body, self._response = b"", None
        if self._connection is not None and self._connection.is_closing():
            self._connection.abort()  # Over TLS, aiohttp's polite close would wait up to 30 seconds for the server.


UPLOAD: ContextVar[Upload | None] = ContextVar("upload", default=None)
"""How the current task's request is to be sent. The SDK has no argument for that."""


class _HttpClient(anthropic.DefaultAioHttpClient):
    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        """By now a cloud's client has rewritten and signed the body."""
        if upload := UPLOAD.get():
            headers = [header for header in request.headers.raw if header[0].lower() != b"content-length"]
            upload.body, upload.envelope = request.content, Envelope(request.url, headers, dict(request.extensions))
            request = upload.envelope.around(upload)
        return await super().send(request, **options)

    async def send_in(self, envelope: Envelope, upload: Upload) -> httpx2.Response:
        """Stream a response as the SDK would, with its errors, but without building the same headers again."""
        request = envelope.around(upload)
        try:
            answer = await super().send(request, stream=True)
        except Exception as error:
            raise anthropic.APIConnectionError(request=request) from error
        if answer.is_success:
            return answer
        said: object = None
        async with aclosing(answer):
            with suppress(Exception):  # A refusal stands even if its text is cut off, or is not JSON.
                await answer.aread()
                said = answer.text.strip()
                said = json.loads(answer.text)
        raise anthropic.APIStatusError(f"Error code: {answer.status_code}", response=answer, body=said)


def http_client(base_url: str) -> _HttpClient:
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
