"""Files, the person's own commands, Esc, and what is shown below a tool call."""

import asyncio
import json
import os

from prompt_toolkit.document import Document

from fleetctl.chat.path_completer import PathCompleter
from fleetd_scripted import Reply, calls, says
from tests.clients.fleetctl.chat.test_chat import ALT_ENTER, CTRL_D, chatting, echoes, say
from tests.support.commands import need_sandbox
from tests.support.documents import as_base64, png
from tests.support.folders import lay_out
from tests.support.playing import bash, cast
from tests.support.terminal import on_terminal
from tests.support.waiting import eventually

ESC, LEFT = "\x1b", "\x1b[D"
SECRET = "hunter2-hunter2-hunter2"


async def test_a_path_completes_and_a_dragged_image_attaches_and_a_refused_message_comes_back(fleet, model):
    model.script = lambda request: says("seen")
    lay_out(fleet.work, {"src/deep/my parser.py": "PARSED = 1\n", "a shot.png": png(), "cut.png": png()[:60]})
    async with chatting(fleet, columns=200) as terminal:
        terminal.type("read @pars")
        await terminal.shows("src/deep")
        terminal.type("\t")
        await terminal.shows("read @src/deep/my\\ parser.py")
        terminal.type(f"\r\x1b[200~'{fleet.work}/a shot.png' \x1b[201~for me@example.com\r")
        await terminal.shows("  + src/deep/my parser.py (1 line)\n  + a shot.png (image)")
        await terminal.shows("turn 1")
        await say(terminal, "and @cut.png please", "damaged")
        await terminal.shows("\n> and @cut.png please")
    (request,) = model.requests
    assert ("PARSED = 1" in request.heard, request.images[0]["data"]) == (True, as_base64(png()))


def test_completion_puts_the_folder_first_and_then_the_best_names(tmp_path):
    names = ["wall.py", "walls/x.py", "a/b/wallet.py", "a/firewall.py", "a/wall/z.py", "node_modules/wall.js", ".wall"]
    lay_out(tmp_path, dict.fromkeys(names, ""))

    def choices(text):
        return [each.text for each in PathCompleter(lambda: str(tmp_path)).get_completions(Document(text), None)]

    found = ["wall.py", "walls/", "a/b/wallet.py", ".wall", "a/firewall.py", "walls/x.py", "a/wall/z.py"]
    assert choices("see @Wall") == found
    assert choices("@a/") == ["a/b/", "a/firewall.py", "a/wall/"]
    assert choices("me@wall") == choices("!ls @wall") == choices("@gone/") == []


async def test_esc_interrupts_but_not_as_part_of_another_key_or_to_close_the_menu(fleet, model):
    release = asyncio.Event()
    model.script = lambda request: says("late", until=release)
    lay_out(fleet.work, {"notes.md": ""})
    async with chatting(fleet, "go") as terminal:
        await terminal.shows("Esc interrupts")
        terminal.type(f"ac{LEFT}b{LEFT}{ALT_ENTER}\x05 @no")
        await terminal.shows("> a\n  bc @no")
        await terminal.shows("notes.md")
        terminal.type(ESC)
        await terminal.ends_with("> a\n  bc @no")  # The menu below the line has closed.
        assert (await fleet.agent("talk"))["state"] == "running"
        terminal.type(ESC)
        await terminal.shows("interrupted")
        await terminal.shows("> a\n  bc @no")
        release.set()


async def test_a_command_of_ones_own_is_free_goes_with_the_next_message_and_is_not_undone(fleet, model):
    release = asyncio.Event()
    write = Reply(calls=[("write", {"file_path": "theirs", "content": "x"})], until=release)
    model.script = lambda request: echoes(request) if request.step else write
    lay_out(fleet.work, {".env": f"DB_PASSWORD={SECRET}\n"})
    async with chatting(fleet, env={"MY_TOKEN": "t0ken-t0ken-t0ken", "SHELL": "/bin/sh"}) as terminal:
        await say(terminal, "go\r!cat .env; echo $MY_TOKEN; echo mine > mine; exit 3", "after this turn: !cat")
        assert not (fleet.work / "mine").exists()
        release.set()
        await terminal.shows("✗ exit status 3")
        await terminal.shows("attached to your next message: 1 command")
        assert len(model.requests) == 2
        await say(terminal, "!echo $((6 * 7))\rwhy", "heard why")
        await terminal.shows("turn 2")
        await say(terminal, "more", "turn 3")
        terminal.type("/undo\r")
        await eventually(lambda: terminal.text and not (fleet.work / "theirs").exists())
    heard = model.requests[-1].heard
    assert [heard.count(text) for text in ("[exit status 3]", "\n42\n", SECRET, "t0ken")] == [1, 1, 0, 0]
    assert (fleet.work / "mine").read_text() == "mine\n"


