"""The listening sockets. There are no tokens: whoever connects to one is that socket's caller."""

import asyncio
import os
import socket
import struct
from contextlib import suppress

import structlog

from fleetd.fleet.gates import Caller
from fleetd.ops.methods import Methods
from fleetd.protocol import sizes
from fleetd.protocol.errors import Code
from fleetd.protocol.places import socket_address
from fleetd.rpc import framing
from fleetd.rpc.connection import Connection
from fleetd.runtime.tasks import Background

_BACKLOG = 4096  # with the usual 100, a burst of 200 clients loses connections
_ACCEPTS_AT_ONCE = 64
_CREDENTIALS = struct.Struct("iII")
log = structlog.get_logger()


def peer_of(connection: socket.socket) -> tuple[int, int, int]:
    """The process id, user id and group id of the other end of a Unix socket."""
    return _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))


def listen(path: str) -> socket.socket:
    """A private socket at `path`, in place of any stale one."""
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    with suppress(FileNotFoundError):
        os.unlink(path)
    listener = socket.socket(socket.AF_UNIX)
    try:
        os.fchmod(listener.fileno(), 0o600)  # Linux gives the file this mode, so it is never open to others
        with socket_address(path) as address:
            listener.bind(address)
        listener.listen(_BACKLOG)
    except OSError:
        listener.close()
        raise
    return listener


class Listeners:
    def __init__(self, methods: Methods) -> None:
        self._methods = methods
        self._loop = asyncio.get_running_loop()
        self._connections = Background()
        self._agent_sockets: dict[str, socket.socket] = {}
        self._clients: dict[socket.socket, set[object]] = {}

    def serve(self, listener: socket.socket, caller: Caller) -> None:
        listener.setblocking(False)
        self._clients[listener] = set()
        self._start_accepting(listener, caller)

    def open(self, caller: Caller, path: str) -> None:
        if path not in self._agent_sockets:
            try:
                self._agent_sockets[path] = listen(path)
            except OSError as error:
                log.error("cannot open an agent's socket", agent=caller.id, why=str(error))
                return
            self.serve(self._agent_sockets[path], caller)

    def close(self, path: str) -> None:
        """Stop accepting connections. Those that are already open stay open, and get their last answers."""
        if (listener := self._agent_sockets.pop(path, None)) is not None:
            self._stop(listener)
            with suppress(OSError):
                os.unlink(path)

    async def close_all(self) -> None:
        for path in list(self._agent_sockets):
            self.close(path)
        for listener in list(self._clients):
            self._stop(listener)
        await asyncio.sleep(0)  # A task that is cancelled before its first step would leave its client's socket open.
        await self._connections.close()

    def _stop(self, listener: socket.socket) -> None:
        del self._clients[listener]
        self._loop.remove_reader(listener.fileno())
        listener.close()

    def _start_accepting(self, listener: socket.socket, caller: Caller) -> None:
        if listener in self._clients:
            self._loop.add_reader(listener.fileno(), self._accept, listener, caller)

    def _accept(self, listener: socket.socket, caller: Caller) -> None:
        clients = self._clients[listener]
        for _ in range(_ACCEPTS_AT_ONCE):
            try:
                client, _ = listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                log.error("cannot accept a connection", why=str(error))
                self._loop.remove_reader(listener.fileno())
                self._loop.call_later(1, self._start_accepting, listener, caller)
                return
            _, uid, _ = peer_of(client)
            if uid != os.getuid():
                refuse(client, Code.WRONG_STATE, "this fleetd belongs to another user: run one of your own")
            elif len(clients) >= sizes.CONNECTIONS:
                refuse(client, Code.LIMIT, f"this socket has {sizes.CONNECTIONS:,} connections: close some")
            else:
                clients.add(task := self._connections.start(self._serve_client(client, caller)))
                task.add_done_callback(clients.discard)

    async def _serve_client(self, client: socket.socket, caller: Caller) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=client, limit=1 << 20)
        await Connection(self._methods, caller, reader, writer).serve()


def refuse(client: socket.socket, code: Code, why: str, data: dict[str, str] | None = None) -> None:
    with client, suppress(OSError):
        client.send(framing.error(None, code, why, data) + b"\n", socket.MSG_DONTWAIT)
