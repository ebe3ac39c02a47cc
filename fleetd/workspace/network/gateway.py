"""The sockets on one sandbox's loopback that lead out of it: the proxy's, and one for each allowed localhost port."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import structlog

from fleetd.fleet.hosts import LOCALHOST, Host
from fleetd.workspace.network.connections import Connection, cause_of
from fleetd.workspace.network.proxy import serve_port, serve_proxy
from fleetd.workspace.network.routes import AllowList, Refused, Unreachable
from fleetd.workspace.network.variables import with_proxy

Listen = Callable[[str, int], Awaitable[socket.socket]]
"""Makes a listening socket in the sandbox, at an address and a port."""
Serve = Callable[[Connection], Awaitable[None]]
Problems = dict[str, Refused | Unreachable]

MOST_CONNECTIONS = 256
MOST_IN_ALL = 2048  # Each takes two of the daemon's file descriptors.
_MOST_PROBLEMS = 20
_PAUSE_SECONDS = 0.1
log = structlog.get_logger()
_all_tasks: set[asyncio.Task[None]] = set()


class Gateway:
    def __init__(self, allowed: AllowList, listen: Listen) -> None:
        self.allowed, self._listen = allowed, listen
        self.proxy_port = 0
        self.ports: set[int] = set()
        self._listeners: list[socket.socket] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._unstarted: set[socket.socket] = set()
        self._watchers: dict[object, Problems] = {}
        self._unwatched: Problems = {}
        self._hosts: list[Host] = []

    async def open(self) -> None:
        """Listen for whatever the list allows by now. Call this before each command."""
        self._hosts = await self.allowed.hosts()
        for host in self._hosts:
            if host.name == LOCALHOST and host.port and host.port not in self.ports:
                await self._open_port(host.port)
        if not self.proxy_port:
            listener = await self._listen("127.0.0.1", 0)
            self.proxy_port = listener.getsockname()[1]
            self._serve(listener, partial(serve_proxy, allowed=self.allowed, report=self._report))

    def environment(self, env: dict[str, str]) -> dict[str, str]:
        return with_proxy(env, self._hosts, self.proxy_port)

    async def _open_port(self, port: int) -> None:
        host = Host(LOCALHOST, port)
        serve = partial(serve_port, host=host, allowed=self.allowed, report=self._report)
        try:
            self._serve(await self._listen("127.0.0.1", port), serve)
        except OSError as error:
            why = f"{cause_of(error)}. If a process of yours listens there, stop it"
            self._report(Unreachable(f"the owner's {host} is not in this sandbox: {why}"))
            return
        self.ports.add(port)
        with suppress(OSError):  # The machine may have no IPv6.
            self._serve(await self._listen("::1", port), serve)

    @contextmanager
    def watching(self) -> Iterator[Problems]:
        """Collects the connections that fail meanwhile, each once, with those that failed while nobody watched."""
        key = object()
        self._watchers[key], self._unwatched = self._unwatched, {}
        try:
            yield self._watchers[key]
        finally:
            del self._watchers[key]

    async def close(self) -> None:
        """When this returns, every socket is closed."""
        while self._listeners:
            asyncio.get_running_loop().remove_reader(self._listeners[-1])
            self._listeners.pop().close()
        while self._unstarted:
            self._unstarted.pop().close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _report(self, problem: Refused | Unreachable) -> None:
        for problems in self._watchers.values() or [self._unwatched]:
            if len(problems) < _MOST_PROBLEMS:
                problems.setdefault(str(problem), problem)

    def _serve(self, listener: socket.socket, serve: Serve) -> None:
        listener.setblocking(False)
        self._listeners.append(listener)
        self._await_client(listener, serve)

    def _await_client(self, listener: socket.socket, serve: Serve) -> None:
        if listener in self._listeners:
            asyncio.get_running_loop().add_reader(listener, self._accept, listener, serve)

    def _accept(self, listener: socket.socket, serve: Serve) -> None:
        loop = asyncio.get_running_loop()
        try:
            client = listener.accept()[0]
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:  # With no descriptor to spare, trying again at once would spin.
            loop.remove_reader(listener)
            loop.call_later(_PAUSE_SECONDS, self._await_client, listener, serve)
            return
        if len(self._tasks) >= MOST_CONNECTIONS or len(_all_tasks) >= MOST_IN_ALL:
            client.close()
            limits = f"an agent may have {MOST_CONNECTIONS} open at once, and all agents {MOST_IN_ALL}"
            self._report(Unreachable(f"a connection was closed, because {limits}"))
            return
        self._unstarted.add(client)
        task = loop.create_task(self._run(client, serve))
        for tasks in (self._tasks, _all_tasks):
            tasks.add(task)
            task.add_done_callback(tasks.discard)

    async def _run(self, client: socket.socket, serve: Serve) -> None:
        self._unstarted.discard(client)
        try:
            async with Connection(*await asyncio.open_connection(sock=client)) as connection:
                await serve(connection)
        except OSError:
            pass  # One end hung up, or was silent for too long.
        except Exception:
            log.exception("the proxy failed on a connection")
