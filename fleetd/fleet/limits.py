"""Choosing a tree's limits, and writing down their product."""

from msgspec.structs import asdict, replace

from fleetd.protocol.agents import LimitChoices, Limits
from fleetd.protocol.figures import dollars, format_duration, plural
from fleetd.protocol.results import WorstCase


def choose(*sources: LimitChoices, priced: bool, workers: int = 1) -> Limits:
    """Later sources win. The default dollar limit applies only where prices are known.

    Where several `workers` each have a whole task, the dollars are what should stop them. So under a dollar limit, the
    default token limit counts once for each.
    """
    chosen = {key: value for source in sources for key, value in asdict(source).items() if value is not None}
    usual = Limits(max_tree_tokens=Limits().max_tree_tokens * max(workers, 1)) if priced else Limits(max_tree_usd=None)
    return replace(usual, **chosen)


def worst_case(
    limits: Limits, model: str, daily_usd: float | None, *, wakeups: bool = False, renewals: int = 0, attempts: int = 1
) -> WorstCase:
    """A wakeup restarts a step count, so where they are granted the summary must not promise a number of requests."""
    agents = attempts + (limits.max_spawns if limits.fuel else 0)
    requests = agents * limits.max_steps
    money = "" if limits.max_tree_usd is None else f", {dollars(limits.max_tree_usd)}"
    counted = f"{plural(requests, 'request')}{' between wakeups' * wakeups}"
    return WorstCase(
        limits=limits,
        model=model,
        agents=agents,
        generations=min(limits.fuel + 1, agents),
        requests=requests,
        tokens=limits.max_tree_tokens,
        usd=limits.max_tree_usd,
        seconds=limits.ceiling,
        daily_usd=daily_usd,
        renewals=renewals,
        summary=f"at most {plural(agents, 'agent')}, {counted}, "
        f"{limits.max_tree_tokens:,} tokens{money} and {format_duration(limits.ceiling)}",
    )
