import pytest

from fleetd.fleet import lifecycle, mail, timers
from fleetd.protocol import sizes
from fleetd.protocol.agents import Kind, Outcome
from fleetd.protocol.errors import FleetError
from fleetd.protocol.results import Source


def test_steering_restarts_no_count(rules):
    rules.spawn(chat := rules.make_trunk(Kind.CHAT))
    chat.steps = 5
    for _ in ("while it works", "while it waits for its worker"):
        rules.do(lifecycle.tell, chat, "also this")
        rules.rest(chat)
    assert (chat.turns, chat.steps, rules.tree(chat).record.spawns) == (1, 5, 1)


def test_a_message_to_a_chat_that_only_has_a_wakeup_pending_starts_a_turn(rules):
    chat = rules.make_trunk(Kind.CHAT, max_steps=5)
    rules.do(timers.schedule, chat, "tomorrow", 86_400, None)
    chat.steps = 5
    rules.do(lifecycle.out_of_steps, chat)
    rules.do(lifecycle.tell, chat, "go on")
    assert (chat.turns, chat.steps) == (2, 0)


def test_messages_during_an_idle_chats_compaction_start_one_turn(rules):
    rules.rest(chat := rules.make_trunk(Kind.CHAT))
    rules.do(lifecycle.ask_to_compact, chat)
    rules.do(lifecycle.tell, chat, "next question")
    rules.do(lifecycle.tell, chat, "and a detail")
    assert chat.turns == 2


def test_a_compaction_never_takes_the_last_step_of_a_waiting_agent(rules):
    rules.spawn(trunk := rules.make_trunk(max_steps=3))
    rules.rest(trunk)
    trunk.steps = 2
    with pytest.raises(FleetError, match="no step to spare"):
        rules.do(lifecycle.ask_to_compact, trunk)
    assert rules.state(trunk) == "children"


def test_a_repeating_wakeup_rouses_a_chat_whose_turn_failed_before_it_read_the_last_one(rules):
    chat = rules.make_trunk(Kind.CHAT)
    rules.do(timers.schedule, chat, "check", 10, 10)
    rules.pass_time(10)
    rules.do(lifecycle.give_up, chat, Outcome.FAILED, "refused")
    rules.do(lifecycle.task_ended, chat)
    rules.pass_time(10)
    assert rules.state(chat) == "running"
    assert [item.source for item in rules.do(mail.take, chat)].count(Source.WAKEUP) == 1


def test_an_agent_has_a_bounded_number_of_wakeups(rules):
    agent = rules.make_trunk()
    for _ in range(sizes.WAKEUPS):
        rules.do(timers.schedule, agent, "later", 10, None)
    with pytest.raises(FleetError, match="unschedule one"):
        rules.do(timers.schedule, agent, "later", 10, None)


@pytest.mark.parametrize(("size", "fit"), [(1, sizes.INBOX_MESSAGES), (sizes.INBOX_CHARS // 2, 2)])
def test_agents_can_fill_an_inbox_but_not_crowd_out_the_owner(rules, size, fit):
    child = rules.spawn(trunk := rules.make_trunk())
    for _ in range(fit):
        rules.do(mail.send, child, trunk, "x" * size)
    with pytest.raises(FleetError, match="is full"):
        rules.do(mail.send, child, trunk, "x")
    rules.do(lifecycle.tell, trunk, "mine")
    assert rules.do(mail.take, trunk)[-1].text == "mine"


@pytest.mark.parametrize("stop", [lifecycle.interrupt, lambda tree, agent: lifecycle.cancel(tree, agent, None)])
def test_an_agent_that_was_stopped_with_a_full_inbox_can_be_started_again(rules, stop):
    chat = rules.make_trunk(Kind.CHAT)
    for _ in range(sizes.INBOX_MESSAGES - 1):
        rules.do(lifecycle.tell, chat, "more")
    with pytest.raises(FleetError, match="is full"):
        rules.do(lifecycle.tell, chat, "too much")
    rules.do(stop, chat)
    rules.do(lifecycle.tell, chat, "go on")
    assert chat.busy


def test_an_agent_may_cancel_any_worker_but_itself_and_its_ancestors(rules):
    trunk = rules.make_trunk(max_concurrent=9)
    parent, uncle = rules.spawn(trunk), rules.spawn(trunk)
    me, cousin, branch = rules.spawn(parent), rules.spawn(uncle), rules.branch(uncle)
    for forbidden in (me, parent, trunk, branch):
        with pytest.raises(FleetError, match="cannot cancel"):
            rules.do(lifecycle.cancel, forbidden, me)
    assert rules.do(lifecycle.cancel, uncle, me) == [uncle.id, cousin.id]
    assert rules.do(lifecycle.cancel, uncle, me) == []
    assert rules.do(lifecycle.cancel, uncle, None) == [branch.id]


def test_only_the_owner_revives_and_only_under_a_live_parent(rules):
    child = rules.spawn(trunk := rules.make_trunk())
    rules.rest(child)
    with pytest.raises(FleetError, match="only the owner"):
        rules.do(mail.send, trunk, child, "come back")
    rules.rest(trunk)
    with pytest.raises(FleetError, match="both ended"):
        rules.do(lifecycle.tell, child, "come back")
    rules.do(lifecycle.tell, trunk, "come back")
    rules.do(lifecycle.tell, child, "come back")
    assert child.busy


def test_a_stopped_agent_spawns_nothing(rules):
    rules.do(lifecycle.cancel, trunk := rules.make_trunk(), None)
    with pytest.raises(FleetError, match="stopped"):
        rules.spawn(trunk)
