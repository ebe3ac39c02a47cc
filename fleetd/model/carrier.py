"""The HTTP client under the SDK. It hands each request straight to aiohttp, and lets a stream be read from there."""

import asyncio
import socket
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache
from typing import Any
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx2
from yarl import URL

from fleetd.protocol.errors import wrong_state

CONNECT_TIMEOUT = 10.0
# Many servers close an idle connection after 5 seconds, and a request that crossed with that would look billed.
_KEEP_ALIVE = 4.0
_GULP = 0.05
_BRISK_READS = 4
_TRICKLE_BYTES = 8192


class Carrier(httpx2.AsyncClient):
    def __init__(self) -> None:
        super().__init__(transport=httpx2.AsyncBaseTransport())
        try:
            trusted = httpx2.create_ssl_context()
        except OSError as error:
            raise wrong_state(f"cannot load the certificates that SSL_CERT_FILE names ({error})") from None
        # A limit of 0 is none: trees do not compete, not even for connections.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE, ssl=trusted)
        self._session = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
        self._route = lru_cache(16)(_route)

    def build_request(self, method: str, url: httpx2.URL | str, **parts: Any) -> httpx2.Request:
        """The SDK has made the whole request, so there is nothing of this client's to merge into it."""
        extensions = {"body": parts.get("content"), "stall": parts["timeout"].read}
        return httpx2.Request(method, url, headers=parts["headers"], stream=_NO_BODY, extensions=extensions)

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        """The body of a successful POST is left for `chunks`. Any other is read here."""
        url, proxy = self._route(str(request.url))
        answer = await self._session.request(
            request.method,
            url,
            headers=request.headers.multi_items(),
            data=request.extensions["body"],
            proxy=proxy,
            allow_redirects=False,  # the key goes to the base URL, and nowhere else
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT, sock_read=request.extensions["stall"]),
        )
        if request.method == "POST" and answer.status == 200:
            return httpx2.Response(200, request=request, stream=_NO_BODY, extensions={"answer": answer})
        body = b""
        async with answer:
            with suppress(aiohttp.ClientError):  # the status of an error counts, even if its body is cut
                body = await answer.read()
        headers = [pair for pair in answer.raw_headers if pair[0].lower() != b"content-encoding"]
        return httpx2.Response(answer.status, headers=headers, content=body, request=request)

    async def aclose(self) -> None:
        await self._session.close()


_NO_BODY = httpx2.ByteStream(b"")


def _route(address: str) -> tuple[URL, URL | None]:
    """The address, and the proxy that the environment names for it."""
    url, proxies = URL(address, encoded=True), getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(f"{url.host}:{url.port}"):
        return url, None
    with suppress(ValueError):
        if (way := URL(proxy if "://" in proxy else f"http://{proxy}")).scheme in ("http", "https"):
            return url, way
    raise ValueError(f"set {url.scheme}_proxy to an HTTP proxy, as in http://host:3128; SOCKS is not supported")


async def chunks(answer: aiohttp.ClientResponse) -> AsyncGenerator[bytes, None]:
    """A stream that trickles is read in gulps, because waking up for each event costs far more than decoding it."""
    reads, chunk = 0, await answer.content.readany()
    while chunk:
        yield chunk
        reads += 1
        transport = _transport_of(answer) if reads >= _BRISK_READS and len(chunk) < _TRICKLE_BYTES else None
        with _gulp(transport) if transport else nullcontext():
            chunk = await answer.content.readany()


@contextmanager
def _gulp(transport: asyncio.Transport) -> Iterator[None]:
    """The kernel holds the bytes back. A paused TLS transport would lose them if the server hung up meanwhile."""
    link = transport.get_extra_info("socket")

    def wake_at(size: int) -> None:
        if not transport.is_closing():
            with suppress(OSError):
                link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)

    wake_at(_TRICKLE_BYTES)
    timer = asyncio.get_running_loop().call_later(_GULP, wake_at, 1)
    try:
        yield
    finally:
        timer.cancel()
        wake_at(1)


def hang_up(answer: aiohttp.ClientResponse) -> None:
    """Close an unfinished response now. Over TLS, aiohttp would keep the socket open until the server agreed."""
    if transport := _transport_of(answer):
        transport.abort()


def _transport_of(answer: aiohttp.ClientResponse) -> asyncio.Transport | None:
    return answer.connection.transport if answer.connection else None
