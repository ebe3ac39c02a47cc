"""One running MCP server and the client session on it. Importing this module loads `mcp`, which takes a second."""

import asyncio
import os
import shutil
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

import anyio
import mcp_types
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp import Client
from mcp.shared.message import SessionMessage

from fleetd.protocol import VERSION
from fleetd.protocol.errors import FleetError, wrong_state
from fleetd.protocol.figures import format_duration
from fleetd.protocol.params import McpServer
from fleetd.protocol.sizes import LINE_BYTES
from fleetd.workspace.paths.confine import check_in_place
from fleetd.workspace.process.programs import Pipe, Program, despite_cancellation, owner_env
from fleetd.workspace.secrets.masking import Secrets

FLOOD_LINES = 20_000
FLOOD_BYTES = 4 * LINE_BYTES
_SHOWN_CHARS = 1000
_LOG_BYTES = 100_000  # more than is shown, so that a secret which lies across the cut is recognised
_TIME_TO_LEAVE = 0.5

_T = TypeVar("_T")
_Streams = tuple[MemoryObjectReceiveStream[SessionMessage | Exception], MemoryObjectSendStream[SessionMessage]]


class ServerConnection:
    """Starts the server at once. `life` is done when its last process is gone, and `failure` then says why."""

    def __init__(self, name: str, server: McpServer, cwd: str, toolchain: dict[str, str]) -> None:
        self._name, self._server, self._cwd, self._toolchain = name, server, cwd, toolchain
        self._client: Client | None = None
        self._settled = asyncio.Event()
        self._log = b""
        self._lines = self._bytes = self._asking = 0
        self._scope = anyio.CancelScope()
        self.failure: str | None = None
        self.life = asyncio.create_task(self._live())

    async def ask(self, request: Callable[[Client], Awaitable[_T]], secrets: Secrets) -> _T:
        """Make a request within the server's time limit. A server that misses it, or is left mid-call, is stopped."""
        self._lines = self._bytes = 0
        self._asking += 1
        try:
            async with asyncio.timeout(self._server.timeout):
                await self._settled.wait()
                if self._client is not None and self.failure is None:
                    return await request(self._client)
        except TimeoutError:
            self.end(f"did not answer within {format_duration(self._server.timeout)}")
        except asyncio.CancelledError:
            # Nothing shows that a server has heeded a cancellation, and its work must not go on after the agent's end.
            if self._asking == 1:
                self.end("was stopped")
                await despite_cancellation(asyncio.wait([self.life]))
            raise
        except Exception as error:
            if self.failure is None:
                raise self._error(f"answered with an error: {self._shown(str(error), secrets)}") from None
        finally:
            self._asking -= 1
        await asyncio.wait([self.life])
        log = self._shown(self._log.decode(errors="replace").strip(), secrets, tail=True)
        failure = self._shown(self.failure or "", secrets)
        raise self._error(f"{failure}. It starts again on its next use." + (f" Its log ends:\n{log}" * bool(log)))

    def end(self, cause: str) -> None:
        self.failure = self.failure or cause
        self._scope.cancel()

    def _shown(self, text: str, secrets: Secrets, *, tail: bool = False) -> str:
        for name, value in self._server.env.items():
            if len(value) >= 8:
                text = text.replace(value, f"${name}")
        start = max(len(text) - _SHOWN_CHARS, 0) if tail else 0
        return secrets.mask(text, start, start + _SHOWN_CHARS)

    def _error(self, text: str) -> FleetError:
        return wrong_state(f"the MCP server {self._name} {text}")

    async def _live(self) -> None:
        try:
            async with self._process() as (reader, writer):
                with self._scope:
                    async with Client(
                        self._transport(reader, writer),
                        client_info=mcp_types.Implementation(name="fleetd", version=VERSION),
                        cache=None,
                        validate_tool_results=False,
                    ) as self._client:
                        self._settled.set()
                        await anyio.sleep_forever()
        except Exception as error:
            cause: BaseException = error
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            self.end(f"could not start: {cause}")
        finally:
            self.end("was stopped")
            self._settled.set()

    @asynccontextmanager
    async def _process(self) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
        """The package's own stdio transport is not used: it has no size limit, and leaves processes behind."""
        check_in_place(self._cwd)
        env = owner_env(self._toolchain) | self._server.env
        command = os.path.expanduser(self._server.command)
        path = os.path.join(self._cwd, command) if os.sep in command else command
        found = await asyncio.to_thread(shutil.which, path, path=env["PATH"])
        if found is None:
            raise wrong_state(f"{command} was not found; install it, or give its full path as `command`")
        ours, theirs = socket.socketpair()
        with ours, theirs, Pipe() as log:
            argv, stdio = [found, *self._server.args], theirs.fileno()
            async with Program(argv, env, self._cwd, stdin=stdio, stdout=stdio, stderr=log.writing) as program:
                theirs.close()
                reader, writer = await asyncio.open_unix_connection(sock=ours, limit=LINE_BYTES)
                logging = asyncio.create_task(self._keep_log(log, program))
                try:
                    yield reader, writer
                finally:
                    # The protocol's way to stop a server is to close its input.
                    writer.transport.abort()
                    try:
                        await asyncio.wait([logging], timeout=_TIME_TO_LEAVE)
                    finally:
                        logging.cancel()
                        await asyncio.wait([logging])

    @asynccontextmanager
    async def _transport(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> AsyncIterator[_Streams]:
        deliver, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
        outgoing, collect = anyio.create_memory_object_stream[SessionMessage]()
        with deliver, incoming, outgoing, collect:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._receive, reader, deliver)
                tasks.start_soon(_send, collect, writer)
                yield incoming, outgoing
                tasks.cancel_scope.cancel()

    async def _receive(self, reader: asyncio.StreamReader, deliver: ObjectSendStream[SessionMessage]) -> None:
        try:
            while line := await reader.readline():
                self._count(line, lines=1)
                try:
                    message = mcp_types.jsonrpc_message_adapter.validate_json(line, by_name=False)
                except ValueError:
                    await anyio.sleep(0)  # Many servers print a banner here.
                else:
                    await deliver.send(SessionMessage(message))
        except ValueError:
            self.end(f"sent a message of more than {LINE_BYTES:,} bytes")
        except (ConnectionError, anyio.BrokenResourceError):
            pass
        self.end("exited")

    async def _keep_log(self, log: Pipe, program: Program) -> None:
        while data := await log.read(program):
            self._log = (self._log + data)[-_LOG_BYTES:]
            self._count(data, lines=0)

    def _count(self, data: bytes, lines: int) -> None:
        self._lines += lines
        self._bytes += len(data)
        if self._lines > FLOOD_LINES or self._bytes > FLOOD_BYTES:
            self.end(f"sent more than {FLOOD_LINES:,} messages or {FLOOD_BYTES:,} bytes for one request")


async def _send(messages: ObjectReceiveStream[SessionMessage], writer: asyncio.StreamWriter) -> None:
    """Never waits for the server to read, so that one which hangs cannot hold up a cancellation."""
    async for sent in messages:
        if not writer.is_closing():
            writer.write(sent.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")
