"""Fuel, steps, slots, the spawn count and the reaper, in a running daemon."""

import asyncio

import pytest

from fleetd.protocol.errors import Code
from fleetd_scripted import Reply, calls, says
from tests.support.commands import need_sandbox
from tests.support.daemon import eventually
from tests.support.scripts import by_name, held, looks, spawns


def is_announced(request):
    return any("This is your last step" in text for text in request.news)


async def test_the_defaults_are_the_documented_ones_and_a_flag_beats_the_config_file(fleet):
    worst = await fleet.call("limits")
    assert worst["summary"] == "at most 9 agents, 900 requests, 600,000 tokens, $10.00 and 1h"
    assert (worst["generations"], worst["limits"]["max_concurrent"]) == (4, 3)
    fleet.config.write_text('[limits]\nfuel = 1\nmax_steps = 7\nceiling = "90m"\n')
    trunk = await fleet.run(limits={"fuel": 0})
    assert [trunk["limits"][key] for key in ("fuel", "max_steps", "ceiling", "max_spawns")] == [0, 7, 5400, 8]
    assert (await fleet.call("limits", id=trunk["id"]))["summary"].startswith("at most 1 agent, 7 requests, ")


async def test_the_worst_case_promises_no_total_of_requests_where_wakeups_are_granted(fleet):
    id = await fleet.spawn(allow_schedule=True)
    assert "900 requests between wakeups" in (await fleet.call("limits", id=id))["summary"]


@pytest.mark.parametrize("tool", ["amnemon", "mnemon"])
async def test_an_agent_out_of_fuel_is_not_shown_the_spawn_tools(fleet, model, tool):
    model.script = lambda request: says("back") if request.step else calls(tool, prompt="redo this")
    trunk = await fleet.run("redo this")
    assert trunk["outcome"] == "done"
    assert [tool in request.tools for request in model.requests if not request.step] == [True, True, True, False]
    assert [agent["fuel"] for agent in await fleet.tree(trunk["id"])] == [3, 2, 1, 0]


async def test_a_trunk_without_fuel_cannot_spawn(fleet, model):
    model.script = by_name(trunk=[spawns("child") + calls("never_existed"), says("alone")])
    trunk = await fleet.run(limits={"fuel": 0})
    gated, unknown = model.requests[1].results
    assert gated.replace("amnemon", "never_existed") == unknown
    assert len(await fleet.tree(trunk["id"])) == 1


async def test_of_sixty_children_eight_exist_and_three_work_at_once(fleet, model):
    working = held()
    names = [f"w{number}" for number in range(60)]
    model.script = by_name(trunk=[spawns(*names), says("waiting")], **{name: [working] for name in names})
    id = await fleet.spawn()
    await fleet.reaches(id, waiting_for="children")
    await model.until(lambda: model.in_flight == 3)
    assert [agent["state"] for agent in (await fleet.tree(id))[1:]] == ["running"] * 3 + ["queued"] * 5
    working.until.set()
    assert (await fleet.wait(id))["outcome"] == "done"
    refusals = [result for result in model.of("trunk")[1].results if result.startswith("error: ")]
    assert len(refusals) == 52
    assert "do the rest inline" in refusals[0]
    assert model.peak == 3


async def test_the_spawn_count_is_the_whole_trees_and_a_new_turn_restarts_it(fleet, model):
    delegate = [spawns("child"), says("waiting"), says("over")]
    model.script = by_name(trunk=delegate * 2, child=[spawns("a", "b"), says("waiting")])
    id = (await fleet.run(kind="chat", limits={"max_spawns": 2, "max_concurrent": 1}))["id"]
    assert [agent["name"] for agent in await fleet.tree(id)] == ["trunk", "child", "a"]
    await fleet.call("message", id=id, text="again")
    await fleet.wait(id)
    assert len(await fleet.tree(id)) == 5


async def test_a_guest_gets_more_spawns_only_from_the_owner(fleet):
    guest = await fleet.call("guest", cwd=str(fleet.work), limits={"max_spawns": 0})
    assert (await fleet.refusal("spawn", socket=guest["socket"], prompt="go")).code == Code.LIMIT
    await fleet.call("resume", id=guest["id"], add_spawns=1)
    await fleet.call("spawn", socket=guest["socket"], prompt="go")
    assert (await fleet.refusal("spawn", socket=guest["socket"], prompt="go")).code == Code.LIMIT


