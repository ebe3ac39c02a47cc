import asyncio
import json
import os
import signal
from pathlib import Path

import pytest

from fleetd_scripted import calls, says
from tests.support.commands import is_locked, need_sandbox
from tests.support.daemon import KEY, eventually
from tests.support.folders import commit, git, lay_out
from tests.support.playing import HIDE, bash, cast, hire, next_card, play, results
from tests.support.programs import need


@pytest.fixture(autouse=True)
async def sandbox():
    need("flock", "util-linux")
    await need_sandbox()


@pytest.mark.parametrize("unsandboxed", [False, True])
@pytest.mark.parametrize("method", ["agent_cancel", "interrupt"])
async def test_a_hiding_process_is_gone_when_the_stop_answers_and_the_agent_can_go_on(
    fleet, model, method, unsandboxed
):
    cast(model, trunk=[bash(HIDE, unsandboxed=unsandboxed) + bash("touch second")])
    trunk = await fleet.spawn(kind="chat")
    if unsandboxed:
        await fleet.call("approve", id=(await next_card(fleet))["id"], allow=True)
    await eventually((fleet.work / "hidden").exists)
    await fleet.call(method, id=trunk)
    assert not is_locked(fleet.work / "lock")
    await fleet.call("message", id=trunk, text="go on")
    assert (await fleet.wait(trunk))["result"] == "ok"
    assert [result.split()[1] for result in results(model)] == ["Interrupted", "Not"]
    assert not (fleet.work / "second").exists()


async def test_the_reaper_takes_a_hiding_process(fleet, model, clock):
    cast(model, trunk=[bash(HIDE)])
    trunk = await fleet.spawn(limits={"ceiling": 60})
    await eventually((fleet.work / "hidden").exists)
    clock.advance(61)
    assert ((await fleet.wait(trunk))["outcome"], is_locked(fleet.work / "lock")) == ("reaped", False)


@pytest.mark.parametrize("with_subreaper", [False, True])
async def test_a_killed_daemon_leaves_no_process_and_no_protected_path(daemon, model, with_subreaper):
    commit(daemon.work, {"a": ""})
    git(daemon.work, "config", "core.hooksPath", "checks")
    made = [daemon.work / ".git/commondir", daemon.work / "checks"]
    cast(model, trunk=[bash(f"echo x > .git/commondir; mkdir checks; {HIDE}")])
    await daemon.spawn()
    await eventually((daemon.work / "hidden").exists)
    if with_subreaper:  # as when a service manager kills the whole unit
        pid = daemon.process.pid
        os.kill(pid, signal.SIGSTOP)
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            os.kill(int(child), signal.SIGKILL)
    await daemon.stop()
    await eventually(lambda: not is_locked(daemon.work / "lock"))
    if with_subreaper:
        assert all(path.exists() for path in made)
        await daemon.start()
    await eventually(lambda: not any(path.exists() for path in made))


async def test_a_shell_spawns_on_its_agents_fuel_and_wallet_until_there_is_none(fleet, model):
    model.script = lambda request: says(f"{request.name} is back") if request.step else bash("fleetctl spawn deeper")
    trunk = await fleet.run(limits={"fuel": 2, "max_concurrent": 1})
    tree = await fleet.tree(trunk["id"])
    assert [agent["fuel"] for agent in tree] == [2, 1, 0]
    assert trunk["subtree_spent"]["tokens"] == model.tokens
    assert "deeper is back" in results(model)[0]
    assert results(model, tree[-1]["id"])[0].startswith("error")


async def test_a_shell_is_not_the_owner_and_sees_no_other_tree(fleet):
    other = await fleet.spawn(name="other", kind="chat", prompt=None)
    listed, *refused = await play(
        fleet,
        bash("fleetctl agents --json"),
        bash(f"fleetctl cancel {other}"),
        bash("fleetctl approvals"),
        bash("fleetctl undo $FLEETD_AGENT"),
    )
    assert [agent["name"] for agent in json.loads(listed.rpartition("\n")[0])["agents"]] == ["trunk"]
    assert [result.startswith("error") for result in refused] == [True] * 3
    assert not list(Path(f"{fleet.socket}.d").iterdir())


async def test_waiting_for_a_child_does_not_use_up_a_commands_timeout(daemon, model):
    release, timeout = asyncio.Event(), 10  # This must be ample for `fleetctl` to start and to end.
    cast(model, trunk=[bash("fleetctl spawn --name slow go", timeout=timeout)], slow=[says("at last", until=release)])
    trunk = await daemon.spawn()
    await daemon.reaches(trunk, state="waiting")
    assert "timed out" in (await play(daemon, bash("sleep 100", timeout=timeout)))[0]  # so the first is overdue too
    release.set()
    await daemon.wait(trunk)
    assert "at last" in results(model, trunk)[0]


async def test_an_unsandboxed_command_has_the_terminals_path_and_never_the_key(daemon):
    daemon.config.write_text('[approvals]\nunsandboxed = ["env"]\n')
    given = {"PATH": f"/terminal:{os.defpath}", "ANTHROPIC_API_KEY": KEY, "INNOCENT": f"x{KEY}"}
    for params in ({"env": given}, {}):
        [env] = await play(daemon, bash("env", unsandboxed=True), **params)
        assert ("/terminal:" in env, "ANTHROPIC" in env, "INNOCENT" in env) == (bool(params), False, False)


async def test_a_folder_that_the_repository_around_it_does_not_track_gets_no_history(fleet):
    commit(fleet.work, {"secret": ""})
    (fleet.work / "downloads").mkdir()
    assert "not a git repository" in (await play(fleet, bash("git log"), cwd=str(fleet.work / "downloads")))[0]


async def test_a_child_cannot_be_given_a_folder_inside_dot_git_to_write_to(fleet):
    commit(fleet.work, {"a": ""})
    assert "inside .git" in (await play(fleet, hire("kid", cwd=".git")))[0]


async def test_a_childs_workspace_that_is_swapped_for_a_link_is_not_followed(fleet, model):
    lay_out(fleet.root, {"work/sub/a": "", "home/notes": "hush"})
    swapped = asyncio.Event()
    steps = calls("read", file_path="notes") + bash("cat notes")
    steps.until = swapped

    async def swap(_):
        await model.until(lambda: model.of("kid"))
        return bash("mv sub old; ln -s ~ sub")

    cast(model, trunk=[hire("kid", cwd="sub", access="read"), swap], kid=[steps])
    trunk = await fleet.spawn()
    await eventually((fleet.work / "sub").is_symlink)
    swapped.set()
    await fleet.wait(trunk)
    assert [result.startswith("error") and "hush" not in result for result in results(model, "kid")] == [True, True]
