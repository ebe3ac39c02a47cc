import json

import pytest

from fleetd.fleet.questions import is_only_a_question
from fleetd_scripted import calls, says
from tests.support.playing import cast, hire, next_card, results
from tests.support.waiting import eventually

QUESTION = "Postgres or SQLite?"
ASK = calls("ask", question=QUESTION, options=["Postgres", "SQLite"])


async def test_a_deep_workers_question_holds_no_slot_and_outlasts_the_ceiling_and_a_restart(fleet, model, clock):
    cast(model, trunk=[hire("middle")], middle=[hire("asker") + hire("other")], asker=[ASK])
    trunk = await fleet.spawn(allow_questions=True, limits={"max_concurrent": 1})
    card = await next_card(fleet)
    assert (card["need"], card["question"], card["options"]) == ("question", QUESTION, ["Postgres", "SQLite"])
    assert card["path"] == ["trunk", "middle", "asker"]
    await fleet.reaches("other", outcome="done")
    clock.advance(7200)
    await fleet.restart()
    assert await next_card(fleet) == card
    await fleet.call("approve", id=card["id"], allow=True, text="SQLite")
    assert (await fleet.wait(trunk))["outcome"] == "done"
    assert results(model, "asker") == ["The owner answers: SQLite"]


async def test_a_question_takes_an_answer_or_a_no_and_nothing_else(fleet, model):
    cast(model, trunk=[ASK])
    trunk = await fleet.spawn(allow_questions=True)
    id = (await next_card(fleet))["id"]
    assert "give the answer" in (await fleet.refusal("approve", id=id, allow=True, text=" ")).message
    assert "always" in (await fleet.refusal("approve", id=id, allow=True, text="x", always=True)).message
    await fleet.call("approve", id=id, allow=False)
    await fleet.wait(trunk)
    assert "Make the reasonable choice yourself" in results(model)[0]


async def test_a_message_to_the_asker_settles_its_card(fleet, model):
    cast(model, trunk=[ASK])
    trunk = await fleet.spawn(allow_questions=True)
    await next_card(fleet)
    await fleet.call("message", id=trunk, text="Use DuckDB")
    await fleet.wait(trunk)
    assert "has written to you" in results(model)[0]
    assert model.requests[1].prompt == "Use DuckDB"


async def test_the_config_file_grants_questions_unless_the_run_says_otherwise(fleet, model):
    fleet.config.write_text("allow_questions = true\n")
    for params in ({}, {"allow_questions": False}, {"approvals": "deny"}):
        await fleet.run(**params)
    assert ["ask" in request.tools for request in model.requests] == [True, False, False]
    refusal = await fleet.refusal("spawn", prompt="go", cwd=str(fleet.work), allow_questions=True, approvals="deny")
    assert "nobody is there" in refusal.message


async def test_notify_command_is_told_of_a_question(fleet, model):
    told = fleet.root / "told"
    fleet.config.write_text(f'notify_command = "cat > {told}.new && mv {told}.new {told}"\n')
    cast(model, trunk=[ASK])
    await fleet.spawn(allow_questions=True)
    await eventually(told.exists)
    assert json.loads(told.read_text())["message"] == f"asks: {QUESTION}"


async def test_the_cache_is_renewed_while_a_question_waits(fleet, model, clock):
    cast(model, trunk=[ASK])
    await fleet.spawn(allow_questions=True)
    await next_card(fleet)
    clock.advance(280)
    await model.until(lambda: model.renewals)
    assert model.renewals[0].bill.read > 0


@pytest.mark.parametrize(
    "replies",
    [[says(QUESTION)] * 2, [calls("reply", result=f"I found two schemas. {QUESTION}", unfinished=True)]],
    ids=["plain text", "reply"],
)
async def test_without_the_grant_a_worker_fails_with_its_question_and_a_message_answers_it(fleet, model, replies):
    cast(model, trunk=replies)
    agent = await fleet.run()
    assert (agent["outcome"], agent["cause"]) == ("failed", "question")
    assert agent["error"] == f"it needs an answer: {QUESTION}"
    await fleet.call("message", id=agent["id"], text="SQLite")
    assert (await fleet.wait(agent["id"]))["outcome"] == "done"


async def test_a_question_that_is_the_wanted_result_is_done_through_reply(fleet, model):
    cast(model, trunk=[says("Who wrote Emma?"), calls("reply", result="Who wrote Emma?")])
    agent = await fleet.run("Write a quiz question")
    assert (agent["outcome"], agent["result"]) == ("done", "Who wrote Emma?")


async def test_with_the_grant_a_question_in_plain_text_becomes_a_card(fleet, model):
    cast(model, trunk=[says(QUESTION)] * 2)
    trunk = await fleet.spawn(allow_questions=True)
    card = await next_card(fleet)
    assert card["question"] == QUESTION
    await fleet.call("approve", id=card["id"], allow=True, text="SQLite")
    assert ((await fleet.wait(trunk))["outcome"], model.requests[-1].prompt) == ("done", "SQLite")


async def test_a_chats_question_simply_ends_its_turn(fleet, model):
    cast(model, trunk=[says(QUESTION)])
    agent = await fleet.run(kind="chat", allow_questions=True)
    assert (agent["state"], agent["result"], len(model.requests)) == ("idle", QUESTION, 1)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Which file do you mean?", True),
        ("**Which one?** The old or the new?\r\n", True),
        ("Which database?\n\n1. Postgres\n2. SQLite", True),
        ("どちらを使いますか\uff1f", True),
        ("Fixed the parser. Shall I add a test?", False),
        ("Why did it fail? The key was missing.", False),
        ("- Fixed the parser\n- Added a test\n\nAnything else?", False),
        ("1. What is a monad?\n2. What is a functor?", False),
        ("42", False),
        ("Is it slow? " * 100, False),
    ],
)
def test_only_a_short_text_of_nothing_but_questions_is_taken_for_one(text, expected):
    assert is_only_a_question(text) is expected
