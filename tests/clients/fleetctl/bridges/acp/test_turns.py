import asyncio
import json
import os
import sys

import pytest
from acp import RequestError, schema

from fleetd_scripted import Fault, Reply, calls, says
from tests.support import mcp_http, mcp_server
from tests.support.editor import acpx, editing
from tests.support.scripts import by_name, spawns
from tests.support.waiting import eventually


def in_order(*replies):
    return lambda request: replies[min(request.step, len(replies) - 1)]


async def test_a_turn_streams_thoughts_text_calls_diffs_and_cost(fleet, model):
    file = fleet.work / "é.txt"
    file.write_text("one\ntwo\n")
    model.script = in_order(
        says("Let me look at that file first.", notes="A thought.", piece=4) + calls("read", file_path="é.txt"),
        calls("edit", file_path="é.txt", old_string="two", new_string="2") + calls("read", file_path="nowhere"),
        says("Done\x1b[2J.", notes="A thought."),
    )
    async with editing(fleet, "--max-tokens", "200k") as editor:
        assert await editor.prompt("Fix it") == "end_turn"
    assert editor.messages() == ["Let me look at that file first.", "Done\\x1b[2J."]
    assert "A thought." in editor.messages("agent_thought_chunk")
    assert editor.of("user_message_chunk") == []
    read, edit, missing, changes = editor.rows()
    assert (read["kind"], read["status"], read["locations"]) == ("read", "completed", [{"path": str(file)}])
    assert edit["content"] == [{"type": "diff", "path": str(file), "oldText": "one\ntwo\n", "newText": "one\n2\n"}]
    assert missing["status"] == "failed"
    assert changes["title"].startswith("1 file changed")
    usage = editor.of("usage_update")[-1]
    assert (usage["used"], usage["size"]) == (model.tokens, 200_000)
    assert usage["cost"] == {"amount": pytest.approx(model.usd), "currency": "USD"}


async def test_workers_are_rows_that_end_with_their_results_and_show_their_edits(fleet, model):
    scripts = {
        "chat": in_order(calls("amnemon", prompt="go", name="lead"), says("Waiting."), says("All done.")),
        "lead": in_order(calls("amnemon", prompt="go", name="deep"), says("lead's result")),
        "deep": in_order(calls("write", file_path="new.txt", content="hi"), says("deep's result")),
    }
    model.script = lambda request: scripts[request.name](request)
    async with editing(fleet) as editor:
        assert await editor.prompt("Delegate") == "end_turn"
    lead, deep = editor.rows("Worker")
    assert deep["title"].startswith("Worker lead > deep (2 steps")
    assert (lead["status"], deep["status"]) == ("completed", "completed")
    assert "deep's result" in deep["content"][0]["content"]["text"]
    assert any(update.get("title", "").endswith("write new.txt") for update in editor.updates)
    assert editor.rows("lead > deep: edit")[0]["content"][0]["newText"] == "hi"
    assert set(editor.messages()) <= {"Waiting.", "All done."}


async def test_every_finished_row_has_a_raw_output_so_that_zed_keeps_a_refused_turn(fleet, model):
    work = calls("write", file_path="a.txt", content="a") + calls("read", file_path="nowhere") + spawns("helper")
    model.script = by_name(
        chat=[work, says("No", stop="refusal")], helper=[calls("write", file_path="b.txt", content="b"), says("ok")]
    )
    async with editing(fleet) as editor:
        assert await editor.prompt("Work") == "refusal"
    async with editing(fleet) as later:
        await later.load(editor.session)
    for rows in (editor.rows(), later.rows()):
        assert [row["status"] for row in rows[:2]] == ["completed", "failed"]
        assert "nowhere" in rows[1]["rawOutput"]["output"]
        assert [row["title"] for row in rows if "rawOutput" not in row] == []


async def test_a_call_that_is_stopped_fails_with_a_raw_output(fleet, model):
    model.script = in_order(calls("bash", command="true", unsandboxed=True, reason="to wait"))
    async with editing(fleet) as editor:
        turn = editor.start("Work")
        await eventually(lambda: editor.asked)
        await editor.agent.cancel(session_id=editor.session)
        assert await turn == "cancelled"
    assert [(row["status"], bool(row["rawOutput"]["output"])) for row in editor.rows()] == [("failed", True)] * 2


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (calls("glob", pattern="*"), "max_turn_requests"),
        (says("No", stop="refusal"), "refusal"),
        (says("And so", stop="max_tokens"), "max_tokens"),
    ],
)
async def test_a_turn_that_is_cut_short_has_its_stop_reason_and_the_next_one_works(fleet, model, reply, reason):
    model.script = lambda request: reply if request.prompt == "first" else says("Fine.")
    async with editing(fleet, "--max-steps", "6") as editor:
        assert await editor.prompt("first") == reason
        assert editor.messages()[-1].startswith("**Stopped:**")
        assert await editor.prompt("second") == "end_turn"
    assert editor.messages()[-1] == "Fine."


