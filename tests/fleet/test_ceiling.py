import pytest

from fleetd.fleet import approvals, ceiling, lifecycle, mail, timers
from fleetd.protocol.agents import Kind, Need, Outcome
from fleetd.protocol.errors import FleetError


def left(rules, *agents):
    return [ceiling.time_left(rules.tree(agent), agent) for agent in agents]


def test_a_worker_is_reaped_at_its_ceiling_and_not_before(rules):
    agent = rules.make_trunk(ceiling=100)
    rules.pass_time(99.5)
    assert agent.live
    rules.pass_time(0.5)
    assert agent.outcome is Outcome.REAPED


def test_a_child_gets_nine_tenths_of_what_its_parent_has_left(rules):
    trunk = rules.make_trunk(ceiling=1200)
    rules.pass_time(200)
    child = rules.spawn(trunk)
    assert left(rules, trunk, child, rules.spawn(child)) == [1000, 900, 810]


def test_the_clock_starts_at_the_first_step_and_not_in_the_queue(rules):
    guest = rules.make_trunk(Kind.GUEST, ceiling=100, max_concurrent=1)
    first, second = rules.spawn(guest), rules.spawn(guest)
    rules.pass_time(80)
    rules.rest(first)
    assert left(rules, second) == [100]


@pytest.mark.parametrize("kind", [Kind.CHAT, Kind.GUEST])
def test_chats_and_guests_have_no_ceiling_and_their_workers_do(rules, kind):
    worker = rules.spawn(trunk := rules.make_trunk(kind, ceiling=100))
    rules.pass_time(100)
    assert (trunk.live, worker.outcome) == (True, Outcome.REAPED)


def test_the_clock_stands_still_in_a_pause(rules):
    rules.ask(agent := rules.make_trunk(ceiling=100, max_tree_tokens=10), 20, 1)
    rules.pass_time(1000)
    rules.resume(agent, add_tokens=100)
    rules.pass_time(10)
    assert left(rules, agent) == [90]


def test_the_clock_stands_still_only_once_approvals_are_all_that_is_pending(rules):
    child = rules.spawn(trunk := rules.make_trunk(ceiling=100))
    rules.do(approvals.request, child, "call", "curl", Need.NETWORK, "why")
    rules.pass_time(10)
    rules.rest(trunk)
    rules.pass_time(1000)
    rules.do(approvals.answer, child, allow=True, note=None, always=False)
    rules.pass_time(5)
    assert left(rules, trunk, child) == [85, 75]


def test_the_owners_message_renews_that_agent_and_its_ancestors_only(rules):
    trunk = rules.make_trunk(ceiling=100)
    child, sibling = rules.spawn(trunk), rules.spawn(trunk)
    rules.pass_time(50)
    rules.do(lifecycle.tell, child, "keep going")
    assert left(rules, trunk, child, sibling) == [100, 90, 40]


def test_nothing_that_an_agent_does_renews_it(rules):
    child = rules.spawn(trunk := rules.make_trunk(ceiling=100))
    rules.do(timers.schedule, trunk, "again", 40, None)
    rules.rest(trunk)
    rules.pass_time(50)
    rules.do(mail.send, trunk, child, "keep going")
    rules.do(mail.send, child, trunk, "you too")
    assert left(rules, trunk, child) == [50, 40]


def test_a_wakeup_must_come_before_the_ceiling_and_stops_repeating_there(rules):
    agent = rules.make_trunk(ceiling=100)
    with pytest.raises(FleetError, match="ceiling"):
        rules.do(timers.schedule, agent, "late", 100, None)
    rules.do(timers.schedule, agent, "often", 40, 40)
    for _ in range(2):
        rules.rest(agent)
        rules.pass_time(40)
    rules.rest(agent)
    assert agent.outcome is Outcome.DONE
