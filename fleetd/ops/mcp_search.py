"""`mcp_search` and `mcp_call`, which stand in for the MCP tools whose definitions requests do not carry.

A definition arrives as a tool's result. So the list of tools never changes, and the cache and earlier thinking hold.
"""

import math
import re
from collections import defaultdict
from difflib import get_close_matches
from functools import partial
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from fleetd.fleet.gates import Gate
from fleetd.ops.operation import Operation, Request, Via
from fleetd.protocol.errors import invalid
from fleetd.protocol.params import Params
from fleetd.workspace.results import ToolResult

MOST_DEFINITIONS = 5
_MOST_NAMES = 100
_LISTED_CHARS = 4_000
_SEARCH = "Find MCP tools that are not in your list, and get their definitions. Then use `mcp_call`. They are:\n"
_CALL = "Call a tool that `mcp_search` found."
View = dict[str, Operation]


class Search(Params, kw_only=True):
    query: Annotated[str, Meta(max_length=1_000, description="Keywords, or the names of tools.")]


class CallFound(Params, kw_only=True):
    name: str
    arguments: dict[str, Any] = msgspec.field(default_factory=dict)


def with_search(view: View) -> View:
    """The two tools reach only what is in the view, so this must come after all that narrows it."""
    deferred = {name: op for name, op in view.items() if op.deferred}
    if not deferred:
        return view
    search = Operation("mcp_search", Gate.ALWAYS, Via.TOOL, Search, partial(_search, deferred), _described(deferred))
    call = Operation("mcp_call", Gate.ALWAYS, Via.TOOL, CallFound, partial(_call, view), _CALL)
    return view | {search.name: search, call.name: call}


def _described(deferred: View) -> str:
    """Each server has an equal share of the room for names."""
    by_prefix = defaultdict(list)
    for name in deferred:
        server, _, tool = name.removeprefix("mcp__").partition("__")
        by_prefix[f"mcp__{server}__"].append(tool)
    lines, room = [], _LISTED_CHARS // len(by_prefix)
    for prefix, tools in by_prefix.items():
        names = ", ".join(tools)
        shown = names if len(names) <= room else f"{names[:room].rpartition(', ')[0]}, … ({len(tools)} in all)"
        lines.append(f"{prefix}: {shown}")
    return _SEARCH + "\n".join(lines)


async def _search(deferred: View, request: Request, params: Search) -> ToolResult:
    asked = set(re.findall(r"[\w-]+", params.query))
    named = [op for name, op in deferred.items() if name in asked or name.split("__", 2)[-1] in asked]
    is_exact = len(named) >= len(asked)
    found = named if is_exact else list({op.name: op for op in (*named, *_ranked(deferred, params.query))}.values())
    if not found:
        return ToolResult("No tool matches. Try other words, or the name of a server to list its tools.")
    lines = [
        msgspec.json.encode({"name": op.name, "description": op.description, "input_schema": op.input_schema}).decode()
        for op in found[:MOST_DEFINITIONS]
    ]
    if rest := found[MOST_DEFINITIONS:]:
        names = ", ".join(op.name for op in rest[:_MOST_NAMES])
        lines.append(f"{len(rest)} more match. Search for a name to get its definition: {names}")
    return ToolResult("\n".join(lines))


def _ranked(deferred: View, query: str) -> list[Operation]:
    """A rare word counts for more than a common one, and a word in the name for more than one in the description."""
    texts = {name: (name.lower(), op.description.lower()) for name, op in deferred.items()}
    scores: dict[str, float] = defaultdict(float)
    for word in dict.fromkeys(re.findall(r"[^\W_]+", query.lower())[:20]):
        stem = word.removesuffix("s") if len(word) > 3 else word
        hits = {name: 3 if stem in own else 1 for name, (own, text) in texts.items() if stem in own or stem in text}
        for name, weight in hits.items():
            scores[name] += weight * math.log(1 + len(texts) / len(hits))
    return [deferred[name] for name in sorted(scores, key=lambda name: (-scores[name], len(name)))]


async def _call(view: View, request: Request, params: CallFound) -> Any:
    tools = [name for name in view if name.startswith("mcp__")]
    if params.name not in tools:
        close = get_close_matches(params.name[:100], tools, 1)
        advice = f"did you mean {close[0]}?" if close else "find its name with `mcp_search`"
        raise invalid(f"you have no MCP tool named {params.name[:100]}: {advice}")
    return await view[params.name].handler(request, params.arguments)
