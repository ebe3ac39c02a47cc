"""Finding earlier work from the command line: the list of runs, the whole diff, and the size of the state."""

import json
import time

import pytest

from fleetctl.term import run_list
from fleetctl.term.layout import cells
from fleetctl.term.screen import Screen
from fleetd_client.link import Record
from fleetd_scripted import calls, says
from tests.support.playing import cast
from tests.support.terminal import on_terminal

NOW = time.mktime((2027, 3, 10, 12, 0, 0, 0, 0, -1))


@pytest.mark.parametrize("width", [50, 80, 160])
def test_a_run_shows_each_of_its_facts_at_any_width(width):
    run = Record(
        id="k3x9pd",
        name="fix-flaky-test",
        kind="worker",
        outcome="step_limit",
        task="Fix the flaky test \x1b[2J" + "長い" * 90,
        folder="/srv/" + "deep/" * 20 + "shop",
        created=NOW - 86_400,
        check={"passed": False},
        subtree_spent={"usd": 12.345678},
        match={"agent": "m7c2wa", "before": "前" * 120, "text": "pool", "after": " ran dry" * 15},
    )
    with open("/dev/null") as nowhere:
        rows = run_list.run_rows([(run, "")], Screen(nowhere.fileno()), width, NOW)
    assert max(map(cells, rows)) <= width
    assert len(rows) == 1 + run_list.rows_per_run(width, with_matches=True)
    facts = (
        "k3x9pd",
        "Mar 09 12:00",
        "step limit",
        "failed",
        "$12.35",
        "shop",
        "Fix the flaky test \\x1b",
        "m7c2wa",
        "pool ran",
    )
    assert [fact for fact in facts if fact not in "\n".join(rows)] == []


async def test_a_terminal_gets_the_newest_runs_that_fit_and_a_pipe_gets_all(fleet):
    (fleet.work / "sub").mkdir()
    ids = [(await fleet.run(f"task number {number}", name=None))["id"] for number in range(7)]
    below = (await fleet.run("the Pool ran dry", cwd=str(fleet.work / "sub")))["id"]
    elsewhere = (await fleet.run("another pool", cwd=str(fleet.home), access="read"))["id"]
    async with on_terminal(fleet, "runs", columns=80, lines=14) as terminal:
        await terminal.shows("There are more")
        assert ["task number 4" in terminal.text, "task number 3" in terminal.text] == [True, False]
    assert (await fleet.fleetctl("runs", "-q"))[1].split() == [elsewhere, below, *ids[::-1]]
    assert (await fleet.fleetctl("runs", "-q", "--here", "-n", 2))[1].split() == [below, ids[-1]]
    _, table, _ = await fleet.fleetctl("agents", "--search", "POOL", "--folder", "sub")
    assert [below in table, elsewhere in table, "> the Pool ran dry" in table] == [True, False, True]
    assert (
        json.loads((await fleet.fleetctl("runs", "-s", "another", "--json"))[1])["agents"][0]["match"]["after"]
        == " pool"
    )
    assert "there is no folder typo" in (await fleet.fleetctl("runs", "--folder", "typo"))[2]


async def test_the_whole_diff_and_a_branch_with_files(fleet, model):
    writes = [calls("write", file_path=name, content="1\n2\n") for name in ("first", "second")]
    cast(model, trunk=[writes[0], says("one"), writes[1], says("two")])
    await fleet.run(kind="chat")
    await fleet.call("message", id="trunk", text="more")
    await fleet.wait("trunk")
    stat = (await fleet.fleetctl("diff", "trunk", "--all", "--stat"))[1]
    assert stat == "  A +2 -0  first\n  A +2 -0  second\n2 files changed, +4 -0\n"
    assert (await fleet.fleetctl("diff", "trunk", "--all", "--files", "./first"))[1] == "  A first\n"
    status, id, told = await fleet.fleetctl("branch", "trunk", "--turn", 1, "--files")
    assert (status, [path.name for path in fleet.work.iterdir()]) == (0, ["first"])
    assert "removed  second" in told
    assert f"`fleetctl undo {id.strip()}`" in told


async def test_status_shows_the_size_and_how_to_shrink_it(fleet):
    await fleet.run(kind="chat")
    shown = (await fleet.fleetctl("status"))[1]
    assert [word for word in ("iB: journal ", "fleetctl prune --older-than", "--idle") if word not in shown] == []
    assert json.loads((await fleet.fleetctl("status", "--json"))[1])["storage"]["parts"]["journal"] > 0
