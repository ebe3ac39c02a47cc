import pytest

from fleetd.store.journal import Journal
from fleetd_scripted import calls, says
from tests.support.commands import need_sandbox
from tests.support.folders import commit, lay_out
from tests.support.playing import cast, hire, next_card, results
from tests.support.waiting import eventually

PLAN = "1. Write b.txt.\n2. Check it."
READ, WRITE = calls("read", file_path="a.txt"), calls("write", file_path="b.txt", content="made\n")


@pytest.mark.parametrize(("kind", "state"), [("worker", "ended"), ("chat", "idle")])
async def test_a_yes_gives_write_access_and_the_agent_keeps_what_it_learned(fleet, model, kind, state):
    lay_out(fleet.work, {"a.txt": "WHAT-IT-READ\n"})
    cast(model, trunk=[READ + WRITE, says(PLAN), WRITE])
    trunk = await fleet.spawn(kind=kind, plan=True, limits={"max_steps": 3})
    card = await next_card(fleet)
    assert (card["need"], card["plan"], (fleet.work / "b.txt").exists()) == ("plan", PLAN, False)
    await fleet.restart()
    assert await next_card(fleet) == card
    await fleet.reaches(trunk, access="read", plan=True, waiting_for="approval")
    await fleet.call("approve", id=card["id"], allow=True, text="Keep it small")
    agent = await fleet.wait(trunk)
    assert (agent["state"], agent["result"], agent["access"], agent["plan"]) == (state, "ok", "write", False)
    assert ["write" in request.tools for request in model.requests] == [False, False, True, True]
    assert all(text in model.requests[2].heard for text in ("WHAT-IT-READ", "approved your plan", "Keep it small"))
    await fleet.call("undo", id=trunk)
    assert not (fleet.work / "b.txt").exists()


@pytest.mark.parametrize("how", ["approve", "message"])
async def test_a_no_with_text_or_a_message_has_the_plan_revised(fleet, model, how):
    cast(model, trunk=[says(PLAN), says("A smaller plan.")])
    trunk = await fleet.spawn(plan=True)
    first = await next_card(fleet)
    await fleet.call(how, id=trunk, text="Do less", **{"allow": False} if how == "approve" else {})
    second = await next_card(fleet)
    assert (second["plan"], model.requests[1].prompt) == ("A smaller plan.", "Do less")
    assert "write" not in model.requests[1].tools
    assert "not a pending card" in (await fleet.refusal("approve", id=first["id"], allow=True)).message


@pytest.mark.parametrize(("kind", "ending"), [("worker", ("ended", "cancelled")), ("chat", ("idle", None))])
async def test_a_bare_no_costs_no_request_and_keeps_the_plan(fleet, model, kind, ending):
    cast(model, trunk=[says(PLAN)])
    trunk = await fleet.spawn(kind=kind, plan=True)
    await fleet.call("approve", id=(await next_card(fleet))["id"], allow=False)
    agent = await fleet.wait(trunk)
    assert (agent["state"], agent["outcome"]) == ending
    assert (agent["result"], agent["plan"], len(model.requests)) == (PLAN, True, 1)


async def test_a_plan_by_reply_needs_no_schema_and_the_calls_after_it_are_not_run(fleet, model):
    cast(model, trunk=[calls("reply", result=PLAN) + WRITE, calls("reply", result=7)])
    trunk = await fleet.spawn(plan=True, schema={"type": "integer"})
    await fleet.call("approve", id=(await next_card(fleet))["id"], allow=True)
    assert ((await fleet.wait(trunk))["result"], (fleet.work / "b.txt").exists()) == (7, False)


async def test_the_check_and_the_merge_come_after_the_plan_is_carried_out(fleet, model):
    await need_sandbox()
    commit(fleet.work, {"a.txt": "a\n"})
    cast(model, trunk=[says(PLAN), WRITE])
    trunk = await fleet.spawn(plan=True, merge=True, until="test -f b.txt")
    await fleet.call("approve", id=(await next_card(fleet))["id"], allow=True)
    agent = await fleet.wait(trunk)
    assert (agent["outcome"], agent["check"]["runs"], (fleet.work / "b.txt").read_text()) == ("done", 1, "made\n")


