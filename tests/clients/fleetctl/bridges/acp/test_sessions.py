import asyncio
from datetime import datetime

import pytest
from acp import RequestError, schema

from fleetctl.bridges.acp.saved_sessions import PAGE
from fleetctl.session.slash import COMMANDS, saved_commands
from fleetd_scripted import Fault, calls, says
from tests.support.daemon import KEY
from tests.support.editor import editing, editing_through_a_process
from tests.support.waiting import eventually


async def test_without_a_key_the_error_says_how_to_log_in_and_logging_in_mends_it(unstarted):
    del unstarted.env["ANTHROPIC_API_KEY"]
    await unstarted.start()
    capabilities = schema.ClientCapabilities(auth=schema.AuthCapabilities(terminal=True))
    async with editing_through_a_process(unstarted, capabilities=capabilities) as editor:
        with pytest.raises(RequestError, match="fleetctl login") as refusal:
            await editor.new()
        assert refusal.value.code == -32000
        assert (await unstarted.fleetctl("acp", *editor.hello.auth_methods[0].args, stdin=KEY.encode()))[0] == 0
        assert await editor.prompt("Hello") == "end_turn"


async def test_the_bridge_starts_the_daemon(cold):
    async with editing_through_a_process(cold) as editor:
        assert await editor.prompt("Hello") == "end_turn"


async def test_a_bad_folder_or_session_is_an_error_that_names_it(fleet):
    worker = (await fleet.run())["id"]
    async with editing(fleet) as editor:
        for cwd, cause in (("relative", "absolute"), (str(fleet.root / "nowhere"), "nowhere")):
            with pytest.raises(RequestError, match=cause) as refusal:
                await editor.agent.new_session(cwd=cwd, mcp_servers=[])
            assert refusal.value.code == -32602
        for session in ("no-such", worker):
            for attempt in (editor.load, lambda _: editor.prompt("Hello")):
                with pytest.raises(RequestError, match=session) as refusal:
                    await attempt(session)
                assert refusal.value.code == -32002


async def test_closing_the_editor_leaves_the_work_running_and_no_unused_chat(fleet, model):
    release = asyncio.Event()
    model.script = lambda request: says("Finished while you were away.", until=release)
    async with editing_through_a_process(fleet) as first:
        unused, session = await first.new(), await first.new()
        first.start("Work").add_done_callback(lambda task: task.exception())
        await model.until(lambda: model.requests)
    assert (await fleet.agent(unused))["state"] == "ended"
    async with editing(fleet) as second:
        await second.load(session)
        turn = second.start("/resume")
        release.set()
        assert await turn == "end_turn"
        await eventually(lambda: "Finished while you were away." in second.messages())
    assert second.messages("user_message_chunk") == ["Work"]
    assert len(model.requests) == 1


async def test_the_unused_chat_of_a_bridge_that_was_killed_is_ended(fleet):
    async with editing_through_a_process(fleet) as killed:
        unused, used = await killed.new(), await killed.new()
        await killed.prompt("Hello")
        killed.process.kill()
    await fleet.reaches(unused, state="ended")
    assert (await fleet.agent(used))["state"] == "idle"


async def test_loading_replays_every_page_of_the_log_in_order(fleet, model):
    def script(request):
        call = calls("write", file_path="a.txt", content="new") if not request.step else calls("glob", pattern="*")
        return says(f"Step {request.step}") + call if request.step < 110 else says("The end.")

    model.script = script
    chat = await fleet.run("Begin", kind="chat", limits={"max_steps": 200})
    async with editing(fleet) as editor:
        await editor.load(chat["id"])
        assert editor.messages("user_message_chunk") == ["Begin"]
        assert editor.messages() == [*(f"Step {step}" for step in range(110)), "The end."]
        assert [row["status"] for row in editor.rows()] == ["completed"] * 110
        assert editor.rows()[0]["content"] == [{"type": "diff", "path": str(fleet.work / "a.txt"), "newText": "new"}]
        assert await editor.prompt("More") == "end_turn"


async def test_listing_pages_through_the_chats_of_a_folder(fleet):
    (other := fleet.root / "other").mkdir()
    ids = [(await fleet.run(f"Question {n}\nin detail", kind="chat"))["id"] for n in range(PAGE + 2)]
    await fleet.run("elsewhere", kind="chat", cwd=str(other))
    await fleet.run("a worker")
    (fleet.work / "below").mkdir()
    await fleet.run("below", kind="chat", cwd=str(fleet.work / "below"))
    async with editing(fleet) as editor:
        await fleet.call("message", id=ids[0], text="A later message")
        active_at = (await fleet.wait(ids[0]))["active_at"]
        first = await editor.agent.list_sessions(cwd=editor.cwd)
        await fleet.run("born between the pages", kind="chat")
        second = await editor.agent.list_sessions(cwd=editor.cwd, cursor=first.next_cursor)
        with pytest.raises(RequestError, match="cursor"):
            await editor.agent.list_sessions(cursor="made up")
    assert [session.session_id for session in first.sessions + second.sessions] == ids[::-1]
    assert (second.sessions[-1].title, second.next_cursor) == ("Question 0 in detail", None)
    assert datetime.fromisoformat(second.sessions[-1].updated_at).timestamp() == pytest.approx(active_at, abs=1e-3)


