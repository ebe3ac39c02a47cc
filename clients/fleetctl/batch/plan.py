"""Working out what a run of a batch has left to do, and opening or taking over its guest."""

import msgspec

from fleetctl.batch.record import BatchRecord, Item, RecordFile, Row, digest
from fleetctl.exits import UsageError
from fleetd.protocol.agents import Agent, Outcome, State
from fleetd.protocol.errors import Code, FleetError
from fleetd.protocol.figures import plural
from fleetd_client.async_client import AsyncClient
from fleetd_client.wire import Json

_TASK_CHARS = 2_000


class BatchSpec(msgspec.Struct):
    """`tree` holds the guest's params, and `worker` those that every worker's `spawn` adds to its prompt."""

    template: str
    items: list[Item]
    tree: Json
    worker: Json
    files: dict[str, list[str]] = {}  # the paths to attach, by the key of each item that has any

    @property
    def settings(self) -> str:
        """`env` is left out, so that the same batch can go on from a terminal with another PATH."""
        return digest([self.tree | {"env": None}, self.worker, self.items, *filter(None, [self.files])])


class Plan(msgspec.Struct):
    """What a run has left to do.

    `todo` is every unfinished item, and `to_start` is those of them that have no live worker. `over` holds the ids of
    the workers that had ended before this run.
    """

    guest: Agent | None
    todo: list[Item]
    to_start: list[Item]
    over: set[str]


async def plan(
    fleet: AsyncClient, spec: BatchSpec, record: BatchRecord, file: RecordFile, *, fresh: bool, detach: bool
) -> Plan:
    """Workers that an earlier run left live are kept, unless the list or the options have changed since."""
    guest, workers = await _earlier(fleet, record)
    live = {worker.name for worker in workers if worker.state is not State.ENDED}
    keeps_live = bool(live) and not fresh and record.settings == spec.settings
    if detach:
        _note_results(record, workers)
        left = [item for item in spec.items if fresh or item.key not in record.done]
        _check_spawns(spec, sum(not (keeps_live and item.worker_name in live) for item in left))
    if guest is not None and not keeps_live:
        await fleet.cancel(guest.id)
        guest, live, workers = None, set(), (await _earlier(fleet, record))[1]
    _note_results(record, workers)
    if fresh:
        record.done.clear()
    todo = [item for item in spec.items if item.key not in record.done]
    to_start = [item for item in todo if item.worker_name not in live]
    if guest is not None:
        guest = await _refill(fleet, spec, guest, len(workers) + len(to_start), len(to_start))
    elif todo:
        sized = {"limits": await _limits(fleet, spec, len(todo)), "workers": len(todo), "ends_with_workers": True}
        guest = await fleet.call("guest", Agent, spec.tree | sized | {"task": _task(spec.template, todo)})
        record.guest, record.settings, record.items = guest.id, spec.settings, spec.items
        file.save(record)
    return Plan(guest, todo, to_start, {worker.id for worker in workers if worker.state is State.ENDED})


def _check_spawns(spec: BatchSpec, lines: int) -> None:
    """A detached batch ends with its last line, so it would stay open for ever if a line could not start."""
    if (most := spec.tree["limits"].get("max_spawns", lines)) < lines:
        raise UsageError(
            f"with -d every line must start, and --max-spawns {most} is too few for {plural(lines, 'line')}. "
            "Raise it or leave it out, or run without -d to do only that many lines"
        )


def _task(template: str, items: list[Item]) -> str:
    first = template.replace("{}", items[0].text)
    return (first if len(items) == 1 else f"{len(items):,} lines, such as: {first}")[:_TASK_CHARS]


async def _earlier(fleet: AsyncClient, record: BatchRecord) -> tuple[Agent | None, list[Agent]]:
    """The last run's guest and its workers, unless they were pruned."""
    if record.guest is None:
        return None, []
    try:
        agents = await fleet.all_agents(record.guest, ended=True)
    except FleetError as error:
        if error.code is not Code.NO_SUCH_AGENT:
            raise
        return None, []
    guest = next(agent for agent in agents if agent.id == record.guest)
    return guest, [agent for agent in agents if agent.parent == guest.id]


def _note_results(record: BatchRecord, workers: list[Agent]) -> None:
    items = {item.worker_name: item for item in record.items}
    for worker in workers:
        if worker.outcome is Outcome.DONE and (item := items.get(worker.name)):
            record.done[item.key] = Row.of(item, worker)


async def _limits(fleet: AsyncClient, spec: BatchSpec, lines: int) -> Json:
    """Unless the flags say otherwise, there is one spawn for each line, and workers cannot delegate."""
    chosen: Json = spec.tree["limits"]
    usual = (await fleet.limits(limits=chosen, model=spec.tree.get("model"))).limits
    fuel = chosen.get("fuel", min(usual.fuel, 1))
    if fuel == 0:
        raise UsageError("--each needs a fuel of at least 1, to start its workers: add --fuel 1")
    return {"fuel": fuel, "max_spawns": lines + (usual.max_spawns if fuel > 1 else 0)} | chosen


async def _refill(fleet: AsyncClient, spec: BatchSpec, guest: Agent, spawns: int, starting: int) -> Agent:
    """Top up an earlier run's guest with the spawns that this run needs and, if it is paused, one run's budget."""
    limits, spent = guest.limits, guest.subtree_spent
    one_run = (await fleet.limits(limits=await _limits(fleet, spec, starting), model=spec.tree.get("model"))).limits
    add_spawns = max(spawns - starting + one_run.max_spawns - limits.max_spawns, 0) if starting else 0
    add_tokens, add_usd = 0, 0.0
    if guest.state is State.PAUSED:
        add_tokens = max(spent.tokens + one_run.max_tree_tokens - limits.max_tree_tokens, 0)
        if one_run.max_tree_usd is not None and limits.max_tree_usd is not None:
            add_usd = max(spent.usd + one_run.max_tree_usd - limits.max_tree_usd, 0)
    if add_spawns or add_tokens or add_usd:
        return await fleet.resume(guest.id, add_tokens=add_tokens, add_usd=add_usd, add_spawns=add_spawns)
    return guest
