"""Changing an agent's access, model and effort, and listing the models that are on offer."""

import asyncio

from fleetd.fleet import configuring, proposals
from fleetd.fleet.gates import Gate
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree
from fleetd.model.prices import UNPRICED
from fleetd.ops import model_names, spawn_checks
from fleetd.ops.operation import Operation, Request, Via
from fleetd.protocol.agents import Access, Agent
from fleetd.protocol.errors import invalid, wrong_state
from fleetd.protocol.params import AskModels, Configure
from fleetd.protocol.results import Models, OfferedModel
from fleetd.runtime.parts import Runtime
from fleetd.workspace.paths.confine import check_workspace

_PICO_PER_TOKEN = 10**6  # at a price of one dollar for a million tokens


async def configure(request: Request, params: Configure) -> Agent:
    """All that can be refused is refused before anything changes."""
    runtime, committer = request.runtime, request.committer
    if (params.access, params.model, params.effort, params.plan) == (None, None, None, None):
        raise invalid("there is nothing to change: give `access`, `model`, `effort` or `plan`")
    if params.plan and params.access is Access.WRITE:
        raise invalid("plan: an agent is read-only while it plans, so leave out `access`")
    with committer.loader.held(request.find(params.id)[1].id) as (tree, agent):
        if not tree.has_model(agent):
            raise wrong_state(f"{agent.id} has no model: configure one of its workers")
        model = params.model and await _usable_model(runtime, tree, agent, params.model)
        if (params.plan or params.access is Access.WRITE) and tree.worktree_owner(agent) is None:
            await asyncio.to_thread(check_workspace, agent.cwd, Access.WRITE, ())
        affected = [agent, *configuring.workers_below(tree, agent)]
        if params.access is not None or params.plan is not None:
            access, planning = Access.READ if params.plan else params.access or agent.access, bool(params.plan)
            configuring.check_access(tree, agent, access, planning=planning)
            configuring.set_access(tree, agent, access, planning=planning)
            for each in affected:
                proposals.follow_access(tree, each)
        if model:
            configuring.set_model(tree, agent, model)
        if params.effort:
            configuring.set_effort(tree, agent, params.effort)
        committer.commit(tree)
        for each in affected:
            await _until_stopped(request, tree, each.id)
        return request.describe(agent.id)


async def _until_stopped(request: Request, tree: Tree, id: str) -> None:
    """Nothing that had the earlier access still runs when the owner is answered."""
    committer = request.committer
    await committer.until(id, lambda: committer.syncer.stall or id not in tree.stopping | tree.ending_processes)


async def _usable_model(runtime: Runtime, tree: Tree, agent: AgentRecord, wanted: str) -> str:
    runtime.settings.reload(keep_safeguards=True)
    offered = await model_names.offered(runtime, agent.model)
    name = model_names.chosen(wanted, offered)
    if not name.isprintable() or " " in name:
        raise invalid(f"model: {name!r} is not the name of a model. `models` lists some")
    runtime.transport.endpoint(name).check()
    if not await _keeps_limits(runtime, tree, name):
        if meant := model_names.meant(name, offered):
            raise invalid(f"model: {name} has no known price to keep the dollar limit by. Did you mean {meant}?")
        await spawn_checks.check_no_dollar_limit(runtime, tree.record.limits, name)
    return name


async def _keeps_limits(runtime: Runtime, tree: Tree, name: str) -> bool:
    """Whether the tree's dollar limits can be kept with this model."""
    settings, record = runtime.settings.now, tree.record
    is_limited = settings.daily_usd is not None or not (record.limits.max_tree_usd is None or record.began_unpriced)
    return not is_limited or await spawn_checks.is_priced(runtime, name)


async def models(request: Request, params: AskModels) -> Models:
    runtime, offered = request.runtime, []
    runtime.settings.notice_edit()
    settings = runtime.settings.now
    tree, agent = request.find(params.id) if params.id else (None, None)
    for name in await model_names.offered(runtime, *([agent.model] if agent else ())):
        if tree is None or await _keeps_limits(runtime, tree, name):
            model = await runtime.catalog.model(name, settings.of_model(name), ask_server=False)
            rates = model.price.tiers[0]
            input, output = (
                None if model.price is UNPRICED else rate / _PICO_PER_TOKEN for rate in (rates.input, rates.output)
            )
            offered.append(OfferedModel(name, input, output, model.window, list(model.efforts)))
    return Models(offered, settings.model)


_CONFIGURE = (
    "Change an agent's access, model or effort, or have it plan. It goes on with all that it knew. "
    "A change of access ends its processes, and answers once they are gone. Read access also goes to its live workers."
)
_MODELS = "The models to choose from: those in the config file, and Claude's newest. `configure` also takes others."
OPERATIONS = [
    Operation("configure", Gate.OWNER, Via.METHOD, Configure, configure, _CONFIGURE, Agent),
    Operation("models", Gate.OWNER, Via.METHOD, AskModels, models, _MODELS, Models),
]
