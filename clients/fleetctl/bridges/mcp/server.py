"""The server. Whatever the client sends goes to the guest's socket, and never to the owner's."""

import itertools
import json
from typing import Any

from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server

from fleetctl.bridges.mcp import tools
from fleetctl.bridges.mcp.waiting import WaitTool
from fleetctl.session.lease import leased
from fleetd.protocol import VERSION
from fleetd.protocol.agents import State
from fleetd.protocol.errors import FleetError, wrong_state
from fleetd_client.async_client import AsyncClient
from fleetd_client.wire import Json

# Many clients give up on a call after a minute. This time and `LONGEST_WAIT` together stay below that.
_PATIENCE = 10.0
_OVERVIEWS = ("agents", "log")
_OVERVIEW_CHARS = 500
_CANCELLED = "the user cancelled this server's workers and closed its wallet. To delegate again, they must restart it"

Context = ServerRequestContext[Any]


class GuestTools:
    def __init__(self, id: str, owner: AsyncClient, inside: AsyncClient, offered: dict[str, types.Tool]) -> None:
        self._id, self._owner, self._inside, self._tools = id, owner, inside, offered
        self._waiting = WaitTool(inside)

    async def list_tools(self, context: Context, params: types.PaginatedRequestParams | None) -> types.ListToolsResult:
        if params is not None and params.cursor is not None:
            raise MCPError(types.INVALID_PARAMS, "the tools fit on one page, so there is no cursor")
        return types.ListToolsResult(tools=list(self._tools.values()))

    async def call_tool(self, context: Context, params: types.CallToolRequestParams) -> types.CallToolResult:
        if params.name not in self._tools:
            known = ", ".join(self._tools)
            raise MCPError(types.INVALID_PARAMS, f"there is no tool {params.name[:100]!r}. The tools are: {known}")
        try:
            result = await self._call(context, params.name, params.arguments or {})
        except (FleetError, ConnectionError) as error:
            return types.CallToolResult(content=[types.TextContent(text=str(error))], is_error=True)
        text = json.dumps(result, ensure_ascii=False, separators=(",", ":"))
        return types.CallToolResult(content=[types.TextContent(text=text)], structured_content=result)

    async def _call(self, context: Context, name: str, arguments: Json) -> Json:
        # Only the owner's client can start a daemon that is down, and an ended guest has no socket to say so on.
        if (await self._owner.get(self._id)).state is State.ENDED:
            raise wrong_state(_CANCELLED)
        if name == "wait":
            steps = itertools.count(1)
            report = context.session.report_progress
            return await self._waiting.wait(arguments, lambda action: report(next(steps), message=action))
        result = await self._inside.call(name, Json, arguments)
        return {key: _brief(value) for key, value in result.items()} if name in _OVERVIEWS else result


def _brief(value: Any) -> Any:
    """Cut long texts. A page can hold megabytes, all of which would go into the caller's context."""
    if isinstance(value, dict):
        return {key: _brief(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_brief(item) for item in value]
    if isinstance(value, str) and len(value) > _OVERVIEW_CHARS:
        return f"{value[:_OVERVIEW_CHARS]} [{len(value) - _OVERVIEW_CHARS:,} more characters]"
    return value


async def serve(id: str, socket: str) -> None:
    """Serve a guest until the client closes stdin."""
    async with leased(id), AsyncClient(patience=_PATIENCE) as owner, AsyncClient(socket, patience=_PATIENCE) as inside:
        agent = await owner.get(id)
        offered = tools.tools_of(await inside.discover())
        instructions = tools.INSTRUCTIONS.format(
            cwd=agent.cwd,
            access=agent.access,
            how=tools.CAN_SPAWN if "spawn" in offered else tools.CANNOT_SPAWN,
            limits=(await inside.limits()).summary,
        )
        guest = GuestTools(id, owner, inside, offered)
        server: Server[Any] = Server(
            "fleetd",
            version=VERSION,
            instructions=instructions,
            on_list_tools=guest.list_tools,
            on_call_tool=guest.call_tool,
        )
        async with stdio_server() as (reader, writer):
            await server.run(reader, writer, server.create_initialization_options())
