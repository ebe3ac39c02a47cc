"""What happens when time passes: the reaper, wakeups, and the turn of the day."""

import math

from msgspec.structs import replace

from fleetd.fleet import ceiling, lifecycle, mail, wallet
from fleetd.fleet.records import AgentRecord, Wakeup
from fleetd.fleet.tree import Tree
from fleetd.protocol import sizes
from fleetd.protocol.agents import Budget, Outcome
from fleetd.protocol.errors import invalid, over_limit
from fleetd.protocol.figures import format_duration
from fleetd.protocol.results import Mail, Source

CLOCK_SAVES = 60
"""The clock is stored this many times per ceiling, which bounds what a crash can add to a worker's life."""

WALL_CHECK = 60.0
"""Timers stand still while the machine sleeps, so a wall-clock deadline is looked at this often."""

DAILY_CHECK = 2.0
"""How often a tree that the daily limit paused looks for a new day or a raised limit."""


def schedule(tree: Tree, agent: AgentRecord, note: str, after: float, every: float | None) -> Wakeup:
    if len(agent.wakeups) >= sizes.WAKEUPS:
        raise over_limit(f"you have {sizes.WAKEUPS} wakeups pending, which is the most: unschedule one first")
    if (left := ceiling.time_left(tree, agent)) is not None and after >= left:
        raise over_limit(f"your ceiling is {format_duration(left)} away, and a wakeup must come before it")
    wakeup = Wakeup(f"w{next(tree.numbers)}", note, tree.clock.wall() + after, every)
    agent.wakeups.append(wakeup)
    tree.touch(agent)
    return wakeup


def unschedule(tree: Tree, agent: AgentRecord, id: str) -> None:
    kept = [wakeup for wakeup in agent.wakeups if wakeup.id != id]
    if len(kept) == len(agent.wakeups):
        raise invalid(f"you have no wakeup {id!r}: `schedules` lists them")
    agent.wakeups = kept
    tree.touch(agent)


def due_in(tree: Tree, agents: list[AgentRecord]) -> float:
    """Seconds until `tick` is next needed for these agents. Infinite if time can do nothing to them."""
    soonest = DAILY_CHECK if tree.record.pause and tree.record.pause.budget is Budget.DAILY else math.inf
    for agent in agents:
        if tree.ticking_since is not None and (left := ceiling.time_left(tree, agent)) is not None:
            soonest = min(soonest, left, max(tree.record.limits.ceiling / CLOCK_SAVES, 0.25))
        for wakeup in agent.wakeups:
            soonest = min(soonest, wakeup.due - tree.clock.wall(), WALL_CHECK)
    return max(soonest, 0.0)


def tick(tree: Tree) -> None:
    ceiling.save_clock(tree)
    now = tree.record.clock
    overdue = [agent for agent in tree.agents.values() if agent.deadline is not None and agent.deadline <= now]
    for agent in sorted(overdue, key=lambda agent: agent.deadline or 0.0):
        most = format_duration(tree.record.limits.ceiling)
        lifecycle.end(tree, agent, Outcome.REAPED, f"it ran out of time (the ceiling is {most})")
        lifecycle.hang_up(tree, agent)
    for agent in tree.agents.values():
        if agent.wakeups:
            _fire(tree, agent)
    if (pause := tree.record.pause) and pause.budget is Budget.DAILY and _day_has_room(tree):
        wallet.resume(tree)


def _day_has_room(tree: Tree) -> bool:
    """Whether trying again could come to anything but the same pause."""
    request = next(iter(tree.asks.values()), None)
    return request is None or tree.day.affords(replace(request.wanted, max_tokens=request.floor).pico)


def _fire(tree: Tree, agent: AgentRecord) -> None:
    wall = tree.clock.wall()
    for wakeup in [wakeup for wakeup in agent.wakeups if wakeup.due <= wall]:
        lifecycle.restart_steps(agent)  # also rouses a chat whose turn failed before it had read the last firing
        if not any(letter.mail.sender == wakeup.id for letter in mail.inbox(tree, agent)):
            mail.post(tree, agent, Mail(Source.WAKEUP, wakeup.note, wakeup.id))
        left = ceiling.time_left(tree, agent)
        if wakeup.every is None or (left is not None and wakeup.every >= left):
            agent.wakeups.remove(wakeup)
        else:
            wakeup.due += wakeup.every * (1 + (wall - wakeup.due) // wakeup.every)
        tree.touch(agent)
