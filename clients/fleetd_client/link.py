"""The lowest layer: blocking calls on plain dicts, with only the standard library. Quick commands use it."""

import os
import time
from collections.abc import Iterator
from functools import cached_property

from fleetd.protocol.errors import FleetError
from fleetd_client import versions, wire
from fleetd_client.attempts import DELAY, Attempts
from fleetd_client.endpoint import PATIENCE, Endpoint
from fleetd_client.errors import ConnectionLost, NoDaemon, NotListening
from fleetd_client.wire import Connection, Json


class Link:
    """Each call has a connection of its own, so threads can share a link, and there is nothing to close."""

    def __init__(
        self,
        socket: str | os.PathLike[str] | None = None,
        *,
        start: bool = True,
        patience: float = PATIENCE,
        timeout: float | None = None,
    ) -> None:
        self.endpoint = Endpoint(socket, start=start, patience=patience)
        self._timeout = timeout

    def call(self, method: str, /, **params: object) -> Json:
        """The method's result. A param that is None is left out."""
        attempts = Attempts(self.endpoint, method, params)
        while True:
            line = wire.request(1, method, attempts.params)
            try:
                with Connection(self.endpoint.dial(self._timeout)) as connection:
                    connection.send(line)
                    answer = connection.receive()
                self.endpoint.answered = True
                return wire.result_of(answer)
            except (NotListening, ConnectionLost) as error:
                self.recover(attempts, error)
            except TimeoutError:
                raise NoDaemon(f"the daemon on {self.endpoint.path} did not answer in {self._timeout:g}s") from None
            except FleetError as error:
                if error.code not in versions.MAYBE_OUTDATED or method == "status":
                    raise
                raise versions.explained(error, self.call("status")["version"]) from None

    def recover(self, attempts: Attempts, error: NotListening | ConnectionLost) -> None:
        if attempts.should_start(error):
            self.endpoint.start()
        else:
            time.sleep(DELAY)

    def agents(self, **params: object) -> Iterator[Json]:
        """Every page of `agents`."""
        cursor = None
        while True:
            page = self.call("agents", **params, cursor=cursor)
            yield from page["agents"]
            if (cursor := page.get("cursor")) is None:
                return

    @cached_property
    def status(self) -> Json:
        """The daemon's `status` when this link first asked."""
        return self.call("status")

    @property
    def is_owner(self) -> bool:
        return self.status.get("caller") is None
