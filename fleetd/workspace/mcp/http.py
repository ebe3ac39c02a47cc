"""Servers over HTTP. The `mcp` package speaks the protocol, and this decides where its requests may go."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
import httpx2
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from fleetd.fleet.hosts import Host, canonical_name
from fleetd.protocol import VERSION
from fleetd.protocol.params import McpServer
from fleetd.protocol.sizes import LINE_BYTES
from fleetd.workspace.mcp.traffic import TIME_TO_LEAVE, TOO_LONG, Traffic, repaired
from fleetd.workspace.network.connections import certificates
from fleetd.workspace.network.routes import AllowList, Refused, Route, Unreachable
from fleetd.workspace.network.upstream import Upstream, upstream_for

_CONNECT_SECONDS = 15.0
# Many servers close a connection that has been idle for five seconds, and a request that meets that is lost.
_LIMITS = httpx2.Limits(keepalive_expiry=2.0)
_NO_LOGIN = "answered HTTP 401. Give it a valid token in its headers: fleetd does not log in with OAuth"


@asynccontextmanager
async def transport(
    server: McpServer, env: Mapping[str, str], hosts: AllowList | None, traffic: Traffic
) -> AsyncIterator[Any]:
    """With `hosts`, every request passes that allow-list. `env` names the person's proxy and certificates."""
    client = httpx2.AsyncClient(
        transport=_Checked(server, env, hosts, traffic),
        headers={"User-Agent": f"fleetd/{VERSION}", "Accept-Encoding": "identity"},
        timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
        trust_env=False,
    )
    client.headers.update({name: value.strip() for name, value in server.headers.items()})
    if server.sse:
        opened = sse_client(server.url, httpx_client_factory=lambda *_, **__: client, max_sse_event_size=LINE_BYTES)
        async with opened as streams:
            yield streams
    else:
        async with (
            client,
            streamable_http_client(server.url, http_client=client, max_sse_event_size=LINE_BYTES) as both,
        ):
            yield both


class _Checked(httpx2.AsyncBaseTransport):
    def __init__(self, server: McpServer, env: Mapping[str, str], hosts: AllowList | None, traffic: Traffic) -> None:
        self._server, self._env, self._hosts, self._traffic = server, env, hosts, traffic
        self._pools: dict[str, httpx2.AsyncHTTPTransport] = {}

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if request.method == "DELETE":  # It only says that the session is over, and must not hold up a cancel.
            with anyio.move_on_after(TIME_TO_LEAVE), suppress(Refused, Unreachable, httpx2.TransportError):
                await (await self._send(request)).aclose()
            return httpx2.Response(204)
        is_needed = request.method == "POST" or self._server.sse  # Otherwise a GET only listens for notifications.
        try:
            response = await self._send(request)
        except (Refused, Unreachable, httpx2.TransportError) as error:
            advice = f": the owner can add --allow-host {error.entry}" if isinstance(error, Refused) else ""
            if is_needed:
                self._traffic.end(f"could not be reached ({str(error) or type(error).__name__}{advice})")
            raise httpx2.ConnectError("the server could not be reached") from None
        headers = [pair for pair in response.headers.raw if pair[0].lower() != b"content-encoding"]
        body = _Body(response, self._traffic, is_session=self._server.sse and request.method == "GET")
        checked = httpx2.Response(response.status_code, headers=headers, stream=body)
        if is_needed:
            await self._note_status(request, checked)
        return checked

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            for pool in self._pools.values():
                await pool.aclose()

    async def _note_status(self, request: httpx2.Request, response: httpx2.Response) -> None:
        status = self._traffic.status = response.status_code
        if status == 401:
            self._traffic.end(_NO_LOGIN)
        # The protocol says 404 for a session that a server has forgotten, and many servers say 400.
        elif "mcp-session-id" in request.headers and (
            status == 404 or (status == 400 and b"session" in (await response.aread()).lower())
        ):
            self._traffic.may_repeat = self._traffic.requests == 1
            self._traffic.end("has forgotten its session")

    async def _send(self, request: httpx2.Request) -> httpx2.Response:
        route = await self._route(request.url)
        pool = await self._pool(route.upstream)
        if route.upstream or not route.addresses:
            return await pool.handle_async_request(request)
        for address in route.addresses[:-1]:
            with suppress(httpx2.ConnectError, httpx2.ConnectTimeout):
                return await pool.handle_async_request(_sent_to(address, request))
        return await pool.handle_async_request(_sent_to(route.addresses[-1], request))

    async def _route(self, url: httpx2.URL) -> Route:
        secure = url.scheme == "https"
        try:
            host = Host(canonical_name(url.raw_host.decode()), url.port or (443 if secure else 80))
            if self._hosts is None:
                return Route(host, [], upstream_for(host, self._env, secure=secure))
        except ValueError as error:
            raise Unreachable(f"{url.host}: {error}") from None
        return await self._hosts.route(host, secure=secure)

    async def _pool(self, upstream: Upstream | None) -> httpx2.AsyncHTTPTransport:
        if (key := str(upstream.url) if upstream else "") not in self._pools:
            context = await asyncio.to_thread(certificates, self._env.get("SSL_CERT_FILE"))
            proxy = httpx2.Proxy(key, headers=upstream.headers) if upstream else None
            self._pools.setdefault(key, httpx2.AsyncHTTPTransport(verify=context, proxy=proxy, limits=_LIMITS))
        return self._pools[key]


def _sent_to(address: str, request: httpx2.Request) -> httpx2.Request:
    """The request for an address that was checked, so that its name is not looked up a second time."""
    url, extensions = request.url, {**request.extensions, "sni_hostname": request.url.raw_host.decode()}
    return httpx2.Request(
        request.method,
        url.copy_with(host=address),
        headers=request.headers,
        stream=request.stream,
        extensions=extensions,
    )


class _Body(httpx2.AsyncByteStream):
    """A response in whole lines, which are counted and repaired."""

    def __init__(self, response: httpx2.Response, traffic: Traffic, *, is_session: bool) -> None:
        self._response, self._traffic, self._is_session = response, traffic, is_session

    async def __aiter__(self) -> AsyncIterator[bytes]:
        pending = bytearray()
        async for data in self._response.aiter_bytes():
            self._traffic.count(data, lines=data.count(b"\ndata:") + data.startswith(b"data:"))
            if cut := max(data.rfind(b"\n"), data.rfind(b"\r")) + 1:
                yield repaired(bytes(pending) + data[:cut])
                pending.clear()
            pending += data[cut:]
            if len(pending) > LINE_BYTES:
                self._traffic.end(TOO_LONG)
                return
        yield repaired(bytes(pending))
        if self._is_session:
            self._traffic.end("closed the connection")

    async def aclose(self) -> None:
        await self._response.aclose()
