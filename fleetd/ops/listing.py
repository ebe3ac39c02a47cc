"""`agents`: the list of agents, and of the runs that they belong to."""

import asyncio
import os
from functools import partial
from typing import Any

from fleetd.fleet.findings import as_text, clip
from fleetd.fleet.gates import Gate
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree
from fleetd.ops import listed_texts
from fleetd.ops.operation import Operation, Request, Via
from fleetd.protocol.agents import Agent
from fleetd.protocol.errors import invalid
from fleetd.protocol.params import Agents
from fleetd.protocol.results import AgentPage
from fleetd.runtime import search
from fleetd.runtime.describe import describe
from fleetd.runtime.parts import Runtime
from fleetd.store import listing
from fleetd.store.listing import Filter, Scope

PAGE = 200
_PREVIEW_CHARS = 200


def position(cursor: str | None) -> int | None:
    if cursor is not None and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 19):
        raise invalid("cursor: pass the one from the page before, unchanged")
    return None if cursor is None else int(cursor)


async def agents(request: Request, params: Agents) -> AgentPage:
    runtime, scope, most = request.runtime, _scope(request.subtree(params.id), params), _page_size(params)
    journal, syncer, query = runtime.committer.journal, runtime.committer.syncer, params.search
    said = None if query is None else search.folded(query).encode(errors="replace")
    wanted = Filter(folder=await _real_folder(params.folder), subfolders=params.subfolders, kind=params.kind, said=said)
    found: dict[int, int] | None = None
    if query is not None:
        await search.update_index(runtime.committer)
    if wanted.folder or wanted.kind or query:
        await syncer.or_fail()
        found = await journal.in_thread(lambda: listing.matching(journal.path, scope, wanted, most + 1))
    numbers = list(found or ())
    records, more = listing.page(journal, scope, most, None if found is None else numbers[:most])
    last = records[-1].number if more else numbers[most - 1] if len(numbers) > most else None
    trees = _trees_of(runtime, records)
    listed = [describe(runtime.places, trees[record.tree], record) for record in records]
    if listed and (query or request.call is None):  # A tool's result has no task.
        grants = {id: tree.record.grants for id, tree in trees.items()}
        hits = {record.id: found[record.number] for record in records} if found else {}
        listed = await journal.in_thread(partial(listed_texts.complete, runtime, listed, grants, query, hits))
    return AgentPage(listed, None if last is None else str(last))


def page_of_agents(runtime: Runtime, top: AgentRecord | None, params: Agents) -> AgentPage:
    """A page of agents as they are stored, with no filter, which needs no await."""
    records, more = listing.page(runtime.committer.journal, _scope(top, params), _page_size(params))
    trees = _trees_of(runtime, records)
    listed = [describe(runtime.places, trees[record.tree], record) for record in records]
    return AgentPage(listed, str(records[-1].number) if more else None)


def _scope(top: AgentRecord | None, params: Agents) -> Scope:
    return Scope(top=top, ended=params.ended, trunks=params.trunks, after=position(params.cursor))


def _page_size(params: Agents) -> int:
    return min(params.page_size or PAGE, PAGE)


async def _real_folder(folder: str | None) -> str | None:
    """The folder need not exist any more."""
    if folder is None:
        return None
    if not os.path.isabs(folder) or "\0" in folder:
        raise invalid("folder: give an absolute path")
    return await asyncio.to_thread(os.path.realpath, folder)


def _trees_of(runtime: Runtime, records: list[AgentRecord]) -> dict[str, Tree]:
    registry, rows = runtime.committer.registry, runtime.committer.rows
    return {id: registry.trees.get(id) or registry.tree_of(rows.tree(id)) for id in {each.tree for each in records}}


def _for_model(page: AgentPage) -> dict[str, Any]:
    def summary(agent: Agent) -> dict[str, Any]:
        latest = agent.result and clip(as_text(agent.result), _PREVIEW_CHARS)
        facts = {name: getattr(agent, name) for name in ("id", "name", "kind", "parent", "fuel", "state", "steps")}
        extras = {"waiting_for": agent.waiting_for, "outcome": agent.outcome, "action": agent.action, "result": latest}
        return facts | {name: value for name, value in extras.items() if value}

    return {"agents": [summary(agent) for agent in page.agents], "cursor": page.cursor}


_AGENTS = (
    "List live agents and what each is doing. An agent sees its own tree, and has no need to poll: "
    "the results of its workers come as mail."
)
OPERATIONS = [Operation("agents", Gate.ALWAYS, Via.BOTH, Agents, agents, _AGENTS, AgentPage, _for_model)]
