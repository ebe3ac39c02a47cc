import asyncio
import os
import signal

import pytest

from fleetd.agent.prompts import INTERRUPTED
from fleetd.fleet.wallet import USUAL_MAX_TOKENS
from fleetd.rpc.listeners import listen
from fleetd_scripted import Reply, calls, says
from tests.support.crash import crash
from tests.support.daemon import eventually

ASKS = calls("bash", command="echo once >> ran", unsandboxed=True, reason="because")


async def the_card(fleet):
    async def cards():
        return (await fleet.call("approvals"))["approvals"]

    [card] = await eventually(cards)
    return card


async def test_an_agent_at_rest_comes_back_exactly_as_it_was(fleet, model):
    model.script = lambda request: calls("amnemon", prompt="x") if len(model.requests) == 1 else says("ok")
    id = (await fleet.run(kind="chat", limits={"fuel": 2, "max_steps": 7}))["id"]
    before, bill, requests = await fleet.tree(id), await fleet.call("usage"), len(model.requests)
    await crash(fleet)
    assert (await fleet.tree(id), await fleet.call("usage"), len(model.requests)) == (before, bill, requests)


async def test_a_request_in_flight_is_charged_its_reservation_and_counts_as_a_step(fleet, model):
    model.script = lambda request: says("ok", until=None if request.attempt else asyncio.Event())
    id = await fleet.spawn()
    await model.until(lambda: model.in_flight)
    await crash(fleet)
    trunk = await fleet.wait(id)
    assert (trunk["outcome"], trunk["steps"]) == ("done", 2)
    assert trunk["spent"]["assumed"] > model.tokens + USUAL_MAX_TOKENS
    assert model.requests[0].body["messages"] == model.requests[1].body["messages"]


async def test_crashes_give_no_more_steps(fleet, model):
    model.script = lambda request: says("ok", until=asyncio.Event())
    id = await fleet.spawn(limits={"max_steps": 3})
    for sent in (1, 2, 3):
        await model.until(lambda sent=sent: len(model.requests) == sent)
        await crash(fleet)
    assert ((await fleet.wait(id))["outcome"], len(model.requests)) == ("step_limit", 3)


async def test_a_guest_gets_back_its_socket_its_mail_and_its_spawn_count(fleet):
    guest = await fleet.call("guest", cwd=str(fleet.work), limits={"max_spawns": 1})
    door = guest["socket"]
    await fleet.wait((await fleet.call("spawn", socket=door, prompt="go"))["id"])
    await crash(fleet)
    assert "max_spawns" in (await fleet.refusal("spawn", socket=door, prompt="go")).message
    assert [mail["text"] for mail in (await fleet.call("inbox", socket=door))["mail"]] == ["ok"]
    await crash(fleet)
    assert (await fleet.call("inbox", socket=door))["mail"] == []


@pytest.mark.parametrize(("stop", "slack"), [(crash, 10), (None, 0)])
async def test_the_ceilings_clock_is_kept_and_stands_still_while_the_daemon_is_down(fleet, model, clock, stop, slack):
    model.script = lambda request: says("ok", until=asyncio.Event())
    id = await fleet.spawn(limits={"ceiling": 600})
    await model.until(lambda: model.in_flight)
    clock.advance(405)
    await fleet.agent(id)
    if stop is crash:
        await crash(fleet, down_for=10_000)
    else:
        await fleet.stop()
        clock.advance(10_000)
        await fleet.start()
    clock.advance(194)
    assert (await fleet.agent(id))["outcome"] is None
    clock.advance(2 + slack)
    assert (await fleet.agent(id))["outcome"] == "reaped"


@pytest.mark.parametrize("down_for", [0, 10_000])
async def test_a_wakeup_fires_once_even_if_it_fell_due_while_the_daemon_was_down(fleet, model, clock, down_for):
    model.script = lambda request: says("ok") if request.step else calls("schedule", note="tea time", after=100)
    id = await fleet.spawn(allow_schedule=True)
    await fleet.reaches(id, waiting_for="wakeup")
    await crash(fleet, down_for)
    clock.advance(1 if down_for else 101)
    assert (await fleet.wait(id))["outcome"] == "done"
    assert sum("tea time" in text for text in model.requests[-1].news) == 1


async def test_a_pause_lasts_and_resume_repeats_nothing(fleet, model):
    model.script = lambda r: says("ok") if r.step == 3 else Reply(calls=[("agents", {})], thinking_tokens=1_800)
    paused = await fleet.run(limits={"max_tree_tokens": 14_000})
    await crash(fleet)
    assert (paused["state"], await fleet.agent(paused["id"])) == ("paused", paused | {"action": None})
    await fleet.call("resume", id=paused["id"], add_tokens=100_000)
    assert (await fleet.wait(paused["id"]))["spent"]["tokens"] == model.tokens
    assert [request.step for request in model.requests] == [0, 1, 2, 3]


async def test_the_daily_limit_remembers_the_day(fleet, model):
    fleet.config.write_text("daily_usd = 0.25")
    model.script = lambda request: says("ok", thinking_tokens=request.body["max_tokens"] - 10)
    for _ in range(2):
        await fleet.run()
        await crash(fleet)
    assert (await fleet.run())["pause"]["budget"] == "daily"
    assert model.usd <= 0.25


async def test_a_pending_card_comes_back_with_its_id_and_runs_its_command_once(fleet, model):
    model.script = lambda request: says("ok") if request.step else ASKS
    id = await fleet.spawn()
    card = await the_card(fleet)
    await crash(fleet)
    assert await the_card(fleet) == card
    await fleet.call("approve", id=card["id"], allow=True)
    await fleet.wait(id)
    await crash(fleet)
    assert ((fleet.work / "ran").read_text(), (await fleet.call("approvals"))["approvals"]) == ("once\n", [])


