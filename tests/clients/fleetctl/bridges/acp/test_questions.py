import pytest
from acp import schema

from fleetd_scripted import calls, says
from tests.support.documents import as_base64, png
from tests.support.editor import acpx, editing
from tests.support.playing import cast, next_card
from tests.support.scripts import by_name, spawns
from tests.support.waiting import eventually

ASK = calls("ask", question="Which database?", options=["SQLite", "Postgres"])
WRITE = calls("write", file_path="b.txt", content="made\n")
FORMS = schema.ClientCapabilities(elicitation=schema.ElicitationCapabilities(form=schema.ElicitationFormCapabilities()))


def repeats(request):
    return says(request.results[0])


@pytest.mark.parametrize(("button", "heard"), [("Postgres", "answers: Postgres"), ("reject_once", "declined")])
async def test_a_question_is_answered_with_a_button(fleet, model, button, heard):
    model.script = by_name(chat=[ASK, repeats])
    async with editing(fleet) as editor:
        editor.answer = button
        assert await editor.prompt("Add a store") == "end_turn"
    assert editor.asked[0].title == "Question: Which database?"
    assert editor.offered == [["SQLite", "Postgres", "Let the agent decide", "Type another answer"]]
    assert heard in editor.messages()[-1]


@pytest.mark.parametrize(
    ("button", "typed", "heard"),
    [
        ("Type another answer", "A text file", "answers: A text file"),
        ("error", "2", "answers: Postgres"),
        ("cancelled", "-", "declined"),
    ],
)
async def test_without_forms_the_next_prompt_is_the_answer(fleet, model, button, typed, heard):
    model.script = by_name(chat=[ASK, repeats])
    async with editing(fleet) as editor:
        editor.answer = button
        assert await editor.prompt("Add a store") == "end_turn"
        assert "next message answers" in editor.messages()[-1]
        assert "2. Postgres" in editor.messages()[-1]
        await editor.prompt("/cost")
        await editor.prompt("/resume")
        assert "next message answers" in editor.messages()[-1]
        assert await editor.prompt(typed) == "end_turn"
        assert heard in editor.messages()[-1]
    assert (await fleet.agent(editor.session))["turns"] == 1


async def test_the_open_questions_of_two_workers_are_answered_one_at_a_time(fleet, model):
    asking = {name: [calls("ask", question=f"Colour of {name}?"), repeats] for name in ("door", "roof")}
    model.script = by_name(chat=[spawns("door", "roof"), says("Waiting.")], **asking)
    async with editing(fleet) as editor:
        await editor.prompt("Paint")
        for _ in asking:
            note = [text for text in editor.messages() if "next message answers" in text][-1]
            await editor.prompt("red" if "Colour of door?" in note else "blue")
    assert [model.of(name)[1].results[0].split()[-1] for name in asking] == ["red", "blue"]
    assert (editor.asked, (await fleet.agent(editor.session))["state"]) == ([], "idle")


async def test_an_answer_can_have_an_image_and_can_be_given_after_a_load(fleet, model):
    model.script = by_name(chat=[calls("ask", question="What does it look like?"), says("I see.")])
    id = await fleet.spawn(kind="chat", name="chat", allow_questions=True)
    await next_card(fleet)
    async with editing(fleet) as editor:
        await editor.load(id)
        await eventually(lambda: any("next message answers" in text for text in editor.messages()))
        await editor.prompt({"type": "image", "data": as_base64(png()), "mimeType": "image/png"})
    assert (len(model.requests[1].images), editor.messages()[-1]) == (1, "I see.")


