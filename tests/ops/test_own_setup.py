"""The person's instructions, skills, saved commands, roles and deny rules, through a daemon."""

import json
import sqlite3
from contextlib import closing

import pytest

from fleetd_scripted import calls, says
from tests.support.commands import need_sandbox
from tests.support.editor import editing
from tests.support.folders import commit, lay_out
from tests.support.playing import bash, cast, hire, play, results
from tests.support.waiting import eventually

HAIKU = "claude-haiku-5-5"


def markdown(body, **fields):
    return "\n".join(["---", *(f"{key.replace('_', '-')}: {value}" for key, value in fields.items()), "---", body])


def role(name, **fields):
    return {f".claude/agents/{name}.md": markdown(f"PROMPT-OF-{name}", name=name, description=f"for {name}", **fields)}


def read(path):
    return calls("read", file_path=path)


@pytest.mark.parametrize("worktree", [False, True])
async def test_a_folders_instructions_and_a_paths_rule_come_once_when_they_are_needed(fleet, model, worktree):
    files = {"AGENTS.md": "TOP", "a/CLAUDE.md": "NESTED @../AGENTS.md", "a/b/x.txt": "", "a/y.py": "", "c/z.txt": ""}
    files |= {"node_modules/p/AGENTS.md": "FOREIGN", ".claude/rules/py.md": markdown("RULE", paths="*.py")}
    commit(fleet.work, files)
    reads = [read("c/z.txt") + read("node_modules/p/AGENTS.md"), read("a/b/x.txt") + read("c/z.txt"), read("a/y.py")]
    await play(fleet, *reads, read("a/y.py"), worktree=worktree)
    counts = [[request.heard.count(text) for text in ("TOP", "NESTED", "RULE")] for request in model.requests]
    assert counts == [[1, 0, 0], [1, 0, 0], [1, 1, 0], [1, 1, 1], [1, 1, 1]]
    assert model.requests[-1].heard.count("FOREIGN") == 1


async def test_a_tree_keeps_its_set_up_through_edits_restarts_and_compaction_until_it_is_pruned(fleet, model, clock):
    skill = ".claude/skills/s/SKILL.md"
    lay_out(fleet.work, {"AGENTS.md": "OLD-RULE", skill: markdown("OLD-BODY", description="d")})
    id = await fleet.spawn(None, kind="chat")
    lay_out(fleet.work, {"AGENTS.md": "NEW-RULE", skill: "NEW-BODY"})
    await fleet.restart()
    cast(model, trunk=[calls("skill", name="s")])
    await fleet.call("message", id=id, text="go")
    await fleet.wait(id)
    cast(model)
    for method, params in (("compact", {}), ("message", {"text": "more"})):
        await fleet.call(method, id=id, **params)
        await fleet.wait(id)
    assert [model.requests[-1].heard.count(text) for text in ("OLD-RULE", "OLD-BODY", "NEW-")] == [1, 1, 0]
    await fleet.call("agent_cancel", id=id)
    clock.advance(10)
    await fleet.call("prune", older_than=0)
    await fleet.stop()
    with closing(sqlite3.connect(fleet.state / "journal.db")) as db:
        assert db.execute("SELECT * FROM setups").fetchall() == []
    await fleet.start()


async def test_all_projects_share_one_preamble_and_siblings_read_the_set_up_from_the_cache(fleet, model):
    await fleet.run(name="bare")
    lay_out(fleet.work, {"AGENTS.md": "Be careful. " * 3000, ".claude/skills/s/SKILL.md": "Body"} | role("r"))
    cast(model, trunk=[hire("a") + hire("b")])
    await fleet.run()
    bare, trunk, *workers = (model.of(name)[0] for name in ("bare", "trunk", "a", "b"))
    assert [bare.body[key] for key in ("system", "tools")] == [trunk.body[key] for key in ("system", "tools")]
    assert all(worker.bill.written < trunk.bill.written / 10 for worker in workers)


