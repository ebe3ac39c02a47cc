"""The operations that make an agent."""

import asyncio
import os
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import asdict, replace

from fleetd.fleet import attempts, fork, lifecycle, mail
from fleetd.fleet.gates import Gate
from fleetd.fleet.records import AgentRecord, NewAgent
from fleetd.fleet.tree import Tree
from fleetd.model import inheritance
from fleetd.model.entries import Entry
from fleetd.ops import attaching, changes, spawn_checks
from fleetd.ops.operation import Operation, Request, Via
from fleetd.protocol.agents import Access, Agent, Kind, Outcome
from fleetd.protocol.errors import FleetError, invalid, wrong_state
from fleetd.protocol.params import (
    Branch,
    ModelName,
    Name,
    OpenGuest,
    Params,
    RoleName,
    Schema,
    Spawn,
    SpawnChild,
    Text,
    Until,
)
from fleetd.protocol.results import Attached, Branched
from fleetd.runtime.attachments import entry_of


class Delegate(Params, kw_only=True):
    prompt: Text
    name: Annotated[Name, Meta(description="A short label, which the owner sees.")] | None = None
    access: Annotated[Access, Meta(description="`read` for a job that changes nothing. Default: yours.")] | None = None
    role: Annotated[RoleName, Meta(description="Only one that you were told of.")] | None = None
    schema: Schema | None = None
    cwd: Annotated[str, Meta(description="A folder within your workspace to confine it to.")] | None = None
    model: Annotated[ModelName, Meta(description="Only if the owner named one for workers.")] | None = None
    worktree: Annotated[bool, Meta(description="Give it a git worktree and branch, for you to merge.")] = False
    until: (
        Annotated[Until, Meta(description="A command, such as the tests, that must pass before it is done.")] | None
    ) = None
    merge: Annotated[bool, Meta(description="It works in its own copy, which fleetd merges into your workspace.")] = (
        False
    )


async def spawn_trunk(request: Request, params: Spawn) -> Agent:
    runtime, kind = request.runtime, Kind(params.kind)
    if params.prompt is None and kind is Kind.WORKER:
        raise invalid("missing `prompt`: a worker needs a task")
    if params.prompt is None and params.attachments:
        raise invalid("missing `prompt`: attachments go with one")
    if params.schema is not None and kind is Kind.CHAT:
        raise invalid("schema: a chat returns no result, so only a worker can have one")
    prompt = runtime.credentials.scrub(params.prompt or "")
    new, limits, grants, setup = await spawn_checks.for_trunk(runtime, params, kind, prompt, params.schema)
    workers = await spawn_checks.for_attempts(runtime, new, params.attempts) if params.attempts else None
    attached = tuple[Attached, ...]()
    if params.attachments:
        cwd = os.path.realpath(params.cwd)  # a worktree is not made yet
        to = attaching.Recipient.of_new_tree(request, new.id, new.model, cwd, grants, new.tool_limits)
        attached = await attaching.capture(request, to, params.attachments)
    tree, agent = fork.make_trunk(request.committer.registry, new, limits, grants)
    request.runtime.setups.keep(tree.id, setup)
    if workers:
        attempts.begin(tree, prompt, workers, escalates=params.escalate, attached=attached)
    elif prompt:
        lifecycle.tell(tree, agent, prompt, attached)
    return request.committed(tree, agent)


async def guest(request: Request, params: OpenGuest) -> Agent:
    new, limits, grants, setup = await spawn_checks.for_trunk(request.runtime, params, Kind.GUEST, "", None)
    task = await spawn_checks.masked_start(request.runtime, params.task, mail.TASK_CHARS, grants, new.cwd)
    tree, agent = fork.make_trunk(request.committer.registry, new, limits, grants)
    mail.describe_task(tree, agent, task)
    if params.ends_with_workers:
        lifecycle.expect_workers(tree, params.workers)
    request.runtime.setups.keep(tree.id, setup)
    described = request.committed(tree, agent)
    try:
        await request.runtime.resources.worktrees.make_ready(tree, agent)  # its program may work there at once
    except FleetError as error:
        tree, agent = request.committer.loader.get(agent.id)
        lifecycle.give_up(tree, agent, Outcome.FAILED, error.message)
        request.committer.commit(tree)
        raise
    return described


async def _spawn(request: Request, params: SpawnChild) -> tuple[Tree, AgentRecord]:
    runtime = request.runtime
    params.prompt = runtime.credentials.scrub(params.prompt)
    if (me := request.me())[1].kind is Kind.GUEST:  # any other agent did this when its task began
        await runtime.resources.worktrees.make_ready(*me)
    new = await spawn_checks.for_child(runtime, *request.me(), params)
    attached = tuple[Attached, ...]()
    if params.attachments:
        to = attaching.Recipient.of(request, *request.me(), new.model)
        attached = await attaching.capture(request, to, params.attachments)
    tree, parent = request.me()
    return tree, fork.spawn(tree, parent, new, params.prompt, attached)


async def spawn_child(request: Request, params: SpawnChild) -> Agent:
    return request.committed(*await _spawn(request, params))


async def amnemon(request: Request, params: Delegate) -> Agent:
    return await spawn_child(request, SpawnChild(**asdict(params)))


