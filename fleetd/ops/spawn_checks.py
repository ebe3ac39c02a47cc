"""Checking what a new agent is asked to be. All that can be refused is refused here, before anything exists."""

import asyncio
import copy
import os
import re
from typing import Any

import msgspec
from msgspec.structs import replace

from fleetd.fleet import fork
from fleetd.fleet.gates import caller_for
from fleetd.fleet.limits import choose
from fleetd.fleet.records import AgentRecord, NewAgent, ToolLimit
from fleetd.fleet.tree import Tree
from fleetd.fleet.tree_records import Grants
from fleetd.model.prices import UNPRICED
from fleetd.ops import finishing_checks, grant_checks, json_schemas, model_names, own_setup, roles
from fleetd.protocol import sizes
from fleetd.protocol.agents import Access, ApprovalPolicy, Kind, LimitChoices, Limits, chosen_effort
from fleetd.protocol.errors import invalid, over_limit
from fleetd.protocol.params import OpenGuest, Spawn, SpawnChild
from fleetd.runtime.parts import Runtime
from fleetd.runtime.workspaces import workspace_of
from fleetd.workspace.git import worktrees
from fleetd.workspace.paths.confine import Workspace, check_workspace, locate
from fleetd.workspace.secrets.masking import without_placeholders
from fleetd.workspace.setup.found import Setup

_NAME_CHARS = 24
_FILLER = {"a", "an", "the", "please", "of", "to", "in", "this", "that", "and", "is", "each", "all", "you", "are"}


def name_from(prompt: str) -> str:
    words = [word for word in re.findall(r"[^\W_]+", without_placeholders(prompt)[:200].lower()) if word not in _FILLER]
    return "-".join(words[:3])[:_NAME_CHARS].rstrip("-")


async def name_of(runtime: Runtime, chosen: str | None, prompt: str, otherwise: str, grants: Grants, cwd: str) -> str:
    """A name goes to the model and into the names of branches, so one that is made from the prompt holds no secret."""
    if name := runtime.credentials.scrub(chosen or "").strip():
        return name
    return name_from(await masked_start(runtime, prompt, 200, grants, cwd)) or otherwise


async def masked_start(runtime: Runtime, text: str, chars: int, grants: Grants, cwd: str) -> str:
    """The start of a text, without the secrets that an agent in this folder is kept from."""
    if not text:
        return ""
    secrets = runtime.secrets_for(grants, cwd)
    return (await asyncio.to_thread(secrets.read)).mask(text, 0, min(len(text), chars))


async def tree_limits(runtime: Runtime, chosen: LimitChoices, models: list[str], workers: int = 1) -> Limits:
    settings = runtime.settings.now
    unpriced = [model for model in models if not await is_priced(runtime, model)]
    limits = choose(settings.limits, chosen, priced=len(unpriced) < len(models), workers=workers)
    if unpriced:
        await check_no_dollar_limit(runtime, limits, unpriced[0])
    return limits


async def is_priced(runtime: Runtime, model: str) -> bool:
    return await runtime.catalog.price(model, runtime.settings.now.of_model(model)) is not UNPRICED


async def check_no_dollar_limit(runtime: Runtime, limits: Limits, model: str) -> None:
    if limits.max_tree_usd is not None or runtime.settings.now.daily_usd is not None:
        limit = "max_tree_usd" if limits.max_tree_usd is not None else "daily_usd"
        problem = f"the price of {model} is not known, so {limit} could not be kept."
        prices = f'`input` and `output` prices under [models."{model}"] in the config file'
        full_name = model_names.chosen(model, await runtime.catalog.newest())
        if full_name != model and not runtime.transport.endpoint(model).is_anthropics:
            raise invalid(
                f"{problem} A family's name stands for a model only on Anthropic's own API, not on a gateway. "
                f"Use the model's full name, such as {full_name}. If the server does call it {model}, give {prices}"
            )
        raise invalid(f"{problem} Give {prices}")


async def for_trunk(
    runtime: Runtime, params: Spawn | OpenGuest, kind: Kind, prompt: str, schema: dict[str, Any] | None
) -> tuple[NewAgent, Limits, Grants, Setup]:
    if len(msgspec.json.encode((params.env, params.mcp_servers))) > sizes.ENV_BYTES:  # stored at each change
        raise over_limit(f"env and mcp_servers are larger than {sizes.ENV_BYTES:,} bytes: send only what is needed")
    _check_asking(params)
    settings = runtime.settings.reload()
    asks = settings.allow_questions if params.allow_questions is None else params.allow_questions
    plans = isinstance(params, Spawn) and params.plan
    asked_model = await model_names.for_new_tree(runtime, params.model)
    model = asked_model or settings.model
    worker_model = await model_names.for_new_tree(runtime, params.worker_model) or settings.worker_model
    grants = Grants(
        allow_schedule=params.allow_schedule,
        allow_questions=asks and params.approvals is ApprovalPolicy.ASK,
        allow_network=params.allow_network,
        approvals=params.approvals,
        worker_model=worker_model,
        effort=chosen_effort(params.effort, settings.effort),
        mcp_servers={**dict.fromkeys(settings.mcp_servers), **params.mcp_servers},
    )
    cwd, setup, grants = await asyncio.to_thread(_look_at_folder, runtime, params, grants)
    role = roles.find(setup, params.role if isinstance(params, Spawn) else None)
    model = asked_model or roles.model_of(role, [model, worker_model or model, *settings.child_models]) or model
    for name in (model, worker_model or model):
        runtime.transport.endpoint(name).check()
    workers = params.workers if isinstance(params, OpenGuest) else params.attempts or 1
    limits = await tree_limits(runtime, params.limits, [model, worker_model or model], workers)
    name = await name_of(runtime, params.name, prompt, kind.value, grants, cwd)
    access = Access.WRITE if plans else roles.access_of(role, params.access)  # It is checked for what a yes gives.
    new = NewAgent(id="", name=name, kind=kind, access=access, cwd=cwd, model=model, schema=schema, planning=plans)
    new.tool_limits = (ToolLimit(None, tuple(setup.denied.tools)),) if setup.denied.tools else ()
    roles.give(new, role, grants.effort)
    if isinstance(params, Spawn):
        await finishing_checks.add_finishing(new, params, grants.until)
        finishing_checks.check_attempts(params, new)
    has_attempts = isinstance(params, Spawn) and params.attempts is not None
    worktree = params.worktree or bool(new.merge) or roles.wants_worktree(role, new, access)
    return await _completed(runtime, new, worktree=worktree and not has_attempts), limits, grants, setup