@pytest.mark.parametrize("allow", [True, False])
async def test_an_answer_that_was_not_yet_used_is_not_asked_for_again(fleet, model, allow):
    release = asyncio.Event()

    def script(request):
        if request.name == "hog":
            return says("ok", until=release)
        return says("ok") if request.step else calls("amnemon", prompt="hold the slot", name="hog") + ASKS

    model.script = script
    id = await fleet.spawn(limits={"max_concurrent": 1})
    await model.until(lambda: model.of("hog"))
    await fleet.call("approve", id=(await the_card(fleet))["id"], allow=allow, text="my note")
    await crash(fleet)
    release.set()
    await fleet.wait(id)
    assert (fleet.work / "ran").exists() == allow
    assert model.of("trunk")[-1].heard.count("my note") == 1


async def test_keys_outlast_a_crash(fleet, model):
    async def everything():
        id = await fleet.spawn(kind="chat", key="k")
        await fleet.call("message", id=id, text="said once", key="k")
        await fleet.call("resume", id=id, add_tokens=1, key="k")
        return await fleet.wait(id)

    before = await everything()
    await crash(fleet)
    assert await everything() == before
    assert model.requests[-1].heard.count("said once") == 1


async def test_seq_keeps_growing_past_text_that_was_never_stored(fleet, model):
    async with fleet.watching() as watcher:
        await fleet.run(kind="chat")
        await watcher.event(state="idle")
        await watcher.event(type="turn_ended")
    await crash(fleet)
    async with fleet.watching(after=0) as replay:
        await fleet.call("agent_cancel", id="trunk")
        last = await replay.event(state="ended")
    stored = [event for event in watcher.events if event["type"] not in ("text", "thinking")]
    assert replay.events == [*stored, last]
    assert last["seq"] > watcher.events[-1]["seq"]


async def test_agents_that_come_back_without_a_key_wait_for_one(fleet, model, clock):
    clock.skips_sleeps = False
    model.script = lambda request: says("ok", until=None if request.attempt else asyncio.Event())
    id = await fleet.spawn()
    await model.until(lambda: model.in_flight)
    del fleet.env["ANTHROPIC_API_KEY"]
    await crash(fleet)
    assert "fleetctl login" in (await fleet.reaches(id, waiting_for="network"))["action"]
    (fleet.state / "api-key").write_text("sk-ant-stored-afterwards\n")
    clock.advance(1)
    assert (await fleet.wait(id))["outcome"] == "done"


async def test_a_running_command_dies_with_the_daemon_and_is_reported_and_never_run_again(daemon, model):
    os.mkfifo(daemon.work / "alive")
    alive = os.open(daemon.work / "alive", os.O_RDONLY | os.O_NONBLOCK)
    command = calls("bash", command="exec 3>alive; echo once >> ran; sleep 1000", unsandboxed=True, reason="x")
    model.script = lambda request: says("ok") if request.step else command + calls("agents")
    id = await daemon.spawn()
    await daemon.call("approve", id=(await the_card(daemon))["id"], allow=True)
    await eventually(lambda: (daemon.work / "ran").exists() and (daemon.work / "ran").read_text())
    await daemon.restart()
    os.set_blocking(alive, True)
    assert await asyncio.to_thread(os.read, alive, 1) == b""  # only once every process has let go of it
    os.close(alive)
    assert (await daemon.wait(id))["outcome"] == "done"
    interrupted, listing = model.requests[-1].results
    assert (interrupted, id in listing, (daemon.work / "ran").read_text()) == (f"error: {INTERRUPTED}", True, "once\n")


async def test_sigterm_lets_a_request_finish_and_starts_no_other(daemon, model):
    release = asyncio.Event()
    model.script = lambda request: says("ok") if request.step else Reply(calls=[("agents", {})], until=release)
    id = await daemon.spawn()
    await model.until(lambda: model.in_flight)
    daemon.process.send_signal(signal.SIGTERM)
    await eventually(lambda: "stopping" in daemon.log)
    release.set()
    assert (await daemon.process.wait(), len(model.requests), daemon.socket.exists()) == (0, 1, False)
    await daemon.start()
    spent = (await daemon.wait(id))["spent"]
    assert (spent["assumed"], spent["tokens"], len(model.requests)) == (0, model.tokens, 2)


async def test_a_request_that_outlasts_the_grace_is_charged_and_sent_again(fleet, model):
    model.script = lambda request: says("ok", until=None if request.attempt else asyncio.Event())
    id = await fleet.spawn()
    await model.until(lambda: model.in_flight)
    await fleet.stop(grace=0.05)
    await fleet.start()
    trunk = await fleet.wait(id)
    assert (trunk["outcome"], trunk["steps"]) == ("done", 2)
    assert trunk["spent"]["assumed"] >= USUAL_MAX_TOKENS


async def test_a_stop_just_after_a_start_does_not_wait_for_the_sdk_to_load(unstarted):
    (unstarted.home / "anthropic.py").write_text("import threading\nthreading.Event().wait()\n")
    unstarted.env["PYTHONPATH"] = str(unstarted.home)
    await unstarted.start()
    await unstarted.call("shutdown")
    assert (await unstarted.process.wait(), unstarted.socket.exists()) == (0, False)


async def test_the_socket_of_a_command_that_a_crash_cut_short_is_removed(fleet):
    await fleet.stop()
    listen(stale := fleet.runtime.places.socket_of("k2aaaa")).close()
    await fleet.start()
    assert not os.path.exists(stale)
