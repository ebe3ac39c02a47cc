import asyncio
import json
import signal

import pytest

from fleetd_scripted import calls, says
from tests.support.daemon import BIN
from tests.support.terminal import REDRAWING, finished, in_background, on_terminal, shell
from tests.support.waiting import deadline, eventually

HOSTILE = "a\x1b]0;title\x07\x1b[2J\u202eb"


def finds_then_hangs(request):
    if request.step == 0:
        return says("found one") + calls("glob", pattern="*")
    return says("never", until=asyncio.Event())


def spends(request):
    reply = says("found one") + calls("glob", pattern=f"*.{request.step}")
    reply.thinking_tokens = 1000
    return reply


async def test_the_result_alone_is_on_stdout_between_the_worst_case_and_the_bill(fleet, model):
    def script(request):
        if request.name == "scribe":
            return says("written") if request.step else calls("write", file_path="new.txt", content="x")
        return says("the answer") if request.step else calls("amnemon", prompt="write", name="scribe")

    model.script = script
    status, out, err = await fleet.fleetctl("spawn", "go")
    lines = err.splitlines()
    assert (status, out) == (0, "the answer\n")
    assert "at most 9 agents, 900 requests, 600,000 tokens" in lines[0]
    assert "scribe: done in 2 steps" in err
    assert "1 file changed:\n  A new.txt" in err
    assert lines[-1].startswith(f"spent ${model.usd:.4f}, {model.tokens:,} tokens")
    assert "\x1b" not in err


async def test_every_flag_reaches_the_tree(fleet, model):
    (fleet.work / "sub").mkdir()
    flags = (
        "--fuel 1 --max-steps 7 --max-concurrent 2 --max-spawns 0 --max-tokens 90k --max-usd $1.50 --ceiling 1h30m "
        "--max-memory 1G --max-processes 99 "
        "--read-only --name job --cwd sub --allow-schedule --allow-network --approvals deny --effort low "
        "--model claude-opus-5-6 --worker-model claude-haiku-5-5 --json"
    )
    agent = json.loads((await fleet.fleetctl("spawn", "go", *flags.split()))[1])
    assert list(agent["limits"].values()) == [1, 7, 2, 0, 90_000, 1.5, 5400, 2**30, 99]
    assert (agent["name"], agent["access"], agent["cwd"]) == ("job", "read", str(fleet.work / "sub"))
    (request,) = model.requests
    assert (request.body["model"], request.body["output_config"]["effort"]) == ("claude-opus-5-6", "low")
    assert "schedule" in request.tools


async def test_a_result_with_a_schema_is_json_even_when_it_is_a_string(fleet, model):
    model.script = lambda request: calls("reply", result="yes")
    assert (await fleet.fleetctl("spawn", "--schema", '{"type": "string"}', "go"))[:2] == (0, '"yes"\n')


async def test_a_repeated_key_attaches_to_the_same_tree(fleet, model):
    runs = [(await fleet.fleetctl("spawn", "--key", "k", "go"))[:2] for _ in range(2)]
    assert runs == [(0, "ok\n")] * 2
    assert len(model.requests) == 1


async def test_a_refusal_exits_1_and_a_step_limit_exits_4(fleet, model):
    model.script = lambda request: says("no", stop="refusal") if request.prompt == "refuse" else spends(request)
    assert (await fleet.fleetctl("spawn", "refuse"))[0] == 1
    status, out, err = await fleet.fleetctl("spawn", "--max-steps", "2", "spin")
    assert status == 4
    assert "found one" in out
    assert "partial" in err


async def test_off_a_terminal_a_pause_prints_a_resume_command_that_works(fleet, model):
    model.script = spends
    status, out, err = await fleet.fleetctl("spawn", "--max-tokens", "30k", "--name", "job", "go")
    assert status == 4
    assert "found one" in out
    assert "partial" in err
    model.script = lambda request: says("finished")
    command = next(line for line in err.splitlines() if line.startswith("Continue with: fleetctl "))
    assert (await fleet.fleetctl(*command.split()[3:]))[0] == 0
    assert (await fleet.fleetctl("wait", "job"))[:2] == (0, "finished\n")


@pytest.mark.parametrize(("how", "expected"), [(signal.SIGINT, 130), (signal.SIGTERM, 5)])
async def test_a_signal_cancels_the_tree_and_prints_its_findings(fleet, model, how, expected):
    model.script = finds_then_hangs
    async with in_background(fleet, "spawn", "--name", "job", "go") as process:
        await model.until(lambda: len(model.requests) == 2)
        process.send_signal(how)
        status, out, err = await finished(process)
    assert (status, out) == (expected, "found one\n")
    assert "partial" in err
    assert (await fleet.agent("job"))["outcome"] == "cancelled"


async def test_a_timeout_cancels_the_tree(fleet, model):
    model.script = finds_then_hangs
    assert (await fleet.fleetctl("spawn", "--timeout", "0.2", "--name", "job", "go"))[0] == 124
    assert (await fleet.agent("job"))["outcome"] == "cancelled"


async def test_a_closed_terminal_leaves_the_tree_running(fleet, model):
    release = asyncio.Event()
    model.script = lambda request: says("late", until=release)
    async with on_terminal(fleet, "spawn", "--name", "job", "go") as terminal:
        await terminal.shows("at most")
        await terminal.hang_up()
    release.set()
    assert (await fleet.wait("job"))["result"] == "late"


