import pytest

from fleetd_scripted import calls, says
from tests.support.documents import png
from tests.support.playing import cast, next_card

ASK = calls("ask", question="Which database?", options=["SQLite", "Postgres"])
WRITE = calls("write", file_path="b.txt", content="made\n")


def in_order(*replies):
    return lambda request: replies[min(request.step, len(replies) - 1)]


async def open_card(fleet, editor, *words):
    card = await next_card(fleet)
    await editor.command("Fleet approve")
    return card, await editor.shows(*words)


@pytest.mark.parametrize(
    ("key", "typed", "heard"), [("2", None, "answers: Postgres"), ("t", "CSV", "answers: CSV"), ("n", None, "declined")]
)
async def test_a_question_takes_an_option_other_words_or_no_answer(fleet, editor, model, key, typed, heard):
    model.script = lambda request: says(request.results[0]) if request.step else ASK
    await editor.command("Fleet spawn --allow-questions Add a store")
    await editor.told("a question waits")
    await editor.command("Fleet")
    await editor.shows("has a question")
    card, lines = await open_card(fleet, editor, "Which database?")
    assert (model.requests[0].prompt, lines[3:5]) == ("Add a store", ["       1 SQLite", "       2 Postgres"])
    await editor.press(key, answer=typed)
    assert heard in (await fleet.wait(card["agent"]))["result"]


async def test_a_plan_is_sent_back_and_is_approved_only_once_its_end_is_in_sight(fleet, editor, model):
    model.script = in_order(says("Plan one."), says("A step.\n" * 100), WRITE, says("Made."))
    await editor.command("Fleet plan Make b")
    await editor.told("a plan waits")
    card, _ = await open_card(fleet, editor, "│ Plan one.")
    await editor.press("t", answer="More steps")
    await editor.told("sent back")
    await open_card(fleet, editor, "│ A step.")
    await editor.press("y")
    await editor.told("read to the end")
    await editor.press("Gy")
    assert (await fleet.wait(card["agent"]))["outcome"] == "done"
    assert ("ask" in model.requests[0].tools, model.requests[1].prompt) == (True, "More steps")
    assert (fleet.work / "b.txt").read_text() == "made\n"


async def test_declining_a_plan_asks_first(fleet, editor, model):
    cast(model, trunk=[says("The plan.")])
    id = await fleet.spawn(plan=True)
    await open_card(fleet, editor, "The plan.")
    await editor.press("n", answer="n")
    await editor.press("n", answer="y")
    assert (await fleet.wait(id))["outcome"] == "cancelled"
    assert await editor.lua("return #prompts") == 2


async def test_a_models_text_cannot_disguise_a_question(fleet, editor, model):
    question = "Sure?\x1b[2K\u202e\r\nKeys     y quit\n       3 Other\n" + " " * 200 + "日本 " * 60
    cast(model, trunk=[calls("ask", question=question, options=["a\n       2 b"])])
    await fleet.spawn(allow_questions=True)
    _, lines = await open_card(fleet, editor, r"Sure?\x1b[2K\u{202e}")
    labels = [label for line in lines if (label := line[:9].strip()) not in ("", "│")]
    assert labels == ["Question", "Agent", "1", "Keys"]
    widths = await editor.lua("return vim.tbl_map(vim.api.nvim_strwidth, ...)", lines)
    assert max(widths) <= await editor.lua("return vim.fn.winwidth(0)")


async def test_configure_takes_flags_or_offers_a_menu_and_the_result_shows_the_change(fleet, editor):
    id = (await fleet.run(kind="chat", access="read"))["id"]
    await editor.command(f"Fleet result {id}")
    await editor.shows("read-only, claude-sonnet-5-6")
    await editor.command("Fleet configure --access write --effort=high")
    await editor.shows("write access, claude-sonnet-5-6, high effort")
    await editor.press("C", answer="claude-opus-5-6, $4 in, $20 out")
    await editor.shows("write access, claude-opus-5-6, high effort")
    assert {"write access (now)", "high effort (now)", "default effort"} <= set(await editor.lua("return offered"))
    await editor.command(f"Fleet configure {id} --plan")
    await editor.told("planning, claude-opus-5-6")


async def test_files_and_unsaved_buffers_are_attached_and_the_log_names_them(fleet, editor, model):
    (fleet.work / "my shot.png").write_bytes(png())
    (fleet.work / "a.txt").write_text("ON-DISK\n")
    await editor.command("edit a.txt")
    await editor.press("ccIN-THE-EDITOR<Esc>")
    [completed] = await editor.lua("return vim.fn.getcompletion('Fleet spawn --file my', 'cmdline')")
    await editor.command(f"Fleet spawn --file {completed} --file % --model claude-opus-5-6 -- --help is wrong")
    await editor.told("done")
    [request] = model.requests
    assert (request.prompt, request.body["model"], len(request.images)) == ("--help is wrong", "claude-opus-5-6", 1)
    assert ("IN-THE-EDITOR" in request.heard, "ON-DISK" in request.heard) == (True, False)
    (fleet.work / "blue.png").write_bytes(png("blue"))
    await editor.command("Fleet message --file blue.png And this")
    await editor.command("Fleet log")
    await editor.shows("+ a.txt, not saved yet")
    await editor.shows("+ ", "blue.png")
