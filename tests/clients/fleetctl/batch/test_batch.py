import asyncio
import json
import signal
from collections import Counter

import pytest

from fleetd.ops import spawn_checks
from fleetd_scripted import calls, says
from tests.support.commands import need_sandbox
from tests.support.playing import cast, hire
from tests.support.programs import need
from tests.support.terminal import finished, in_background, on_terminal, prints, shell

EACH = ("spawn", "--each", "list.txt", "Review {}")


@pytest.fixture(autouse=True)
def listed(fleet, model):
    (fleet.work / "list.txt").write_text("a\nb\n\nc\nd\n")
    model.script = echoes


def echoes(request):
    return says(f"did {request.prompt[7:]}")


def rows(out):
    return sorted((json.loads(line) for line in out.splitlines()), key=lambda row: row["line"])


def results(out):
    return [row["result"] for row in rows(out)]


def asked(model):
    return Counter(request.prompt[7:] for request in model.requests)


ALL = ["did a", "did b", "did c", "did d"]


async def test_each_line_gets_one_worker_and_one_json_line(fleet, model):
    (fleet.work / "list.txt").write_text("".join(f"item {{}} {number % 15}\n" for number in range(20)))
    status, out, _ = await fleet.fleetctl(*EACH)
    assert status == 0
    assert [(row["line"], row["result"]) for row in rows(out)] == [
        (n + 1, f"did item {{}} {n % 15}") for n in range(20)
    ]
    assert len(model.requests) == 20
    assert all("amnemon" not in request.tools for request in model.requests)
    assert (await fleet.call("agents"))["agents"] == []


async def test_a_batch_that_finished_runs_afresh(fleet, model):
    for _ in range(2):
        assert results((await fleet.fleetctl(*EACH))[1]) == ALL
    assert asked(model) == dict.fromkeys("abcd", 2)


async def test_a_schema_applies_to_each_worker(fleet, model):
    model.script = lambda request: calls("reply", result={"n": 1} if request.step else "wrong")
    assert results((await fleet.fleetctl(*EACH, "--schema", '{"type": "object"}'))[1]) == [{"n": 1}] * 4


async def test_after_a_failure_only_that_line_runs_again_even_if_the_list_was_edited(fleet, model):
    model.script = lambda request: says("no", stop="refusal") if request.prompt == "Review b" else echoes(request)
    status, out, _ = await fleet.fleetctl(*EACH)
    assert (status, [row["outcome"] for row in rows(out)]) == (1, ["done", "failed", "done", "done"])
    model.script = echoes
    (fleet.work / "list.txt").write_text("new\na\nb\nc\nd\n")
    status, out, _ = await fleet.fleetctl(*EACH)
    assert (status, results(out)) == (0, ["did new", *ALL])
    assert [row["earlier"] for row in rows(out)] == [False, True, False, True, True]
    assert asked(model) == {"new": 1, "a": 1, "b": 2, "c": 1, "d": 1}


@pytest.mark.parametrize(("how", "tries"), [(signal.SIGINT, 2), (signal.SIGKILL, 1)])
async def test_after_a_signal_only_what_is_unfinished_runs(fleet, model, how, tries):
    release = asyncio.Event()
    model.script = lambda request: says("did c", until=release) if request.prompt == "Review c" else echoes(request)
    async with in_background(fleet, *EACH) as process:
        for _ in range(3):
            await prints(process.stdout, b"\n")
        await model.until(lambda: asked(model)["c"])
        assert "already running" in (await fleet.fleetctl(*EACH))[2]
        process.send_signal(how)
        await finished(process)
    async with in_background(fleet, *EACH) as process:
        await prints(process.stderr, b"at most")
        release.set()
        status, out, _ = await finished(process)
    assert (status, results(out)) == (0, ALL)
    assert asked(model) == {"a": 1, "b": 1, "c": tries, "d": 1}


async def test_after_a_pause_each_run_spends_at_most_its_limit_and_repeats_nothing(fleet, model):
    (fleet.work / "list.txt").write_text("\n".join(map(str, range(30))))
    model.script = lambda request: says("did it", thinking_tokens=1000)
    statuses = []
    while 0 not in statuses:
        assert len(statuses) < 30, "the batch did not finish, even with one run for each line"
        before = model.tokens
        status, out, _ = await fleet.fleetctl(*EACH, "--max-tokens", "30k")
        statuses.append(status)
        assert 0 < model.tokens - before <= 30_000
    assert set(statuses[:-1]) == {4}
    assert results(out) == ["did it"] * 30
    assert len(model.requests) == 30


async def test_a_spawn_limit_that_the_owner_set_is_kept(fleet, model):
    status, out, _ = await fleet.fleetctl(*EACH, "--max-spawns", "3")
    assert (status, len(rows(out))) == (4, 3)
    status, out, _ = await fleet.fleetctl(*EACH, "--max-spawns", "3")
    assert (status, results(out), len(model.requests)) == (0, ALL, 4)


async def test_a_detached_batch_with_too_few_spawns_for_what_is_left_is_refused_before_it_starts(fleet, model):
    status, out, err = await fleet.fleetctl(*EACH, "--max-spawns", "3", "-d")
    assert (status, out, "--max-spawns 3 is too few for 4 lines" in err) == (2, "", True)
    assert (await fleet.tree(None), model.requests) == ([], [])
    await fleet.fleetctl(*EACH, "--max-spawns", "3")
    guest = (await fleet.fleetctl(*EACH, "--max-spawns", "1", "-d"))[1].strip()
    assert ((await fleet.wait(guest))["outcome"], len(model.requests)) == ("done", 4)


