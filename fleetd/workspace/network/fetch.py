"""Getting one web page, with each redirect checked against the allow-list."""

import asyncio
import errno
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from msgspec import Struct
from yarl import URL

from fleetd.fleet.hosts import LOCALHOST, Host, canonical_name
from fleetd.protocol import VERSION
from fleetd.protocol.errors import invalid, over_limit, wrong_state
from fleetd.workspace.network.connections import cause_of, certificates
from fleetd.workspace.network.routes import AllowList, Refused, Route, Unreachable
from fleetd.workspace.process.server_client import CommandServer

MOST_BYTES = 5 << 20
MOST_REDIRECTS = 10
SECONDS = 30.0
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"User-Agent": f"fleetd/{VERSION}", "Accept": "text/markdown, text/html;q=0.9, */*;q=0.8"}
_NOTHING_LISTENS = (errno.ECONNREFUSED, errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL, errno.ENETUNREACH)
_USE_BASH = "Download it with bash and curl instead."


class Page(Struct, frozen=True):
    url: URL
    status: int
    media_type: str
    charset: str | None
    body: bytes
    location: str | None = None


class _Checked(AbstractResolver):
    """Gives the addresses that were checked, so that the name is not looked up a second time."""

    def __init__(self, route: Route) -> None:
        self._addresses = route.addresses

    async def resolve(self, host: str, port: int = 0, family: int = 0) -> list[ResolveResult]:
        families = {address: socket.AF_INET6 if ":" in address else socket.AF_INET for address in self._addresses}
        return [
            ResolveResult(hostname=host, host=address, port=port, family=family, proto=0, flags=socket.AI_NUMERICHOST)
            for address, family in families.items()
        ]

    async def close(self) -> None:
        pass


class Fetcher:
    """`ask` is given an address that was refused, and returns once its entry has been added to the list.

    `own` leads into the agent's sandbox, where it may have a server of its own.
    """

    def __init__(
        self, allowed: AllowList, ask: Callable[[str, Refused], Awaitable[None]], own: CommandServer | None
    ) -> None:
        self._allowed, self._ask, self._own = allowed, ask, own
        self._seconds_left = SECONDS

    async def fetch(self, text: str) -> Page:
        url = _address(text, None)
        for _ in range(MOST_REDIRECTS + 1):
            try:
                page = await self._through_gate(url)
            except TimeoutError:
                raise over_limit(f"{url} did not arrive within {SECONDS:g} seconds. {_USE_BASH}") from None
            except Unreachable as problem:
                raise wrong_state(str(problem)) from None
            except (aiohttp.ClientError, OSError) as error:
                cause = cause_of(error.os_error) if isinstance(error, aiohttp.ClientConnectorError) else str(error)
                raise wrong_state(f"cannot fetch {url}: {cause[:300]}") from None
            if page.location is None:
                return page
            url = _address(page.location, url)
        raise over_limit(f"{text} redirects more than {MOST_REDIRECTS} times. The last redirect was to {url}")

    async def _through_gate(self, url: URL) -> Page:
        host, asked = Host(canonical_name(url.raw_host or ""), url.port), 0
        while True:
            try:
                route = await self._allowed.route(host, secure=url.scheme == "https")
                return await self._get(url, route)
            except Refused as refusal:
                if host.name == LOCALHOST and (page := await self._from_own_server(url, host)):
                    return page
                if (asked := asked + 1) > 2:  # One yes is for the name, and one for a private address behind it.
                    raise wrong_state(f"Not fetched: {refusal}") from None
                await self._ask(str(url), refusal)
            except aiohttp.ClientProxyConnectionError as error:
                raise Unreachable(f"cannot reach the owner's proxy: {cause_of(error.os_error)}") from None
            except aiohttp.ClientHttpProxyError as error:
                raise Unreachable(f"cannot reach {host}: the owner's proxy answered {error.status}") from None

    async def _from_own_server(self, url: URL, host: Host) -> Page | None:
        if self._own is None:
            return None
        for address in ("127.0.0.1", "::1") if LOCALHOST in (url.host or "") else (url.host or "",):
            try:
                with await self._own.open_socket(address) as inside:
                    return await self._get(url, Route(host, [address]), inside)
            except OSError as error:
                if error.errno not in _NOTHING_LISTENS:
                    raise
        return None

    async def _get(self, url: URL, route: Route, inside: socket.socket | None = None) -> Page:
        """The request goes over the socket `inside`, if there is one."""
        context = await asyncio.to_thread(certificates, self._allowed.env.get("SSL_CERT_FILE"))
        connector = aiohttp.TCPConnector(
            resolver=None if route.upstream else _Checked(route),
            ssl=context,
            socket_factory=(lambda _: inside.dup()) if inside else None,
        )
        clock = asyncio.get_running_loop().time
        deadline = clock() + self._seconds_left
        try:
            async with asyncio.timeout_at(deadline), aiohttp.ClientSession(connector=connector) as session:
                return await _read(session, url, route)
        finally:
            self._seconds_left = deadline - clock()


def _address(text: str, base: URL | None) -> URL:
    with suppress(ValueError):
        url = base.join(URL(text)) if base else URL(text.strip())
        if url.scheme in ("http", "https") and canonical_name(url.raw_host or "") and url.port:
            if url.raw_user or url.raw_password:
                raise invalid("url: an address with a user or a password is not fetched. Use bash and curl.")
            return url.with_fragment(None)
    subject = f"{base} redirects to {text[:200]!r}, which" if base else f"url: {text[:200]!r}"
    raise invalid(f"{subject} is not an address such as https://example.com/page")


async def _read(session: aiohttp.ClientSession, url: URL, route: Route) -> Page:
    proxy, login = (route.upstream.url, route.upstream.headers) if route.upstream else (None, {})
    # Over TLS the request's own headers go to the destination, which must not see the proxy's password.
    headers = _HEADERS | (login if url.scheme == "http" else {})
    request = session.get(url, headers=headers, allow_redirects=False, proxy=proxy, proxy_headers=login or None)
    async with request as response:
        location = response.headers.get("Location") if response.status in _REDIRECTS else None
        body = bytearray()
        while location is None and (data := await response.content.readany()):
            body += data
            if max(len(body), response.content_length or 0) > MOST_BYTES:
                raise over_limit(f"{url} is larger than {MOST_BYTES >> 20} MiB. {_USE_BASH}")
        return Page(url, response.status, response.content_type, response.charset, bytes(body), location)
