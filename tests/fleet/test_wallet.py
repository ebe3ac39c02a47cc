import pytest

from fleetd.fleet import lifecycle
from fleetd.fleet.costs import Cost
from fleetd.protocol.agents import Budget, Kind
from fleetd.protocol.errors import FleetError
from tests.support.rules import MICRO


def tokens(count):
    return Cost(count, 0, count * MICRO)


@pytest.fixture(params=Budget)
def budget(request):
    return request.param


@pytest.fixture
def guest(rules, budget):
    """A tree that can pay for exactly 1,000 tokens, by each of the three limits in turn."""
    rules.registry.day.limit = 0.001 if budget is Budget.DAILY else None
    limits = {Budget.TOKENS: {"max_tree_tokens": 1000}, Budget.USD: {"max_tree_usd": 0.001}}.get(budget, {})
    return rules.make_trunk(Kind.GUEST, **limits)


@pytest.mark.parametrize(("input", "max_tokens"), [(600, 400), (601, 399), (900, 100)])
def test_max_tokens_shrinks_to_what_is_left_down_to_the_floor(rules, guest, input, max_tokens):
    rules.ask(agent := rules.spawn(guest), input, 400, floor=100)
    assert agent.reservation.max_tokens == max_tokens


def test_one_token_under_the_floor_pauses_the_tree(rules, guest, budget):
    rules.ask(agent := rules.spawn(guest), 901, 400, floor=100)
    assert agent.reservation is None
    assert [rules.state(guest), rules.state(agent)] == ["paused", "paused"]
    assert rules.tree(guest).record.pause.budget is budget


def test_money_that_others_hold_is_waited_for_in_order_and_without_a_slot(rules, guest):
    first, second, third = (rules.spawn(guest) for _ in range(3))
    rules.ask(first, 300, 300)
    rules.ask(second, 300, 300)
    rules.ask(third, 1, 1)
    assert [rules.state(agent) for agent in (first, second, third)] == ["running", "money", "money"]
    assert rules.tree(guest).slots.holders == {first.id}
    rules.ask(second, 400, 300)
    rules.settle(first, tokens(300))
    assert second.reservation.tokens == 700
    assert rules.state(third) == "money"


def test_an_unbilled_attempt_costs_nothing_and_is_no_step(rules, guest):
    rules.ask(agent := rules.spawn(guest), 500, 500)
    rules.settle(agent, None)
    rules.ask(agent, 500, 500)
    assert (agent.reservation.tokens, agent.steps) == (1000, 0)


def test_cancelling_whoever_could_not_pay_ends_the_pause(rules, guest):
    rules.ask(agent := rules.spawn(guest), 2000, 1)
    rules.do(lifecycle.cancel, agent, None)
    assert rules.state(guest) == "running"


def test_the_suggested_top_up_pays_for_the_next_step_and_less_pauses_again(rules):
    rules.ask(agent := rules.make_trunk(max_tree_tokens=1000, max_tree_usd=0.001), 50_000, 400)
    rules.resume(agent, add_tokens=1)
    pause = rules.tree(agent).record.pause
    rules.resume(agent, add_tokens=pause.add_tokens, add_usd=pause.add_usd)
    assert agent.reservation.tokens == 50_400


def test_dollars_cannot_be_added_to_a_tree_without_a_dollar_limit(rules):
    with pytest.raises(FleetError, match="no dollar limit"):
        rules.resume(rules.make_trunk(max_tree_usd=None), add_usd=1)


def test_trees_share_the_daily_limit_and_go_on_at_midnight(rules):
    rules.registry.day.limit = 0.001
    one, other = rules.make_trunk(ceiling=60), rules.make_trunk(ceiling=60)
    rules.ask(one, 300, 300)
    rules.ask(other, 500, 300)
    assert rules.state(other) == "money"
    rules.settle(one, tokens(600))
    rules.pass_time(12 * 3600 - 1)
    assert rules.state(other) == "paused"
    rules.pass_time(1)
    assert other.reservation.tokens == 800
