"""Asking a tree's MCP servers for their tools and instructions. It is repeated only for new write access."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from fnmatch import fnmatchcase
from functools import partial

import msgspec
import structlog
from msgspec.structs import replace

from fleetd.fleet import holdings
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree
from fleetd.fleet.tree_records import Activity, Grants, McpToolRecord
from fleetd.ops.json_schemas import tool_schema_problems
from fleetd.protocol.agents import Access
from fleetd.protocol.errors import FleetError
from fleetd.runtime import mcp_sources
from fleetd.runtime.allow_lists import allow_list
from fleetd.runtime.mcp_sandbox import in_sandbox
from fleetd.runtime.parts import Runtime
from fleetd.runtime.recorder import reach_of
from fleetd.workspace.mcp.entries import loads_from_its_folder, with_paths_from
from fleetd.workspace.mcp.servers import Listing, Target
from fleetd.workspace.process.programs import despite_cancellation
from fleetd.workspace.secrets.masking import Secrets

DECLARED_TOOLS = 60
DECLARED_BYTES = 50_000
INSTRUCTION_CHARS = 10_000
START_SECONDS = 30.0
"""A server from another agent's files has this long to list its tools, so that a stale one cannot stall each run."""
log = structlog.get_logger()


async def target_of(runtime: Runtime, tree: Tree, agent: AgentRecord, name: str) -> Target:
    grants, scrub = tree.record.grants, runtime.credentials.scrub
    server = await asyncio.to_thread(mcp_sources.server_named, name, grants, runtime.settings.now, scrub)
    found = grants.found_mcp_servers.get(name)
    if found and found.server:
        launch = partial(in_sandbox, partial(runtime.commands.apart, tree, agent, "", 0), server, found.folder)
        return Target(name, server, agent.cwd, launch, allow_list(tree))
    if found and found.folder:
        folder = os.path.join(agent.cwd, os.path.expanduser(found.folder))
        return Target(name, server, await asyncio.to_thread(os.path.realpath, folder))
    if found and len(found.keys) == 1 and loads_from_its_folder(server):
        # The person set it up for every project, and no project's files may choose what runs outside the sandbox.
        os.makedirs(folder := os.path.realpath(runtime.places.state_path("mcp")), mode=0o700, exist_ok=True)
        return Target(name, with_paths_from(agent.cwd, server), folder)
    return Target(name, server, agent.cwd)


async def discover(runtime: Runtime, tree: Tree) -> list[str]:
    """Returns what the agent should be told of the servers that gave no tools."""
    grants, problems = tree.record.grants, []
    if _is_done(tree) or not (names := mcp_sources.names_of(grants)):
        return []
    secrets = await runtime.secrets_of(tree, tree.trunk).refresh()

    async def listing_of(name: str) -> Listing:
        try:
            return await _listing(runtime, tree, name, secrets)
        except FleetError as error:
            why = runtime.credentials.scrub(error.message)
            log.warning("an MCP server gave no tools", server=name, why=why)
            problems.append(f"The tools of the MCP server {name} are missing; say so if the task needs them: {why}")
            return Listing([], "")

    async with runtime.resources.locked(tree.id):
        if not _is_done(tree):
            async with _recorded(runtime, tree):
                listings = dict(zip(names, await asyncio.gather(*map(listing_of, names)), strict=True))
            tools = _with_largest_deferred([listing.tools for listing in listings.values()])
            instructions = {name: each.instructions for name, each in listings.items() if each.instructions}
            holdings.set_mcp_tools(tree, tools, instructions)
            usable = {tool.server for tool in tools if tool.read_only}
            if _only_reads(tree) and (unused := [n for n in names if n not in usable]):
                problems.append(
                    f"You are read-only, so you have no tools of these MCP servers: {', '.join(unused)}. If the task "
                    "needs them, say that the owner can set `read_only` or `trust_read_only_hints` in fleetd's config."
                )
    return problems


def _is_done(tree: Tree) -> bool:
    return tree.record.mcp_tools is not None and not tree.record.mcp_tools_outdated


def _only_reads(tree: Tree) -> bool:
    return all(agent.access is Access.READ for agent in tree.agents.values())


async def _listing(runtime: Runtime, tree: Tree, name: str, secrets: Secrets) -> Listing:
    grants, target = tree.record.grants, await target_of(runtime, tree, tree.trunk, name)
    if _only_reads(tree) and not (target.server.read_only or target.server.trust_read_only_hints):
        return Listing([], "")
    timeout = START_SECONDS if name in grants.found_mcp_servers else None
    listing = await runtime.resources.servers(tree).listing(target, secrets, timeout)
    tools = [tool for tool in listing.tools if _is_wanted(tool, grants)]
    # The API would refuse each request that declared a tool with a flaw. As a deferred one, it still works.
    flaws = await runtime.pool.call(tool_schema_problems, [tool.input_schema for tool in tools], timeout=None)
    tools = [
        replace(tool, description=secrets.mask(tool.description), deferred=flaw is not None)
        for tool, flaw in zip(tools, flaws, strict=True)
    ]
    cut = f"\n[cut at {INSTRUCTION_CHARS:,} characters]" * (len(listing.instructions) > INSTRUCTION_CHARS)
    return Listing(tools, secrets.mask(listing.instructions, 0, INSTRUCTION_CHARS) + cut)


def _is_wanted(tool: McpToolRecord, grants: Grants) -> bool:
    found = grants.found_mcp_servers.get(tool.server)
    if found and found.only is not None and tool.remote not in found.only:
        return False
    names = (tool.name, f"mcp__{tool.server}__{tool.remote}")
    return not any(fnmatchcase(name, pattern) for name in names for pattern in grants.denied_mcp_tools)


def _with_largest_deferred(by_server: list[list[McpToolRecord]]) -> list[McpToolRecord]:
    """Requests carry the definitions of whole servers, the smallest first, for as long as they fit."""
    count = size = 0
    deferred: set[str] = set()
    for own_size, tools in sorted(((len(msgspec.json.encode(t)), t) for t in by_server), key=lambda pair: pair[0]):
        if count + len(tools) <= DECLARED_TOOLS and size + own_size <= DECLARED_BYTES:
            count, size = count + len(tools), size + own_size
        else:
            deferred.update(tool.name for tool in tools)
    return [replace(tool, deferred=tool.deferred or tool.name in deferred) for tools in by_server for tool in tools]


@asynccontextmanager
async def _recorded(runtime: Runtime, tree: Tree) -> AsyncIterator[None]:
    """A project's server can change the workspace as it starts, and undo must cover that. The caller holds the lock."""
    trunk, recorder = tree.trunk, runtime.resources.checkpoints.recorder
    found = tree.record.grants.found_mcp_servers
    names = [name for name, each in found.items() if each.server and each.server.command]
    if not names or trunk.access is Access.READ:
        yield
        return
    reach = await asyncio.to_thread(reach_of, trunk.cwd, sandboxed=True)
    activity = Activity(trunk.id, trunk.root, reach, f"starting the MCP servers {', '.join(names)}", 0)
    await recorder.begin(tree, activity)
    try:
        runtime.committer.commit(tree)
        await runtime.committer.syncer.durable()
        yield
    finally:
        holdings.end_activity(tree, activity, time.time_ns())
        await despite_cancellation(recorder.scan(tree, trunk.root))
