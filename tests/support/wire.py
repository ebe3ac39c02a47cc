"""A bare JSON-RPC client, which shares no code with the product's."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress
from itertools import count

from fleetd.protocol.places import socket_address
from tests.support.waiting import deadline


class RpcError(Exception):
    def __init__(self, error):
        super().__init__(error["code"], error["message"])
        self.code, self.message = error["code"], error["message"]
        self.data = error.get("data")


class Wire:
    """One connection. `events` holds the events and items that have been read so far, each item with its `cursor`."""

    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer
        self.events = []
        self._ids = count(1)

    def send(self, value):
        self.writer.write(json.dumps(value).encode() + b"\n")

    async def receive(self):
        async with deadline("a line from the daemon"):
            return await self._receive()

    async def _receive(self):
        line = await self.reader.readline()
        if not line:
            raise ConnectionResetError("the daemon hung up")
        value = json.loads(line)
        if isinstance(value, dict) and value.get("method") == "event":
            self.events.append(value["params"])
        elif isinstance(value, dict) and value.get("method") == "item":
            self.events.append(value["params"]["item"] | {"cursor": value["params"]["cursor"]})
        return value

    async def call(self, method, /, **params):
        id = next(self._ids)
        self.send({"jsonrpc": "2.0", "id": id, "method": method, "params": params})
        async with deadline(lambda: f"the answer to `{method}` with {params!r:.300}"):
            while (answer := await self._receive()).get("id", 0) not in (id, None):
                pass
        if "error" in answer:
            raise RpcError(answer["error"])
        return answer["result"]

    async def event(self, **wanted):
        """The first event with these fields, whether it has come already or is still to come."""
        seen = 0
        async with deadline(lambda: f"an event with {wanted}. The last ones were {self.events[-3:]}"):
            while True:
                for event in self.events[seen:]:
                    if wanted.items() <= event.items():
                        return event
                seen = len(self.events)
                await self._receive()


@asynccontextmanager
async def connect(path):
    with socket_address(str(path)) as address:
        reader, writer = await asyncio.open_unix_connection(address, limit=2**28)
    try:
        yield Wire(reader, writer)
    finally:
        writer.close()
        with suppress(OSError):
            await writer.wait_closed()
