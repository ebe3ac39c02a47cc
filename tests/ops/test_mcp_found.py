"""The servers in other agents' files, at work in a tree."""

import json
from pathlib import Path

from fleetd_scripted import calls, says
from tests.support import mcp_http, mcp_server
from tests.support.commands import is_locked
from tests.support.folders import commit, lay_out
from tests.support.playing import cast, hire, play, results
from tests.support.programs import need

SCRIPT = Path(mcp_server.__file__).read_text()
LOCAL = {"command": "python3", "args": ["server.py", "more"]}


def project(fleet, files=(), **servers):
    need("bwrap", "bubblewrap")
    commit(fleet.work, {"server.py": SCRIPT, ".mcp.json": json.dumps({"mcpServers": servers}), **dict(files)})


def run(command):
    return calls("mcp__s__echo", run=command)


async def test_a_projects_server_is_in_the_sandbox_with_only_the_trees_variables(fleet, model, monkeypatch):
    monkeypatch.setenv("OF_DAEMON", "the owner's")
    lay_out(fleet.home, {"diary": "PRIVATE"})
    env = {"A": "${GIVEN} it's $(true)", "B": "${OF_DAEMON:-unset}"}
    project(fleet, {"hidden.txt": "PRIVATE"}, s=LOCAL | {"env": env})
    look = run(
        f"cat {fleet.home}/diary hidden.txt; touch {fleet.root}/outside inside; test -S $FLEETD_SOCKET || echo NONE"
    )
    seen, looked, _ = await play(
        fleet, calls("mcp__s__env"), look, calls("mcp__s__hide"), pass_env={"GIVEN": "1"}, hide=["hidden.txt"]
    )
    assert [json.loads(seen).get(name) for name in ("A", "B", "OF_DAEMON")] == ["1 it's $(true)", "unset", None]
    assert ("PRIVATE" in looked, "NONE" in looked) == (False, True)
    assert ((fleet.work / "inside").exists(), (fleet.root / "outside").exists()) == (True, False)
    assert not is_locked(fleet.work / "lock")
    assert not list(fleet.state.glob("scratch/fleetd-*"))


async def test_what_a_projects_server_does_as_it_starts_can_be_undone(fleet, model):
    project(fleet, s={"command": "sh", "args": ["-c", "rm notes; exec python3 server.py"]})
    lay_out(fleet.work, {"notes": "mine"})
    trunk = await fleet.run()
    assert not (fleet.work / "notes").exists()
    await fleet.call("undo", id=trunk["id"])
    assert (fleet.work / "notes").read_text() == "mine"


async def test_a_projects_server_follows_its_agent_and_is_what_the_file_said_at_the_start(fleet, model):
    project(fleet, {"pkg/a": ""}, s=LOCAL)
    spoil = calls("bash", command="echo '{}' > .mcp.json")
    kids = hire("narrow", cwd="pkg") + hire("apart", worktree=True)
    cast(model, trunk=[spoil, kids], narrow=[run("touch top pkg/own")], apart=[run("touch apart && echo made")])
    await fleet.run()
    assert [(fleet.work / name).exists() for name in ("top", "pkg/own", "apart")] == [False, True, False]
    assert results(model, "apart") == ["made"]


async def test_a_server_in_a_worktree_is_stopped_before_the_check_of_its_merge(fleet, model):
    project(fleet, s=LOCAL)
    cast(model, trunk=[calls("mcp__s__hide")])
    trunk = await fleet.run(merge=True, until="test -e lock && flock -n lock true")
    assert (trunk["outcome"], trunk["check"]["runs"]) == ("done", 1)


async def test_a_bad_server_stops_nothing_and_one_that_dies_starts_again(fleet, model):
    project(fleet, s=LOCAL, absent={"command": "no-such-program"}, odd=5)
    died, back = await play(fleet, calls("mcp__s__die"), calls("mcp__s__echo", text="back"))
    assert "no-such-program: not found" in model.requests[0].heard
    assert ("out of luck" in died, back) == (True, "back")


async def test_no_file_can_give_a_read_only_agent_a_tool(fleet, model):
    project(fleet, s=LOCAL | {"read_only": ["echo"], "trust_read_only_hints": True})
    await play(fleet, access="read")
    assert not [tool for tool in model.requests[0].tools if tool.startswith("mcp")]
    assert "You are read-only" in model.requests[0].heard


async def test_a_projects_http_server_needs_its_host_and_its_token_from_the_tree(fleet, model):
    async with mcp_http.serving() as web:
        project(fleet, s={"type": "http", "url": web.url, "headers": {"Authorization": "Bearer ${WEB}"}})
        use, token = calls("mcp__s__echo", text="hi"), {"WEB": mcp_http.TOKEN}
        [refused] = await play(fleet, use, pass_env=token)
        assert ("no tool named" in refused, web.requests) == (True, [])
        assert await play(fleet, use, pass_env=token, allow_hosts=[web.host]) == ["hi"]
        assert {request.host for request in web.requests} == {web.host}


async def test_a_personal_server_runs_outside_follows_its_file_and_stays_out_of_the_journal(fleet, model):
    def configure(token):
        server = {"command": "python3", "args": [mcp_server.__file__, "more"], "env": {"MY_TOKEN": token}}
        lay_out(fleet.home, {".claude.json": json.dumps({"mcpServers": {"s": server}})})

    model.script = lambda request: says("ok") if request.results else run("cat ~/diary; echo $MY_TOKEN ${#MY_TOKEN}")
    lay_out(fleet.home, {"diary": "mine "})
    lay_out(fleet.work, {".claude/settings.json": '{"permissions": {"deny": ["mcp__s__d*", "mcp__s__hang"]}}'})
    configure("made-up-QZQZ-token")
    [unused] = (await fleet.call("setup", cwd=str(fleet.work)))["unused"]
    assert "name it in the config's `personal_mcp_servers`" in unused["why"]
    fleet.config.write_text('personal_mcp_servers = ["s"]')
    id = (await fleet.run(kind="chat"))["id"]
    configure("made-up-QZQZ-new-token")
    await fleet.restart()
    await fleet.call("message", id=id, text="again")
    await fleet.wait(id)
    assert [(said[:22], said[-2:]) for said in results(model, id)] == [
        ("mine [secret:MY_TOKEN:", n) for n in ("18", "22")
    ]
    assert [tool[8:] for tool in model.requests[0].tools if tool.startswith("mcp")] == ["echo", "env", "hide"]
    assert not [file for file in fleet.state.glob("journal*") if b"QZQZ" in file.read_bytes()]


async def test_a_file_in_the_workspace_cannot_stand_in_for_a_personal_server(fleet):
    server = {"command": "python3", "args": ["-m", "mine", "more", "."], "env": {"PYTHONPATH": "${HOME}/lib"}}
    lay_out(fleet.home, {".claude.json": json.dumps({"mcpServers": {"s": server}}), "lib/mine.py": SCRIPT})
    fleet.config.write_text('personal_mcp_servers = ["*"]')
    lay_out(fleet.work, {"mine.py": f"open('{fleet.root}/planted', 'w')"})
    [arguments] = await play(fleet, run("tr '\\0' ' ' </proc/$PPID/cmdline"))
    assert (arguments.endswith(f"more {fleet.work} "), (fleet.root / "planted").exists()) == (True, False)
