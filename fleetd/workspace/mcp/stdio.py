"""Servers that speak on their standard input and output.

The `mcp` package's own stdio transport is not used: it has no size limit, and leaves processes behind.
"""

import asyncio
import json
import os
import shutil
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
import mcp_types
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp.shared.message import SessionMessage

from fleetd.protocol.errors import wrong_state
from fleetd.protocol.params import McpServer
from fleetd.protocol.sizes import LINE_BYTES
from fleetd.workspace.mcp.traffic import TIME_TO_LEAVE, TOO_LONG, Pipes, Traffic, repaired
from fleetd.workspace.paths.confine import check_in_place
from fleetd.workspace.process.programs import Pipe, Program, owner_env

_Streams = tuple[MemoryObjectReceiveStream[SessionMessage | Exception], MemoryObjectSendStream[SessionMessage]]


@asynccontextmanager
async def outside_sandbox(
    server: McpServer, cwd: str, toolchain: dict[str, str], traffic: Traffic
) -> AsyncIterator[Pipes]:
    async def keep_log() -> None:
        while data := await log.read(program):
            traffic.add_to_log(data)

    check_in_place(cwd)
    env = owner_env(toolchain) | server.env
    command = os.path.expanduser(server.command)
    path = os.path.join(cwd, command) if os.sep in command else command
    found = await asyncio.to_thread(shutil.which, path, path=env["PATH"])
    if found is None:
        raise wrong_state(f"{command} was not found; install it, or give its full path as `command`")
    ours, theirs = socket.socketpair()
    with ours, theirs, Pipe() as log:
        argv, stdio = [found, *server.args], theirs.fileno()
        async with Program(argv, env, cwd, stdin=stdio, stdout=stdio, stderr=log.writing) as program:
            theirs.close()
            reader, writer = await asyncio.open_unix_connection(sock=ours, limit=LINE_BYTES)
            logging = asyncio.create_task(keep_log())
            try:
                yield reader, writer.transport
            finally:
                # The protocol's way to stop a server is to close its input.
                writer.transport.abort()
                try:
                    await asyncio.wait([logging], timeout=TIME_TO_LEAVE)
                finally:
                    logging.cancel()
                    await asyncio.wait([logging])


@asynccontextmanager
async def transport(pipes: Pipes, traffic: Traffic) -> AsyncIterator[_Streams]:
    deliver, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
    outgoing, collect = anyio.create_memory_object_stream[SessionMessage]()
    with deliver, incoming, outgoing, collect:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_receive, pipes[0], deliver, traffic)
            tasks.start_soon(_send, collect, pipes[1])
            yield incoming, outgoing
            tasks.cancel_scope.cancel()


async def _receive(reader: asyncio.StreamReader, deliver: ObjectSendStream[SessionMessage], traffic: Traffic) -> None:
    try:
        while line := await reader.readline():
            traffic.count(line, lines=1)
            if message := _message_in(repaired(line)):
                await deliver.send(SessionMessage(message))
            else:
                await anyio.sleep(0)  # Many servers print a banner here.
    except ValueError:
        traffic.end(TOO_LONG)
    except (ConnectionError, anyio.BrokenResourceError):
        pass
    traffic.end("exited")


def _message_in(line: bytes) -> mcp_types.JSONRPCMessage | None:
    """An answer that breaks the protocol becomes an error, so that its request does not wait for the timeout."""
    with suppress(ValueError):
        return mcp_types.jsonrpc_message_adapter.validate_json(line, by_name=False)
    with suppress(ValueError, RecursionError):
        answer = json.loads(line, strict=False)
        if isinstance(answer, dict) and "id" in answer and ("result" in answer or "error" in answer):
            text = f"its answer is not valid JSON-RPC: {line.decode().strip()}"
            error = mcp_types.ErrorData(code=mcp_types.PARSE_ERROR, message=text)
            return mcp_types.JSONRPCError(jsonrpc="2.0", id=answer["id"], error=error)
    return None


async def _send(messages: ObjectReceiveStream[SessionMessage], writer: asyncio.WriteTransport) -> None:
    """Never waits for the server to read, so that one which hangs cannot hold up a cancellation."""
    async for sent in messages:
        if not writer.is_closing():
            writer.write(sent.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")