def _check_asking(params: Spawn | OpenGuest) -> None:
    plans = isinstance(params, Spawn) and params.plan
    if params.approvals is ApprovalPolicy.DENY and (plans or params.allow_questions):
        name = "plan" if plans else "allow_questions"
        raise invalid(f"{name}: it needs your answer, and `approvals` set to deny says that nobody is there to give it")
    if plans and params.access is Access.READ:
        raise invalid("plan: it starts read-only by itself, and a yes gives write access, so leave out read access")
    if isinstance(params, Spawn) and plans and params.attempts is not None:
        raise invalid("plan: each attempt would have a plan of its own. Get one plan first, and make it their task")


def _look_at_folder(runtime: Runtime, params: Spawn | OpenGuest, grants: Grants) -> tuple[str, Setup, Grants]:
    """The real workspace, its set-up, and the grants with all that they add. This blocks."""
    cwd = check_workspace(params.cwd, params.access, runtime.places.hidden)
    project = runtime.settings.now.project_of(cwd)
    grants = grant_checks.with_project(grants, params, project, cwd, runtime.places.hidden, runtime.credentials.scrub)
    return cwd, *own_setup.read_setup(runtime, replace(grants, until=project.until), cwd)


async def for_attempts(runtime: Runtime, trunk: NewAgent, count: int) -> list[NewAgent]:
    """Each attempt is what the trunk was asked to be."""
    copies = [replace(copy.deepcopy(trunk), name=f"attempt-{number}") for number in range(1, count + 1)]
    return [await _completed(runtime, each, worktree=True) for each in copies]


async def for_child(runtime: Runtime, tree: Tree, parent: AgentRecord, params: SpawnChild) -> NewAgent:
    fork.check_spawn(tree, parent)
    usual = tree.record.grants.worker_model or parent.model
    role = roles.find(runtime.setups.of(tree.id), params.role) if params.role else None
    allowed = dict.fromkeys((usual, parent.model, *runtime.settings.now.child_models))
    model = params.model or roles.model_of(role, list(allowed)) or usual
    if model not in allowed:
        raise invalid(f"model: the owner allows only {', '.join(sorted(allowed))}")
    if model not in (parent.model, usual):
        runtime.transport.endpoint(model).check()
    if model not in (parent.model, usual) and not await is_priced(runtime, model):
        await check_no_dollar_limit(runtime, tree.record.limits, model)
    access, cwd = roles.access_of(role, params.access or parent.access), parent.cwd
    if params.cwd is not None and params.cwd != cwd:
        if "\0" in params.cwd:
            raise invalid("cwd: a path cannot hold a NUL character")
        cwd = await asyncio.to_thread(os.path.realpath, os.path.join(parent.cwd, params.cwd))
        fork.check_within(parent, cwd)
        await asyncio.to_thread(_check_folder, workspace_of(runtime.places, tree, parent), cwd, access)
    if params.worktree and parent.access is Access.READ:
        raise invalid("worktree: a read-only agent cannot make one, because that adds a branch to the repository")
    if params.until and parent.kind is not Kind.GUEST and not caller_for(tree, parent).may_use("bash"):
        raise invalid("until: it is a command, and you may not run commands. Leave it out")
    if parent.kind is Kind.GUEST:
        name = await name_of(runtime, params.name, params.prompt, "worker", tree.record.grants, parent.cwd)
    else:  # A model knows a secret only by its placeholder.
        name = runtime.credentials.scrub(params.name or "").strip() or name_from(params.prompt) or "worker"
    new = NewAgent(id="", name=name, kind=Kind.WORKER, access=access, cwd=cwd, model=model, schema=params.schema)
    roles.give(new, role, tree.effort_of(parent))
    # The project's check is for a task that the owner set, and not for the parts that an agent splits it into.
    usual_until = tree.record.grants.until if parent.kind is Kind.GUEST else None
    await finishing_checks.add_finishing(new, params, usual_until, tree, parent)
    worktree = params.worktree or new.merge is not None or roles.wants_worktree(role, new, parent.access)
    return await _completed(runtime, new, worktree=worktree)


def _check_folder(parent: Workspace, path: str, access: Access) -> None:
    check_workspace(locate(parent, path), access, ())  # `locate` refuses what is hidden


async def _completed(runtime: Runtime, new: NewAgent, *, worktree: bool) -> NewAgent:
    if new.schema is not None:
        await json_schemas.check_schema(runtime.pool, new.schema)
    new.id = runtime.committer.loader.new_id()
    if worktree:
        label = f"{name_from(new.name)}-{new.id}".lstrip("-")
        folder = runtime.places.state_path("worktrees", label)
        new.worktree, new.cwd = await asyncio.to_thread(worktrees.plan, new.cwd, folder, label)
    return new
