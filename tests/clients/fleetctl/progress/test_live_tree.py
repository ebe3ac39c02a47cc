import asyncio
import json
import re

import pytest

from fleetctl.term.layout import cells
from fleetctl.term.screen import Screen
from fleetctl.term.tree_table import tree_table
from fleetd.protocol.agents import Access, Agent, Job, Kind, Outcome, Spend, State, WaitingFor
from fleetd_client.state import TreeState
from fleetd_scripted import Reply, calls, says
from tests.support.terminal import in_background, on_terminal, prints
from tests.support.waiting import eventually

NEEDS_APPROVAL = {"state": State.WAITING, "waiting_for": WaitingFor.APPROVAL, "action": "bash npm ci"}
FAILED = {"state": State.ENDED, "outcome": Outcome.FAILED, "error": "it broke"}


def agent(id, parent="trunk", **facts):
    usual = {"name": id, "kind": Kind.WORKER, "tree": "trunk", "fuel": 2, "state": State.QUEUED, "model": "m"}
    return Agent(id=id, parent=parent, cwd="/", access=Access.READ, created=0, **usual | facts)


def drawn(agents, width=79, height=21):
    state = TreeState()
    state.update([agent("trunk", None, subtree_spent=Spend(300_000, 0, 1.5)), *agents])
    rows = tree_table(state.agents, state.wallets, Screen(-1), width, height)
    assert len(rows) <= height
    assert max(map(cells, rows)) <= width
    return "\n".join(rows)


def test_a_row_has_the_agents_state_fuel_steps_spend_and_action():
    text = drawn([agent("tests", state=State.RUNNING, steps=7, spent=Spend(9, 0, 0.25), action="grep needle")])
    assert re.search(r"└ tests +running +2 +7 +\$0.2500 +grep needle", text)
    assert text.startswith("███████░░░░░░░░ 300,000 of 600,000 tokens · $1.50 of $10.00")


def test_a_row_shows_the_agents_jobs():
    jobs = [Job("j1", "npm run \x1b[2Jdev")]
    waiting = agent("a", state=State.WAITING, waiting_for=WaitingFor.JOB, jobs=jobs)
    text = drawn([waiting, agent("b", state=State.RUNNING, action="read x", jobs=jobs)], width=120)
    assert ("for 1 job: npm run" in text, "[1 job] read x" in text, "\x1b" in text) == (True, True, False)


def test_of_200_agents_those_that_need_attention_are_shown_and_the_rest_counted():
    crowd = [agent(f"w{n}") for n in range(196)]
    crowd += [agent("busy", state=State.RUNNING), agent("broken", **FAILED), agent("asker", "w150", **NEEDS_APPROVAL)]
    text = drawn(crowd)
    assert all(word in text for word in ("busy", "it broke", "w150", "└ asker", "needs approval", "bash npm ci"))
    assert text.endswith("… and 182 more: 182 queued")


def test_many_failures_do_not_hide_an_agent_at_work():
    assert "busy" in drawn([*(agent(f"w{n}", **FAILED) for n in range(100)), agent("busy", state=State.RUNNING)])


def test_a_card_deeper_than_the_window_is_tall_still_shows():
    chain = [agent(f"w{n}", f"w{n - 1}" if n else "trunk") for n in range(30)]
    assert "needs approval" in drawn([*chain, agent("asker", "w29", **NEEDS_APPROVAL)], height=8)


@pytest.mark.parametrize("width", [39, 49, 59, 79, 99, 200])
@pytest.mark.parametrize("height", [4, 21, 300])
def test_it_fits_any_window(width, height):
    crowd = [agent(f"w{n}", name="日本語" * 20 + str(n), tree=f"t{n % 7}", **NEEDS_APPROVAL) for n in range(200)]
    assert "needs approval" in drawn(crowd, width, height)


def fans_out(count, release):
    def script(request):
        if request.prompt == "part":
            return says("partial answer", until=release)
        if request.step:
            return says("the whole answer")
        return Reply(calls=[("amnemon", {"prompt": "part", "name": f"w{n}"}) for n in range(count)])

    return script


async def test_an_attached_run_redraws_in_place_across_a_resize_and_ends_with_its_result(fleet, model):
    release = asyncio.Event()
    model.script = fans_out(40, release)
    async with on_terminal(fleet, "spawn", "--max-spawns", "40", "go", columns=80, lines=24) as terminal:
        await terminal.shows("… and 23 more")
        assert "at most" in terminal.text
        terminal.resize(120, 60)
        await terminal.shows("└ w39")
        release.set()
        assert await terminal.exits() == 0
        assert terminal.text.count("AGENT") == 1
        assert len(re.findall(r"w\d+ +done", terminal.text)) == 40
        assert "\nthe whole answer\n" in terminal.text


@pytest.mark.parametrize("command", ["spawn", "chat"])
async def test_no_color_leaves_out_all_colour(fleet, model, command):
    model.script = lambda request: says("**bold** and `code`")
    async with on_terminal(fleet, command, "go", env={"NO_COLOR": "1"}) as terminal:
        await terminal.shows("spent $" if command == "spawn" else "turn 1")
        assert set(re.findall(r"\x1b\[([\d;]*)m", terminal.raw)) <= {"0"}


async def test_a_dumb_terminal_gets_plain_lines(fleet):
    async with on_terminal(fleet, "spawn", "go", env={"TERM": "dumb"}) as terminal:
        assert await terminal.exits() == 0
        assert "\x1b" not in terminal.raw


async def test_a_watch_shows_new_trees_asks_in_place_and_stops_nothing(fleet, model):
    model.script = lambda request: (
        says("", until=asyncio.Event())
        if request.step
        else calls("bash", command="touch ran", unsandboxed=True, reason="must")
    )
    async with on_terminal(fleet, "agents", "--watch") as terminal:
        await terminal.shows("No live agents")
        await fleet.spawn(limits={"max_tree_tokens": 100})
        await terminal.shows("trunk is paused")
        await terminal.shows("go on? [y/N]")
        terminal.type("y\r")
        await terminal.shows("Allow?")
        terminal.type("y\r")
        await eventually((fleet.work / "ran").exists)
        await terminal.shows("AGENT")
        terminal.type("\x03")
        assert await terminal.exits() == 130
    assert (await fleet.agent("trunk"))["outcome"] is None


async def test_a_piped_watch_prints_the_tree_and_then_a_line_for_each_change(fleet, model):
    release = asyncio.Event()
    model.script = lambda request: says("ok", until=release)
    id = await fleet.spawn()
    await model.until(lambda: model.in_flight)
    async with (
        in_background(fleet, "agents", "--watch") as plain,
        in_background(fleet, "agents", "--watch", "--json") as data,
    ):
        text = await prints(plain.stdout, b"running")
        assert json.loads(await prints(data.stdout, b"\n"))["id"] == id
        release.set()
        text += await prints(plain.stdout, f"{id} trunk: done in 1 step\n".encode())
        assert json.loads(await prints(data.stdout, b"\n"))["outcome"] == "done"
    assert b"\x1b" not in text
