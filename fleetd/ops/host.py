"""The daemon itself: its status, its limits, pruning and stopping."""

import asyncio
import os

from fleetd.fleet.gates import Gate
from fleetd.fleet.limits import worst_case
from fleetd.model import key_trial
from fleetd.ops import own_setup, spawn_checks
from fleetd.ops.operation import OnStall, Operation, Request, Via
from fleetd.protocol import VERSION
from fleetd.protocol.agents import Kind
from fleetd.protocol.errors import FleetError
from fleetd.protocol.params import AskLimits, Params, Prune, TryKey
from fleetd.protocol.results import Empty, KeyTrial, ProviderStatus, Pruned, Status, Storage, WorstCase
from fleetd.runtime import storage as state_folder
from fleetd.runtime.parts import Runtime
from fleetd.runtime.projects import named_variables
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
    routes = runtime.transport.routes
    endpoint = runtime.credentials.endpoint(routes, None)
    is_used = bool(runtime.settings.now.models_of_default_server())
    return Status(
        VERSION,
        pid=os.getpid(),
        key_source=endpoint.key.source if endpoint.key else None,
        key_note=endpoint.note if is_used or endpoint.key else "none, and the configured models need none",
        default_server_used=is_used,
        providers=[_provider_status(runtime, name) for name in routes.providers],
        base_url=endpoint.base_url,
        sandbox_problem=await sandbox_problem(),
        config_problem=config_problem,
        config_file=runtime.places.config,
        state_dir=runtime.places.state,
        project_variables=named_variables(runtime.settings.now.projects),
        live_agents=sum(agent.live for agent in request.committer.registry.agents.values()),
    )


def _provider_status(runtime: Runtime, name: str) -> ProviderStatus:
    routes = runtime.transport.routes
    endpoint = runtime.credentials.endpoint(routes, name)
    models = [model for model, provider in routes.models.items() if provider == name]
    source = endpoint.key.source if endpoint.key else None
    return ProviderStatus(name, endpoint.kind.value, endpoint.base_url, source, endpoint.note, models)


async def try_key(request: Request, params: TryKey) -> KeyTrial:
    model = request.runtime.settings.reload(keep_safeguards=True).model_of_default_server()
    return await key_trial.try_key(request.runtime.transport, params.provider, params.api_key, model)


async def limits(request: Request, params: AskLimits) -> WorstCase:
    runtime, loaded = request.runtime, ""
    if wanted := params.id or request.caller.id:
        tree, agent = request.find(wanted)
        settings, model, chosen = runtime.settings.now, agent.model, tree.record.limits
        wakeups, attempts = tree.record.grants.allow_schedule, tree.record.attempts.count if tree.record.attempts else 1
        loaded = "" if request.caller.id else own_setup.summary(runtime.setups.of(tree.id))
    else:
        settings, wakeups, attempts = runtime.settings.reload(keep_safeguards=True), False, params.attempts or 1
        model = params.model or settings.model
        chosen = await spawn_checks.tree_limits(
            runtime, params.limits, [model, settings.worker_model or model], attempts
        )
    price = await runtime.catalog.price(model, settings.of_model(model))
    worst = worst_case(
        chosen, model, settings.daily_usd, wakeups=wakeups, renewals=price.most_renewals(), attempts=attempts
    )
    worst.loaded = loaded
    return worst


async def prune(request: Request, params: Prune) -> Pruned:
    usual = request.runtime.settings.reload(keep_safeguards=True).retention or DEFAULT_AGE
    return await request.runtime.pruner.prune(
        usual if params.older_than is None else params.older_than, idle=params.idle
    )


async def storage(request: Request, params: Params) -> Storage:
    found = await asyncio.to_thread(state_folder.measure, request.runtime.places.state)
    trees = (tree for tree in request.committer.registry.trees.values() if tree.at_rest)
    found.idle_chats = sum(agent.kind is Kind.CHAT and agent.live for tree in trees for agent in tree.agents.values())
    return found


async def shutdown(request: Request, params: Params) -> Empty:
    request.committer.closing.set()
    return Empty()


_STATUS = "The daemon's version and who the caller is. The owner also learns the state of the key, config and sandbox."
_LIMITS = "The most that one turn can use: in an agent's tree, or in a new one with these limits."
_PRUNE = (
    "Forget the trees that ended longer ago than `older_than`, else `retention`, else 30 days. "
    "The bill stays, and so does a tree whose worktree holds work."
)
_STORAGE = "The disk space that the state folder takes, by part. `prune` gives it back."
_TRY_KEY = (
    "Make a free call to a provider, or else to the default server, with `api_key` or else the key in use. "
    "It stores nothing."
)
_SHUTDOWN = "Stop the daemon as SIGTERM does. Its agents go on when it starts again."
OPERATIONS = [
    Operation("limits", Gate.ALWAYS, Via.METHOD, AskLimits, limits, _LIMITS, WorstCase),
    Operation("status", Gate.ALWAYS, Via.METHOD, Params, status, _STATUS, Status, on_stall=OnStall.ANSWER),
    Operation("try_key", Gate.OWNER, Via.METHOD, TryKey, try_key, _TRY_KEY, KeyTrial, on_stall=OnStall.ANSWER),
    Operation("storage", Gate.OWNER, Via.METHOD, Params, storage, _STORAGE, Storage, on_stall=OnStall.ANSWER),
    Operation("prune", Gate.OWNER, Via.METHOD, Prune, prune, _PRUNE, Pruned),
    Operation("shutdown", Gate.OWNER, Via.METHOD, Params, shutdown, _SHUTDOWN, Empty, on_stall=OnStall.ANSWER),
]
