"""What the host's side does with one connection from a sandbox: an HTTP proxy request, or a forwarded port."""

import asyncio
import re
from collections.abc import Callable, Coroutine
from http import HTTPStatus

import h11

from fleetd.fleet.hosts import Host, parse
from fleetd.workspace.network.connections import Connection, Http, connected, open_tunnel
from fleetd.workspace.network.routes import AllowList, Refused, Route, Unreachable

Report = Callable[[Refused | Unreachable], None]
_HEADER_SECONDS = 30.0
_ABSOLUTE_URL = re.compile(r"(?i)http://(?:[^/?#]*@)?([^/?#]+?(:[0-9]+)?)([/?][^#]*)?(?:#.*)?")
_FOR_ONE_HOP = {b"connection", b"keep-alive", b"proxy-authorization", b"proxy-connection", b"te", b"upgrade", b"host"}


async def serve_port(client: Connection, host: Host, allowed: AllowList, report: Report) -> None:
    try:
        async with connected(await allowed.route(host)) as server:
            await _both(client.copy_to(server), server.copy_to(client))
    except (Refused, Unreachable) as problem:
        report(problem)


async def serve_proxy(connection: Connection, allowed: AllowList, report: Report) -> None:
    """A connection carries one request, so that no later request can go by the check of the first."""
    client = Http(connection, h11.SERVER)
    try:
        async with asyncio.timeout(_HEADER_SECONDS):
            request = await client.receive()
        if not isinstance(request, h11.Request):
            return
        if request.method == b"CONNECT":
            await _tunnel(client, await allowed.route(_destination(request.target.decode())))
        elif url := _ABSOLUTE_URL.fullmatch(request.target.decode()):
            route = await allowed.route(_destination(url[1] if url[2] else f"{url[1]}:80"), secure=False)
            await _forward(client, request, route, "/" + (url[3] or "").removeprefix("/"))
        else:
            raise h11.RemoteProtocolError("this proxy takes CONNECT, or a request for a whole http:// address")
    except (Refused, Unreachable) as problem:
        report(problem)
        await _answer(client, 403 if isinstance(problem, Refused) else 502, str(problem))
    except h11.ProtocolError as error:
        await _answer(client, error.error_status_hint, str(error))


def _destination(text: str) -> Host:
    try:
        host = parse(text)
    except ValueError as error:
        raise h11.RemoteProtocolError(f"{text[:100]!r} {error}") from None
    if host.port is None or "*" in host.name:
        raise h11.RemoteProtocolError(f"{text[:100]!r} is not a host with a port")
    return host


async def _answer(client: Http, status: int, why: str) -> None:
    if client.state.our_state in (h11.IDLE, h11.SEND_RESPONSE):
        body = f"fleetd: {why}\n".encode()
        headers = [("Content-Type", "text/plain"), ("Content-Length", str(len(body))), ("Connection", "close")]
        await client.send(h11.Response(status_code=status, reason=HTTPStatus(status).phrase, headers=headers))
        await client.connection.write(body)  # h11 would refuse this after a HEAD, but the connection ends anyway.


async def _tunnel(client: Http, route: Route) -> None:
    if not isinstance(await client.receive(), h11.EndOfMessage):
        raise h11.RemoteProtocolError("CONNECT takes no body")
    async with connected(route) as server:
        early = await open_tunnel(route, server) if route.upstream else b""
        await client.send(h11.Response(status_code=200, reason="Connection established", headers=[]))
        await client.connection.write(early)
        await server.write(client.state.trailing_data[0])
        await _both(client.connection.copy_to(server), server.copy_to(client.connection))


async def _forward(client: Http, request: h11.Request, route: Route, path: str) -> None:
    """The `Host` header is written anew, so that it names the destination which was checked."""
    authority = str(route.host).removesuffix(":80")
    headers = [(b"Host", authority.encode()), *_passed_on(request)]
    if route.upstream:
        path = f"http://{authority}{path}"
        headers += ((name.encode(), value.encode()) for name, value in route.upstream.headers.items())
    async with connected(route) as connection:
        server = Http(connection, h11.CLIENT)
        await server.send(h11.Request(method=request.method, target=path, headers=headers))
        await _both(_send_body(client, server), _send_response(server, client, route), until=asyncio.FIRST_COMPLETED)


async def _send_body(client: Http, server: Http) -> None:
    """This returns when the client has hung up."""
    await client.copy_body_to(server)
    while await client.connection.read():
        pass


async def _send_response(server: Http, client: Http, route: Route) -> None:
    try:
        while isinstance(response := await server.receive(), h11.InformationalResponse):
            if client.state.they_are_waiting_for_100_continue:
                await client.send(h11.InformationalResponse(status_code=100, headers=[]))
        assert isinstance(response, h11.Response)
        headers = _passed_on(response)
        await client.send(h11.Response(status_code=response.status_code, reason=response.reason, headers=headers))
        await server.copy_body_to(client)
    except h11.RemoteProtocolError:
        raise Unreachable(f"{route.host} did not send a whole HTTP response") from None


def _passed_on(message: h11.Request | h11.Response) -> list[tuple[bytes, bytes]]:
    """A chunked message loses any stated length, so that the next server cannot find another end for it."""
    is_chunked = any(name == b"transfer-encoding" for name, _ in message.headers)
    dropped = _FOR_ONE_HOP | {b"content-length"} if is_chunked else _FOR_ONE_HOP
    kept = [(name, value) for name, value in message.headers.raw_items() if name.lower() not in dropped]
    return [*kept, (b"Connection", b"close")]


async def _both(*work: Coroutine[None, None, None], until: str = asyncio.FIRST_EXCEPTION) -> None:
    tasks = list(map(asyncio.create_task, work))
    try:
        done, _ = await asyncio.wait(tasks, return_when=until)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
