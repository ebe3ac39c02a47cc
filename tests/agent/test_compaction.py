import asyncio

import pytest

from fleetd_scripted import Reply, calls, says
from tests.support.daemon import eventually

TASK = "Find the bug in the parser."
LONG = "thought " * 1_500  # 3,000 tokens


def summarising(script, summary="THE SUMMARY"):
    return lambda request: says(summary) if request.wants_summary else script(request)


def works_until_compacted(request):
    return says("finished") if "replaced by what follows" in request.heard else says(LONG) + calls("agents")


def size(request):
    return request.bill.input + request.bill.written + request.bill.read


async def say(fleet, text, id="trunk"):
    await fleet.call("message", id=id, text=text)
    return await fleet.wait(id)


async def compact(fleet, id="trunk"):
    await fleet.call("compact", id=id)
    return await fleet.wait(id)


@pytest.mark.parametrize(("window", "config"), [(30_000, ""), (1_000_000, "compact_at = 21000")])
async def test_a_conversation_is_compacted_before_it_fills_and_the_wallet_pays(fleet, model, window, config):
    fleet.config.write_text(config)
    model.window, model.script = window, summarising(works_until_compacted)
    trunk = await fleet.run(TASK)
    summary, after = model.requests[-2:]
    assert (trunk["result"], trunk["steps"], trunk["spent"]["tokens"]) == (
        "finished",
        len(model.requests),
        model.tokens,
    )
    assert summary.wants_summary
    assert 20_000 < size(summary) < 25_000
    assert summary.bill.read > 0.8 * size(summary)
    assert size(after) < 4_000
    assert (after.prompt, after.heard.count(TASK), after.heard.count("THE SUMMARY")) == (TASK, 1, 1)


async def test_it_keeps_the_task_the_owners_instructions_and_the_ids_of_live_workers(fleet, model):
    (fleet.work / "AGENTS.md").write_text("Always use tabs.")
    release = asyncio.Event()

    def script(request):
        if request.name == "helper":
            return says("the helper's result", until=release)
        return calls("amnemon", prompt="help", name="helper") if len(model.requests) == 1 else says("waiting")

    model.script = summarising(script)
    id = await fleet.spawn(TASK)
    await fleet.reaches(id, waiting_for="children")
    await fleet.call("message", id=id, text="Do not touch the lexer.")
    await fleet.reaches(id, waiting_for="children", steps=3)
    await fleet.call("compact", id=id)
    await fleet.reaches(id, waiting_for="children", steps=4)
    await fleet.call("message", id=id, text="How is it going?")
    await fleet.reaches(id, waiting_for="children", steps=5)
    heard = model.of("trunk")[-1].heard
    kept = [TASK, "Do not touch the lexer.", "THE SUMMARY", "Always use tabs.", (await fleet.agent("helper"))["id"]]
    assert [heard.count(text) for text in kept] == [1] * 5
    release.set()
    assert (await fleet.wait(id))["outcome"] == "done"
    assert model.of("trunk")[-1].heard.count("the helper's result") == 1


async def test_compacting_an_idle_chat_costs_one_request_and_keeps_its_answer(fleet, model):
    model.script = summarising(lambda request: says("an answer"))
    await fleet.run(TASK, kind="chat")
    async with fleet.watching() as watcher:
        chat = await compact(fleet)
        await watcher.event(type="compacted")
    assert (chat["state"], chat["result"], len(model.requests)) == ("idle", "an answer", 2)
    assert not [event for event in watcher.events if event["type"] in ("text", "said")]
    await compact(fleet)
    assert len(model.requests) == 2


async def test_a_chat_goes_on_for_many_windows(fleet, model):
    model.window, model.script = 20_000, summarising(lambda request: says(LONG))
    await fleet.run(TASK, kind="chat")
    for turn in range(40):
        chat = await say(fleet, f"Rule {turn}: {'x' * 500}")
        assert (chat["state"], chat["error"]) == ("idle", None)
        assert model.requests[-1].heard.count(f"Rule {turn}:") == model.requests[-1].heard.count(TASK) == 1
    assert 8 <= sum(request.wants_summary for request in model.requests) <= 14
    assert "Rule 30:" in model.requests[-1].heard
    assert chat["spent"]["tokens"] == model.tokens