async def test_parents_that_wait_on_children_finish_with_one_slot(fleet, model):
    model.script = lambda request: says("back") if request.step else spawns("left", "right")
    trunk = await fleet.run(limits={"max_concurrent": 1, "max_spawns": 14})
    assert [agent["outcome"] for agent in await fleet.tree(trunk["id"])] == ["done"] * 15
    assert model.peak == 1


async def test_a_command_that_waits_on_its_own_socket_gives_its_slot_back(fleet, model):
    await need_sandbox()
    model.script = by_name(trunk=[calls("bash", command="fleetctl spawn --name child go"), says("over")])
    await fleet.run(limits={"max_concurrent": 1}, env={"PATH": fleet.env["PATH"]})
    assert "child is done" in model.of("trunk")[1].results[0]


async def test_a_commands_wait_returns_only_once_its_agent_has_a_slot_again(fleet, model):
    await need_sandbox()
    model.script = by_name(trunk=[calls("bash", command="touch began; sleep 600")], second=[second := held()])
    socket = fleet.runtime.places.socket_of(await fleet.spawn(limits={"max_concurrent": 1}))
    await eventually((fleet.work / "began").exists)
    for name in ("first", "second"):
        await fleet.call("spawn", socket=socket, prompt="go", name=name)
    waiting = asyncio.create_task(fleet.call("wait", socket=socket, id="first"))
    await model.until(lambda: model.of("second"))
    await fleet.reaches("trunk", state="queued")
    await fleet.call("agents")
    returned_early = waiting.done()
    second.until.set()
    assert ((await waiting)["outcome"], returned_early) == ("done", False)


async def test_spawns_that_race_for_the_last_places_do_not_pass_the_count(fleet):
    (fleet.work / "inner").mkdir()
    guest = await fleet.call("guest", cwd=str(fleet.work), limits={"max_spawns": 2})
    race = [fleet.call("spawn", socket=guest["socket"], prompt="go", cwd="inner") for _ in range(20)]
    assert sum(isinstance(answer, dict) for answer in await asyncio.gather(*race, return_exceptions=True)) == 2


async def test_finished_children_hold_no_slot(fleet):
    guest = await fleet.call("guest", cwd=str(fleet.work), limits={"max_concurrent": 1})
    for _ in range(4):
        child = await fleet.call("spawn", socket=guest["socket"], prompt="go")
        assert child["state"] == "running"
        await fleet.wait(child["id"])


@pytest.mark.parametrize("steps", [1, 4])
async def test_the_last_step_is_announced_and_none_follows(fleet, model, steps):
    model.script = lambda request: looks(f"finding {request.step}")
    trunk = await fleet.run(limits={"max_steps": steps})
    assert list(map(is_announced, model.requests)) == [False] * (steps - 1) + [True]
    assert (trunk["outcome"], trunk["steps"]) == ("step_limit", steps)
    assert all(f"finding {step}" in trunk["result"] for step in range(steps))


@pytest.mark.parametrize(
    ("last", "outcome"), [(says("found"), "done"), (calls("reply", result="found", unfinished=True), "step_limit")]
)
async def test_the_last_step_can_finish_or_say_that_it_did_not(fleet, model, last, outcome):
    model.script = by_name(trunk=[looks(), last])
    trunk = await fleet.run(limits={"max_steps": 2})
    assert (trunk["outcome"], trunk["result"]) == (outcome, "found")
    assert "`unfinished: true`" in model.requests[1].news[-1]


async def test_a_billed_failure_is_a_step_and_an_unbilled_one_is_not(fleet, model):
    model.script = lambda request: Reply(status=529) if request.attempt < 4 else Reply()
    trunk = await fleet.run(limits={"max_steps": 2})
    assert (trunk["outcome"], trunk["steps"], len(model.requests)) == ("step_limit", 2, 6)


