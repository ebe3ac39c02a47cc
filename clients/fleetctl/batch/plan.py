"""Working out what a run of a batch has left to do, and opening or taking over its guest."""

import msgspec

from fleetctl.batch.record import Item, Ledger, LedgerFile, Row, digest
from fleetctl.exits import Exit, Failure
from fleetd.protocol.agents import Agent, Outcome, State
from fleetd.protocol.errors import Code, FleetError
from fleetd_client.async_client import AsyncClient
from fleetd_client.wire import Json


class Job(msgspec.Struct):
    """`tree` holds the guest's params, and `worker` those that every worker's `spawn` adds to its prompt."""

    template: str
    items: list[Item]
    tree: Json
    worker: Json

    @property
    def settings(self) -> str:
        """Another terminal has another PATH, which makes no other batch."""
        return digest([self.tree | {"env": None}, self.worker, self.items])


class Plan(msgspec.Struct):
    """`todo` is every unfinished item, of which `to_start` have no live worker. `over` are workers of earlier runs."""

    guest: Agent | None
    todo: list[Item]
    to_start: list[Item]
    over: set[str]


async def plan(fleet: AsyncClient, job: Job, ledger: Ledger, file: LedgerFile, *, fresh: bool) -> Plan:
    """Workers that an earlier run left live are kept, unless the list or the options have changed since."""
    guest, workers = await _earlier(fleet, ledger)
    live = {worker.name for worker in workers if worker.state is not State.ENDED}
    if guest is not None and (fresh or not live or ledger.settings != job.settings):
        await fleet.cancel(guest.id)
        guest, live, workers = None, set(), (await _earlier(fleet, ledger))[1]
    _record(ledger, workers)
    if fresh:
        ledger.done.clear()
    todo = [item for item in job.items if item.key not in ledger.done]
    to_start = [item for item in todo if item.worker_name not in live]
    if guest is not None:
        guest = await _refill(fleet, job, guest, len(workers) + len(to_start), len(to_start))
    elif todo:
        guest = await fleet.call("guest", Agent, job.tree | {"limits": await _limits(fleet, job, len(todo))})
        ledger.guest, ledger.settings, ledger.items = guest.id, job.settings, job.items
        file.save(ledger)
    return Plan(guest, todo, to_start, {worker.id for worker in workers if worker.state is State.ENDED})


async def _earlier(fleet: AsyncClient, ledger: Ledger) -> tuple[Agent | None, list[Agent]]:
    """The last run's guest and its workers, unless they were pruned."""
    if ledger.guest is None:
        return None, []
    try:
        agents = await fleet.all_agents(ledger.guest, ended=True)
    except FleetError as error:
        if error.code is not Code.NO_SUCH_AGENT:
            raise
        return None, []
    guest = next(agent for agent in agents if agent.id == ledger.guest)
    return guest, [agent for agent in agents if agent.parent == guest.id]


def _record(ledger: Ledger, workers: list[Agent]) -> None:
    items = {item.worker_name: item for item in ledger.items}
    for worker in workers:
        if worker.outcome is Outcome.DONE and (item := items.get(worker.name)):
            ledger.done[item.key] = Row.of(item, worker)


async def _limits(fleet: AsyncClient, job: Job, lines: int) -> Json:
    """Unless the flags say otherwise, there is one spawn for each line, and workers cannot delegate."""
    chosen: Json = job.tree["limits"]
    usual = (await fleet.limits(limits=chosen, model=job.tree.get("model"))).limits
    fuel = chosen.get("fuel", min(usual.fuel, 1))
    if fuel == 0:
        raise Failure("--each needs a fuel of at least 1, to start its workers: add --fuel 1", Exit.USAGE)
    return {"fuel": fuel, "max_spawns": lines + (usual.max_spawns if fuel > 1 else 0)} | chosen


async def _refill(fleet: AsyncClient, job: Job, guest: Agent, spawns: int, starting: int) -> Agent:
    """A run may use what its limits say. A wallet that is not empty yet is simply carried on."""
    limits, spent = guest.limits, guest.subtree_spent
    one_run = (await fleet.limits(limits=await _limits(fleet, job, starting), model=job.tree.get("model"))).limits
    add_spawns = max(spawns - starting + one_run.max_spawns - limits.max_spawns, 0) if starting else 0
    add_tokens, add_usd = 0, 0.0
    if guest.state is State.PAUSED:
        add_tokens = max(spent.tokens + one_run.max_tree_tokens - limits.max_tree_tokens, 0)
        if one_run.max_tree_usd is not None and limits.max_tree_usd is not None:
            add_usd = max(spent.usd + one_run.max_tree_usd - limits.max_tree_usd, 0)
    if add_spawns or add_tokens or add_usd:
        return await fleet.resume(guest.id, add_tokens=add_tokens, add_usd=add_usd, add_spawns=add_spawns)
    return guest
