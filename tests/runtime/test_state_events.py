import asyncio
import json
import sys

import pytest

from fleetd.runtime import state_events
from fleetd_scripted import calls, says
from tests.support.crash import crash
from tests.support.daemon import eventually

HOSTILE = "$(touch pwned) `touch pwned`; touch pwned '"
RECORDER = """
import json, os, sys
variables = {name: value for name, value in os.environ.items() if name.startswith("FLEETD_")}
with open(sys.argv[1], "a") as notes:
    notes.write(json.dumps({**json.load(sys.stdin), **variables}) + "\\n")
"""


@pytest.fixture
def notes(fleet, monkeypatch):
    """Waits for so many notifications, and returns them."""
    monkeypatch.chdir(fleet.root)
    file = fleet.root / "notes"
    file.touch()
    fleet.config.write_text(f"notify_command = {json.dumps([sys.executable, '-c', RECORDER, str(file)])}")

    async def received(count):
        await eventually(lambda: file.read_text().count("\n") >= count)
        return [json.loads(line) for line in file.read_text().splitlines()]

    return received


async def test_a_pause_an_approval_and_the_end_are_each_told_once_even_across_restarts(fleet, model, notes):
    asks = calls("bash", command=f"echo {HOSTILE}\n\x1b[2J", unsandboxed=True, reason="x")
    first = {"trunk": calls("amnemon", prompt="x", name="child"), "child": asks}
    model.script = lambda request: says("ok") if request.step else first[request.name]
    id = (await fleet.run(limits={"max_tree_tokens": 1_000}))["id"]
    await notes(1)
    await crash(fleet)
    await fleet.call("resume", id=id, add_tokens=500_000)
    await notes(2)
    await crash(fleet)
    await fleet.call("approve", id="child", allow=False)
    paused, approval, ended = await notes(3)
    assert [note["FLEETD_EVENT"] for note in (paused, approval, ended)] == ["paused", "approval", "ended"]
    assert (approval["approval"]["path"], ended["agent"]["result"], ended["FLEETD_ID"]) == (
        ["trunk", "child"],
        "ok",
        id,
    )
    assert approval["FLEETD_MESSAGE"].endswith(f"echo {HOSTILE}  [2J")


async def test_a_shell_command_gets_the_details_as_data(fleet, notes):
    fleet.config.write_text("""notify_command = 'echo "$FLEETD_NAME" $FLEETD_NAME > name; cat >> notes'""")
    await fleet.run(name=HOSTILE)
    assert (await notes(1))[0]["agent"]["name"] == HOSTILE
    assert (fleet.root / "name").read_text() == f"{HOSTILE} {HOSTILE}\n"
    assert not (fleet.root / "pwned").exists()


async def test_a_program_may_be_named_from_the_home_folder(fleet, notes):
    (fleet.home / "hook").write_text("#!/bin/sh\ncat >> notes\n")
    (fleet.home / "hook").chmod(0o700)
    fleet.config.write_text('notify_command = ["~/hook"]')
    await fleet.run()
    assert (await notes(1))[0]["event"] == "ended"


@pytest.mark.parametrize("command", ['["/no/such/program"]', '"exit 3"', '"sleep 1000"'])
async def test_a_command_that_fails_or_hangs_holds_up_nothing(fleet, notes, monkeypatch, command):
    monkeypatch.setattr(state_events, "NOTIFY_SECONDS", 0.05)
    fleet.config.write_text(f"notify_command = {command}")
    assert (await fleet.run())["outcome"] == "done"
    await eventually(lambda: not fleet.committer.background.tasks)


async def test_a_command_that_has_closed_its_input_before_the_details_come_runs_on(fleet, notes, monkeypatch):
    start, started = asyncio.create_subprocess_exec, []

    async def start_slowly(*args, **options):
        process = await start(*args, **options)
        await eventually(process.stdin.is_closing)
        started.append(process)
        return process

    monkeypatch.setattr(asyncio, "create_subprocess_exec", start_slowly)
    fleet.config.write_text('notify_command = "exec <&-; until [ -e go ]; do sleep 0.01; done"')
    await fleet.run()
    [process] = await eventually(lambda: started)
    (fleet.root / "go").touch()
    assert await process.wait() == 0