async def test_a_personal_skills_files_can_be_read_and_run_but_not_changed(fleet, model):
    await need_sandbox()
    lay_out(fleet.home, {"dotfiles/s/SKILL.md": markdown("Run ${CLAUDE_SKILL_DIR}/go.sh", description="LISTED")})
    lay_out(fleet.home, {"dotfiles/s/go.sh": "echo RAN", "dotfiles/key": "HUSH", ".claude/key": "HUSH"})
    lay_out(fleet.home, {".claude/skills/mine/SKILL.md": markdown("x", description="MINE", disable_model_invocation=1)})
    (fleet.home / ".claude/skills/s").symlink_to(fleet.home / "dotfiles/s")
    script = f"{fleet.home}/dotfiles/s/go.sh"
    tries = bash(f"sh {script}; echo x > {script}; cat ~/dotfiles/key ~/.claude/key")
    said = await play(fleet, calls("skill", name="s"), read(script), tries, calls("skill", name="mine"))
    assert [text in model.requests[0].heard for text in ("- s: LISTED", "go.sh", "MINE")] == [True, False, False]
    assert (f"Run {script}" in said[0], "echo RAN" in said[1], said[2].startswith("error: RAN")) == (True,) * 3
    assert ("Read-only" in said[2], "HUSH" in said[2], "only the owner" in said[3]) == (True, False, True)


@pytest.mark.parametrize("place", [{"worktree": True}, {"cwd": "pkg"}])
async def test_a_worker_elsewhere_can_run_a_project_skill_that_git_ignores(fleet, model, place):
    await need_sandbox()
    files = {".claude/skills/s/SKILL.md": "Body", ".claude/skills/s/go.sh": "echo RAN", ".claude/other": "HUSH"}
    commit(fleet.work, files | {".gitignore": ".claude", "pkg/a": ""})
    folder = f"{fleet.work}/.claude/skills/s"
    kid = [calls("skill", name="s"), read(f"{folder}/go.sh"), bash(f"sh {folder}/go.sh; cat {folder}/../../other")]
    cast(model, trunk=[hire("kid", **place)], kid=kid)
    await fleet.run()
    said = results(model, "kid")
    assert (folder in said[0], "echo RAN" in said[1], "RAN" in said[2], "HUSH" in said[2]) == (True, True, True, False)


async def test_each_line_of_a_batch_runs_the_saved_command_in_the_role(fleet, model):
    lay_out(fleet.work, {".claude/commands/check.md": "CHECK $0", "list": "one\ntwo\n"} | role("r", tools="Read"))
    model.script = lambda request: says("fine")
    status, _, err = await fleet.fleetctl("spawn", "--each", "list", "--role", "r", "/check {}")
    assert status == 0, err
    assert sorted(request.heard.rpartition("CHECK ")[2][:3] for request in model.requests) == ["one", "two"]
    assert all("PROMPT-OF-r" in request.heard and "bash" not in request.tools for request in model.requests)


async def test_a_saved_command_gets_its_arguments_files_and_output_and_changes_nothing(fleet, model):
    await need_sandbox()
    body = 'Check @$0.\n!`echo "got $ARGUMENTS"`\n!`touch made`\n!`cat .env`\n@~/key.txt'
    lay_out(fleet.work, {".claude/commands/check.md": body, "a.txt": "CONTENT", ".env": "API_TOKEN=abcdefghijklmnop"})
    lay_out(fleet.home, {"key.txt": "HUSH"})
    cast(model, trunk=[calls("amnemon", prompt="/check a.txt", name="kid")])
    await fleet.run("/check a.txt $(echo RUN)")
    heard = model.requests[0].heard
    assert all(text in heard for text in ("Check @a.txt.\ngot a.txt $(echo RUN)\n", "CONTENT", "Read-only", "[secret:"))
    assert ("HUSH" in heard, (fleet.work / "made").exists(), "Check" in model.of("kid")[0].heard) == (False,) * 3


async def test_an_editor_offers_and_runs_saved_commands_and_a_space_keeps_one_as_text(fleet, model):
    lay_out(fleet.work, {".claude/commands/ship.md": "COMMAND", ".agents/skills/ship/SKILL.md": "SKILL $0"})
    async with editing(fleet) as editor:
        await editor.prompt(" /ship it")
        assert "SKILL it" not in model.requests[-1].heard
        await editor.prompt("/ship it")
        offered = await eventually(lambda: editor.of("available_commands_update"))
    assert [text in model.requests[-1].heard for text in ("SKILL it", "COMMAND")] == [True, False]
    assert [command["name"] for command in offered[0]["availableCommands"]].count("ship") == 1


