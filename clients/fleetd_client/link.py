"""Blocking calls on plain dicts, and the defaults of a new tree. Quick commands use it, so it loads no library."""

import os
import time
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from typing import Any

from fleetd.protocol.errors import FleetError, invalid
from fleetd.protocol.toolchain import toolchain_env
from fleetd_client import wire
from fleetd_client.endpoint import DELAY, PATIENCE, DaemonEndpoint, Retries
from fleetd_client.errors import MAYBE_OUTDATED, ConnectionLost, NoDaemon, NotListening, with_restart_advice
from fleetd_client.wire import BlockingConnection, Json

OPENS_A_TREE = ("spawn", "guest")


class Record(Json):
    """A JSON object whose fields can also be read as attributes, and are None where they are missing.

    It stands in for a struct of `fleetd.protocol`, so that code written for structs also serves the commands that
    cannot spare the time to import msgspec. Such code must compare an enum with `==`, because here it is a string.
    """

    def __getattr__(self, name: str) -> Any:
        return _with_attributes(self.get(name))


def _with_attributes(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_attributes, value))
    return Record(value) if isinstance(value, dict) else value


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
        self.endpoint = DaemonEndpoint(socket, start=start, patience=patience)
        self._timeout = timeout

    def call(self, method: str, /, **params: object) -> Json:
        """The method's result. A param that is None is left out."""
        retries = Retries(self.endpoint, method, params)
        while True:
            line = wire.request(1, method, retries.params)
            try:
                with closing(BlockingConnection(self.endpoint.dial(self._timeout))) as connection:
                    connection.send(line)
                    answer = connection.receive()
                self.endpoint.answered = True
                return wire.result_of(answer)
            except (NotListening, ConnectionLost) as error:
                self.recover(retries, error)
            except TimeoutError:
                raise NoDaemon(f"the daemon on {self.endpoint.path} did not answer in {self._timeout:g}s") from None
            except FleetError as error:
                if error.code not in MAYBE_OUTDATED or method == "status":
                    raise
                raise with_restart_advice(error, self.call("status")["version"]) from None

    def read(self, method: str, /, **params: object) -> Any:
        """The method's result as a `Record`."""
        return Record(self.call(method, **params))

    def recover(self, retries: Retries, error: NotListening | ConnectionLost) -> None:
        if retries.should_start(error):
            self.endpoint.start()
        else:
            time.sleep(DELAY)

    def agents(self, **params: object) -> Iterator[Any]:
        """The agents on every page of `agents`, each as a `Record`."""
        cursor = None
        while True:
            page = self.read("agents", **params, cursor=cursor)
            yield from page.agents
            if (cursor := page.cursor) is None:
                return

    @cached_property
    def status(self) -> Json:
        """The daemon's `status` when this link first asked."""
        return self.call("status")

    @property
    def is_owner(self) -> bool:
        return self.status.get("caller") is None


def with_local_defaults(params: Json, status: Json) -> Json:
    """Fill in this process's folder and toolchain for the owner. A child inherits both, so nothing is filled in."""
    filled, owner = dict(params), status.get("caller") is None
    if owner or params.get("cwd"):
        try:
            filled["cwd"] = os.path.abspath(params.get("cwd") or os.curdir)
        except FileNotFoundError:
            raise invalid("the current folder has been deleted: change to one that exists") from None
    if owner and params.get("env") is None:
        # A value that is not UTF-8 cannot be sent, and is no reason to refuse the whole spawn.
        wanted = toolchain_env(os.environ) | _of_projects(filled["cwd"], status.get("project_variables") or {})
        filled["env"] = {name: value for name, value in wanted.items() if _is_utf8(value)}
    return filled


def _of_projects(cwd: str, named: dict[str, list[str]]) -> dict[str, str]:
    """The variables that the config file asks for in this folder."""
    real = os.path.join(os.path.realpath(cwd), "") if named and "\0" not in cwd else ""
    names = (name for folder in named if real.startswith(os.path.join(folder, "")) for name in named[folder])
    return {name: os.environ[name] for name in names if name in os.environ}


def _is_utf8(text: str) -> bool:
    return text.encode(errors="replace").decode() == text
