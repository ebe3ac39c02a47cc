"""The blocking client."""

import os
from collections.abc import Generator, Iterator, Mapping
from typing import Self, TypeVar

import msgspec

from fleetd.protocol.agents import Agent
from fleetd_client.attempts import Attempts
from fleetd_client.endpoint import PATIENCE
from fleetd_client.errors import ConnectionLost, NotListening
from fleetd_client.feed import Event, Feed
from fleetd_client.link import Link
from fleetd_client.methods import Methods, plain
from fleetd_client.wire import Connection
from fleetd_client.workplace import OPENS_A_TREE, with_workplace

R = TypeVar("R")


class Client(Methods):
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
            sent = with_workplace(sent, owner=self._link.is_owner)
        return msgspec.convert(self._link.call(method, **sent), result)

    def all_agents(self, id: str | None = None, *, ended: bool = False, trunks: bool = False) -> list[Agent]:
        return [msgspec.convert(agent, Agent) for agent in self._link.agents(id=id, ended=ended, trunks=trunks)]

    def watch(self, id: str | None = None, *, after: int | None = None, text: bool = True) -> "Events":
        """Events from now on, or from after a `seq`, without end."""
        return Events(self._link, Feed(id, after, text=text, until_rest=False))

    def follow(self, id: str, *, text: bool = True) -> "Events":
        """The events of an agent and all below it, from its birth until `wait` would return."""
        return Events(self._link, Feed(id, 0, text=text, until_rest=True))


class Events:
    """An iterator that goes on from its last `seq` when the daemon restarts. It is subscribed once it exists."""

    def __init__(self, link: Link, feed: Feed) -> None:
        self._events = self._read(link, feed)
        next(self._events)

    @staticmethod
    def _read(link: Link, feed: Feed) -> Generator[Event | None, None, None]:
        """The first None says that the watch has begun. Later ones stand for messages that are no event."""
        attempts = Attempts(link.endpoint, "watch", {})
        while not feed.over:
            try:
                with Connection(link.endpoint.dial()) as connection:
                    connection.send(feed.opening())
                    first = None
                    while not feed.subscribed:
                        first = feed.take(connection.receive())
                    link.endpoint.answered = True
                    yield None
                    yield first
                    while not feed.over:
                        yield feed.take(connection.receive())
            except (NotListening, ConnectionLost) as error:
                link.recover(attempts, error)

    def __iter__(self) -> Iterator[Event]:
        return self

    def __next__(self) -> Event:
        return next(event for event in self._events if event is not None)

    def close(self) -> None:
        self._events.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
