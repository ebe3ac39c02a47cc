"""The table of operations as a model sees it: a list of tools, and a result for every call."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import msgspec
import structlog

from fleetd.agent.prompts import SYSTEM_PROMPT
from fleetd.agent.session import Session
from fleetd.fleet.findings import as_text
from fleetd.fleet.gates import Caller, Gate, caller_for
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree
from fleetd.model.conversation import Preamble, ToolSpec
from fleetd.model.entries import Call
from fleetd.ops import mcp_discovery, mcp_tools, saved_commands
from fleetd.ops.descriptions import Powers, fitted
from fleetd.ops.effects import end_effects
from fleetd.ops.mcp_search import with_search
from fleetd.ops.operation import Operation, Request, Via
from fleetd.ops.table import view_of
from fleetd.protocol.errors import FleetError, invalid
from fleetd.protocol.validation import checked
from fleetd.runtime.agent_processes import AgentSockets
from fleetd.runtime.parts import Runtime
from fleetd.runtime.secrets import AgentSecrets
from fleetd.runtime.workspaces import workspace_of
from fleetd.store.journal import JournalError
from fleetd.workspace.paths.confine import Workspace
from fleetd.workspace.results import ToolResult
from fleetd.workspace.setup.found import Prompt, Setup

log = structlog.get_logger()
_NOT_SHOWN = {
    "attachments",
    "key",
    "trunks",
    "folder",
    "subfolders",
    "kind",
    "search",
    "page_size",
    "ignore_case",
    "context",
    "files_only",
}
_NOISE = {"title", "default", "pattern", "minLength", "maxLength", "additionalProperties"}


class Tools:
    def __init__(self, runtime: Runtime, sessions: Mapping[str, Session], sockets: AgentSockets) -> None:
        self._runtime, self._sessions, self._sockets = runtime, sessions, sockets

    async def enter(self, tree: Tree, agent: AgentRecord) -> tuple[Workspace, AgentSecrets]:
        await self._runtime.resources.worktrees.make_ready(tree, agent)
        return workspace_of(self._runtime.places, tree, agent), self._runtime.secrets_of(tree, agent)

    async def prepare(self, tree: Tree) -> list[str]:
        return await mcp_discovery.discover(self._runtime, tree)

    def setup(self, tree: Tree) -> Setup:
        return self._runtime.setups.of(tree.id)

    async def saved_command(self, session: Session, prompt: Prompt, arguments: str) -> str:
        return await saved_commands.text_of(self._runtime, session, prompt, arguments)

    @staticmethod
    def preamble(tree: Tree, agent: AgentRecord) -> Preamble:
        caller = caller_for(tree, agent)
        powers = Powers.of(caller.gates, tree.record.grants)
        if not (tree.record.mcp_tools or caller.tool_limits):
            return _usual_preamble(caller.gates, powers)
        view = _view(tree, caller)
        return _preamble_of(view, powers, mcp_tools.instructions(tree, view))

    async def run(self, session: Session, call: Call) -> ToolResult:
        try:
            op = _view(session.tree, session.caller).get(call.name)
            if op is None:
                raise invalid(f"there is no tool named {call.name}: use the tools that you were given")
            request = Request(self._runtime, self._sessions, self.preamble, session.caller, call, self._sockets)
            try:
                result = await op.handler(request, checked(call.input, op.params))
            finally:
                await end_effects(request)
        except JournalError:
            raise
        except FleetError as error:
            return ToolResult(error.message, is_error=True)
        except Exception as error:
            log.exception("a tool failed", agent=session.agent.id, tool=call.name)
            return ToolResult(f"{call.name} failed: {error!r}", is_error=True)
        if isinstance(result, ToolResult):
            return result
        return ToolResult(as_text(op.for_model(result) if op.for_model else result))


def _view(tree: Tree, caller: Caller) -> dict[str, Operation]:
    view = view_of(caller.gates, Via.TOOL)
    if not (tree.record.mcp_tools or caller.tool_limits):
        return view
    of_servers = (op for op in map(mcp_tools.operation, tree.record.mcp_tools or ()) if op.gate in caller.gates)
    return with_search({op.name: op for op in (*view.values(), *of_servers) if caller.may_use(op.name)})


def _preamble_of(view: dict[str, Operation], powers: Powers, instructions: str = "") -> Preamble:
    specs = [
        ToolSpec(op.name, op.description, op.input_schema)
        if op.input_schema
        else fitted(ToolSpec(op.name, op.description, tool_schema(op.params)), powers)
        for op in view.values()
        if not op.deferred
    ]
    return Preamble.of(SYSTEM_PROMPT + instructions, specs)


@cache
def _usual_preamble(gates: frozenset[Gate], powers: Powers) -> Preamble:
    return _preamble_of(view_of(gates, Via.TOOL), powers)


@cache
def tool_schema(params: type) -> dict[str, Any]:
    """The JSON Schema of a tool's params. It is brief, because each request pays for it. The daemon checks the rest."""
    (top,), definitions = msgspec.json.schema_components([params], ref_template="{name}")
    struct = definitions[top["$ref"]]

    def brief(schema: dict[str, Any]) -> dict[str, Any]:
        if "anyOf" in schema:
            return brief(schema["anyOf"][0])
        if "$ref" in schema:
            schema = {"type": "string", "enum": definitions[schema["$ref"]]["enum"], **schema}
        return {key: value for key, value in schema.items() if key not in _NOISE and key != "$ref"}

    properties = {name: brief(field) for name, field in struct["properties"].items() if name not in _NOT_SHOWN}
    return {"type": "object", "properties": properties, "required": struct["required"]}
