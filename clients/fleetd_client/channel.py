"""Connections on asyncio."""

import asyncio
import itertools
import socket
from typing import Self

from fleetd_client import wire
from fleetd_client.errors import ConnectionLost
from fleetd_client.wire import Json


class AsyncConnection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def over(cls, connected: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=connected))

    def send(self, lines: bytes) -> None:
        """If the connection is lost, `receive` says so. On uvloop, writing to it would raise RuntimeError."""
        if not self._writer.is_closing():
            self._writer.write(lines)

    async def receive(self) -> Json:
        """Read a line of any length. The buffer is small, so that the daemon notices a client that reads slowly."""
        parts = []
        try:
            while True:
                try:
                    parts.append(await self._reader.readuntil())
                    break
                except asyncio.LimitOverrunError as overrun:
                    parts.append(await self._reader.readexactly(overrun.consumed))
        except (ConnectionError, asyncio.IncompleteReadError) as error:
            raise ConnectionLost("the daemon hung up") from error
        return wire.parse(b"".join(parts))

    def close(self) -> None:
        self._writer.transport.abort()


class Channel:
    """Runs any number of calls at once on one connection, and matches each answer to its call by id."""

    def __init__(self, connection: AsyncConnection) -> None:
        self._connection = connection
        self._ids = itertools.count(1)
        self._pending: dict[int, asyncio.Future[Json]] = {}
        self._reader = asyncio.create_task(self._read())

    @property
    def open(self) -> bool:
        return not self._reader.done()

    async def call(self, method: str, params: Json) -> Json:
        id = next(self._ids)
        self._connection.send(wire.request(id, method, params))
        self._pending[id] = asyncio.get_running_loop().create_future()
        try:
            return await self._pending[id]
        finally:
            del self._pending[id]

    async def _read(self) -> None:
        try:
            while True:
                message = await self._connection.receive()
                if "method" in message:
                    continue
                # The daemon answers with no id when it refuses a whole line, which is most likely the last one sent.
                id = message.get("id") or next(reversed(self._pending), 0)
                if (answer := self._pending.get(id)) and not answer.done():
                    answer.set_result(message)
        except ConnectionError as error:
            for answer in self._pending.values():
                if not answer.done():
                    answer.set_exception(error)
        finally:
            self._connection.close()

    async def close(self) -> None:
        """Close the connection, and cancel the calls that have no answer yet."""
        for answer in self._pending.values():
            answer.cancel()
        self._connection.close()
        self._reader.cancel()
        await asyncio.wait([self._reader])