@pytest.mark.parametrize(
    ("filled", "heard"),
    [
        (schema.AcceptElicitationResponse(action="accept", content={"option": "2"}), "answers: Postgres"),
        (schema.AcceptElicitationResponse(action="accept", content={"option": "1", "text": "v3"}), "SQLite\nv3"),
        (schema.AcceptElicitationResponse(action="accept", content={"text": "None"}), "answers: None"),
        (schema.DeclineElicitationResponse(action="decline"), "declined"),
        (schema.CancelElicitationResponse(action="cancel"), "next message answers"),
    ],
)
async def test_an_editor_with_forms_gets_the_options_and_a_field_for_words(fleet, model, filled, heard):
    model.script = by_name(chat=[ASK, repeats])
    async with editing(fleet, capabilities=FORMS) as editor:
        editor.filled = filled
        await editor.prompt("Add a store")
    [(message, fields)] = editor.forms
    assert (message, [option.title for option in fields["option"].one_of]) == (
        "Which database?",
        ["SQLite", "Postgres"],
    )
    assert (editor.asked, heard in editor.messages()[-1]) == ([], True)


async def test_stopping_the_turn_withdraws_its_question_and_the_next_prompt_is_a_message(fleet, model):
    model.script = by_name(chat=[ASK, says("Fine.")])
    async with editing(fleet) as editor:
        turn = editor.start("Add a store")
        await eventually(lambda: editor.asked)
        await editor.agent.cancel(session_id=editor.session)
        editor.answer = "cancelled"
        assert await turn == "cancelled"
        await editor.prompt("Never mind")
    assert (editor.messages(), model.requests[1].prompt) == (["Fine."], "Never mind")


@pytest.mark.parametrize("flags", [["--no-allow-questions"], ["--approvals", "deny"]])
async def test_questions_can_be_turned_off(fleet, model, flags):
    async with editing(fleet, *flags) as editor:
        await editor.prompt("Hello")
    assert "ask" not in model.requests[0].tools


async def test_a_plan_is_sent_back_declined_and_then_approved_which_changes_the_mode(fleet, model):
    cast(model, chat=[says("Plan one."), says("Plan two."), says("Plan three."), WRITE, says("Made.")])
    async with editing(fleet) as editor:
        await editor.agent.set_session_mode(session_id=await editor.new(), mode_id="plan")
        editor.answer = "Say what to change"
        assert await editor.prompt("Make b") == "end_turn"
        assert (editor.messages()[0], editor.asked[0].title) == ("Plan one.", "Carry out the plan above?")
        editor.answer = "reject_once"
        assert await editor.prompt("yes, but smaller") == "end_turn"
        assert model.requests[1].prompt == "yes, but smaller"
        await fleet.reaches(editor.session, state="idle", plan=True)
        editor.answer = "allow_once"
        assert await editor.prompt("Try again") == "end_turn"
    assert (fleet.work / "b.txt").read_text() == "made\n"
    assert [update["currentModeId"] for update in editor.of("current_mode_update")] == ["plan", "write"]
    assert [row["status"] for row in editor.rows("Carry out")] == ["failed", "failed", "completed"]
    assert editor.messages("user_message_chunk") == []


@pytest.mark.parametrize(("typed", "is_made"), [("Yes.", True), ("no", False)])
async def test_a_plan_can_be_answered_in_words_where_the_editor_cannot_ask(fleet, model, typed, is_made):
    cast(model, chat=[says("The plan."), WRITE, says("Made.")])
    async with editing(fleet, "--plan") as editor:
        editor.answer = "error"
        await editor.prompt("Make b")
        assert await editor.prompt(typed) == "end_turn"
        assert (fleet.work / "b.txt").exists() == is_made
        await fleet.reaches(editor.session, state="idle")


async def test_acpx_answers_a_question_and_approves_a_plan(fleet, model):
    cast(model, chat=[ASK, says("The plan."), WRITE, says("Made.")])
    out = await acpx(fleet, "--approve-all", "exec", "Add a store", flags="--plan")
    assert all(text in out for text in ("Question: Which database?", "The plan.", "Made.", "end_turn"))
    assert model.requests[1].results == ["The owner answers: SQLite"]
    assert (fleet.work / "b.txt").read_text() == "made\n"