@pytest.mark.parametrize("kind", ["worker", "chat"])
async def test_workers_of_a_planner_only_read_and_its_plan_waits_for_them(fleet, model, kind):
    def answer(request):
        return says(PLAN if "outcome=" in request.heard else "Waiting.")

    cast(model, trunk=[hire("scout", access="write"), answer, answer], scout=[WRITE])
    await fleet.spawn(plan=True, kind=kind)
    assert (await next_card(fleet))["plan"] == PLAN
    assert "no tool named write" in results(model, "scout")[0]


async def test_a_yes_to_a_planners_question_gives_no_write_access(fleet, model):
    cast(model, trunk=[says("Which file?"), says(PLAN)])
    trunk = await fleet.spawn(plan=True)
    assert (await next_card(fleet))["question"] == "Which file?"
    await fleet.call("approve", id=trunk, allow=True, text="b.txt")
    assert ((await next_card(fleet))["plan"], (await fleet.agent(trunk))["access"]) == (PLAN, "read")


@pytest.mark.parametrize(("kind", "requests"), [("worker", 2), ("chat", 1)])
async def test_write_access_settles_a_plan_that_waits(fleet, model, kind, requests):
    cast(model, trunk=[says(PLAN)])
    trunk = await fleet.spawn(plan=True, kind=kind)
    await next_card(fleet)
    await fleet.call("configure", id=trunk, access="write")
    await fleet.wait(trunk)
    assert ((await fleet.call("approvals"))["approvals"], len(model.requests)) == ([], requests)


@pytest.mark.parametrize("params", [{"access": "read"}, {"approvals": "deny"}, {"attempts": 2, "until": "true"}])
async def test_what_cannot_go_with_a_plan_is_refused_before_any_spend(fleet, model, params):
    refusal = await fleet.refusal("spawn", prompt="go", cwd=str(fleet.work), plan=True, **params)
    assert (refusal.message.startswith("plan: "), model.requests) == (True, [])


async def test_a_role_in_plan_mode_is_read_only(fleet):
    role = "---\nname: architect\ndescription: Plans\npermissionMode: plan\n---\nPlan it.\n"
    lay_out(fleet.work, {".claude/agents/architect.md": role})
    assert (await fleet.run(role="architect"))["access"] == "read"


async def test_a_question_a_plan_and_a_change_of_model_survive_a_kill_at_every_commit(fleet, model):
    """A kill -9 leaves the journal's files as they are at that moment, so a copy of them is the same as a kill."""
    files, crashes, commit_journal = [fleet.state / "journal.db", fleet.state / "journal.db-wal"], [], Journal.commit
    cast(model, trunk=[calls("ask", question="Which?"), calls("reply", result=PLAN) + calls("agents"), says("Done.")])

    def copying(journal):
        has_changes = journal.dirty
        commit_journal(journal)
        if has_changes:
            crashes.append({file: file.read_bytes() for file in files if file.exists()})

    async def answer_until_ended():
        for card in (await fleet.call("approvals"))["approvals"]:
            await fleet.call("configure", id="trunk", model="opus" if card["plan"] else "haiku")
            await fleet.call("approve", id=card["id"], allow=True, text="THE-ANSWER" if card["question"] else None)
        return (agent := await fleet.agent("trunk"))["state"] == "ended" and agent

    await fleet.spawn(plan=True, allow_questions=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Journal, "commit", copying)
        await eventually(answer_until_ended)
    assert len(crashes) > 5
    for crash in crashes:
        await fleet.stop()
        for file in files:
            file.unlink(missing_ok=True)
        for file, content in crash.items():
            file.write_bytes(content)
        await fleet.start()
        agent = await eventually(answer_until_ended)
        assert (agent["outcome"], agent["result"], agent["access"]) == ("done", "Done.", "write")
        last = model.requests[-1]
        assert [last.heard.count(text) for text in ("THE-ANSWER", "approved your plan", "Not run")] == [1, 1, 1]
        assert "write" in last.tools
        assert "opus" in last.body["model"]
