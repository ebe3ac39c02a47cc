"""Running a project's MCP server as a job in a sandbox of its own. It speaks over two named pipes."""

import asyncio
import os
import re
import shlex
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from io import FileIO
from pathlib import Path

from fleetd.protocol.errors import invalid
from fleetd.protocol.params import McpServer
from fleetd.protocol.sizes import LINE_BYTES
from fleetd.workspace.mcp.traffic import LOG_BYTES, TIME_TO_LEAVE, Pipes, Traffic
from fleetd.workspace.paths.closed_folders import remove_tree
from fleetd.workspace.paths.confine import seen_at
from fleetd.workspace.paths.gitpaths import project_top
from fleetd.workspace.process.programs import finish_in_thread
from fleetd.workspace.ready.layers import supplies_of
from fleetd.workspace.sandbox.command import Command
from fleetd.workspace.sandbox.policy import SHARED
from fleetd.workspace.sandbox.scratch import shared_folder
from fleetd.workspace.sandbox.shell import Shell


@asynccontextmanager
async def in_sandbox(
    new_command: Callable[[], Command], server: McpServer, folder: str, traffic: Traffic
) -> AsyncIterator[Pipes]:
    """`new_command` gives a command with a scratch folder of its own. `folder` starts at the project's top."""
    command, shell, loop = new_command(), Shell(lasting=False), asyncio.get_running_loop()
    command.text = await asyncio.to_thread(_script, command, server, folder)
    await finish_in_thread(_stop_sharing, command)
    os.makedirs(command.scratch, mode=0o700)
    try:
        with ExitStack() as files:
            os.mkdir(shared := shared_folder(command), mode=0o700)
            # The server opens its ends later. Until it has gone, the spare ends keep the pipes from looking closed.
            _, to_server = _named_pipe(f"{shared}/input", files)
            from_server, spare = _named_pipe(f"{shared}/answers", files)
            reader = asyncio.StreamReader(LINE_BYTES)
            reading, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), from_server)
            files.callback(reading.close)
            writer, _ = await loop.connect_write_pipe(asyncio.Protocol, to_server)
            files.callback(_abort, writer)
            execution = await shell.start(command, job="log")
            running = asyncio.create_task(shell.finish(execution))
            running.add_done_callback(lambda _: spare.close())
            try:
                yield reader, writer
            finally:
                _abort(writer)  # The protocol's way to stop a server is to close its input.
                await asyncio.wait([running], timeout=TIME_TO_LEAVE)
                running.cancel()
                await asyncio.wait([running])
                if not running.cancelled():  # Its result also names the hosts that it was refused.
                    traffic.log = running.result().text.encode()
                elif execution.log:
                    traffic.log = Path(execution.log.host_path).read_bytes()[-LOG_BYTES:]
    finally:
        await shell.close()
        await finish_in_thread(remove_tree, command.scratch)


def _script(command: Command, server: McpServer, folder: str) -> str:
    ws = command.workspace
    if odd := next((name for name in server.env if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)), None):
        raise invalid(f"{odd[:100]!r} cannot be the name of a variable")
    start = seen_at(ws, os.path.normpath(os.path.join(project_top(ws.root) or ws.project, folder)))
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in server.env.items())
    program = shlex.join([os.path.expanduser(server.command), *server.args])
    return f"{exports}cd -- {shlex.quote(start)} && exec -- {program} <{SHARED}/input >{SHARED}/answers"


def _stop_sharing(command: Command) -> None:
    """A worktree's dependencies become ordinary folders, because the agent's sandbox must see the same ones."""
    supplies = supplies_of(command.workspace)
    for layer in supplies.shared():
        supplies.copy_out(layer)


def _named_pipe(path: str, files: ExitStack) -> tuple[FileIO, FileIO]:
    os.mkfifo(path, 0o600)
    reading = files.enter_context(FileIO(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "r"))
    return reading, files.enter_context(FileIO(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "w"))


def _abort(writer: asyncio.WriteTransport) -> None:
    if not writer.is_closing():
        writer.abort()
