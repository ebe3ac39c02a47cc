import pytest

from fleetd.fleet import approvals, lifecycle, states, timers
from fleetd.protocol.agents import Kind, Need, WaitingFor


def served(rules, agents):
    """The order in which these agents get the one slot."""
    order = []
    while running := [agent for agent in agents if rules.state(agent) == "running"]:
        order += running
        rules.rest(*running)
    return order


def test_the_queue_is_first_in_first_out(rules):
    guest = rules.make_trunk(Kind.GUEST, max_concurrent=1)
    workers = [rules.spawn(guest) for _ in range(5)]
    assert served(rules, workers) == workers


def test_a_turn_that_the_owner_starts_goes_to_the_front_and_steering_does_not(rules):
    guest = rules.make_trunk(Kind.GUEST, max_concurrent=1)
    first, second, third = (rules.spawn(guest) for _ in range(3))
    rules.do(lifecycle.tell, third, "steered")
    rules.do(lifecycle.tell, branch := rules.branch(first), "a question")
    assert served(rules, [first, second, third, branch]) == [first, branch, second, third]


def for_a_wakeup(rules, agent):
    rules.do(timers.schedule, agent, "later", 10, None)
    rules.rest(agent)


@pytest.mark.parametrize(
    ("waiting_for", "wait"),
    [
        ("approval", lambda rules, agent: rules.do(approvals.request, agent, "call", "curl", Need.NETWORK, "why")),
        ("network", lambda rules, agent: rules.do(states.block, agent, WaitingFor.NETWORK)),
        ("children", lambda rules, agent: rules.rest(agent)),
        ("wakeup", for_a_wakeup),
    ],
)
def test_an_agent_that_waits_gives_its_slot_back(rules, waiting_for, wait):
    guest = rules.make_trunk(Kind.GUEST, max_concurrent=1)
    agent = rules.spawn(guest)
    queued = rules.spawn(agent if waiting_for == "children" else guest)
    assert rules.state(queued) == "queued"
    wait(rules, agent)
    assert [rules.state(agent), rules.state(queued)] == [waiting_for, "running"]


def test_a_cancelled_agent_keeps_its_slot_until_its_request_is_closed(rules):
    guest = rules.make_trunk(Kind.GUEST, max_concurrent=1)
    first, second = rules.spawn(guest), rules.spawn(guest)
    rules.do(lifecycle.cancel, first, None)
    assert rules.state(second) == "queued"
    rules.do(lifecycle.task_ended, first)
    assert rules.state(second) == "running"


def test_trees_do_not_compete_for_slots(rules):
    assert {rules.state(rules.make_trunk(max_concurrent=1)) for _ in range(20)} == {"running"}