async def test_a_chat_out_of_steps_goes_idle_and_the_next_turn_has_them_all(fleet, model):
    model.script = lambda request: looks()
    chat = await fleet.run(kind="chat", limits={"max_steps": 2})
    assert (chat["state"], chat["outcome"], chat["turn_outcome"]) == ("idle", None, "step_limit")
    assert "max_steps" in chat["error"]
    await fleet.call("message", id=chat["id"], text="go on")
    await fleet.wait(chat["id"])
    assert list(map(is_announced, model.requests)) == [False, True, False, True]


async def test_agents_that_keep_waking_each_other_stay_within_the_request_bound(fleet, model):
    def script(request):
        others = [name for name in ("trunk", "a", "b") if name != request.name]
        return sum((calls("message", id=name, text="your move") for name in others), spawns("a", "b"))

    model.script = script
    await fleet.run(limits={"max_spawns": 2, "max_steps": 5})
    assert len(model.of("trunk")) == 5
    assert len(model.requests) <= 15


async def test_a_child_that_hits_a_limit_hands_its_parent_partial_work(fleet, model):
    model.script = by_name(trunk=[spawns("child"), says("waiting")], child=[looks("the bug is in parse()")])
    await fleet.run(limits={"max_steps": 3, "max_concurrent": 1})
    report = model.of("trunk")[2].news[0]
    assert all(words in report for words in ('outcome="step_limit"', "partial", "the bug is in parse()"))


async def test_the_reaper_takes_a_child_in_time_for_its_parent_to_use_its_findings(fleet, model, clock):
    model.script = by_name(trunk=[spawns("child"), says("waiting"), last := held()], child=[looks("a clue"), held()])
    id = await fleet.spawn(limits={"ceiling": 1000})
    await fleet.reaches(id, waiting_for="children")
    await model.until(lambda: len(model.of("child")) == 2)
    clock.advance(899.9)
    assert (await fleet.agent("child"))["state"] == "running"
    clock.advance(0.2)
    await model.until(lambda: len(model.of("trunk")) == 3)
    assert all(words in model.requests[-1].heard for words in ('outcome="reaped"', "a clue"))
    clock.advance(100)
    trunk = await fleet.wait(id)
    assert (trunk["outcome"], last.until.is_set()) == ("reaped", False)
    assert "a clue" in trunk["result"]


async def test_the_reapers_clock_is_stored_while_nothing_else_changes(fleet, model, clock):
    model.script = by_name(trunk=[held()])
    id = await fleet.spawn(limits={"ceiling": 600})
    await model.until(lambda: model.in_flight)
    clock.advance(305)
    await fleet.call("agents")
    assert fleet.committer.rows.tree(id).clock >= 305 - 600 / 60


async def test_neither_sleep_nor_a_restart_moves_the_reapers_clock(fleet, model, clock):
    model.script = by_name(trunk=[held()])
    id = await fleet.spawn(limits={"ceiling": 100})
    clock.advance(60)
    clock.suspend(86_400)
    await fleet.stop()
    clock.advance(86_400)
    await fleet.start()
    clock.advance(39)
    assert (await fleet.agent(id))["outcome"] is None
    clock.advance(2)
    assert (await fleet.agent(id))["outcome"] == "reaped"


async def test_a_response_with_hundreds_of_large_results_is_cut_short_and_the_run_goes_on(fleet, model):
    (fleet.work / "big").write_text(("word " * 20 + "\n") * 900)
    read = calls("read", file_path="big")
    model.script = lambda request: [sum([read] * 299, read), read, says("ok")][request.step]
    assert (await fleet.run())["outcome"] == "done"
    many, (again,) = (request.results for request in model.requests[1:])
    run = [result for result in many if not result.startswith("error: Not run")]
    assert (len(many), run) == (300, [again] * len(run))
    assert 350_000 < sum(map(len, run)) < 500_000


async def test_a_long_run_of_calls_that_never_wait_lets_other_work_go_on(fleet, model):
    model.script = lambda request: says("ok") if request.step else sum([calls("agents")] * 499, calls("agents"))
    passes, seen = [0], []

    async def count_passes():
        while True:
            passes[0] += 1
            await asyncio.sleep(0)

    fleet.committer.on_change.append(lambda tree, changes: seen.append(passes[0]))
    counting = asyncio.create_task(count_passes())
    await fleet.run()
    counting.cancel()
    assert max(map(seen.count, seen)) < 50
