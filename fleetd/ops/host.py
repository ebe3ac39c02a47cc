"""The daemon itself: its status, its limits, pruning and stopping."""

import os

from fleetd.fleet.gates import Gate
from fleetd.fleet.limits import worst_case
from fleetd.ops import spawn_checks
from fleetd.ops.operation import OnStall, Operation, Request, Via
from fleetd.protocol import VERSION
from fleetd.protocol.errors import FleetError
from fleetd.protocol.params import AskLimits, Params, Prune
from fleetd.protocol.results import Empty, Pruned, Status, WorstCase
from fleetd.runtime.pruning import DEFAULT_AGE
from fleetd.workspace.sandbox.bubblewrap import sandbox_problem


async def status(request: Request, params: Params) -> Status:
    runtime, config_problem = request.runtime, None
    if request.caller.id is not None:
        return Status(VERSION, request.caller.id)
    try:
        runtime.settings.reload(keep_safeguards=True)
    except FleetError as error:
        config_problem = error.message
    endpoint = runtime.transport.endpoint()
    return Status(
        VERSION,
        pid=os.getpid(),
        key_source=endpoint.key.source if endpoint.key else None,
        key_note=endpoint.note,
        base_url=endpoint.base_url,
        sandbox_problem=await sandbox_problem(),
        config_problem=config_problem,
        config_file=runtime.places.config,
        state_dir=runtime.places.state,
        live_agents=sum(agent.live for agent in request.committer.registry.agents.values()),
    )


async def limits(request: Request, params: AskLimits) -> WorstCase:
    runtime = request.runtime
    if wanted := params.id or request.caller.id:
        tree, agent = request.find(wanted)
        settings, model, chosen = runtime.settings.now, agent.model, tree.record.limits
        wakeups = tree.record.grants.allow_schedule
    else:
        settings, wakeups = runtime.settings.reload(keep_safeguards=True), False
        model = params.model or settings.model
        chosen = await spawn_checks.tree_limits(runtime, params.limits, [model, settings.worker_model or model])
    price = await runtime.catalog.price(model, settings.of_model(model))
    return worst_case(chosen, model, settings.daily_usd, wakeups=wakeups, renewals=price.most_renewals())


async def prune(request: Request, params: Prune) -> Pruned:
    usual = request.runtime.settings.reload(keep_safeguards=True).retention or DEFAULT_AGE
    return await request.runtime.pruner.prune(usual if params.older_than is None else params.older_than)


async def shutdown(request: Request, params: Params) -> Empty:
    request.committer.closing.set()
    return Empty()


_STATUS = "The daemon's version and who the caller is. The owner also learns the state of the key, config and sandbox."
_LIMITS = "The most that one turn can use: in an agent's tree, or in a new one with these limits."
_PRUNE = (
    "Forget the trees that ended longer ago than `older_than`, else `retention`, else 30 days. "
    "The bill stays, and so does a tree whose worktree holds work."
)
_SHUTDOWN = "Stop the daemon as SIGTERM does. Its agents go on when it starts again."
OPERATIONS = [
    Operation("limits", Gate.ALWAYS, Via.METHOD, AskLimits, limits, _LIMITS, WorstCase),
    Operation("status", Gate.ALWAYS, Via.METHOD, Params, status, _STATUS, Status, on_stall=OnStall.ANSWER),
    Operation("prune", Gate.OWNER, Via.METHOD, Prune, prune, _PRUNE, Pruned),
    Operation("shutdown", Gate.OWNER, Via.METHOD, Params, shutdown, _SHUTDOWN, Empty, on_stall=OnStall.ANSWER),
]
