import asyncio

import pytest

from fleetd_scripted import says
from tests.support.playing import bash, cast, hire
from tests.support.waiting import eventually

LARGE = "a line of the log\n" * 5_000


async def pass_minutes(fleet, minutes):
    """In short steps, so that each renewal is sent while its entry still lives."""
    for _ in range(int(minutes * 12)):
        fleet.clock.advance(5)
        await eventually(lambda: not any(tree.in_background for tree in fleet.committer.registry.trees.values()))


async def waiting_trunk(fleet, model, **params):
    """A trunk that waits for a worker, and the event that lets the worker finish."""
    finish = asyncio.Event()
    cast(model, trunk=[hire("w"), says("waiting")], w=[says("found", until=finish)])
    id = await fleet.spawn(LARGE, **params)
    await fleet.reaches(id, waiting_for="children")
    await model.until(lambda: model.of("w"))
    return id, finish


def renewals_of(model, name):
    return [request for request in model.renewals if request.name == name]


async def test_a_chat_keeps_its_cache_for_an_hour_without_any_renewal(fleet, model):
    id = (await fleet.run(LARGE, kind="chat"))["id"]
    await pass_minutes(fleet, 55)
    await fleet.call("message", id=id, text="and then?")
    chat = await fleet.wait(id)
    first, late = model.requests
    assert (late.bill.read, model.renewals) == (first.bill.for_an_hour, [])
    assert chat["spent"]["usd"] == pytest.approx(model.usd)


async def test_a_parent_that_waits_renews_its_entry_from_the_wallet_in_no_step(fleet, model):
    id, finish = await waiting_trunk(fleet, model)
    await pass_minutes(fleet, 20)
    finish.set()
    trunk = await fleet.wait(id)
    assert (len(renewals_of(model, "trunk")), trunk["steps"]) == (4, 3)
    assert model.of("trunk")[-1].bill.written < 500
    assert trunk["subtree_spent"]["usd"] == pytest.approx(model.usd)
    lines = (await fleet.call("log", id=id))["lines"]
    assert [line.get("text") for line in lines].count("a cache renewal") == 4
    await pass_minutes(fleet, 10)
    assert len(renewals_of(model, "trunk")) == 4


async def test_a_long_command_is_waited_for_in_the_same_way(fleet, model):
    cast(model, trunk=[bash("touch began; until [ -e go ]; do sleep 0.01; done")])
    id = await fleet.spawn(LARGE, effort="high")
    await eventually((fleet.work / "began").exists)
    await pass_minutes(fleet, 6)
    (fleet.work / "go").touch()
    await fleet.wait(id)
    (renewal,), (first, second) = model.renewals, model.requests
    assert renewal.body == {key: value for key, value in first.body.items() if key != "stream"} | {"max_tokens": 0}
    assert second.bill.read == first.bill.written


async def test_renewals_stop_before_they_cost_more_than_a_miss(fleet, model):
    fleet.config.write_text("[models.claude-sonnet-5-6]\ninput = 2\noutput = 10\ncache_read = 0.5")
    id, _ = await waiting_trunk(fleet, model)
    await pass_minutes(fleet, 40)
    assert len(renewals_of(model, "trunk")) == (await fleet.call("limits", id=id))["renewals"] == 3


async def test_no_renewal_is_sent_for_an_entry_that_expired_while_the_machine_slept(fleet, model):
    await waiting_trunk(fleet, model)
    fleet.clock.suspend(600)
    await pass_minutes(fleet, 10)
    assert model.renewals == []


async def test_a_renewal_that_the_wallet_cannot_cover_is_skipped_and_pauses_nothing(fleet, model):
    id, _ = await waiting_trunk(fleet, model, limits={"max_tree_tokens": 75_000})
    await pass_minutes(fleet, 6)
    assert (renewals_of(model, "trunk"), (await fleet.agent(id))["pause"]) == ([], None)


async def interrupted(fleet, model, times, prompt="go"):
    """A chat whose answers are all still being written, and the event that lets them end."""
    finish, id = asyncio.Event(), await fleet.spawn(None, kind="chat")
    model.script = lambda request: says("a long answer " * 50, until=finish)
    for count in range(1, times + 1):
        await fleet.call("message", id=id, text=prompt if count == 1 else "go")
        await model.until(lambda count=count: model.in_flight == count)
        assert (await fleet.call("interrupt", id=id))["state"] == "idle"
    return id, finish


async def test_interrupted_responses_are_read_to_their_end_and_cost_what_was_billed(fleet, model):
    id, finish = await interrupted(fleet, model, 10)
    async with fleet.watching() as watcher:
        finish.set()
        await eventually(lambda: not fleet.committer.registry.trees[id].in_background)
        await watcher.event(type="spend")
    chat = await fleet.agent(id)
    assert (chat["spent"]["usd"], chat["spent"]["assumed"], chat["steps"]) == (pytest.approx(model.usd), 0, 1)
    assert {event["type"] for event in watcher.events} == {"spend"}


async def test_interrupts_before_the_first_byte_do_not_pause_a_large_chat(fleet, model):
    id, model.first_byte = (await fleet.run(LARGE * 6, kind="chat"))["id"], 0.1
    for count in range(2, 7):
        await fleet.call("message", id=id, text="go")
        await model.until(lambda count=count: len(model.requests) == count)
        await fleet.call("interrupt", id=id)
    await fleet.call("message", id=id, text="go")
    chat = await fleet.wait(id)
    assert (chat["state"], chat["result"], chat["spent"]["assumed"]) == ("idle", "ok", 0)


async def test_an_interrupt_also_reads_its_workers_responses_to_the_end(fleet, model):
    id, finish = await waiting_trunk(fleet, model, kind="chat")
    await fleet.call("interrupt", id=id)
    finish.set()
    worker = await fleet.wait("w")
    assert (worker["outcome"], worker["spent"]["assumed"]) == ("cancelled", 0)
    assert (await fleet.agent(id))["subtree_spent"]["usd"] == pytest.approx(model.usd)


@pytest.mark.parametrize("end", ["cancel", "restart"])
async def test_a_cancel_or_a_stop_hangs_up_on_them_and_assumes_the_most(fleet, model, end, monkeypatch):
    monkeypatch.setattr("fleetd.runtime.parts._LAST_WORK_SECONDS", 0)
    id, _ = await interrupted(fleet, model, 2)
    await (fleet.call("agent_cancel", id=id) if end == "cancel" else fleet.restart())
    chat = await fleet.agent(id)
    assert chat["spent"]["assumed"] == sum(request.body["max_tokens"] for request in model.requests)
    await model.until(lambda: not model.in_flight)


async def test_a_crash_charges_them_their_whole_reservation(daemon, model):
    id, _ = await interrupted(daemon, model, 2)
    await daemon.restart()
    spent = (await daemon.agent(id))["spent"]
    assert spent["assumed"] == spent["tokens"] > model.tokens + 60_000