@pytest.mark.parametrize(
    "overflow",
    [
        Reply(status=400, text="prompt is too long: 9 tokens > 8 maximum"),
        Reply(status=413),
        says("half", stop="model_context_window_exceeded"),
    ],
)
async def test_after_an_overflow_it_goes_on_from_a_transcript_and_its_last_summary(fleet, model, overflow):
    summary = f"{'early ' * 300}A FACT IN THE MIDDLE {'late ' * 300}"
    replies = [says("hello"), says("I saw a clue") + calls("agents"), overflow, says("finished")]
    model.script = summarising(lambda request: replies.pop(0), summary)
    await fleet.run(f"{TASK} {'padding ' * 4000}", kind="chat")
    await compact(fleet)
    assert (await say(fleet, "go on"))["result"] == "finished"
    heard = model.requests[-1].heard
    assert [heard.count(text) for text in (TASK, summary, "You said: I saw a clue", "You called agents")] == [1] * 4


async def test_a_message_too_long_for_any_request_fails_its_own_turn_and_no_other(fleet, model):
    model.window = 20_000
    await fleet.run(TASK, kind="chat")
    chat = await say(fleet, "a huge log " * 20_000)
    assert (chat["turn_outcome"], "too long" in chat["error"]) == ("failed", True)
    assert (await say(fleet, "never mind"))["result"] == "ok"
    assert TASK in model.requests[-1].heard


@pytest.mark.parametrize("instead", [says("Let me look once more.") + calls("agents"), Reply()])
async def test_a_model_that_will_not_write_a_summary_goes_on_from_a_transcript(fleet, model, instead):
    model.window = 30_000
    model.script = lambda request: instead if request.wants_summary else works_until_compacted(request)
    assert (await fleet.run(TASK))["result"] == "finished"
    assert "You said: thought" in model.requests[-1].heard
    assert "once more" not in model.requests[-1].heard


async def test_a_fork_is_told_which_of_the_kept_instructions_were_its_parents(fleet, model):
    def script(request):
        if request.name == "fork":
            return works_until_compacted(request)
        return says("ok") if request.step else calls("mnemon", prompt="Only the lexer.", name="fork")

    model.window, model.script = 30_000, summarising(script)
    await fleet.run(TASK)
    last = model.of("fork")[-1]
    assert last.prompt == "Only the lexer."
    assert "The first 1 of them came with your parent's" in last.heard


async def test_a_branch_from_before_a_compaction_has_the_conversation_of_that_time(fleet, model):
    model.script = summarising(lambda request: says(f"answer to {request.prompt}"))
    await fleet.run("one", kind="chat")
    await say(fleet, "two")
    await compact(fleet)
    await say(fleet, "three")
    await fleet.call("branch", id="trunk", name="late")
    for parent in ("trunk", "late"):
        await fleet.wait((await fleet.call("branch", id=parent, turn=1, prompt="again"))["id"])
        sent = str(model.requests[-1].body["messages"])
        assert [text in sent for text in ("answer to one", "answer to two", "THE SUMMARY")] == [True, False, False]
    await say(fleet, "four", id="late")
    sent = str(model.requests[-1].body["messages"])
    assert [text in sent for text in ("answer to one", "THE SUMMARY", "answer to three")] == [False, True, True]


async def test_a_crash_during_or_after_a_compaction_loses_nothing(daemon, model):
    hold = asyncio.Event()
    model.script = lambda request: says("THE SUMMARY", until=hold) if request.wants_summary else says("an answer")
    await daemon.run(TASK, kind="chat")
    await daemon.call("compact", id="trunk")
    await eventually(lambda: model.in_flight)
    await daemon.stop()
    hold.set()
    await daemon.start()
    assert (await daemon.wait("trunk"))["result"] == "an answer"
    await daemon.restart()
    await say(daemon, "go on")
    assert [request.wants_summary for request in model.requests] == [False, True, True, False]
    assert [model.requests[-1].heard.count(text) for text in (TASK, "THE SUMMARY", "You are agent")] == [1, 1, 1]
