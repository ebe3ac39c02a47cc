"""The tools of the owner's MCP servers, as more rows of the table."""

import asyncio
from functools import partial
from typing import Any

import msgspec
import structlog

from fleetd.fleet import holdings
from fleetd.fleet.gates import Gate
from fleetd.fleet.records import McpToolRecord
from fleetd.fleet.tree import Tree
from fleetd.ops.effects import begin_effects
from fleetd.ops.json_schemas import tool_schema_problems
from fleetd.ops.operation import Operation, Request, Via
from fleetd.protocol.errors import FleetError, wrong_state
from fleetd.protocol.params import McpServer
from fleetd.protocol.sizes import TOOL_RESULT_CHARS
from fleetd.runtime.parts import Runtime
from fleetd.workspace.results import ToolResult

log = structlog.get_logger()


async def discover(runtime: Runtime, tree: Tree) -> list[str]:
    """List the servers' tools, and return any problems. A tree does this once, because its tools must not change."""
    record, problems = tree.record, []
    if not record.grants.mcp_servers:
        return []
    secrets = await runtime.secrets_of(tree, tree.trunk).refresh()

    async def tools_of(name: str) -> list[McpToolRecord]:
        try:
            server = _server(runtime, tree, name)
            tools = await runtime.resources.servers(tree).tools(name, server, tree.trunk.cwd, secrets)
            schemas = [tool.input_schema for tool in tools]
            flaws = await runtime.pool.call(tool_schema_problems, schemas, timeout=None)
        except FleetError as error:
            why = runtime.credentials.scrub(error.message)
            log.warning("an MCP server gave no tools", server=name, why=why)
            problems.append(f"The tools of the MCP server {name} are missing; say so if the task needs them: {why}")
            return []
        usable = []
        for tool, flaw in zip(tools, flaws, strict=True):
            if flaw is None:
                usable.append(msgspec.structs.replace(tool, description=secrets.mask(tool.description)))
            else:
                log.warning("an MCP tool was left out", tool=tool.name, why=flaw)
                problems.append(f"The tool {tool.name} is missing; say so if the task needs it: {flaw}")
        return usable

    async with runtime.resources.locked(tree.id):
        if record.mcp_tools is None:
            found = await asyncio.gather(*map(tools_of, record.grants.mcp_servers))
            holdings.set_mcp_tools(tree, [tool for tools in found for tool in tools])
    return problems


def _server(runtime: Runtime, tree: Tree, name: str) -> McpServer:
    server = tree.record.grants.mcp_servers[name] or runtime.settings.now.mcp_servers.get(name)
    if server is None:
        raise wrong_state(f"the MCP server {name} is no longer in the config file: do without its tools")
    return server


def operation(tool: McpToolRecord) -> Operation:
    gate, handler = Gate.ALWAYS if tool.read_only else Gate.WRITES, partial(_call, tool)
    return Operation(
        tool.name, gate, Via.TOOL, dict[str, Any], handler, tool.description, input_schema=tool.input_schema
    )


async def _call(tool: McpToolRecord, request: Request, arguments: dict[str, Any]) -> ToolResult:
    tree, agent = request.me()
    server = _server(request.runtime, tree, tool.server)
    secrets = request.session.secrets
    secrets.now.refuse_placeholders(msgspec.json.encode(arguments).decode())
    await begin_effects(request, writes=not tool.read_only)
    servers = request.runtime.resources.servers(tree)
    result = await servers.call(tool.server, server, agent.cwd, tool.remote, arguments, secrets.now)
    too_long = len(result.text) > TOOL_RESULT_CHARS
    note = f"\n[cut: the result has {len(result.text):,} characters; ask for less]" if too_long else ""
    text = (await secrets.refresh(scan=True)).mask(result.text, 0, TOOL_RESULT_CHARS - len(note))
    return ToolResult(text + note, is_error=result.is_error, masked=True)
