"""Mending the small breaches of the protocol for which the `mcp` package would refuse a whole list or result."""

import json
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import mcp_types
from anyio.abc import ObjectReceiveStream
from mcp.shared.message import SessionMessage


@asynccontextmanager
async def tolerant(transport: AbstractAsyncContextManager[Any]) -> AsyncIterator[Any]:
    async with transport as (incoming, outgoing):
        yield _Mended(incoming), outgoing


class _Mended(ObjectReceiveStream[SessionMessage | Exception]):
    def __init__(self, incoming: ObjectReceiveStream[SessionMessage | Exception]) -> None:
        self._incoming = incoming

    async def receive(self) -> SessionMessage | Exception:
        item = await self._incoming.receive()
        if isinstance(item, SessionMessage) and isinstance(item.message, mcp_types.JSONRPCResponse):
            _mend(item.message.result)
        return item

    async def aclose(self) -> None:
        await self._incoming.aclose()


def _mend(result: dict[str, Any]) -> None:
    if isinstance(tools := result.get("tools"), list):
        result["tools"] = [_tool(tool) for tool in tools if isinstance(tool, dict)]
    if "structuredContent" in result and result.get("content") is None:
        result["content"] = []
    if isinstance(content := result.get("content"), list):
        result["content"] = list(map(_block, content))


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    """A union of objects often has no `type`. The schema of the output is not used."""
    given = tool.get("inputSchema")
    schema = (given if isinstance(given, dict) else {}) | {"type": "object"}
    if isinstance(properties := schema.pop("properties", None), dict):
        schema["properties"] = {name: form if isinstance(form, dict) else {} for name, form in properties.items()}
    if not isinstance(schema.get("required"), list):
        schema.pop("required", None)
    return {key: value for key, value in tool.items() if key != "outputSchema"} | {"inputSchema": schema}


def _block(block: object) -> object:
    """A block of an unknown kind is shown as its JSON."""
    try:
        mcp_types.CallToolResult.model_validate({"content": [block]}, by_name=False)
    except ValueError:
        return {"type": "text", "text": json.dumps(block, ensure_ascii=False)}
    return block
