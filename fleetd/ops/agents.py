"""Seeing, messaging, stopping and resuming agents."""

from typing import Any

from fleetd.fleet import lifecycle, mail, wallet
from fleetd.fleet.findings import as_text, clip
from fleetd.fleet.gates import Gate
from fleetd.fleet.records import AgentRecord
from fleetd.ops.operation import OnStall, Operation, Request, Via
from fleetd.protocol.agents import Agent
from fleetd.protocol.errors import invalid, wrong_state
from fleetd.protocol.params import Agents, Message, Params, Resume, Target
from fleetd.protocol.results import AgentPage, Cancelled, Inbox
from fleetd.runtime.describe import describe
from fleetd.runtime.parts import Runtime

PAGE = 200
_GLIMPSE_CHARS = 200


def position(cursor: str | None) -> int | None:
    if cursor is not None and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 19):
        raise invalid("cursor: pass the one from the page before, unchanged")
    return None if cursor is None else int(cursor)


async def agents(request: Request, params: Agents) -> AgentPage:
    wanted = params.id or request.caller.tree
    return page_of_agents(request.runtime, request.find(wanted)[1] if wanted else None, params)


def page_of_agents(runtime: Runtime, top: AgentRecord | None, params: Agents) -> AgentPage:
    registry, after = runtime.committer.registry, position(params.cursor)
    records, more = runtime.committer.rows.page(top, ended=params.ended, trunks=params.trunks, after=after, most=PAGE)
    stored = {
        id: registry.tree_of(runtime.committer.rows.tree(id))
        for id in {r.tree for r in records}
        if id not in registry.trees
    }
    listed = [describe(runtime.places, stored.get(r.tree) or registry.trees[r.tree], r) for r in records]
    return AgentPage(listed, str(records[-1].number) if more else None)


def _listing(page: AgentPage) -> dict[str, Any]:
    def glimpse(agent: Agent) -> dict[str, Any]:
        latest = agent.result and clip(as_text(agent.result), _GLIMPSE_CHARS)
        facts = {name: getattr(agent, name) for name in ("id", "name", "kind", "parent", "fuel", "state", "steps")}
        extras = {"waiting_for": agent.waiting_for, "outcome": agent.outcome, "action": agent.action, "result": latest}
        return facts | {name: value for name, value in extras.items() if value}

    return {"agents": [glimpse(agent) for agent in page.agents], "cursor": page.cursor}


async def message(request: Request, params: Message) -> Agent:
    tree, agent = request.find(params.id)
    text = request.runtime.credentials.scrub(params.text)
    if request.caller.id is None:
        lifecycle.tell(tree, agent, text)
    else:
        mail.send(tree, request.me()[1], agent, text)
    return request.committed(tree, agent)


async def agent_cancel(request: Request, params: Target) -> Cancelled:
    tree, agent = request.find(params.id)
    cancelled = lifecycle.cancel(tree, agent, request.me()[1] if request.caller.id else None)
    request.committer.commit(tree)
    if request.call is None:  # a tool's result is stored first, and then the loop waits
        await request.stopped(agent)
    return Cancelled(cancelled)


async def interrupt(request: Request, params: Target) -> Agent:
    tree, agent = request.find(params.id)
    lifecycle.interrupt(tree, agent)
    request.committer.commit(tree)
    await request.stopped(agent)
    return request.describe(agent.id)


async def compact(request: Request, params: Target) -> Agent:
    tree, agent = request.find(params.id)
    lifecycle.ask_to_compact(tree, agent)
    return request.committed(tree, agent)


async def resume(request: Request, params: Resume) -> Agent:
    request.runtime.settings.reload()
    tree, agent = request.find(params.id)
    if not (params.add_tokens or params.add_usd or params.add_spawns or tree.record.pause):
        raise wrong_state(f"the tree of {agent.id} is not paused, and nothing was added to it")
    wallet.resume(tree, params.add_tokens, params.add_usd, params.add_spawns)
    return request.committed(tree, agent)


async def inbox(request: Request, params: Params) -> Inbox:
    tree, agent = request.me()
    taken = mail.take(tree, agent, request.committer.rows.oldest_mail(agent))
    request.committer.commit(tree)
    return Inbox(taken)


OPERATIONS = [
    Operation(
        "agents",
        Gate.ALWAYS,
        Via.BOTH,
        Agents,
        agents,
        "List live agents and what each is doing. An agent sees its own tree, and has no need to poll: "
        "the results of its workers come as mail.",
        AgentPage,
        _listing,
    ),
    Operation(
        "message",
        Gate.ALWAYS,
        Via.BOTH,
        Message,
        message,
        "Send text to an agent, which reads it before its next step. It wakes one that is waiting. "
        "Only the owner's message revives one that has ended.",
        Agent,
        lambda agent: f"Sent to {agent.id}.",
    ),
    Operation(
        "agent_cancel",
        Gate.ALWAYS,
        Via.BOTH,
        Target,
        agent_cancel,
        "Stop an agent and the workers below it. Its findings so far go to its parent. "
        "An agent may cancel any worker of its tree but itself and its ancestors.",
        Cancelled,
        on_stall=OnStall.ACT,
    ),
    Operation(
        "interrupt",
        Gate.OWNER,
        Via.METHOD,
        Target,
        interrupt,
        "Stop a chat's turn, its workers and its wakeups, and leave it idle.",
        Agent,
        on_stall=OnStall.ACT,
    ),
    Operation(
        "compact",
        Gate.OWNER,
        Via.METHOD,
        Target,
        compact,
        "Replace an agent's conversation by a summary before its next step. It answers at once.",
        Agent,
    ),
    Operation(
        "resume",
        Gate.OWNER,
        Via.METHOD,
        Resume,
        resume,
        "Raise the limits of an agent's tree, and go on from the step where it paused.",
        Agent,
    ),
    Operation(
        "inbox",
        Gate.GUEST,
        Via.METHOD,
        Params,
        inbox,
        "Take the guest's oldest mail: messages, and the outcomes of its workers. Ask until it is empty.",
        Inbox,
    ),
]
