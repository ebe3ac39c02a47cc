import asyncio

import pytest

from fleetd_scripted import calls, says
from tests.support.folders import commit
from tests.support.playing import bash, cast

RIGHT = "grep -qx right answer"
GIVES_UP = calls("reply", result="no idea", unfinished=True)


@pytest.fixture
def fleet(fleet):
    commit(fleet.work, {"answer": "none\n"})
    return fleet


def parts(*replies):
    return {f"attempt-{number}": part for number, part in enumerate(replies, 1)}


async def test_the_first_to_pass_is_merged_and_the_losers_cost_only_what_they_were_billed(fleet, model):
    slow, all_began = says("still thinking", until=asyncio.Event()), asyncio.Event()
    cast(model, **parts([slow], [bash("echo right > answer"), says("found it", until=all_began)], [slow]))
    id = await fleet.spawn(until=RIGHT, attempts=3, limits={"max_spawns": 0})
    await model.until(lambda: len(model.requests) == 4 and model.in_flight == 3)
    all_began.set()
    assert (await fleet.reaches("attempt-1", outcome="cancelled"))["error"] == "attempt-2 passed first"
    assert (await fleet.agent(id))["state"] == "waiting"
    slow.until.set()
    trunk = await fleet.wait(id)
    assert (trunk["result"], trunk["check"]["passed"], trunk["merge"]["merged"]) == ("found it", True, True)
    assert (trunk["subtree_spent"]["usd"], trunk["subtree_spent"]["assumed"]) == (pytest.approx(model.usd), 0)
    assert {agent["fuel"] for agent in await fleet.tree(id)} == {3}
    assert ((fleet.work / "answer").read_text(), list(fleet.state.glob("worktrees/*/answer"))) == ("right\n", [])


async def test_of_several_that_would_pass_only_one_is_merged(fleet, model):
    model.script = lambda request: says("ok") if request.step else bash(f"touch {request.name}")
    assert (await fleet.run(until="true", attempts=3))["outcome"] == "done"
    assert len(list(fleet.work.glob("attempt-*"))) == 1


async def test_escalating_attempts_run_in_turn_and_each_hears_how_the_earlier_ones_failed(fleet, model):
    wrong = [bash("echo wrong > answer"), says("sure"), GIVES_UP]
    cast(model, **parts(wrong, wrong, [bash("echo right > answer")]))
    trunk = await fleet.run(until=f"cat answer; {RIGHT}", attempts=4, escalate=True)
    efforts = {request.name: request.body["output_config"]["effort"] for request in model.requests}
    assert (trunk["outcome"], list(efforts.values()), model.peak) == ("done", ["low", "medium", "high"], 1)
    told = model.of("attempt-3")[0].news[-1]
    assert (told.count("no idea"), told.count("wrong\n[exit status 1]")) == (2, 2)


async def test_if_none_passes_the_folder_is_unchanged_and_diff_shows_each(daemon, model):
    commit(daemon.work, {"answer": "none\n"})
    model.script = lambda request: GIVES_UP if request.step else bash(f"echo by {request.name} > answer")
    status, _, told = await daemon.fleetctl("spawn", "--name", "trunk", "--until", RIGHT, "--attempts", "2", "go")
    assert (status, "no attempt passed" in told, "2 failed" in told) == (1, True, True)
    shown = (await daemon.fleetctl("diff", "trunk"))[1]
    assert (["+by attempt-1" in shown, "+by attempt-2" in shown], (daemon.work / "answer").read_text()) == (
        [True] * 2,
        "none\n",
    )
    assert "only ran the attempts" in (await daemon.refusal("message", id="trunk", text="again")).message


async def test_the_default_token_limit_counts_once_for_each_attempt_and_a_chosen_one_stays(fleet):
    worst = await fleet.call("limits", attempts=3)
    assert (worst["agents"], worst["requests"], worst["tokens"]) == (11, 1_100, 1_800_000)
    assert (await fleet.call("limits", attempts=3, limits={"max_tree_tokens": 5_000}))["tokens"] == 5_000
    assert (await fleet.call("limits", attempts=3, model="unpriced"))["tokens"] == 600_000
    assert (await fleet.call("guest", cwd=str(fleet.work), workers=50))["limits"]["max_tree_tokens"] == 30_000_000
