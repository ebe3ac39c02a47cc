"""The wallet pays first, so it never overdraws: reserve the most that a request can cost, then settle."""

import math

from msgspec import Struct
from msgspec.structs import replace

from fleetd.fleet.costs import PICO, Cost, Reservation
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Ask, Tree
from fleetd.protocol.agents import Budget, Effort, Pause
from fleetd.protocol.errors import invalid
from fleetd.protocol.figures import dollars

USUAL_MAX_TOKENS, LARGE_MAX_TOKENS, FLOOR_MAX_TOKENS = 16_000, 64_000, 2_048
_SHARE_FOR_OUTPUT = 20
"""A request that a crash cuts off is charged all of its `max_tokens`, so that is only a twentieth of what is left."""


class _Budget(Struct):
    """One limit, and what a request would take from it, in that limit's own unit."""

    kind: Budget
    left: int
    held: int
    for_input: int
    per_output_token: int

    def cost(self, max_tokens: int) -> int:
        return self.for_input + max_tokens * self.per_output_token

    def affords(self, max_tokens: int, spare: int = 0) -> bool:
        return self.held + self.cost(max_tokens) + spare <= self.left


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
    tree.reservations += sign
    tree.held_tokens += sign * reservation.tokens
    tree.held_pico += sign * reservation.pico
    tree.day.held += sign * reservation.pico


def plan(tree: Tree, agent: AgentRecord, largest: Reservation, effort: Effort | None) -> Ask:
    """Choose `max_tokens` for a request. `largest` is its reservation with the most that the model can write."""
    cut = agent.truncated_at
    if agent.was_truncated or effort in (Effort.XHIGH, Effort.MAX):
        wanted = max(LARGE_MAX_TOKENS, 2 * cut)
    else:
        left = min(each.left // each.per_output_token for each in _budgets(tree, largest) if each.per_output_token)
        wanted = min(max(left // _SHARE_FOR_OUTPUT, USUAL_MAX_TOKENS), LARGE_MAX_TOKENS)
    wanted = min(wanted, largest.max_tokens)
    floor = min(cut + FLOOR_MAX_TOKENS, wanted)
    return Ask(replace(largest, max_tokens=wanted), min(max(USUAL_MAX_TOKENS, cut * 3 // 2, floor), wanted), floor)


def has_room(tree: Tree, reservation: Reservation) -> bool:
    """Whether this could be reserved now, with nobody waiting for money."""
    budgets = _budgets(tree, reservation)
    return not tree.asks and all(budget.affords(reservation.max_tokens) for budget in budgets)


def ask(tree: Tree, agent: AgentRecord, request: Ask) -> None:
    """Join the queue for money. An agent that is in it already keeps its place."""
    tree.asks[agent.id] = request
    tree.touch(agent)


def offer(tree: Tree, request: Ask) -> Reservation | None:
    """What the wallet can reserve now. None means wait: for others to settle, or, after a pause, for the owner."""
    wanted, day = request.wanted, tree.day
    budgets = _budgets(tree, wanted)
    # A large reservation must leave room for a modest one for each other agent that could take a step now.
    others = max(min(len(tree.busy), tree.slots.size) - 1 - tree.reservations, 0)
    if others and all(budget.affords(request.modest) for budget in budgets):
        is_roomy = all(budget.affords(wanted.max_tokens, others * budget.cost(request.modest)) for budget in budgets)
        return wanted if is_roomy else replace(wanted, max_tokens=request.modest)
    short = [budget for budget in budgets if not budget.affords(wanted.max_tokens)]
    if any(budget.kind is Budget.DAILY for budget in short):
        day.waiting[tree.id] = None
    if not short:
        return wanted
    if any(budget.held for budget in short):
        fits = all(budget.affords(request.modest) for budget in short)
        return replace(wanted, max_tokens=request.modest) if fits else None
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


def reserve_in_background(tree: Tree, agent: AgentRecord, reservation: Reservation) -> int:
    """For a request that the agent's loop does not wait for. Returns the key to settle it by."""
    agent.background[key := next(tree.numbers)] = reservation
    hold(tree, reservation, 1)
    tree.in_background.add(agent.id)
    tree.touch(agent)
    return key


def move_to_background(tree: Tree, agent: AgentRecord) -> int:
    """The agent was stopped, and its request goes on. That request counts as a step of the turn that sent it."""
    reservation = agent.reservation
    assert reservation is not None
    settle(tree, agent, Cost())
    return reserve_in_background(tree, agent, reservation)


def settle(tree: Tree, agent: AgentRecord, cost: Cost | None, key: int | None = None) -> None:
    """Replace the agent's reservation, or the one in the background with this `key`, by its cost.

    None is an attempt that cannot have been billed, which is no step.
    """
    if key is None:
        reservation, agent.reservation = agent.reservation, None
        agent.steps += cost is not None
    else:
        reservation = agent.background.pop(key)
    assert reservation is not None
    hold(tree, reservation, -1)
    tree.touch(agent)
    if not agent.background:
        tree.in_background.discard(agent.id)
        tree.hanging_up.discard(agent.id)
    if cost is None:
        return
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
    large = f" (up to {wanted.input:,} for its input alone)" * (wanted.input > limits.max_tree_tokens // 2)
    message = {
        Budget.TOKENS: f"the tree has spent {spent.tokens:,} of its {limits.max_tree_tokens:,} tokens, "
        f"and its next step needs more{large}",
        Budget.USD: f"the tree has spent {dollars(spent.pico / PICO)} of its {dollars(usd_limit)}, "
        "and its next step needs more",
        Budget.DAILY: f"this machine has spent {dollars(day.spent / PICO)} of its {dollars(day.limit or 0)} for today, "
        "and the next step needs more. The tree goes on at midnight, or when you raise daily_usd",
    }[budgets[0]]
    return Pause(budgets[0], message, add_tokens * (Budget.TOKENS in budgets), add_usd * (Budget.USD in budgets))
