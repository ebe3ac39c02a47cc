"""A tree's running MCP servers, and their tools in the shapes that the Messages API takes."""

import asyncio
import hashlib
import importlib
import os
import re
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from msgspec import Struct

from fleetd.fleet.tree_records import McpToolRecord
from fleetd.protocol.errors import FleetError, over_limit, wrong_state
from fleetd.protocol.params import McpServer
from fleetd.protocol.toolchain import without_secrets
from fleetd.workspace.mcp.answers import Answer, answer_of
from fleetd.workspace.mcp.schemas import flattened
from fleetd.workspace.mcp.traffic import Launch
from fleetd.workspace.network.routes import AllowList
from fleetd.workspace.paths.names import within
from fleetd.workspace.process.programs import despite_cancellation
from fleetd.workspace.secrets.masking import NO_SECRETS, Secrets

if TYPE_CHECKING:
    from mcp import Client
    from mcp_types import Tool

    from fleetd.workspace.mcp.connection import ServerConnection

MOST_TOOLS = 2_000
MOST_PAGES = 500
LISTING_BYTES = 4_000_000
_NAME_CHARS = 64

_T = TypeVar("_T")


class Target(Struct, frozen=True):
    """A server as one agent uses it. A project's has `launch`, which starts it in the sandbox, and `hosts`."""

    name: str
    server: McpServer
    cwd: str
    launch: Launch | None = None
    hosts: AllowList | None = None


class Listing(Struct, frozen=True):
    tools: list[McpToolRecord]
    instructions: str


class McpServers:
    """The servers of one tree. Each starts on first use in a folder, and again after it died or was closed."""

    def __init__(self, toolchain: dict[str, str], workspace: str) -> None:
        def in_reach(folder: str) -> bool:
            return not os.path.isabs(folder) or within(os.path.realpath(folder), workspace)

        # Agents can write to these, and must not put a program of theirs ahead of the owner's.
        path = sorted((toolchain.get("PATH") or os.environ.get("PATH", os.defpath)).split(":"), key=in_reach)
        self._toolchain = without_secrets(toolchain) | {"PATH": ":".join(path)}
        self._current: dict[tuple[str, str, bytes], ServerConnection] = {}
        self._alive: set[ServerConnection] = set()
        self._closings = 0

    async def listing(self, target: Target, secrets: Secrets = NO_SECRETS, timeout: float | None = None) -> Listing:
        async def every_page(client: "Client") -> Listing:
            tools: dict[str, McpToolRecord] = {}
            cursor, size = None, 0
            for _ in range(MOST_PAGES):
                page = await client.list_tools(cursor=cursor)
                described = [_describe(target, tool) for tool in page.tools]
                tools.update((tool.name, tool) for tool in described)
                size += len(msgspec.json.encode(described))
                if len(tools) > MOST_TOOLS or size > LISTING_BYTES:
                    break
                if not (cursor := page.next_cursor):
                    return Listing(list(tools.values()), (client.instructions or "").strip())
            raise over_limit(f"its list passes {MOST_TOOLS:,} tools, {MOST_PAGES} pages or {LISTING_BYTES:,} bytes")

        return await self._ask(target, every_page, secrets, timeout or target.server.timeout)

    async def call(
        self, target: Target, remote: str, arguments: dict[str, Any], secrets: Secrets = NO_SECRETS
    ) -> Answer:
        """The answer is whole and not masked, because the call itself may have made a secret."""
        timeout = target.server.timeout
        result = await self._ask(target, lambda client: client.call_tool(remote, arguments), secrets, timeout)
        return await asyncio.to_thread(answer_of, result)

    async def close(self, folder: str | None = None) -> None:
        """Stop every server, or those in a folder. When this returns, or its cancellation does, they are gone."""
        self._closings += folder is None
        ending = [each for each in self._alive if folder is None or within(each.cwd, folder)]
        for connection in ending:
            connection.end("was stopped")
        if ending:
            await despite_cancellation(asyncio.wait([connection.life for connection in ending]))

    async def _ask(
        self, target: Target, request: Callable[["Client"], Awaitable[_T]], secrets: Secrets, timeout: float
    ) -> _T:
        connection = await self._connection(target)
        try:
            return await connection.ask(request, secrets, timeout)
        except FleetError:
            if not connection.traffic.may_repeat:
                raise
        return await (await self._connection(target)).ask(request, secrets, timeout)

    async def _connection(self, target: Target) -> "ServerConnection":
        if not self._current:
            closings = self._closings
            await asyncio.to_thread(importlib.import_module, "fleetd.workspace.mcp.connection")
            if closings != self._closings:
                raise wrong_state(f"the MCP server {target.name} was stopped. It starts again on its next use.")
        from fleetd.workspace.mcp.connection import ServerConnection

        name, server, cwd = target.name, target.server, "" if target.server.url else target.cwd
        key = (name, cwd, msgspec.json.encode(server))
        connection = self._current.get(key)
        if connection is None or connection.failure is not None:
            started = ServerConnection(name, server, cwd, self._toolchain, target.launch, target.hosts)
            connection = self._current[key] = started
            self._alive.add(started)
            started.life.add_done_callback(lambda _: self._alive.discard(started))
        return connection


def _describe(target: Target, tool: "Tool") -> McpToolRecord:
    hinted = tool.annotations is not None and tool.annotations.read_only_hint is True
    schema, note = flattened(tool.input_schema)
    return McpToolRecord(
        name=_api_name(target.name, tool.name),
        server=target.name,
        remote=tool.name,
        description=f"{tool.description or tool.title or tool.name}\n{note}".strip(),
        input_schema=schema,
        read_only=tool.name in target.server.read_only or (hinted and target.server.trust_read_only_hints),
    )


def _api_name(server: str, tool: str) -> str:
    """A name that had to be changed, or that another server could also produce, ends in a hash of the original."""
    plain = f"mcp__{server}__{tool}"
    valid = re.sub(r"[^A-Za-z0-9_-]", "_", plain)
    if valid == plain and len(plain) <= _NAME_CHARS and "__" not in f"{server}_":
        return plain
    digest = hashlib.sha256(repr((server, tool)).encode()).hexdigest()[:8]
    return f"{valid[: _NAME_CHARS - 9]}_{digest}"