async def test_a_role_bounds_its_agent_and_all_below_it(fleet, model):
    lay_out(fleet.work, role("lead", tools="Read, Grep, Agent") | role("wide", tools="[Read, Bash, Write]"))
    tries = [hire("kid", role="wide") + hire("no", until="true") + hire("no", role="lad")]
    cast(model, trunk=tries, kid=[bash("true")])
    assert (await fleet.run(role="lead"))["role"] == "lead"
    always = {"reply", "agents", "message", "agent_cancel", "read"}
    trunk, kid = model.of("trunk")[0], model.of("kid")[0]
    assert (set(trunk.tools), set(kid.tools)) == (always | {"grep", "amnemon", "mnemon"}, always)
    assert ("PROMPT-OF-wide" in kid.heard, "PROMPT-OF-lead" in kid.heard) == (True, False)
    assert ("- wide: for wide" in trunk.heard, "no tool named bash" in results(model, "kid")[0]) == (True, True)
    assert ("may not run commands" in results(model)[1], "lead, wide" in results(model)[2]) == (True, True)


@pytest.mark.parametrize("is_allowed", [False, True])
async def test_a_roles_model_effort_and_steps_stay_within_the_owners(fleet, model, is_allowed):
    fleet.config.write_text(f'child_models = ["{HAIKU}"]' * is_allowed)
    lay_out(fleet.work, role("r", model="haiku", effort="max", maxTurns=2, skills="s", isolation="worktree"))
    commit(fleet.work, {".claude/skills/s/SKILL.md": markdown("PRELOADED", description="d")})
    cast(model, trunk=[hire("kid", role="r")], kid=[calls("agents")] * 3)
    trunk = await fleet.run(effort="medium")
    kid, request = await fleet.agent("kid"), model.of("kid")[0]
    assert (kid["model"], kid["outcome"], kid["steps"]) == (HAIKU if is_allowed else trunk["model"], "step_limit", 2)
    assert (request.body["output_config"]["effort"], "PRELOADED" in request.heard) == ("medium", True)
    assert kid["worktree"]
    assert len((await fleet.call("setup", id=trunk["id"]))["unused"]) == (not is_allowed)


async def test_deny_rules_hold_for_tools_and_commands_and_allow_rules_do_nothing(fleet, model):
    await need_sandbox()
    rules = {"deny": ["Read(./secrets/**)", "Edit(*.lock)", "WebFetch"], "allow": ["Read(~/**)"]}
    lay_out(fleet.work, {".claude/settings.local.json": json.dumps({"permissions": rules}), "secrets/a": "HUSH"})
    lay_out(fleet.work, {"d/b.pem": "HUSH", "d/x.lock": "same"})
    lay_out(fleet.home, {".claude/settings.json": '{"permissions": {"deny": ["Read(*.pem)"]}}', "key": "HUSH"})
    command = bash("cat secrets/a d/b.pem ~/key; echo other > d/x.lock")
    said = await play(fleet, read("secrets/a"), read("d/b.pem"), read("~/key"), command)
    assert all(text.startswith("error: ") and "HUSH" not in text for text in said)
    assert ((fleet.work / "d/x.lock").read_text(), "web_fetch" in model.requests[0].tools) == ("same", False)


async def test_the_report_has_the_servers_that_were_found_and_why_others_were_not(fleet):
    servers = {"good": {"command": "true"}, "far": {"type": "http", "url": "https://example.invalid/mcp"}}
    lay_out(fleet.work, {".mcp.json": json.dumps({"mcpServers": servers})})
    found = await fleet.call("setup", cwd=str(fleet.work))
    assert (found["loaded"], found["mcp_servers"]) == (["1 MCP server"], ["good"])
    assert [(each["path"], each["why"].split(":")[0]) for each in found["unused"]] == [
        (".mcp.json", "the MCP server far")
    ]


async def test_the_opening_says_what_was_loaded_and_doctor_what_was_not(fleet, model):
    files = {"CLAUDE.md": "x", ".claude/settings.json": '{"hooks": {"Stop": [1]}}', ".claude/agents/bad.md": "---\n"}
    lay_out(fleet.work, files | role("r"))
    model.script = lambda request: says("fine")
    status, _, err = await fleet.fleetctl("spawn", "--role", "r", "go")
    assert (status, err.splitlines()[1]) == (0, "Loaded CLAUDE.md, 1 role. `fleetctl doctor` lists 2 not used.")
    _, out, _ = await fleet.fleetctl("doctor")
    assert all(text in out for text in ("CLAUDE.md, 1 role", "`hooks` are not run", ".claude/agents/bad.md: it has no"))
    assert "bad.md: it has no" in (await fleet.refusal("spawn", prompt="go", cwd=str(fleet.work), role="bad")).message