async def test_an_attached_run_carries_on_across_a_restart(daemon, model):
    model.script = lambda request: says("second try") if request.attempt else says("lost", until=asyncio.Event())
    async with in_background(daemon, "spawn", "go") as process:
        await model.until(lambda: model.requests)
        await daemon.restart()
        assert (await finished(process))[:2] == (0, "second try\n")


async def test_hostile_text_is_visible_on_a_terminal_and_exact_in_a_pipe(fleet, model):
    model.script = lambda request: (
        says(HOSTILE)
        if request.step
        else calls("write", file_path=HOSTILE, content=HOSTILE) + calls("read", file_path="\x1b[H")
    )
    for command in (
        ["spawn", "--name", "job", "go"],
        ["log", "job", "--full"],
        ["log", "job"],
        ["diff", "job"],
        ["undo", "job"],
    ):
        async with on_terminal(fleet, *command, env={"NO_COLOR": "1"}) as terminal:
            assert await terminal.exits() == 0
            assert r"\x1b[2J\u202eb" in terminal.text
            assert not {"\x1b", "\x07", "\u202e"} & set(REDRAWING.sub("", terminal.raw))
    assert (await fleet.fleetctl("wait", "job"))[1] == HOSTILE + "\n"


async def test_the_prompt_is_the_argument_then_the_file_then_the_pipe(fleet, model):
    (fleet.work / "task.md").write_text("two\n")
    await fleet.fleetctl("spawn", "one", "--file", "task.md", stdin=b"three \xff\n")
    await fleet.fleetctl("spawn", stdin=b"alone")
    await fleet.fleetctl("spawn", "--no-stdin", "deaf", stdin=b"unread")
    assert [request.prompt for request in model.requests] == ["one\n\ntwo\n\nthree \ufffd", "alone", "deaf"]


async def test_a_slow_command_in_the_pipeline_is_waited_for(fleet, model):
    slow = "(until grep -qs waiting err; do sleep 0.05; done; echo late)"
    await shell(fleet, f"{slow} | timeout 60 fleetctl spawn go 2> err")
    assert model.requests[0].prompt == "go\n\nlate"


async def test_an_inherited_pipe_that_nobody_writes_to_is_left_out(fleet):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    process = await asyncio.create_subprocess_exec(
        BIN / "fleetctl", "spawn", "go", env=fleet.env, cwd=fleet.work, **pipes
    )
    async with deadline("the run to end although its stdin is still open"):
        assert await process.stdout.read() == b"ok\n"
    assert "left out" in (await finished(process))[2]
    process.stdin.close()


async def test_on_a_guests_socket_spawn_makes_a_child_and_refuses_the_owners_flags(fleet):
    socket = (await fleet.fleetctl("guest", "--name", "host"))[1].strip()
    inside = {"FLEETD_SOCKET": socket}
    child = json.loads((await fleet.fleetctl("spawn", "--json", "go", env=inside))[1])
    assert (child["fuel"], child["result"]) == (2, "ok")
    assert "(done)\n  ok" in (await fleet.fleetctl("inbox", env=inside))[1]
    status, _, err = await fleet.fleetctl("spawn", "--fuel", "9", "go", env=inside)
    assert status == 2
    assert "only the owner can set --fuel" in err
    await fleet.fleetctl("cancel", "host")
    await eventually(lambda: not fleet.state.joinpath(socket).exists())
    assert await fleet.fleetctl("agents", env=inside) == (3, "", f"fleetctl: no daemon is listening on {socket}\n")


async def test_a_piped_result_is_utf8_in_any_locale(fleet, model):
    model.script = lambda request: says("résumé")
    assert (await fleet.fleetctl("spawn", "go", env={"PYTHONIOENCODING": "ascii"}))[1] == "résumé\n"


async def test_an_older_daemon_gets_no_run_that_could_not_be_followed(fleet, model, monkeypatch):
    monkeypatch.setattr("fleetd.ops.host.VERSION", "0.1.0")
    status, _, err = await fleet.fleetctl("spawn", "go")
    assert (status, await fleet.tree(None)) == (1, [])
    assert "fleetctl restart" in err
    status, _, err = await fleet.fleetctl("spawn", "--detach", "go")
    assert status == 0
    assert "fleetctl restart" in err


CTRL_C_DURING_THE_HANDOVER = """
import signal, sys
from fleetctl.main import main

def set_wakeup_fd(descriptor, real=signal.set_wakeup_fd):
    signal.set_wakeup_fd = real
    real(descriptor)
    signal.raise_signal(signal.SIGINT)

signal.set_wakeup_fd = set_wakeup_fd
sys.exit(main())
"""


async def test_a_ctrl_c_while_the_event_loop_takes_over_the_signals_counts_once_and_cancels(fleet, model):
    model.script = finds_then_hangs
    command = ("-c", CTRL_C_DURING_THE_HANDOVER, "spawn", "--name", "job", "go")
    async with on_terminal(fleet, *command, program=BIN / "python") as terminal:
        assert await terminal.exits() == 130
    assert (await fleet.agent("job"))["outcome"] == "cancelled"
