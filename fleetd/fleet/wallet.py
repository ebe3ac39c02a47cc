"""The wallet pays first, so it never overdraws: reserve the most that a request can cost, then settle."""

import math

from msgspec import Struct
from msgspec.structs import replace

from fleetd.fleet.records import PICO, AgentRecord, Cost, Reservation
from fleetd.fleet.tree import Ask, Tree
from fleetd.protocol.agents import Budget, Pause
from fleetd.protocol.errors import invalid
from fleetd.protocol.figures import dollars


class _Budget(Struct):
    """One limit, and what a request would take from it, in that limit's own unit."""

    kind: Budget
    left: int
    held: int
    for_input: int
    per_output_token: int

    def affords(self, max_tokens: int) -> bool:
        return self.held + self.for_input + max_tokens * self.per_output_token <= self.left


def _budgets(tree: Tree, wanted: Reservation) -> list[_Budget]:
    limits, spent, day = tree.record.limits, tree.trunk.subtree_spent, tree.day
    price = (wanted.input * wanted.input_rate, wanted.output_rate)
    budgets = [_Budget(Budget.TOKENS, limits.max_tree_tokens - spent.tokens, tree.held_tokens, wanted.input, 1)]
    if limits.max_tree_usd is not None:
        budgets.append(_Budget(Budget.USD, int(limits.max_tree_usd * PICO) - spent.pico, tree.held_pico, *price))
    if day.limit is not None:
        budgets.append(_Budget(Budget.DAILY, int(day.limit * PICO) - day.spent, day.held, *price))
    return budgets


def hold(tree: Tree, reservation: Reservation, sign: int) -> None:
    tree.held_tokens += sign * reservation.tokens
    tree.held_pico += sign * reservation.pico
    tree.day.held += sign * reservation.pico


def ask(tree: Tree, agent: AgentRecord, request: Ask) -> None:
    """Join the queue for money. An agent that is in it already keeps its place."""
    tree.asks[agent.id] = request
    tree.touch(agent)


def offer(tree: Tree, request: Ask) -> Reservation | None:
    """What the wallet can reserve now. None means wait: for others to settle, or, after a pause, for the owner."""
    wanted, day = request.wanted, tree.day
    short = [budget for budget in _budgets(tree, wanted) if not budget.affords(wanted.max_tokens)]
    if any(budget.kind is Budget.DAILY for budget in short):
        day.waiting[tree.id] = None
    if not short:
        return wanted
    if any(budget.held for budget in short):
        return None
    if empty := [budget for budget in short if not budget.affords(request.floor)]:
        if not tree.held_tokens:
            tree.record.pause = _pause(tree, empty, wanted)
            tree.touch_all()
        return None
    return replace(
        wanted, max_tokens=min((budget.left - budget.for_input) // budget.per_output_token for budget in short)
    )


def reserve(tree: Tree, agent: AgentRecord, reservation: Reservation) -> None:
    del tree.asks[agent.id]
    agent.reservation = reservation
    hold(tree, reservation, 1)
    tree.touch(agent)


def settle(tree: Tree, agent: AgentRecord, cost: Cost | None) -> None:
    """Replace the reservation by its cost. None is an attempt that cannot have been billed, which is no step."""
    assert agent.reservation is not None
    hold(tree, agent.reservation, -1)
    agent.reservation = None
    tree.touch(agent)
    if cost is None:
        return
    agent.steps += 1
    agent.spent += cost
    tree.day.charge(cost.pico)
    for ancestor in tree.ancestry(agent):
        ancestor.subtree_spent += cost
        tree.changes.agents[ancestor.id] = ancestor


def resume(tree: Tree, add_tokens: int = 0, add_usd: float = 0.0, add_spawns: int = 0) -> None:
    """Top up and go on. A tree that still cannot pay pauses again at once."""
    limits = tree.record.limits
    if add_usd and limits.max_tree_usd is None:
        raise invalid("this tree has no dollar limit, because its model has no known price: add tokens instead")
    tree.record.limits = replace(
        limits,
        max_tree_tokens=limits.max_tree_tokens + add_tokens,
        max_tree_usd=None if limits.max_tree_usd is None else round(limits.max_tree_usd + add_usd, 12),
        max_spawns=limits.max_spawns + add_spawns,
    )
    tree.record.pause = None
    tree.touch_all()


def start_dollar_limit(tree: Tree, usd: float) -> None:
    """For a tree that began with no known price, and is about to use a model that has one."""
    tree.record.limits = replace(tree.record.limits, max_tree_usd=usd)
    tree.record.began_unpriced = True
    tree.touch_all()


def note_alias(tree: Tree, alias: str, model: str) -> None:
    """The server answered a request for `alias` with a dearer `model`, so that is its price from now on."""
    tree.record.aliases[alias] = model
    tree.changes.tree = True


def _pause(tree: Tree, empty: list[_Budget], wanted: Reservation) -> Pause:
    """The suggested top-up is half of the limit again, or enough for the next step if that is more."""
    limits, spent, day = tree.record.limits, tree.trunk.subtree_spent, tree.day
    budgets = [budget.kind for budget in empty]
    usd_limit = limits.max_tree_usd or 0.0
    add_tokens = math.ceil(max(limits.max_tree_tokens / 2, wanted.tokens) / 1000) * 1000
    add_usd = math.ceil(max(usd_limit / 2, wanted.pico / PICO) * 100) / 100
    message = {
        Budget.TOKENS: f"the tree has spent {spent.tokens:,} of its {limits.max_tree_tokens:,} tokens, "
        "and its next step needs more",
        Budget.USD: f"the tree has spent {dollars(spent.pico / PICO)} of its {dollars(usd_limit)}, "
        "and its next step needs more",
        Budget.DAILY: f"this machine has spent {dollars(day.spent / PICO)} of its {dollars(day.limit or 0)} for today, "
        "and the next step needs more. The tree goes on at midnight, or when you raise daily_usd",
    }[budgets[0]]
    return Pause(budgets[0], message, add_tokens * (Budget.TOKENS in budgets), add_usd * (Budget.USD in budgets))