async def test_a_failed_turn_is_an_error_that_names_its_cause(fleet, model):
    model.script = lambda request: Reply(status=401, error={"type": "authentication_error", "message": "bad x-api-key"})
    async with editing(fleet) as editor:
        with pytest.raises(RequestError, match="bad x-api-key") as failure:
            await editor.prompt("Hello")
    assert failure.value.code == -32603


async def test_text_from_an_attempt_that_failed_is_marked_as_void(daemon, model):
    model.script = lambda request: says("Second try.") if request.attempt else says("First " * 20, fault=Fault.CUT)
    async with editing(daemon) as editor:
        assert await editor.prompt("Hello") == "end_turn"
    first, void, retry, second = editor.messages()
    assert first.startswith("First")
    assert "does not count" in void
    assert "trying again" in retry
    assert second == "Second try."


@pytest.mark.parametrize("how", ["session/cancel", "$/cancel_request"])
async def test_cancel_stops_the_turn_and_its_workers_and_the_session_goes_on(fleet, model, how):
    def script(request):
        if request.prompt == "again":
            return says("Here again.")
        if request.name == "chat" and not request.step:
            return calls("amnemon", prompt="go", name="slow")
        return says("never", until=asyncio.Event())

    model.script = script
    async with editing(fleet) as editor:
        turn = editor.start("Work")
        await model.until(lambda: model.of("slow"))
        if how == "session/cancel":
            await editor.agent.cancel(session_id=editor.session)
            assert await turn == "cancelled"
            assert editor.rows("Worker")[0]["status"] == "failed"
        else:
            turn.cancel()
        await fleet.reaches(editor.session, state="idle", turn_outcome="cancelled")
        assert await editor.prompt("again") == "end_turn"
    assert editor.messages()[-1] == "Here again."


async def test_a_cancel_right_behind_its_prompt_is_not_lost(fleet, model):
    model.script = lambda request: says("never", until=asyncio.Event())
    async with editing(fleet) as editor:
        await editor.new()
        turn = editor.start("Work")
        await asyncio.sleep(0)
        await editor.agent.cancel(session_id=editor.session)
        assert await turn == "cancelled"
    assert (await fleet.agent(editor.session))["state"] == "idle"


async def test_a_second_prompt_steers_the_turn_and_a_message_from_elsewhere_is_shown(fleet, model):
    release = asyncio.Event()
    model.script = in_order(says("One.", until=release), says("Two."))
    async with editing(fleet) as editor:
        first = editor.start("Work")
        await model.until(lambda: model.requests)
        await fleet.call("message", id=editor.session, text="from a terminal")
        await eventually(lambda: editor.messages("user_message_chunk"))
        async with fleet.watching(id=editor.session) as wire:
            second = editor.start("and this")
            await wire.event(type="mail")
        release.set()
        assert (await first, await second) == ("end_turn", "end_turn")
    assert editor.messages("user_message_chunk") == ["from a terminal"]
    assert "and this" in model.requests[-1].heard


async def test_a_pending_wakeup_keeps_no_turn_open(fleet, model):
    model.script = in_order(calls("schedule", note="later", after=3600), says("Scheduled."))
    async with editing(fleet, "--allow-schedule") as editor:
        assert await editor.prompt("Remind me") == "end_turn"
    assert (await fleet.agent(editor.session))["waiting_for"] == "wakeup"


async def test_a_turn_carries_on_across_a_crash_of_the_daemon(daemon, model):
    model.script = lambda request: says("Whole.") if request.attempt else says("Lost " * 20, fault=Fault.STALL)
    async with editing(daemon) as editor:
        turn = editor.start("Work")
        await eventually(editor.messages)
        await daemon.restart()
        assert await turn == "end_turn"
        assert editor.messages()[-1] == "Whole."
        assert any("does not count" in text for text in editor.messages())
        assert await editor.prompt("/cost") == "end_turn"


async def test_the_editors_mcp_servers_give_the_chat_their_tools(fleet, model):
    model.script = in_order(calls("mcp__ide__env") + calls("mcp__web__echo", text="over HTTP"), says("ok"))
    stdio = schema.McpServerStdio(
        name="ide",
        command=sys.executable,
        args=[mcp_server.__file__],
        env=[schema.EnvVariable(name="HUE", value="red")],
    )
    headers = [schema.HttpHeader(name="Authorization", value=f"Bearer {mcp_http.TOKEN}")]
    bad = schema.HttpMcpServer(type="http", name="bad", url="nowhere", headers=[])
    async with mcp_http.serving() as web, editing(fleet) as editor:
        await editor.new([stdio, bad, schema.HttpMcpServer(type="http", name="web", url=web.url, headers=headers)])
        await editor.prompt("Use it")
    assert json.loads(model.requests[1].results[0])["HUE"] == "red"
    assert model.requests[1].results[1] == "over HTTP"
    assert "`bad` is left out" in "".join(editor.messages())


async def test_acpx_runs_a_turn_with_an_approval(fleet, model):
    command = calls("bash", command="echo made > made.txt", unsandboxed=True, reason="to test")
    model.script = in_order(command, says("The file is made."))
    out = await acpx(fleet, "--approve-all", "exec", "Make a file")
    assert "The file is made." in out
    assert "end_turn" in out
    assert os.listdir(fleet.work) == ["made.txt"]
