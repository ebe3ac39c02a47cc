"""Plans, questions and changes of model, as a person meets them."""

import json

from fleetd_scripted import calls, says
from tests.support.playing import cast, next_card, results
from tests.support.terminal import on_terminal

ASK = calls("ask", question="Which database?", options=["Postgres", "SQLite"])
WRITE = calls("write", file_path="b.txt", content="made\n")
PLAN_PROMPT, ANSWER_PROMPT = "say what to change:", "lets it decide):"


async def test_an_attached_plan_is_revised_and_then_carried_out(fleet, model):
    cast(model, trunk=[says("1. Write a lot.\x1b[2J"), says("1. Write b.txt."), WRITE])
    async with on_terminal(fleet, "spawn", "--name", "trunk", "--plan", "go", columns=60, lines=100) as terminal:
        await terminal.shows(PLAN_PROMPT)
        assert "┃ │ 1. Write a lot.\\x1b[2J" in terminal.text
        terminal.type("yes, but less\r")
        await terminal.shows(PLAN_PROMPT, 2)
        assert (model.requests[1].prompt, list(fleet.work.iterdir())) == ("yes, but less", [])
        terminal.type("y\r")
        assert await terminal.exits() == 0
        assert "1 file changed" in terminal.text


async def test_a_question_is_answered_by_number_in_words_or_not_at_all(fleet, model):
    cast(model, trunk=[ASK + ASK + ASK])
    async with on_terminal(fleet, "spawn", "--name", "trunk", "--allow-questions", "go", lines=100) as terminal:
        for count, answer in enumerate(("2", "DuckDB", "-"), 1):
            await terminal.shows(ANSWER_PROMPT, count)
            terminal.type(f"{answer}\r")
        assert await terminal.exits() == 0
        assert "2. SQLite" in terminal.text
    assert results(model)[:2] == ["The owner answers: SQLite", "The owner answers: DuckDB"]
    assert "declined" in results(model)[2]


async def test_a_chat_changes_its_model_asks_plans_and_writes(fleet, model):
    cast(model, talk=[ASK, says("I will write b.txt."), WRITE, says("Written.")])
    async with on_terminal(fleet, "chat", "--name", "talk", "--read-only", lines=100) as terminal:
        await terminal.shows("talk idle")
        terminal.type("/model claude-op\t")
        await terminal.shows("claude-opus-")
        terminal.type("\x15")  # Ctrl-U clears the line.
        for typed, shown in (
            ("/model", "* claude-sonnet-5-6"),
            ("/model opus", "Now: read-only, claude-opus"),
            ("/effort hard", "Choose from default"),
            ("/effort low", "low effort"),
            ("/plan Add a file", ANSWER_PROMPT),
            ("1", PLAN_PROMPT),
            ("/model haiku", "Commands do not work here"),
            ("!git status\r\x1b\r\x1b[Ay", "Written."),
        ):
            terminal.type(f"{typed}\r")
            await terminal.shows(shown)
    assert (fleet.work / "b.txt").exists()
    assert all("opus" in r.body["model"] and r.body["output_config"] == {"effort": "low"} for r in model.requests)


async def test_a_detached_run_is_answered_and_configured_from_the_command_line(fleet, model):
    cast(model, trunk=[ASK, says("I will write b.txt."), WRITE])
    await fleet.fleetctl("spawn", "-d", "--name", "trunk", "--plan", "--allow-questions", "go")
    await next_card(fleet)
    status, _, err = await fleet.fleetctl("approve", "trunk")
    assert (status, "needs an answer" in err) == (2, True)
    assert (await fleet.fleetctl("approve", "trunk", "-m", "2"))[1] == "answered: SQLite\n"
    card = await next_card(fleet)
    assert "has a plan" in (await fleet.fleetctl("agents"))[1]
    assert "│ I will write b.txt." in (await fleet.fleetctl("approvals"))[1]
    changed = json.loads((await fleet.fleetctl("configure", "trunk", "--effort", "max", "--json"))[1])
    assert (changed["effort"], changed["plan"]) == ("max", True)
    assert (await fleet.fleetctl("approve", card["id"]))[1] == "approved\n"
    assert (await fleet.wait("trunk"))["outcome"] == "done"
    assert (fleet.work / "b.txt").exists()


async def test_an_unattended_run_that_needs_an_answer_fails_and_says_how_to_give_it(fleet, model):
    model.script = lambda request: says("Which database?")
    status, _, err = await fleet.fleetctl("spawn", "go")
    assert (status, "failed: it needs an answer: Which database?\nAnswer with: fleetctl message" in err) == (1, True)


async def test_a_batchs_worker_asks_on_the_terminal(fleet, model):
    (fleet.work / "list").write_text("one\n")
    model.script = lambda request: says("ok") if request.step else ASK
    async with on_terminal(fleet, "spawn", "--each", "list", "--allow-questions", "Do {}") as terminal:
        await terminal.shows(ANSWER_PROMPT)
        terminal.type("1\r")
        assert await terminal.exits() == 0
    assert model.requests[1].results == ["The owner answers: Postgres"]
