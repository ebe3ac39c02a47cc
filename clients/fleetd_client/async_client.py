"""The client for asyncio."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import closing
from typing import Self, TypeVar, Unpack

import msgspec

from fleetd.protocol.agents import Agent
from fleetd.protocol.errors import FleetError
from fleetd_client import wire
from fleetd_client.channel import AsyncConnection, Channel
from fleetd_client.endpoint import DELAY, PATIENCE, DaemonEndpoint, Retries
from fleetd_client.errors import MAYBE_OUTDATED, ConnectionLost, NotListening, with_restart_advice
from fleetd_client.feed import Event, Feed
from fleetd_client.link import OPENS_A_TREE, with_local_defaults
from fleetd_client.methods import AgentFilter, ClientMethods, plain
from fleetd_client.wire import Json

R = TypeVar("R")


class AsyncClient(ClientMethods["AsyncEvents"]):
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
        self._endpoint = DaemonEndpoint(socket, start=start, patience=patience)
        self._on_link = on_link
        self._down = False
        self._owner: bool | None = None
        self._channel: Channel | None = None
        self._connecting = asyncio.Lock()

    async def call(self, method: str, result: type[R], params: Mapping[str, object]) -> R:
        """Any method by its name on the socket."""
        sent = plain(params)
        if method in OPENS_A_TREE:
            sent = with_local_defaults(sent, await self._call("status", {}))
        try:
            return msgspec.convert(await self._call(method, sent), result)
        except FleetError as error:
            if error.code not in MAYBE_OUTDATED or method == "status":
                raise
            raise with_restart_advice(error, (await self.status()).version) from None

    async def is_owner(self) -> bool:
        if self._owner is None:
            self._owner = (await self.status()).caller is None
        return self._owner

    async def all_agents(self, id: str | None = None, **options: Unpack[AgentFilter]) -> list[Agent]:
        pages = [await self.agents(id, **options)]
        while pages[-1].cursor is not None:
            pages.append(await self.agents(id, cursor=pages[-1].cursor, **options))
        return [agent for page in pages for agent in page.agents]

    def _subscribe(self, feed: Feed) -> "AsyncEvents":
        return AsyncEvents(self._read, feed)

    async def close(self) -> None:
        if self._channel is not None:
            await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _call(self, method: str, params: Json) -> Json:
        retries = Retries(self._endpoint, method, params)
        while True:
            try:
                async with self._connecting:
                    if self._channel is None or not self._channel.open:
                        self._channel = Channel(await self._connect())
                answer = await self._channel.call(method, retries.params)
                self._endpoint.answered = True
                return wire.result_of(answer)
            except (NotListening, ConnectionLost) as error:
                await self._recover(retries, error)

    async def _read(self, feed: Feed) -> AsyncGenerator[Event | None, None]:
        """Nothing is yielded until the subscription has begun. After that, None is a message that is no event."""
        retries = Retries(self._endpoint, "watch", {})
        while not feed.over:
            try:
                with closing(await self._connect()) as connection:
                    connection.send(feed.opening())
                    while not feed.over:
                        event = feed.take(await connection.receive())
                        if feed.subscribed:
                            self._endpoint.answered = True
                            yield event
            except (NotListening, ConnectionLost) as error:
                await self._recover(retries, error)

    async def _connect(self) -> AsyncConnection:
        connection = await AsyncConnection.over(self._endpoint.dial())
        if self._down:
            self._down = False
            self._on_link(True)
        return connection

    async def _recover(self, retries: Retries, error: NotListening | ConnectionLost) -> None:
        start = retries.should_start(error)
        if isinstance(error, NotListening) and (self._endpoint.answered or not start) and not self._down:
            self._down = True
            self._on_link(False)
        if start:
            await asyncio.to_thread(self._endpoint.start)
        else:
            await asyncio.sleep(DELAY)


class AsyncEvents:
    """An iterator that continues across a restart of the daemon. `async with` subscribes at once, and closes it."""

    def __init__(self, read: Callable[[Feed], AsyncGenerator[Event | None, None]], feed: Feed) -> None:
        self._events, self._feed = read(feed), feed
        self._first: Event | None = None

    @property
    def cursor(self) -> str | None:
        """The cursor of the last item of a `stream`. Pass it to a new `stream` to continue from there."""
        return self._feed.params.get("cursor")

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        event, self._first = self._first, None
        while event is None:
            event = await anext(self._events)
        return event

    async def close(self) -> None:
        await self._events.aclose()

    async def __aenter__(self) -> Self:
        self._first = await anext(self._events)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
