import asyncio
import json
import os
import subprocess
import sys

import pytest

from fleetctl.commands import ALIASES, COMMANDS, load
from fleetctl.term.parsing import Parser
from fleetd.protocol import VERSION
from fleetd_scripted import calls, says
from tests.support.programs import need
from tests.support.terminal import finished, in_background, on_terminal, prints, shell
from tests.support.waiting import SECONDS


def delegates(request):
    if request.name == "trunk" and request.step == 0:
        return calls("amnemon", prompt="x", name="left") + calls("amnemon", prompt="x", name="right-" + "long" * 12)
    return says("resting") if request.name == "trunk" else says("never", until=asyncio.Event())


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_json_and_examples_in_its_help(name):
    parser = Parser(f"fleetctl {name}")
    load(name, parser)
    assert "--json" in parser.format_help()
    assert f"fleetctl {name}" in parser.epilog


async def test_every_method_has_a_command(fleet):
    methods = json.loads((await fleet.fleetctl("discover", "--json"))[1])["methods"]
    for_programs = {
        "upload",
        "try_key",
        "get",
        "stream",
        "lease",
        "release",
        "setup",
        "storage",
    }  # other commands use them
    assert {ALIASES.get(method["name"], method["name"]) for method in methods} - for_programs <= COMMANDS.keys()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["agnets"], "Did you mean agents?"),
        (["kill"], "Did you mean cancel?"),
        (["spawn", "--max-token", "5", "go"], "Did you mean --max-tokens?"),
        (["spawn", "fix", "it"], "Put quotes around"),
        (["spawn"], "there is no prompt"),
        (["spawn", "--ceiling", "soon", "go"], "90m"),
        (["spawn", "--file", "absent.md"], "cannot read absent.md"),
        (["spawn", "--file", "/dev/null", "go"], "/dev/null is empty"),
        (["spawn", "--each", "/dev/null", "no braces"], "needs {}"),
    ],
)
async def test_wrong_usage_exits_2_with_the_next_step_and_starts_no_daemon(cold, words, said):
    status, out, err = await cold.fleetctl(*words)
    assert (status, out) == (2, "")
    assert said in err
    assert not cold.socket.exists()


async def test_the_version_needs_no_daemon(cold):
    assert await cold.fleetctl("--version") == (0, f"fleetctl {VERSION}\n", "")


async def test_a_quick_command_imports_nothing_heavy(fleet):
    await fleet.run()
    err = (await fleet.fleetctl("agents", "--all", env={"PYTHONPROFILEIMPORTTIME": "1"}))[2]
    loaded = {line.split("|")[-1].strip() for line in err.splitlines()}
    assert "fleetd_client.link" in loaded
    assert not loaded & {"msgspec", "asyncio", "rich", "dataclasses", "subprocess", "shutil", "pathlib"}


async def test_agents_draws_a_tree_that_fits_the_window(fleet, model):
    model.script = delegates
    await fleet.reaches(await fleet.spawn(), state="waiting")
    out = (await fleet.fleetctl("agents"))[1]
    assert "├ left " in out
    assert "└ right-" + "long" * 12 in out
    async with on_terminal(fleet, "agents", columns=50) as terminal:
        await terminal.exits()
        assert len(terminal.text.splitlines()) == 4
        assert "waiting" in terminal.text


async def test_agents_reads_every_page(fleet, model):
    guest = await fleet.call("guest", cwd=str(fleet.work), limits={"max_spawns": 250, "max_tree_tokens": 1})
    await asyncio.gather(*(fleet.call("spawn", socket=guest["socket"], prompt="x") for _ in range(250)))
    assert len(json.loads((await fleet.fleetctl("agents", "--json"))[1])["agents"]) == 251


async def test_wait_tells_a_timeout_from_a_cancel(fleet, model):
    model.script = lambda request: says("never", until=asyncio.Event())
    id = (await fleet.fleetctl("spawn", "-d", "go"))[1].strip()
    assert (await fleet.fleetctl("wait", id, "--timeout", "0"))[0] == 124
    assert (await fleet.fleetctl("cancel", id[:3]))[:2] == (0, "cancelled 1 agent\n")
    assert (await fleet.fleetctl("wait", id))[0] == 5
    assert (await fleet.fleetctl("wait", "nobody"))[0] == 1


