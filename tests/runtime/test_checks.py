import pytest

from fleetd.runtime import checks
from fleetd_scripted import calls, says
from tests.support.crash import crash
from tests.support.folders import lay_out
from tests.support.playing import bash, cast, hire, results
from tests.support.waiting import SECONDS, eventually

CHECK = "test -e fixed || { echo 3 TESTS FAIL; exit 1; }"
WAITS = "touch began; until [ -e go ]; do sleep 0.01; done"


async def test_a_false_done_is_sent_back_with_the_checks_output(fleet, model):
    cast(model, trunk=[says("all pass"), bash("touch fixed"), says("now they do")])
    async with fleet.watching() as watcher:
        trunk = await fleet.run(until=CHECK)
        sent_back = await watcher.event(type="sent_back")
    assert (trunk["result"], trunk["check"]) == ("now they do", {"command": CHECK, "passed": True, "runs": 2})
    assert "3 TESTS FAIL" in model.requests[1].news[-1]
    assert sent_back["reason"] == "the check failed (exit status 1: 3 TESTS FAIL)"
    assert [event["info"]["stage"] for event in watcher.events if event["type"] == "state"].count("checking") >= 1


async def test_three_failures_with_no_file_changed_fail_it_even_if_the_check_itself_writes(fleet, model):
    cast(model, trunk=[says("one"), bash("date +%N > try"), says("two"), says("three"), bash("ls"), says("four")])
    trunk = await fleet.run(until="date +%N > report; exit 1")
    assert (trunk["outcome"], trunk["check"]["runs"], trunk["check"]["passed"]) == ("failed", 4, False)
    assert "3 times with no file changed" in trunk["error"]
    assert trunk["result"].endswith("four")


async def test_a_failure_on_the_last_step_is_a_step_limit_and_never_done(fleet):
    trunk = await fleet.run(until="false", limits={"max_steps": 1})
    assert (trunk["outcome"], "the check failed" in trunk["error"]) == ("step_limit", True)


async def test_reply_is_checked_too_and_the_calls_after_it_do_not_run(fleet, model):
    first = calls("reply", result={"n": 1}) + bash("touch fixed")
    cast(model, trunk=[first, bash("touch fixed"), calls("reply", result={"n": 2})])
    trunk = await fleet.run(until=CHECK, schema={"type": "object"})
    assert (trunk["result"], trunk["check"]["runs"]) == ({"n": 2}, 2)
    assert results(model)[1].startswith("error: Not run")


async def test_nothing_that_the_worker_left_outside_the_workspace_can_sway_the_check(fleet, model):
    cast(model, trunk=[bash("touch /tmp/x ~/y; (while :; do touch fixed; sleep 0.01; done >/dev/null 2>&1 &)")])
    check = "rm -f fixed; sleep 0.2; ! test -e fixed -o -e /tmp/x -o -e ~/y -o -S $FLEETD_SOCKET"
    assert (await fleet.run(until=check))["check"] == {"command": check, "passed": True, "runs": 1}


async def test_a_check_that_takes_too_long_has_failed(fleet):
    trunk = await fleet.run(until="test -w . && sleep 100", check_timeout=0.1, limits={"max_steps": 1})
    assert "timed out" in trunk["error"]


@pytest.mark.parametrize(
    "typo", ["mkae test", "./chekc.sh", "true && pytets -x", "make tset", "echo 'open", "./Makefile"]
)
async def test_a_check_that_cannot_start_is_reported_before_any_request(fleet, model, monkeypatch, typo):
    monkeypatch.setattr(checks, "TRIAL_SECONDS", SECONDS)
    lay_out(fleet.work, {"Makefile": "test:\n\ttrue\n"})
    trunk = await fleet.run(until=typo)
    assert (trunk["outcome"], "cannot start" in trunk["error"], model.requests) == ("failed", True, [])


@pytest.mark.parametrize("check", ["sh run.sh", "grep -q 1 < out/made", "sh out/made"])
async def test_a_check_may_need_what_the_worker_is_still_to_make(fleet, model, check):
    lay_out(fleet.work, {"run.sh": "out/made"})
    cast(model, trunk=[bash("mkdir out; echo 'echo 1' > out/made; chmod +x out/made")])
    assert (await fleet.run(until=check))["outcome"] == "done"


async def test_the_owners_message_during_a_check_is_read_before_the_worker_is_done(fleet, model):
    cast(model, trunk=[says("first"), says("second")])
    id = await fleet.spawn(until=f"test -w . || exit 1; {WAITS}")
    await eventually((fleet.work / "began").exists)
    assert (await fleet.call("message", id=id, text="one more thing"))["stage"] == "checking"
    (fleet.work / "go").touch()
    trunk = await fleet.wait(id)
    assert (trunk["result"], trunk["check"]["runs"]) == ("second", 2)


async def test_a_check_that_a_crash_cut_off_runs_again_and_costs_no_request(fleet, model):
    id = await fleet.spawn(until=f"test -w . || exit 1; {WAITS}")
    await eventually((fleet.work / "began").exists)
    await crash(fleet)
    (fleet.work / "go").touch()
    assert ((await fleet.wait(id))["outcome"], len(model.requests)) == ("done", 1)


async def test_a_cancel_stops_the_check_and_undo_covers_what_that_changed(fleet):
    id = await fleet.spawn(until=f"test -w . || exit 1; {WAITS}")
    await eventually((fleet.work / "began").exists)
    await fleet.call("agent_cancel", id=id)
    await fleet.call("undo", id=id)
    assert ((await fleet.agent(id))["stage"], list(fleet.work.iterdir())) == (None, [])


async def test_a_secret_in_the_checks_output_is_masked(fleet, model):
    lay_out(fleet.work, {".env": "API_TOKEN=a-very-secret-value\n"})
    trunk = await fleet.run(until="cat .env; false")
    assert "a-very-secret-value" not in model.requests[-1].heard + trunk["error"]
    assert "[secret:API_TOKEN" in model.requests[-1].heard


async def test_the_projects_check_is_the_default_for_a_worker_that_can_write(fleet):
    fleet.config.write_text(f'[projects."{fleet.work}"]\nuntil = "true"')
    runs = [await fleet.run(**params) for params in ({}, {"until": ""}, {"access": "read"}, {"kind": "chat"})]
    assert [bool(run["check"]) for run in runs] == [True, False, False, False]


async def test_a_parent_sets_a_check_and_can_send_an_ended_worker_back_for_one_spawn(fleet, model):
    again = calls("message", id="w", text="once more")
    cast(model, trunk=[hire("w", until=CHECK), says("."), again, says("."), again], w=[bash("touch fixed")])
    assert (await fleet.run(limits={"max_spawns": 2}))["outcome"] == "done"
    worker = await fleet.agent("w")
    assert (worker["turns"], worker["check"]["runs"], "max_spawns" in results(model)[-1]) == (2, 2, True)


async def test_the_ending_says_what_passed_and_names_the_tests_that_changed(daemon, model):
    cast(model, trunk=[bash("mkdir tests; touch tests/a.py Makefile code.py")])
    status, _, told = await daemon.fleetctl("spawn", "--name", "trunk", "--until", "true", "go")
    assert (status, "check passed: true" in told) == (0, True)
    assert "The run changed the tests or the build: Makefile, tests/a.py\n" in told
    assert (await daemon.fleetctl("spawn", "--until", "false", "go"))[0] == 1


async def test_a_chat_cannot_have_a_check(fleet):
    assert "never done" in (await fleet.refusal("spawn", cwd=str(fleet.work), kind="chat", until="true")).message
