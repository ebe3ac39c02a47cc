import asyncio
import json

import pytest

from fleetd.protocol import toolchain
from fleetd_scripted import Reply, calls, says


def held(request):
    return Reply(text="never", until=asyncio.Event())


def delegating(request):
    if request.name != "trunk":
        return says("the helper's answer")
    return calls("amnemon", prompt="help", name="helper") if request.step == 0 else says("all done")


async def test_spawn_sends_the_selection_and_shows_the_result(fleet, editor, model):
    model.script = lambda request: says("It is **fine**.\nTruly.")
    (fleet.work / "café.md").write_bytes("one\r\n```\r\nthrée\r\nfour\r\n".encode())
    await editor.command("edit café.md")
    await editor.press('jVj:Fleet spawn Is "this" | 100% right?<CR>')
    await editor.told("done")
    assert model.requests[0].prompt == (
        'Is "this" | 100% right?\n\nIn café.md, lines 2 to 3:\n\n````markdown\n```\nthrée\n````'
    )
    await editor.command("Fleet result")
    assert (await editor.shows("Truly."))[-2:] == ["It is **fine**.", "Truly."]


async def test_ask_prompts_for_the_task_says_what_is_unsaved_and_cannot_write(editor, model):
    await editor.command("edit new.txt")
    await editor.press("idraft<Esc>:%Fleet ask<CR>", answer="Why?")
    await editor.told("done")
    assert model.requests[0].prompt.startswith("Why?")
    assert "not on disk yet" in model.requests[0].prompt
    assert "write" not in model.requests[0].tools


async def test_a_tree_gets_the_options_and_the_same_environment_as_from_fleetctl(fleet, open_editor):
    env = {
        "VIRTUAL_ENV": "/venv",
        "GITHUB_TOKEN": "secret",
        "https_proxy": "me:secret@proxy:3128",
        "PIP_INDEX_URL": "https://me:se/c,ret@index.example/simple?token=secret",
        "GOPROXY": "https://a.example?key=secret,direct|https://b.example https://me:secret@c.example",
        "npm_config_registry": "https://npm.example/@scope/",
    }
    editor = await open_editor(fleet, **env)
    await editor.lua("require('fleetd').setup({ spawn = { kind = 'chat', limits = { fuel = 1 } } })")
    await editor.command("Fleet spawn go")
    await editor.told("idle")
    [tree] = fleet.committer.registry.trees.values()
    assert tree.record.limits.fuel == 1
    assert tree.record.grants.env == toolchain.toolchain_env(fleet.env | env)
    assert "secret" not in json.dumps(tree.record.grants.env)
    assert set((await editor.lua("return require('fleetd.toolchain').NAMES")).split()) == toolchain._ALLOWED


async def test_the_list_follows_a_tree_and_folds_it_when_it_ends(fleet, editor, model):
    finish = asyncio.Event()
    model.script = lambda request: says("ok", until=finish) if request.name == "helper" else delegating(request)
    await editor.command("Fleet")
    await fleet.spawn()
    await editor.shows("  helper", "running")
    await editor.shows("trunk", "waiting")
    finish.set()
    assert len(await editor.shows("trunk", "done")) == 3


async def test_a_tree_that_ended_earlier_unfolds_to_its_workers_results(fleet, open_editor, model):
    model.script = delegating
    await fleet.run()
    editor = await open_editor(fleet)
    await editor.command("Fleet")
    await editor.shows("trunk", "done")
    await editor.press("<Tab>")
    await editor.shows("  helper", "done")
    await editor.press("j<CR>")
    await editor.shows("the helper's answer")


async def test_the_list_has_every_page_of_live_agents_and_only_the_newest_ended(fleet, open_editor):
    for number in range(230):
        id = await fleet.spawn(None, kind="chat", name=f"chat-{number}", access="read")
        if number < 25:
            await fleet.call("agent_cancel", id=id)
            fleet.clock.advance(1)
    editor = await open_editor(fleet)
    await editor.command("Fleet")
    assert sum(" idle " in line for line in await editor.shows("chat-229")) == 205
    for number in range(25, 50):
        await fleet.call("agent_cancel", id=f"chat-{number}")
        fleet.clock.advance(1)
    await editor.shows("chat-49", "cancelled")
    await editor.until("vim.tbl_count(require('fleetd.fleet').agents) == 200")