async def test_a_message_revives_and_a_branch_converses(fleet, model):
    model.script = lambda request: says(f"re: {request.prompt}")
    await fleet.run()
    await fleet.fleetctl("message", "trunk", "-", stdin=b"more")
    assert (await fleet.fleetctl("wait", "trunk"))[:2] == (0, "re: more\n")
    branch = (await fleet.fleetctl("branch", "trunk", "--name", "side", "why?"))[1].strip()
    assert (await fleet.fleetctl("wait", branch))[:2] == (0, "re: why?\n")
    assert (await fleet.fleetctl("interrupt", "side"))[1] == f"side ({branch}): idle\n"
    assert (await fleet.fleetctl("compact", "side"))[0] == 0
    await model.until(lambda: model.requests[-1].wants_summary)


async def test_log_follows_until_the_agent_ends(fleet, model):
    release = asyncio.Event()
    model.script = lambda request: says("the end", until=release) if request.step else calls("glob", pattern="*.zig")
    await fleet.spawn("the task")
    async with in_background(fleet, "log", "trunk", "--follow") as process:
        early = (await prints(process.stdout, b"*.zig")).decode()
        release.set()
        status, late, _ = await finished(process)
    assert status == 0
    assert early + late == (await fleet.fleetctl("log", "trunk"))[1]
    assert "you:\n  the task" in early
    assert "the end" in late
    assert "step 2: $" in late


async def test_watch_prints_a_json_line_for_each_event(fleet):
    id = (await fleet.run())["id"]
    async with in_background(fleet, "watch", id, "--after", "0", "--json") as process:
        assert json.loads(await prints(process.stdout, b"\n"))["info"]["id"] == id
    async with in_background(fleet, "watch", "--after", "0") as process:
        assert b"step 1: $" in await prints(process.stdout, b"trunk: done")


async def test_diff_gives_a_patch_and_undo_goes_both_ways(fleet, model):
    model.script = lambda request: says("ok") if request.step else calls("write", file_path="a.txt", content="new\n")
    await fleet.run()
    assert (await fleet.fleetctl("diff", "trunk"))[1].endswith("\n+new\n")
    assert "undid the change to 1 file" in (await fleet.fleetctl("undo", "trunk"))[1]
    assert not (fleet.work / "a.txt").exists()
    assert "redid the change to 1 file" in (await fleet.fleetctl("undo", "trunk"))[1]
    assert (fleet.work / "a.txt").exists()


async def test_usage_limits_and_prune_show_the_daemons_figures(fleet, model, clock):
    await fleet.run()
    total = (await fleet.fleetctl("usage", "--by", "model"))[1].splitlines()[-1].split()
    assert (total[:3], total[-1]) == (["total", "1", f"{model.tokens:,}"], f"${model.usd:.4f}")
    assert "requests  90\n" in (await fleet.fleetctl("limits", "--fuel", "1", "--max-steps", "10"))[1]
    assert "forgot 0 trees" in (await fleet.fleetctl("prune", "--older-than", "1d"))[1]


async def test_a_reader_that_goes_away_causes_no_complaint(fleet, model):
    model.script = lambda request: says("line\n" * 5000, piece=5000)
    await fleet.run()
    assert await shell(fleet, "fleetctl log trunk | true") == (0, "", "")


COMPLETE = {
    "bash": "source <(fleetctl completions bash); COMP_WORDS=(fleetctl cancel tr); COMP_CWORD=2; "
    '_shtab_fleetctl; echo "${COMPREPLY[@]}"',
    "fish": "fleetctl completions fish | source; complete --do-complete 'fleetctl cancel tr'",
}


@pytest.mark.parametrize("name", COMPLETE)
async def test_a_shell_completes_an_agents_name(fleet, name):
    program = need(name, f"the {name} package")
    await fleet.run()
    await fleet.run(name="tr$(touch pwned)")
    done = await asyncio.to_thread(
        subprocess.run,
        [program, "-c", COMPLETE[name]],
        env=fleet.env,
        cwd=fleet.work,
        capture_output=True,
        text=True,
        timeout=SECONDS,
    )
    assert done.stdout.split("\t")[0].split() == ["trunk"]
    assert os.listdir(fleet.work) == []


def test_the_zsh_script_is_valid():
    script = subprocess.check_output([sys.executable, "-m", "fleetctl", "completions", "zsh"], timeout=SECONDS)
    assert subprocess.run([need("zsh", "the zsh package"), "-n"], input=script, timeout=SECONDS).returncode == 0