async def mnemon(request: Request, params: Delegate) -> Agent:
    tree, child = await _spawn(request, SpawnChild(**asdict(params)))
    request.runtime.history.fork(request.me()[1], child, request.preamble(tree, child), without_last_response=True)
    return request.committed(tree, child)


async def branch(request: Request, params: Branch) -> Agent:
    """Unlike a spawn, a branch works at fuel 0, and does not count towards `max_spawns`."""
    with request.committer.loader.held(request.find(params.id)[1].id) as (tree, parent):  # It may have ended.
        return await _branch(request, params, tree, parent)


async def _branch(request: Request, params: Branch, tree: Tree, parent: AgentRecord) -> Agent:
    runtime = request.runtime
    if not tree.has_model(parent):
        raise wrong_state(f"{parent.id} has no model, and so no conversation to branch: choose one of its workers")
    if params.prompt is None and params.attachments:
        raise invalid("missing `prompt`: attachments go with one")
    if params.turn is not None and params.turn > parent.turns:
        raise invalid(f"turn: {parent.id} has had {parent.turns}, so there is no turn {params.turn}")
    prompt = runtime.credentials.scrub(params.prompt or "")
    name = await spawn_checks.name_of(runtime, params.name, prompt, "branch", tree.record.grants, parent.cwd)
    attached = tuple[Attached, ...]()
    if params.attachments:  # before the files go back, so that a refusal changes nothing
        attached = await attaching.capture(request, attaching.Recipient.of(request, tree, parent), params.attachments)
    secrets = await asyncio.to_thread(runtime.secrets_of(tree, parent).read)
    if params.keep_later and not params.files:
        raise invalid("keep_later: it only goes with `files`")
    if params.files and not parent.turns:
        raise invalid(f"files: {parent.id} has had no turn to put them back to")
    undone = None
    if params.files:
        undone = await changes.rewind(request, parent.id, params.turn or parent.turns, keep_later=params.keep_later)
    shared: list[Entry] = []
    if params.turn in (None, parent.turns):  # what it has been asked belongs to the conversation, even while unread
        unread = [letter.mail for letter in mail.inbox(tree, parent) if mail.instructs(parent, letter.mail)]
        for item in unread:
            masked = replace(item, text=secrets.mask_known(item.text))
            entry = entry_of(masked, runtime.attachments.contents(tree.id, item), parent.cwd, keep=True)
            shared.append(replace(entry, at=request.committer.clock.wall(), turn=parent.turns))
    new = NewAgent(
        id=request.committer.loader.new_id(),
        name=name,
        kind=Kind.CHAT,
        access=parent.access,
        cwd=parent.cwd,
        model=parent.model,
        effort=parent.effort,
        role=parent.role,
        max_steps=parent.max_steps,
        skills=parent.skills,
    )
    history = runtime.history.entries(parent, params.turn)
    inherits = bool(shared or inheritance.answered_part(history, without_last_response=False))
    child = fork.branch(tree, parent, new, (params.turn or parent.turns) if inherits else 0)
    if inherits:
        runtime.history.fork(parent, child, request.preamble(tree, child), turn=params.turn, unread=shared)
    request.committer.history_rows.inherit_turn_ends(parent, child)
    if prompt:
        lifecycle.tell(tree, child, prompt, attached)
    described = request.committed(tree, child)
    return described if undone is None else Branched(**asdict(described), undo=undone)


def _spawned(agent: Agent) -> dict[str, Any]:
    branch = {"branch": agent.worktree.branch} if agent.worktree and not agent.merge else {}
    return {"id": agent.id, "name": agent.name, "fuel": agent.fuel, "access": agent.access, **branch}


_COST = (
    "It returns the worker's id at once, and the result comes later as mail. Each spawn spends a unit of a finite "
    "depth budget (fuel) and one of the tree's few spawns, so a job of one or two tool calls is not worth delegating."
)
_AMNEMON = (
    "Start a worker with a fresh conversation. It knows nothing but `prompt`, so put in it the goal, the paths, what "
    f"you already know, the owner's constraints, and what to send back. {_COST}"
)
_MNEMON = (
    "Start a worker with a copy of this conversation so far. Use it when the job needs much of what you have read or "
    f"been told; `prompt` then only has to say which part is the worker's. Otherwise `amnemon` is cheaper. {_COST}"
)
_SPAWN_CHILD = "Start a worker with one unit of fuel less than the caller, on the same wallet. It answers at once."
_GUEST = "Open a tree whose trunk has no model. A program drives it on the `socket` in the result."
_BRANCH = "Fork a conversation into a new chat in the same tree. It spends a unit of fuel, and works at fuel 0."
OPERATIONS = [
    Operation("amnemon", Gate.SPAWNS, Via.TOOL, Delegate, amnemon, _AMNEMON, for_model=_spawned),
    Operation("mnemon", Gate.SPAWNS, Via.TOOL, Delegate, mnemon, _MNEMON, for_model=_spawned),
    Operation("spawn", Gate.OWNER, Via.METHOD, Spawn, spawn_trunk, "Start a tree. It answers at once.", Agent),
    Operation("spawn", Gate.SPAWNS, Via.METHOD, SpawnChild, spawn_child, _SPAWN_CHILD, Agent),
    Operation("guest", Gate.OWNER, Via.METHOD, OpenGuest, guest, _GUEST, Agent),
    Operation("branch", Gate.OWNER, Via.METHOD, Branch, branch, _BRANCH, Branched),
]