async def test_a_refused_detach_leaves_the_workers_of_an_earlier_run_alone(fleet, model):
    model.script = lambda request: says("late", until=asyncio.Event())
    guest = (await fleet.fleetctl(*EACH, "-d"))[1].strip()
    assert (await fleet.fleetctl(*EACH, "--max-spawns", "3", "-d"))[0] == 2
    assert [agent["outcome"] for agent in await fleet.tree(guest)] == [None] * 5


async def test_a_detached_batch_says_so_if_its_workers_take_the_spawns_of_a_line(fleet, model, monkeypatch):
    async def last_line_is_late(runtime, tree, parent, params, for_child=spawn_checks.for_child):
        if params.name == "line-5":
            await model.until(lambda: model.of("helper"))
        return await for_child(runtime, tree, parent, params)

    monkeypatch.setattr(spawn_checks, "for_child", last_line_is_late)
    cast(model, **{"line-4": [hire("helper")]})
    status, _, err = await fleet.fleetctl(*EACH, "--fuel", "2", "--max-spawns", "4", "-d")
    assert (status, "left no spawns for 1 line" in err) == (4, True)
    status, out, _ = await fleet.fleetctl(*EACH, "--fuel", "2", "--max-spawns", "4")
    assert (status, len(rows(out)), (await fleet.call("agents"))["agents"]) == (0, 4, [])


async def test_a_detached_batch_is_collected_by_the_same_command(fleet, model):
    guest = (await fleet.fleetctl(*EACH, "-d"))[1].strip()
    await fleet.reaches(guest, outcome="done")
    status, out, _ = await fleet.fleetctl(*EACH)
    assert (status, results(out), len(model.requests)) == (0, ALL, 4)


async def test_the_list_of_runs_says_what_a_batch_was_for(fleet):
    await fleet.fleetctl(*EACH)
    assert "4 lines, such as: Review a" in (await fleet.fleetctl("runs"))[1]


async def test_a_detached_batch_ends_with_its_last_line_even_after_a_restart(fleet, model):
    release = asyncio.Event()
    model.script = lambda request: (
        says("no", stop="refusal", until=release) if request.prompt == "Review d" else echoes(request)
    )
    guest = (await fleet.fleetctl(*EACH, "-d"))[1].strip()
    assert (await fleet.fleetctl("wait", "line-1"))[0] == 0
    await fleet.restart()
    release.set()
    status, _, err = await fleet.fleetctl("wait", guest)
    assert status == 1
    assert "failed: 1 of 4 workers did not finish" in err


async def test_a_line_that_is_revived_counts_once_in_the_batchs_outcome(fleet, model):
    release = asyncio.Event()
    model.script = lambda request: (
        says("no", stop="refusal", until=release) if request.prompt == "Review d" else echoes(request)
    )
    guest = (await fleet.fleetctl(*EACH, "-d"))[1].strip()
    for command in (("wait", "line-1"), ("message", "line-1", "Review a again"), ("wait", "line-1")):
        assert (await fleet.fleetctl(*command))[0] == 0
    release.set()
    assert "failed: 1 of 4 workers did not finish" in (await fleet.fleetctl("wait", guest))[2]


async def test_an_attached_batch_is_listed_as_done(fleet):
    await fleet.fleetctl(*EACH)
    assert json.loads((await fleet.fleetctl("wait", "batch", "--json"))[1])["outcome"] == "done"


async def test_a_batch_carries_on_across_a_restart(fleet, model):
    model.script = lambda request: says("lost", until=asyncio.Event()) if len(model.requests) < 3 else echoes(request)
    async with in_background(fleet, *EACH) as process:
        await prints(process.stdout, b"\n")
        await fleet.restart()
        status, out, _ = await finished(process)
    assert (status, [row["outcome"] for row in rows(out)]) == (0, ["done"] * 3)


async def test_a_terminal_has_a_bar_that_is_gone_at_the_end(fleet, model):
    release = asyncio.Event()
    model.script = lambda request: says("did c", until=release) if request.prompt == "Review c" else echoes(request)
    async with on_terminal(fleet, *EACH) as terminal:
        await terminal.shows("░ 3/4")
        release.set()
        assert await terminal.exits() == 0
        assert "█" not in terminal.text
        assert "4 of 4 lines done" in terminal.text


async def test_a_schema_that_is_refused_leaves_no_guest_behind(fleet):
    status, _, err = await fleet.fleetctl(*EACH, "--schema", '{"type": "nonsense"}')
    assert status == 2
    assert "schema" in err
    assert (await fleet.call("agents"))["agents"] == []


async def test_a_reader_that_goes_away_stops_the_batch(fleet, model):
    model.script = lambda request: echoes(request) if request.prompt == "Review a" else says("x", until=asyncio.Event())
    await shell(fleet, "exec > >(true); wait $!; fleetctl spawn --each list.txt 'Review {}'")
    assert (await fleet.agent("batch"))["outcome"] == "cancelled"


async def test_each_worker_can_have_a_worktree_of_its_own(fleet):
    need("git", "the git package")
    await shell(fleet, "git init -q && git -c user.name=t -c user.email=t@example.com commit -q --allow-empty -m first")
    status, out, _ = await fleet.fleetctl(*EACH, "--worktree")
    assert (status, len({row["worktree"]["branch"] for row in rows(out)})) == (0, 4)


async def test_after_a_mistyped_check_the_advice_is_to_correct_it(fleet, model):
    await need_sandbox()
    status, _, err = await fleet.fleetctl(*EACH, "--until", "ture")
    assert (status, "Correct --until" in err, "same command" in err, model.requests) == (1, True, False, [])
    status, out, _ = await fleet.fleetctl(*EACH, "--until", "true")
    assert (status, results(out)) == (0, ALL)
