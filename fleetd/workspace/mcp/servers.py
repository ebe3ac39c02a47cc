"""The tools of the owner's MCP servers, in the shapes that the Messages API takes."""

import asyncio
import hashlib
import importlib
import os
import re
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from fleetd.fleet.records import McpToolRecord
from fleetd.protocol.errors import over_limit, wrong_state
from fleetd.protocol.params import McpServer
from fleetd.protocol.toolchain import without_secrets
from fleetd.workspace.paths.names import within
from fleetd.workspace.process.programs import despite_cancellation
from fleetd.workspace.results import ToolResult
from fleetd.workspace.secrets.masking import NO_SECRETS, Secrets

if TYPE_CHECKING:
    from mcp import Client
    from mcp_types import CallToolResult, ContentBlock, Tool

    from fleetd.workspace.mcp.connection import ServerConnection

MOST_TOOLS = 500
LISTING_BYTES = 2_000_000
_NAME_CHARS = 64

_T = TypeVar("_T")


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

    async def tools(self, name: str, server: McpServer, cwd: str, secrets: Secrets = NO_SECRETS) -> list[McpToolRecord]:
        async def every_page(client: "Client") -> list[McpToolRecord]:
            tools: dict[str, McpToolRecord] = {}
            cursor, size = None, 0
            for _ in range(MOST_TOOLS):
                page = await client.list_tools(cursor=cursor)
                described = [_describe(name, server, tool) for tool in page.tools]
                tools.update((tool.name, tool) for tool in described)
                size += len(msgspec.json.encode(described))
                if len(tools) > MOST_TOOLS or size > LISTING_BYTES:
                    break
                if not (cursor := page.next_cursor):
                    return list(tools.values())
            raise over_limit(f"its list of tools passes {MOST_TOOLS} tools or pages, or {LISTING_BYTES:,} bytes")

        return await self._ask(name, server, cwd, every_page, secrets)

    async def call(
        self,
        name: str,
        server: McpServer,
        cwd: str,
        remote: str,
        arguments: dict[str, Any],
        secrets: Secrets = NO_SECRETS,
    ) -> ToolResult:
        """The text is whole and not masked, because the call itself may have made a secret."""
        result = await self._ask(name, server, cwd, lambda client: client.call_tool(remote, arguments), secrets)
        return ToolResult(_text_of(result), result.is_error)

    async def close(self) -> None:
        """Stop every server. When this returns, or its cancellation does, their processes are gone."""
        self._closings += 1
        self._current.clear()
        for connection in self._alive:
            connection.end("was stopped")
        if self._alive:
            await despite_cancellation(asyncio.wait([connection.life for connection in self._alive]))

    async def _ask(
        self, name: str, server: McpServer, cwd: str, request: Callable[["Client"], Awaitable[_T]], secrets: Secrets
    ) -> _T:
        key = (name, cwd, msgspec.json.encode(server))
        if not self._current:
            closings = self._closings
            await asyncio.to_thread(importlib.import_module, "fleetd.workspace.mcp.connection")
            if closings != self._closings:
                raise wrong_state(f"the MCP server {name} was stopped. It starts again on its next use.")
        from fleetd.workspace.mcp.connection import ServerConnection

        connection = self._current.get(key)
        if connection is None or connection.failure is not None:
            started = connection = self._current[key] = ServerConnection(name, server, cwd, self._toolchain)
            self._alive.add(started)
            started.life.add_done_callback(lambda _: self._alive.discard(started))
        return await connection.ask(request, secrets)


def _describe(name: str, server: McpServer, tool: "Tool") -> McpToolRecord:
    hinted = tool.annotations is not None and tool.annotations.read_only_hint is True
    # The API refuses a whole request for a schema with one of these at its top. The server still checks them.
    schema = {key: value for key, value in tool.input_schema.items() if key not in ("oneOf", "anyOf", "allOf")}
    return McpToolRecord(
        name=_api_name(name, tool.name),
        server=name,
        remote=tool.name,
        description=tool.description or tool.title or tool.name,
        input_schema=schema | {"type": "object"},
        read_only=hinted or tool.name in server.read_only,
    )


def _api_name(server: str, tool: str) -> str:
    """A name that had to be changed, or that another server could also produce, ends in a hash of the original."""
    plain = f"mcp__{server}__{tool}"
    valid = re.sub(r"[^A-Za-z0-9_-]", "_", plain)
    if valid == plain and len(plain) <= _NAME_CHARS and "__" not in f"{server}_":
        return plain
    digest = hashlib.sha256(repr((server, tool)).encode()).hexdigest()[:8]
    return f"{valid[: _NAME_CHARS - 9]}_{digest}"


def _text_of(result: "CallToolResult") -> str:
    text = "\n".join(map(_block_text, result.content))
    if not text.strip() and result.structured_content is not None:
        text = msgspec.json.encode(result.structured_content).decode()
    return text if text.strip() else "(no output)"


def _block_text(block: "ContentBlock") -> str:
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        return f"[resource {block.name}: {block.uri}]"
    if block.type == "resource":
        return getattr(block.resource, "text", f"[binary resource {block.resource.uri}, not shown]")
    return f"[{block.type} of type {block.mime_type}, not shown]"
