"""Opening the connection for a route, and carrying bytes or HTTP messages over it."""

import asyncio
import functools
import os
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohappyeyeballs
import h11

from fleetd.workspace.network.routes import Route, Unreachable

MOST_HEADER_BYTES = 64 << 10
_CHUNK_BYTES = 64 << 10
_CONNECT_SECONDS = 30.0
_NEXT_ADDRESS_SECONDS = 0.25


class Connection:
    """Leaving its `async with` closes it: at once after an error or a cancel, and otherwise when all is sent."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def __aenter__(self) -> "Connection":
        return self

    async def __aexit__(self, error: object, *_: object) -> None:
        try:
            if error is None:
                self._writer.close()
                await self._writer.wait_closed()
        finally:
            self._writer.transport.abort()

    async def read(self) -> bytes:
        return await self._reader.read(_CHUNK_BYTES)

    async def write(self, data: bytes) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError("the connection was closed")
        self._writer.write(data)
        await self._writer.drain()

    async def copy_to(self, other: "Connection") -> None:
        while data := await self.read():
            await other.write(data)
        if other._writer.can_write_eof() and not other._writer.is_closing():
            other._writer.write_eof()
        else:
            other._writer.close()


class Http:
    """One side of an HTTP exchange."""

    def __init__(self, connection: Connection, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.connection = connection
        self.state = h11.Connection(role, max_incomplete_event_size=MOST_HEADER_BYTES)

    async def receive(self) -> object:
        while (event := self.state.next_event()) is h11.NEED_DATA:
            self.state.receive_data(await self.connection.read())
        return event

    async def send(self, *events: h11.Event) -> None:
        await self.connection.write(b"".join(self.state.send(event) or b"" for event in events))

    async def copy_body_to(self, other: "Http") -> None:
        while isinstance(event := await self.receive(), h11.Data):
            await other.send(event)
        await other.send(h11.EndOfMessage())


async def dial(addresses: list[str], port: int) -> socket.socket:
    """Connect to whichever of the addresses answers first."""
    infos: list[aiohappyeyeballs.AddrInfoType] = [
        (socket.AF_INET6, socket.SOCK_STREAM, 0, "", (address, port, 0, 0))
        if ":" in address
        else (socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, port))
        for address in addresses
    ]
    return await aiohappyeyeballs.start_connection(infos, happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS)


@functools.lru_cache(maxsize=8)
def certificates(extra_file: str | None) -> ssl.SSLContext:
    """The daemon's certificates, and those of a tree's SSL_CERT_FILE. This blocks."""
    context = ssl.create_default_context()
    if extra_file and os.path.isfile(extra_file):
        context.load_verify_locations(extra_file)
    return context


@asynccontextmanager
async def connected(route: Route) -> AsyncIterator[Connection]:
    """A connection to the destination, or to the upstream proxy if the route has one."""
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            if route.upstream is None:
                streams = await asyncio.open_connection(sock=await dial(route.addresses, route.host.port or 0))
            else:
                url = route.upstream.url
                context = await asyncio.to_thread(certificates, None) if url.scheme == "https" else None
                streams = await asyncio.open_connection(url.raw_host, url.port, ssl=context)
    except OSError as error:
        way = f" through the owner's proxy {route.upstream.url}" if route.upstream else ""
        raise Unreachable(f"cannot reach {route.host}{way}: {cause_of(error)}") from None
    async with Connection(*streams) as connection:
        yield connection


def cause_of(error: OSError) -> str:
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    is_system_error = error.errno and error.errno > 0 and not isinstance(error, ssl.SSLError)
    return os.strerror(error.errno or 0) if is_system_error else str(error)


async def open_tunnel(route: Route, connection: Connection) -> bytes:
    """Ask the route's upstream proxy for the destination. Returns what the destination has already sent."""
    assert route.upstream is not None
    proxy, target = Http(connection, h11.CLIENT), str(route.host)
    request = h11.Request(method="CONNECT", target=target, headers=[("Host", target), *route.upstream.headers.items()])
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            await proxy.send(request, h11.EndOfMessage())
            answer = await proxy.receive()
    except (OSError, h11.ProtocolError):
        answer = None
    if not isinstance(answer, h11.Response) or answer.status_code >= 300:
        said = f"answered {answer.status_code}" if isinstance(answer, h11.Response) else "gave no answer"
        raise Unreachable(f"cannot reach {route.host}: the owner's proxy {route.upstream.url} {said}")
    return proxy.state.trailing_data[0]
