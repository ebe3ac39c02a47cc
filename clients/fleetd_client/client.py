"""The blocking client."""

import os
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from typing import Self, TypeVar, Unpack

import msgspec

from fleetd.protocol.agents import Agent
from fleetd_client.endpoint import PATIENCE, Retries
from fleetd_client.errors import ConnectionLost, NotListening
from fleetd_client.feed import Event, Feed
from fleetd_client.link import OPENS_A_TREE, Link, with_local_defaults
from fleetd_client.methods import AgentFilter, ClientMethods, plain
from fleetd_client.wire import BlockingConnection

R = TypeVar("R")


class Client(ClientMethods["BlockingEvents"]):
    """Starts the daemon if none runs, and waits up to `patience` seconds for one that went away.

    Threads can share a client, and there is nothing to close.
    """

    def __init__(
        self, socket: str | os.PathLike[str] | None = None, *, start: bool = True, patience: float = PATIENCE
    ) -> None:
        self._link = Link(socket, start=start, patience=patience)

    def call(self, method: str, result: type[R], params: Mapping[str, object]) -> R:
        """Any method by its name on the socket."""
        sent = plain(params)
        if method in OPENS_A_TREE:
            sent = with_local_defaults(sent, self._link.call("status"))
        return msgspec.convert(self._link.call(method, **sent), result)

    def all_agents(self, id: str | None = None, **options: Unpack[AgentFilter]) -> list[Agent]:
        return [msgspec.convert(agent, Agent) for agent in self._link.agents(id=id, **plain(options))]

    def _subscribe(self, feed: Feed) -> "BlockingEvents":
        return BlockingEvents(self._link, feed)


class BlockingEvents:
    """An iterator that goes on from where it was when the daemon restarts. It is subscribed once it exists."""

    def __init__(self, link: Link, feed: Feed) -> None:
        self._events = self._read(link, feed)
        self._feed = feed
        self._first = next(self._events)

    @property
    def cursor(self) -> str | None:
        """The cursor of the last item of a `stream`. Pass it to a new `stream` to continue from there."""
        return self._feed.params.get("cursor")

    @staticmethod
    def _read(link: Link, feed: Feed) -> Generator[Event | None, None, None]:
        """Nothing is yielded until the subscription has begun. After that, None is a message that is no event."""
        retries = Retries(link.endpoint, "watch", {})
        while not feed.over:
            try:
                with closing(BlockingConnection(link.endpoint.dial())) as connection:
                    connection.send(feed.opening())
                    while not feed.over:
                        event = feed.take(connection.receive())
                        if feed.subscribed:
                            link.endpoint.answered = True
                            yield event
            except (NotListening, ConnectionLost) as error:
                link.recover(retries, error)

    def __iter__(self) -> Iterator[Event]:
        return self

    def __next__(self) -> Event:
        first, self._first = self._first, None
        return first or next(event for event in self._events if event is not None)

    def close(self) -> None:
        self._events.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
