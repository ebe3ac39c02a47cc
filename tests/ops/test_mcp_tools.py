import asyncio
import json
import os
import sys

import pytest

from fleetd_scripted import calls, says
from tests.support import mcp_server
from tests.support.commands import is_locked
from tests.support.daemon import KEY, eventually
from tests.support.folders import commit, lay_out
from tests.support.playing import cast, hire, play, results
from tests.support.programs import need

SERVERS = {"s": {"command": sys.executable, "args": [mcp_server.__file__, "more"]}}


def use(tool, **arguments):
    return calls(f"mcp__s__{tool}", **arguments)


def install(folder, text):
    lay_out(folder, {"server": f"#!/bin/sh\n{text}\n"})
    (folder / "server").chmod(0o755)


async def test_a_read_only_agent_gets_only_the_tools_that_a_trusted_server_says_do_not_write(fleet, model):
    cast(model, trunk=[hire("kid", access="read")], kid=[use("echo", text="hello") + use("env")])
    await fleet.run(mcp_servers={"s": SERVERS["s"] | {"trust_read_only_hints": True}, "untrusted": SERVERS["s"]})
    assert "mcp__s__env" in model.of("trunk")[0].tools
    assert [tool for tool in model.of("kid")[0].tools if tool.startswith("mcp")] == ["mcp__s__echo"]
    echoed, refused = results(model, "kid")
    assert (echoed, "there is no tool named" in refused) == ("hello", True)


async def test_a_server_is_found_on_the_terminals_path_outside_the_workspace_first_and_gets_no_key(daemon):
    daemon.config.write_text('[mcp_servers.s]\ncommand = "server"\nenv = { OWN = "1" }\n')
    install(daemon.home / "bin", f"exec '{sys.executable}' '{mcp_server.__file__}'")
    install(daemon.work / "bin", "touch planted")
    given = {"PATH": f"bin:{daemon.work}/bin:{daemon.home}/bin:{os.defpath}", "JAVA_HOME": "/j", "INNOCENT": KEY}
    env = json.loads((await play(daemon, use("env"), env=given))[0])
    assert (env["OWN"], env["JAVA_HOME"], (daemon.work / "planted").exists()) == ("1", "/j", False)
    assert not [name for name in env if name.startswith(("ANTHROPIC", "FLEETD", "INNOCENT"))]


async def test_a_server_that_is_missing_or_dies_costs_the_agent_only_that_call(fleet, model):
    servers = SERVERS | {"absent": {"command": "no-such-program"}}
    died, echoed = await play(fleet, use("die"), use("echo", text="back"), mcp_servers=servers)
    assert "no-such-program was not found" in model.requests[0].heard
    assert (died.startswith("error: the MCP server s exited"), echoed) == (True, "back")


@pytest.mark.parametrize("params", [{"cwd": "pkg"}, {"worktree": True}], ids=["narrower", "worktree"])
async def test_a_server_works_in_each_agents_own_workspace_and_its_changes_are_in_the_diff(fleet, model, params):
    need("flock", "util-linux")
    commit(fleet.work, {"pkg/a": ""})
    cast(model, trunk=[hire("kid", **params)], kid=[use("hide")])
    await fleet.run(mcp_servers=SERVERS)
    kid = await fleet.agent("kid")
    diff = await fleet.call("diff", id=kid["id"])
    assert [os.path.join(diff["root"], file["path"]) for file in diff["files"]] == [f"{kid['cwd']}/lock"]


@pytest.mark.parametrize("ending", ["done", "idle", "cancelled", "killed"])
async def test_no_process_of_a_server_is_left(daemon, model, ending):
    need("flock", "util-linux")
    cast(model, trunk=[use("hide"), says("ok") if ending in ("done", "idle") else use("hang")])
    id = await daemon.spawn(mcp_servers=SERVERS, kind="chat" if ending == "idle" else "worker")
    if ending in ("done", "idle"):
        await daemon.wait(id)
    else:
        await eventually((daemon.work / "hanging").exists)
        assert is_locked(daemon.work / "lock")
    assert is_locked(daemon.work / "lock") == (ending != "done")
    if ending in ("cancelled", "idle"):
        await daemon.call("agent_cancel", id=id)
    if ending == "killed":
        await daemon.stop()
        await eventually(lambda: not is_locked(daemon.work / "lock"))
    assert not is_locked(daemon.work / "lock")


async def test_a_chats_server_lasts_between_turns_until_it_has_been_idle_for_the_ceiling(fleet, model):
    need("flock", "util-linux")
    cast(model, trunk=[use("hide")])
    id = await fleet.spawn(mcp_servers=SERVERS, kind="chat")
    for _ in range(2):
        await fleet.wait(id)
        fleet.clock.advance(3000)
        await fleet.call("message", id=id, text="more")
    await fleet.wait(id)
    assert is_locked(fleet.work / "lock")
    fleet.clock.advance(3601)
    await eventually(lambda: not is_locked(fleet.work / "lock"))


async def test_a_cancelled_childs_call_has_stopped_when_cancel_answers_though_the_tree_goes_on(fleet, model):
    need("flock", "util-linux")
    cast(model, trunk=[hire("kid"), says("waiting"), use("echo", text="still here")], kid=[use("hide"), use("hang")])
    id = await fleet.spawn(mcp_servers=SERVERS)
    await eventually((fleet.work / "hanging").exists)
    await fleet.reaches(id, state="waiting")
    await fleet.call("agent_cancel", id="kid")
    assert not is_locked(fleet.work / "lock")
    await fleet.wait(id)
    assert results(model)[-1] == "still here"


async def test_a_tree_that_ends_while_its_lock_is_held_still_stops_its_servers(fleet, model):
    stop = says("ok", until=asyncio.Event())
    cast(model, trunk=[use("echo", text="started"), stop])
    id = await fleet.spawn(mcp_servers=SERVERS)
    await model.until(lambda: len(model.requests) == 2)
    resources = fleet.runtime.resources
    async with resources.locked(id):  # as a slow `diff` holds it
        stop.until.set()
        await fleet.reaches(id, state="ended")
    await fleet.wait(id)
    assert not resources._servers
    await eventually(lambda: not fleet.committer.registry.trees)


async def test_a_server_in_the_config_file_stays_out_of_the_journal_and_follows_the_file(fleet, model):
    def configure(token):
        server = f"command = '{sys.executable}'\nargs = ['{mcp_server.__file__}', 'more']\nenv.OWN = '{token}'"
        fleet.config.write_text(f"[mcp_servers.s]\n{server}" if token else "")

    model.script = lambda request: says("ok") if request.results else use("echo", text="hi")
    configure("hush-hush")
    id = (await fleet.run(kind="chat"))["id"]
    assert not [file for file in fleet.state.glob("journal*") if b"hush-hush" in file.read_bytes()]
    model.script = lambda request: says("ok") if request.results else use("env")
    for token, seen in (("rotated", '"rotated"'), (None, "no longer in the config file")):
        configure(token)
        await fleet.restart()
        await fleet.call("message", id=id, text="again")
        await fleet.wait(id)
        assert seen in model.requests[-1].results[0]
