"""The client for asyncio."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Self, TypeVar

import msgspec

from fleetd.protocol.agents import Agent
from fleetd.protocol.errors import FleetError
from fleetd_client import versions, wire
from fleetd_client.attempts import DELAY, Attempts
from fleetd_client.channel import Channel, Stream
from fleetd_client.endpoint import PATIENCE, Endpoint
from fleetd_client.errors import ConnectionLost, NotListening
from fleetd_client.feed import Event, Feed
from fleetd_client.methods import Methods, plain
from fleetd_client.wire import Json
from fleetd_client.workplace import OPENS_A_TREE, with_workplace

R = TypeVar("R")


class AsyncClient(Methods):
    """`Client` with coroutines. Its calls share one connection, so close it, or use `async with`.

    `on_link` is called with False when the daemon goes away, and with True when it is back.
    """

    def __init__(
        self,
        socket: str | os.PathLike[str] | None = None,
        *,
        start: bool = True,
        patience: float = PATIENCE,
        on_link: Callable[[bool], None] = lambda up: None,
    ) -> None:
        self._endpoint = Endpoint(socket, start=start, patience=patience)
        self._on_link = on_link
        self._down = False
        self._owner: bool | None = None
        self._channel: Channel | None = None
        self._connecting = asyncio.Lock()

    async def call(self, method: str, result: type[R], params: Mapping[str, object]) -> R:
        """Any method by its name on the socket."""
        sent = plain(params)
        if method in OPENS_A_TREE:
            sent = with_workplace(sent, owner=await self.is_owner())
        try:
            return msgspec.convert(await self._call(method, sent), result)
        except FleetError as error:
            if error.code not in versions.MAYBE_OUTDATED or method == "status":
                raise
            raise versions.explained(error, (await self.status()).version) from None

    async def is_owner(self) -> bool:
        if self._owner is None:
            self._owner = (await self.status()).caller is None
        return self._owner

    async def all_agents(self, id: str | None = None, *, ended: bool = False, trunks: bool = False) -> list[Agent]:
        pages = [await self.agents(id, ended=ended, trunks=trunks)]
        while pages[-1].cursor is not None:
            pages.append(await self.agents(id, ended=ended, trunks=trunks, cursor=pages[-1].cursor))
        return [agent for page in pages for agent in page.agents]

    def watch(self, id: str | None = None, *, after: int | None = None, text: bool = True) -> "AsyncEvents":
        """Events from now on, or from after a `seq`, without end."""
        return AsyncEvents(self._read(Feed(id, after, text=text, until_rest=False)))

    def follow(self, id: str, *, text: bool = True) -> "AsyncEvents":
        """The events of an agent and all below it, from its birth until `wait` would return."""
        return AsyncEvents(self._read(Feed(id, 0, text=text, until_rest=True)))

    async def close(self) -> None:
        if self._channel is not None:
            await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _call(self, method: str, params: Json) -> Json:
        attempts = Attempts(self._endpoint, method, params)
        while True:
            try:
                async with self._connecting:
                    if self._channel is None or not self._channel.open:
                        self._channel = Channel(await self._connect())
                answer = await self._channel.call(method, attempts.params)
                self._endpoint.answered = True
                return wire.result_of(answer)
            except (NotListening, ConnectionLost) as error:
                await self._recover(attempts, error)

    async def _read(self, feed: Feed) -> AsyncGenerator[Event | None, None]:
        """The first None says that the watch has begun. Later ones stand for messages that are no event."""
        attempts = Attempts(self._endpoint, "watch", {})
        while not feed.over:
            try:
                stream = await self._connect()
                try:
                    stream.send(feed.opening())
                    first = None
                    while not feed.subscribed:
                        first = feed.take(await stream.receive())
                    self._endpoint.answered = True
                    yield None
                    yield first
                    while not feed.over:
                        yield feed.take(await stream.receive())
                finally:
                    stream.close()
            except (NotListening, ConnectionLost) as error:
                await self._recover(attempts, error)

    async def _connect(self) -> Stream:
        stream = await Stream.over(self._endpoint.dial())
        if self._down:
            self._down = False
            self._on_link(True)
        return stream

    async def _recover(self, attempts: Attempts, error: NotListening | ConnectionLost) -> None:
        start = attempts.should_start(error)
        if isinstance(error, NotListening) and not start and not self._down:
            self._down = True
            self._on_link(False)
        if start:
            await asyncio.to_thread(self._endpoint.start)
        else:
            await asyncio.sleep(DELAY)


class AsyncEvents:
    """Goes on from its last `seq` when the daemon restarts. `async with` subscribes at once, and closes it after."""

    def __init__(self, events: AsyncGenerator[Event | None, None]) -> None:
        self._events = events

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while (event := await anext(self._events)) is None:
            pass
        return event

    async def close(self) -> None:
        await self._events.aclose()

    async def __aenter__(self) -> Self:
        await anext(self._events)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
