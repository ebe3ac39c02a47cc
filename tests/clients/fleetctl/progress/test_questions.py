import asyncio
import json

import pytest

from fleetd_scripted import calls, says
from tests.support.daemon import BIN
from tests.support.terminal import finished, in_background, on_terminal, prints
from tests.support.waiting import eventually

ASKED = "Allow?"


def asks(command="echo ran >> ran.txt", times=1):
    def script(request):
        if request.step < times:
            return calls("bash", command=command, unsandboxed=True, reason="it must")
        return says(f"told: {request.results[0]}")

    return script


async def pending(fleet):
    return (await fleet.call("approvals"))["approvals"]


async def test_yes_runs_the_command(fleet, model):
    model.script = asks()
    async with on_terminal(fleet, "spawn", "--name", "job", "go") as terminal:
        await terminal.shows(ASKED)
        assert "$ echo ran >> ran.txt" in terminal.text
        terminal.type("y\r")
        assert await terminal.exits() == 0
    assert (fleet.work / "ran.txt").read_text() == "ran\n"


async def test_no_tells_the_agent_the_reason(fleet, model):
    model.script = asks()
    async with on_terminal(fleet, "spawn", "go") as terminal:
        await terminal.shows(ASKED)
        terminal.type("n\r")
        await terminal.shows("Why not?")
        terminal.type("use the copy\r")
        assert await terminal.exits() == 0
    assert "use the copy" in model.requests[1].results[0]
    assert not (fleet.work / "ran.txt").exists()


async def test_always_is_asked_only_once(fleet, model):
    model.script = asks(times=3)
    async with on_terminal(fleet, "spawn", "go") as terminal:
        await terminal.shows(ASKED)
        terminal.type("a\r")
        assert await terminal.exits() == 0
    assert (fleet.work / "ran.txt").read_text() == "ran\n" * 3


@pytest.mark.parametrize("early", ["y\ry\r", "y"])
async def test_keys_typed_before_the_card_do_not_answer_it(fleet, model, early):
    typed = asyncio.Event()

    async def script(request):
        await typed.wait()
        return asks()(request)

    model.script = script
    async with on_terminal(fleet, "spawn", "go") as terminal:
        await terminal.shows("at most")
        terminal.type(early)
        typed.set()
        await terminal.shows(ASKED)
        terminal.type("\r")
        await terminal.shows(ASKED, times=2)
        assert len(await pending(fleet)) == 1


async def test_a_card_taller_than_the_window_needs_the_whole_word(fleet, model):
    model.script = asks("touch ran.txt\n" + "true\n" * 40)
    async with on_terminal(fleet, "spawn", "go", lines=20) as terminal:
        await terminal.shows("taller than this window")
        terminal.type("y\r")
        await terminal.shows(ASKED, times=2)
        assert len(await pending(fleet)) == 1
        terminal.type("yes\r")
        assert await terminal.exits() == 0
    assert (fleet.work / "ran.txt").exists()


async def test_a_card_that_is_answered_elsewhere_stops_asking(fleet, model):
    model.script = asks()
    async with on_terminal(fleet, "spawn", "--name", "job", "go") as terminal:
        await terminal.shows(ASKED)
        await fleet.fleetctl("approve", "job", "--deny")
        assert await terminal.exits() == 0


async def test_ctrl_c_at_a_card_cancels_the_tree(fleet, model):
    model.script = asks()
    async with on_terminal(fleet, "spawn", "go") as terminal:
        await terminal.shows(ASKED)
        terminal.type("\x03")
        assert await terminal.exits() == 130
    assert await pending(fleet) == []


async def test_the_terminal_is_asked_even_when_stdin_is_a_pipe(fleet, model):
    model.script = asks()
    async with on_terminal(fleet, "-c", f"echo input | '{BIN}/fleetctl' spawn go", program="bash") as terminal:
        await terminal.shows(ASKED)
        terminal.type("y\r")
        assert await terminal.exits() == 0


async def test_off_a_terminal_a_card_says_how_to_answer_it(fleet, model):
    model.script = asks()
    async with in_background(fleet, "spawn", "go") as process:
        await prints(process.stderr, b"Allow with: fleetctl ")
        command = (await prints(process.stderr, b"\n")).decode().split()
        assert "$ echo ran >> ran.txt" in (await fleet.fleetctl("approvals"))[1]
        assert json.loads((await fleet.fleetctl(*command, "--json"))[1]) == {}
        assert (await finished(process))[0] == 0
    assert (fleet.work / "ran.txt").exists()


async def test_a_top_up_goes_on_and_a_second_one_can_be_declined(fleet, model):
    model.script = lambda request: says("", calls=[("glob", {"pattern": f"*.{request.step}"})], thinking_tokens=1000)
    async with on_terminal(fleet, "spawn", "--name", "job", "--max-tokens", "20k", "go", lines=200) as terminal:
        await terminal.shows("go on? [y/N]")
        offered = (await fleet.agent("job"))["pause"]["add_tokens"]
        terminal.type("y\r")
        await terminal.shows("go on? [y/N]", times=2)
        terminal.type("\r")
        assert await terminal.exits() == 4
        assert "fleetctl resume" in terminal.text
    assert (await fleet.agent("job"))["limits"]["max_tree_tokens"] == 20_000 + offered


async def test_a_top_up_from_elsewhere_ends_the_question(fleet):
    async with on_terminal(fleet, "spawn", "--name", "job", "--max-tokens", "100", "go") as terminal:
        await terminal.shows("go on? [y/N]")
        await fleet.call("resume", id="job", add_tokens=100_000)
        assert await terminal.exits() == 0
        await eventually(lambda: "\nok\n" in terminal.text)


@pytest.mark.parametrize("command", ["spawn", "chat"])
async def test_a_card_asks_only_for_the_hosts_that_no_flag_allowed(fleet, model, command):
    call = calls("bash", command="true", hosts=["a.test", "packages"])
    model.script = lambda request: call if request.step < 2 else says("ALL-DONE")
    async with on_terminal(fleet, command, "--allow-host", "a.test", "go") as terminal:
        await terminal.shows("Allow for this tree? [y]es, [n]o:")
        assert "Hosts     packages" in terminal.text
        terminal.type("y\r")
        await terminal.shows("ALL-DONE")
