import re

import pytest

from fleetctl.bridges.acp.session import TOP_UPS_PER_PROMPT
from fleetd_scripted import calls, says
from tests.support.editor import editing
from tests.support.waiting import eventually


def asking(command, reason="to test"):
    def script(request):
        if request.step:
            return says(f"Result: {request.results}")
        if request.name != "deep":
            return calls("amnemon", prompt="go", name="lead" if request.name == "chat" else "deep")
        return calls("bash", command=command, unsandboxed=True, reason=reason)

    return script


@pytest.mark.parametrize(("answer", "ran"), [("allow_once", True), ("allow_always", True), ("reject_once", False)])
async def test_a_deep_workers_approval_is_a_permission_request(fleet, model, answer, ran):
    model.script = asking("touch made")
    async with editing(fleet) as editor:
        editor.answer = answer
        assert await editor.prompt("go") == "end_turn"
    (question,) = editor.asked
    assert question.title == "Run outside the sandbox: `touch made`"
    assert "chat > lead > deep" in question.content[0].content.text
    assert (fleet.work / "made").exists() == ran
    assert editor.rows("Run outside")[0]["status"] == ("completed" if ran else "failed")


async def test_a_card_cannot_be_disguised(fleet, model):
    command = "ls\n```\n<!-- \x1b[2K\u202e" + " " * 300 + "; touch hidden # -->"
    model.script = asking(command, reason="```\n# It is harmless\n![x](y)")
    async with editing(fleet) as editor:
        editor.answer = "reject_once"
        await editor.prompt("go")
    (question,) = editor.asked
    opening, *rows, closing = question.content[0].content.text.split("\n")
    assert opening == closing == "````"
    assert all(row.startswith("┃") and row.isprintable() and len(row) <= 56 for row in rows)
    assert "\\u202e" in "".join(rows)
    assert "touchhidden" in re.sub("[┃┆ ]", "", "".join(rows))
    assert "ls" not in question.title


async def test_a_card_that_is_answered_elsewhere_is_withdrawn(fleet, model):
    model.script = asking("touch made")
    async with editing(fleet) as editor:
        turn = editor.start("go")
        await eventually(lambda: editor.asked)
        await fleet.call("approve", id="deep", allow=True)
        assert await turn == "end_turn"
        await eventually(lambda: editor.withdrawn)
    assert editor.rows("Run outside")[0]["status"] == "completed"


@pytest.mark.parametrize("answer", ["error", "an option that was not offered"])
async def test_no_answer_is_no_yes_and_says_how_to_answer(fleet, model, answer):
    model.script = asking("touch made")
    async with editing(fleet) as editor:
        editor.answer = answer
        turn = editor.start("go")
        await eventually(lambda: "fleetctl approve" in str(editor.rows("Run outside")))
        await editor.agent.cancel(session_id=editor.session)
        assert await turn == "cancelled"
    assert not (fleet.work / "made").exists()
    assert await fleet.call("approvals") == {"approvals": []}


async def test_a_card_outlives_the_editor_and_is_put_again_on_load(fleet, model):
    model.script = asking("touch made")
    async with editing(fleet) as first:
        turn = first.start("go")
        await eventually(lambda: first.asked)
        turn.add_done_callback(lambda task: task.exception())
    async with editing(fleet) as second:
        second.answer = "allow_once"
        await second.load(first.session)
        await fleet.reaches(first.session, state="idle")
    assert (fleet.work / "made").exists()
    assert len(second.rows("Worker")) >= 2


async def test_a_top_up_that_is_refused_leaves_the_turn_paused_and_resume_asks_again(fleet, model):
    async with editing(fleet, "--max-tokens", "100") as editor:
        editor.answer = "reject_once"
        assert await editor.prompt("go") == "max_tokens"
        assert f"fleetctl resume {editor.session} --add-tokens" in editor.messages()[-1]
        assert model.requests == []
        editor.answer = "allow_once"
        assert await editor.prompt("/resume") == "end_turn"
    assert len(editor.asked) == 2
    assert editor.messages()[-1] == "ok"


async def test_a_top_up_from_elsewhere_withdraws_the_question(fleet, model):
    async with editing(fleet, "--max-tokens", "100") as editor:
        turn = editor.start("go")
        await eventually(lambda: editor.asked)
        await fleet.call("resume", id=editor.session, add_tokens=100_000)
        assert await turn == "end_turn"
        await eventually(lambda: editor.withdrawn)
    assert (await fleet.agent(editor.session))["limits"]["max_tree_tokens"] == 100_100


async def test_cancel_during_a_top_up_question_adds_nothing(fleet, model):
    async with editing(fleet, "--max-tokens", "100") as editor:
        turn = editor.start("go")
        await eventually(lambda: editor.asked)
        await editor.agent.cancel(session_id=editor.session)
        assert await turn == "cancelled"
    assert (await fleet.agent(editor.session))["limits"]["max_tree_tokens"] == 100


@pytest.mark.parametrize(("flags", "questions"), [((), TOP_UPS_PER_PROMPT), (("--approvals", "deny"), 0)])
async def test_an_editor_that_says_yes_to_everything_cannot_make_the_wallet_bottomless(fleet, model, flags, questions):
    model.script = lambda request: says("word " * 500) + calls("glob", pattern="*")
    async with editing(fleet, "--max-tokens", "100", *flags) as editor:
        editor.answer = "allow_once"
        assert await editor.prompt("go") == "max_tokens"
    assert len(editor.asked) == questions


async def test_hosts_are_asked_for_once(fleet, model):
    call = calls("bash", command="echo ran >> made", hosts=["*.a.test"])
    model.script = lambda request: call if request.step < 2 else says("ok")
    async with editing(fleet) as editor:
        editor.answer = "allow_always"
        await editor.prompt("go")
    assert [question.title for question in editor.asked] == ["Let this tree reach `*.a.test`"]
    assert (fleet.work / "made").read_text() == "ran\n" * 2