async def test_output_goes_along_to_a_branch_and_is_named_when_it_is_left_behind(fleet, model):
    model.script = echoes
    await fleet.spawn(None, kind="chat", name="other")
    async with chatting(fleet, env={"SHELL": "/bin/sh"}) as terminal:
        await say(terminal, "!echo $((6 * 7))\r/branch why", "heard why")
        await terminal.shows("turn 1")
        await say(terminal, "!echo two", "│ two")
        await say(terminal, "/switch other", "Not sent to branch-1: the output of !echo two")
        await say(terminal, "!echo three", "│ three")
        await terminal.shows("attached to your next message")
        terminal.type(CTRL_D)
        assert await terminal.exits() == 0
        assert "Not sent to other: the output of !echo three" in terminal.text
    assert "\n42\n" in model.requests[0].heard


async def test_esc_stops_a_command_that_a_message_waits_for(fleet, model):
    model.script = echoes
    async with chatting(fleet, env={"SHELL": "/bin/sh"}) as terminal:
        await say(terminal, "!trap '' INT; echo $$ > pid; echo sta''rted; exec sleep 100\rnext", "│ started")
        terminal.type(ESC)
        await terminal.shows("heard next")
    assert "started\n[interrupted]" in model.requests[0].heard
    assert not os.path.exists(f"/proc/{(fleet.work / 'pid').read_text().strip()}")


async def test_edits_and_output_show_live_and_the_same_on_return(fleet, model):
    await need_sandbox()
    lay_out(fleet.work, {"a.py": "one\ntwo\nthree\n", ".env": f"DB_PASSWORD={SECRET}\nMODE=a\n"})
    edits = calls("edit", file_path="a.py", old_string="two", new_string="\x1b[2J2")
    edits += calls("edit", file_path=".env", old_string="MODE=a", new_string="MODE=b")
    cast(model, talk=[edits + bash("seq 5000") + bash("cat .env; exit 2")])
    async with chatting(fleet, "go", columns=50) as terminal:
        await terminal.shows("turn 1")
        live = terminal.text.partition("> go")[2].partition("turn 1")[0]
        terminal.type(CTRL_D)
        assert await terminal.exits() == 0
    assert "→ edit a.py\n  │ 1   one\n  │ 2 - two\n  │ 2 + \\x1b[2J2\n  │ 3   three\n" in live
    assert "→ bash seq 5000\n  │ …\n  │ 4996\n" in live
    assert "  │ MODE=b\n  ✗ exit status 2\n" in live
    assert (live.count("DB_PASSWORD=[secret:"), "hunter2" in live) == (2, False)
    async with on_terminal(fleet, "chat", "--continue", columns=50, lines=100) as terminal:
        await terminal.shows(live)


async def test_continue_takes_the_conversation_that_was_used_last_in_this_folder(fleet, model):
    model.script = echoes
    lay_out(fleet.work, {"sub/a.png": png()})
    async with on_terminal(fleet, "chat", "-c", columns=300) as terminal:
        assert (await terminal.exits(), "no earlier conversation" in terminal.text) == (1, True)
    async with on_terminal(fleet, "chat", "-c", "--read-only") as terminal:
        assert (await terminal.exits(), "is for a new chat" in terminal.text) == (2, True)
    for name in ("old", "new"):
        await fleet.run(name, kind="chat", name=name)
    fleet.clock.advance(10)
    await fleet.call("message", id="old", text="again")
    await fleet.wait("old")
    fleet.clock.advance(10)
    await fleet.run(kind="chat", name="below", cwd=str(fleet.work / "sub"))
    await fleet.run(name="worker")
    await fleet.spawn(None, kind="chat", name="unused")
    async with on_terminal(fleet, "chat", "-c", "--file", "sub/a.png", "look") as terminal:
        await terminal.shows("turn 3")
    assert (model.requests[-1].name, len(model.requests[-1].images)) == ("old", 1)
    assert as_base64(png()) not in json.dumps(await fleet.call("log", id="old"))


async def test_the_status_follows_the_mode_and_the_model_and_a_plan_takes_attachments(fleet, model):
    model.script = lambda request: says("late", until=asyncio.Event())
    lay_out(fleet.work, {"a.png": png()})
    async with chatting(fleet, "--read-only", columns=140) as terminal:
        await terminal.shows("    read-only, claude-sonnet-5-6\n>")
        await fleet.call("configure", id="talk", model="claude-opus-5-6", effort="low")
        terminal.resize(50, 100)
        await terminal.shows("\nread-only, claude-opus-5-6, low effort\n>")
        await say(terminal, "/plan match @a.png now", "\nplanning, claude-opus-5-6, low effort\n>")
        await model.until(lambda: model.in_flight)
    assert len(model.requests[0].images) == 1