async def test_the_cursor_stays_on_its_agent_and_cancel_asks_first(fleet, editor, model):
    model.script = held
    first = await fleet.spawn(name="first")
    await editor.command("Fleet")
    await editor.shows("first")
    second = await fleet.spawn(name="second")
    await editor.shows("second")
    await editor.press("X", answer="n")
    await editor.until("#prompts == 1")
    assert (await fleet.agent(first))["outcome"] is None
    await editor.press("X", answer="y")
    await editor.shows("first", "cancelled")
    assert (await fleet.agent(second))["outcome"] is None


async def test_the_log_grows_when_a_message_revives_the_agent(fleet, editor, model):
    (fleet.work / "a.txt").write_text("contents\n")
    model.script = lambda request: says(f"re: {request.prompt}") if request.step else calls("read", file_path="a.txt")
    await fleet.run()
    await editor.command("Fleet log trunk")
    await editor.shows("re: go")
    await editor.press("M", answer="once more")
    lines = await editor.shows("re: once more")
    assert [lines.count(line) for line in ("you:", "  re: go", "  once more")] == [2, 1, 1]
    assert any(line.startswith("→") and "a.txt" in line for line in lines)


async def test_a_paused_tree_goes_on_after_a_yes_to_the_top_up(fleet, editor):
    id = await fleet.spawn(limits={"max_tree_tokens": 100})
    await editor.told(f":Fleet resume {id}")
    offered = (await fleet.agent(id))["pause"]["add_tokens"]
    await editor.will_answer("y")
    await editor.command(f"Fleet resume {id}")
    agent = await fleet.reaches(id, outcome="done")
    assert agent["limits"]["max_tree_tokens"] == 100 + offered
    assert f"Add {offered:,} tokens" in await editor.lua("return prompts[1]")


async def test_a_models_text_stays_text(fleet, editor, model):
    model.script = lambda request: says("a\x1b[2J\x00\u202eb 日本\nvim: set tabstop=3:")
    await fleet.run()
    await editor.command("Fleet result trunk")
    await editor.shows(r"a\x1b[2J\x00\u{202e}b 日本")
    await editor.command("doautocmd BufRead")
    assert await editor.lua("return vim.bo.tabstop") == 8


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("Fleet spwan", "not one of: agents, approve"),
        ("Fleet result", "which agent?"),
        ("Fleet log nobody", "nobody"),
        ("Fleet approve", "no card waits"),
        ("Fleet spawn --modle opus go", "--modle is not one of"),
        ("Fleet plan --effort hard go", "one of: default, low, medium"),
        ("Fleet ask --file", "--file takes a name"),
        ("Fleet ask --file % why", "has no file"),
        ("Fleet spawn --file nowhere.png go", "nowhere.png"),
        (r'call setline(1, "caf\xe9") | %Fleet spawn go', "not UTF-8"),
        ("call setline(1, repeat([repeat('x', 1000)], 2100)) | %Fleet spawn go", "prompt"),
        ("call setline(1, repeat([repeat('x', 1000)], 17000)) | %Fleet spawn go", "16 MiB"),
    ],
)
async def test_a_mistake_is_named_and_starts_nothing(fleet, editor, command, complaint):
    await editor.command(command)
    await editor.told(complaint)
    assert (await fleet.call("agents", ended=True))["agents"] == []


async def test_commands_and_ids_complete(fleet, editor):
    id = await fleet.spawn(None, kind="chat")
    await editor.until("next(require('fleetd.fleet').agents)")
    complete = "return vim.fn.getcompletion(..., 'cmdline')"
    assert await editor.lua(complete, "Fleet res") == ["result", "resume"]
    assert await editor.lua(complete, "Fleet log ") == [id]
    assert await editor.lua(complete, f"Fleet configure {id} --e") == ["--effort"]
    assert await editor.lua(complete, "Fleet plan --effort m") == ["medium", "max"]


async def test_the_help_has_a_tag_for_each_command(editor, tmp_path):
    await editor.command(
        f"call mkdir('{tmp_path}/doc') | edit $PLUGIN/doc/fleetd.txt | write {tmp_path}/doc/fleetd.txt"
    )
    await editor.command(f"helptags {tmp_path}/doc")
    tags = {line.split()[0] for line in (tmp_path / "doc" / "tags").read_text().splitlines()}
    commands = await editor.lua("return vim.fn.getcompletion('Fleet ', 'cmdline')")
    assert {"fleetd", "fleetd-options", *(f":Fleet-{command}" for command in commands)} <= tags