async def test_unused_chats_are_not_listed_even_if_they_fill_a_page(fleet):
    used = await fleet.run("Hello", kind="chat")
    for _ in range(PAGE):
        await fleet.spawn(kind="chat", prompt=None)
    async with editing(fleet) as editor:
        [session] = (await editor.agent.list_sessions()).sessions
    assert (session.session_id, session.cwd) == (used["id"], editor.cwd)


async def test_a_new_session_says_what_it_has_loaded(fleet):
    (fleet.work / "AGENTS.md").write_text("Be brief.")
    async with editing(fleet) as editor:
        await editor.new()
        [row] = await eventually(editor.rows)
    assert (row["title"].startswith("Loaded"), "AGENTS.md" in row["title"], editor.messages()) == (True, True, [])


async def test_a_prompt_waits_until_its_session_has_sent_its_commands_and_notes(fleet, model, monkeypatch):
    held, release = [], asyncio.Event()

    async def slow_the_first_time(client, id):
        if not held:
            held.append(id)
            await release.wait()
        return await saved_commands(client, id)

    monkeypatch.setattr("fleetctl.session.slash.saved_commands", slow_the_first_time)
    model.script = lambda request: says(f"Heard {request.prompt}")
    async with editing(fleet) as editor:
        slow = await editor.new([schema.HttpMcpServer(type="http", name="bad", url="nowhere", headers=[])])
        turn = asyncio.create_task(editor.agent.prompt(session_id=slow, prompt=[{"type": "text", "text": "one"}]))
        await editor.new()
        await editor.prompt("two")
        release.set()
        await turn
    other, note, answer = editor.messages()
    assert (other, "`bad` is left out" in note, answer) == ("Heard two", True, "Heard one")


async def listed(editor, name):
    await editor.prompt("/agents")
    return name in editor.messages()[-1] and await editor.prompt("/switch")


async def test_branch_moves_the_thread_to_a_copy_which_is_what_a_load_shows(fleet, model):
    model.script = lambda request: says(f"Heard {request.prompt}")
    async with editing(fleet) as editor:
        await editor.prompt("one")
        await editor.prompt("two")
        assert await editor.prompt("/branch --turn 1 three") == "end_turn"
        assert editor.messages()[-1] == "Heard three"
        assert "branch" in [c["name"] for c in editor.of("available_commands_update")[0]["availableCommands"]]
    async with editing(fleet) as later:
        await later.load(editor.session)
        assert later.messages("user_message_chunk") == ["one", "three"]
        await fleet.call("branch", id=editor.session, name="third")
        await eventually(lambda: listed(later, "third"))
        assert editor.session in later.messages()[-1]
        await later.prompt(f"/switch {editor.session}")
        await later.prompt(" /four is no command")
        branch = (await fleet.tree(editor.session))[1]["id"]
        await fleet.call("message", id=branch, text="aside")
        await fleet.wait(branch)
        await later.prompt("five")
    assert "three" not in model.requests[-1].heard
    assert later.messages()[-2:] == ["Heard /four is no command", "Heard five"]


async def test_diff_undo_cost_and_compact(fleet, model):
    def script(request):
        return says("Done.") if request.step or request.wants_summary else calls("write", file_path="a", content="x\n")

    model.script = script
    async with editing(fleet) as editor:
        await editor.prompt("Write")
        for command, shown in (
            ("/diff", "+x"),
            ("/undo", "undid the change to 1 file"),
            ("/cost", "$"),
            ("/compact", "summary"),
        ):
            assert await editor.prompt(command) == "end_turn"
            assert shown in editor.messages()[-1]
        with pytest.raises(RequestError, match="takes nothing"):
            await editor.prompt("/cost so far")
        with pytest.raises(RequestError, match="did not change other"):
            await editor.prompt("/undo other")
    assert not (fleet.work / "a").exists()


async def test_no_slash_command_and_no_mistyped_one_becomes_a_paid_request(fleet, model):
    async with editing(fleet) as editor:
        for command, shown in (("/help", "/branch"), ("/Cost", "tokens"), ("/quit", "close"), ("/cancel", "1 agent")):
            assert await editor.prompt(command) == "end_turn"
            assert shown in editor.messages()[-1]
        for command, refusal in (("/UNDO", "nothing to undo"), ("/cots", "Did you mean /cost")):
            with pytest.raises(RequestError, match=refusal):
                await editor.prompt(command)
        advertised = editor.of("available_commands_update")[0]["availableCommands"]
    assert [f"/{command['name']}" for command in advertised] == list(COMMANDS)
    assert model.requests == []


async def test_loading_in_the_middle_of_a_response_shows_it_once_from_its_start(fleet, model):
    model.script = lambda request: says("word " * 20, fault=Fault.STALL)
    id = await fleet.spawn(kind="chat", prompt=None)
    async with fleet.watching(id=id) as wire:
        await fleet.call("message", id=id, text="Begin")
        await wire.event(type="text")
    async with editing(fleet) as editor:
        await editor.load(id)
        assert editor.messages()[0].startswith("word")
        assert editor.messages("user_message_chunk") == ["Begin"]
