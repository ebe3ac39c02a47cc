"""`stream`: a replay and then live items, under one cursor."""

from contextlib import asynccontextmanager

import pytest

from fleetd.protocol.errors import Code
from fleetd_scripted import Fault, calls, says
from tests.support.scripts import by_name, held, looks
from tests.support.wire import connect

CONVERSATION = ("mail", "said", "tool_call", "tool_result", "compacted", "turn_ended")


@asynccontextmanager
async def streaming(fleet, **params):
    async with connect(fleet.socket) as wire:
        await wire.call("stream", **params)
        await wire.event(type="caught_up")
        yield wire


async def replay(fleet, id, **params):
    async with streaming(fleet, id=id, conversation=id, **params) as wire:
        return wire.events


def story(items):
    told = [item for item in items if item["type"] in CONVERSATION]
    return [(item["type"], item.get("mail", item).get("text", item.get("turn"))) for item in told]


async def say(fleet, id, text):
    await fleet.call("message", id=id, text=text)
    await fleet.wait(id)


async def test_a_replay_tells_what_a_live_client_was_told(fleet, model):
    model.script = by_name(trunk=[says("Looking.") + calls("glob", pattern="*"), says("One."), says("Two.")])
    id = await fleet.spawn(None, kind="chat")
    async with streaming(fleet, id=id, conversation=id) as wire:
        await say(fleet, id, "first")
        await say(fleet, id, "second")
        await wire.event(type="turn_ended", turn=2)
    kinds = ["mail", "said", "tool_call", "tool_result", "said", "turn_ended", "mail", "said", "turn_ended"]
    assert [kind for kind, _ in story(wire.events)] == kinds
    assert story(await replay(fleet, id)) == story(wire.events)


async def test_every_cursor_goes_on_with_the_next_item_of_the_conversation(fleet, model):
    model.script = by_name(trunk=[looks("a") + calls("glob", pattern="*"), says("b")])
    id = (await fleet.run(kind="chat"))["id"]
    await say(fleet, id, "more")
    items = await replay(fleet, id)
    first_state = [item["type"] for item in items].index("state")
    for index in [*range(first_state), len(items) - 1]:
        assert story(await replay(fleet, id, cursor=items[index]["cursor"])) == story(items[index + 1 :])
    await say(fleet, id, "later")
    assert story(await replay(fleet, id, cursor=items[-1]["cursor"]))[0] == ("mail", "later")


async def test_long_messages_compactions_and_inherited_history_are_replayed_whole(fleet, model):
    model.script = lambda request: says("a summary" if request.wants_summary else "ok")
    long = "word " * 5000
    id = (await fleet.run(long, kind="chat"))["id"]
    branch = (await fleet.call("branch", id=id, prompt="aside"))["id"]
    await fleet.wait(branch)
    await fleet.call("compact", id=id)
    await fleet.wait(id)
    first = [("mail", long), ("said", "ok")]
    assert story(await replay(fleet, id)) == [*first, ("compacted", None), ("turn_ended", 1)]
    assert story(await replay(fleet, branch)) == [
        *first,
        ("turn_ended", 1),
        ("mail", "aside"),
        ("said", "ok"),
        ("turn_ended", 2),
    ]


async def test_a_client_that_joins_midway_gets_unread_mail_and_the_text_so_far(fleet, model):
    model.script = lambda request: says("word " * 20, fault=Fault.STALL)
    id = await fleet.spawn(None, kind="chat")
    async with streaming(fleet, id=id) as early:
        await fleet.call("message", id=id, text="go")
        await early.event(type="text")
        await fleet.call("message", id=id, text="unread")
        async with streaming(fleet, id=id, conversation=id) as late:
            await fleet.call("interrupt", id=id)
            for wire in (early, late):
                await wire.event(type="discarded")
    texts = ["".join(item["text"] for item in wire.events if item["type"] == "text") for wire in (early, late)]
    assert texts[0] == texts[1] != ""
    assert story(late.events) == story(early.events) == [("mail", "go"), ("mail", "unread"), ("turn_ended", 1)]


async def test_the_replay_has_every_page_of_agents_and_ended_ones_only_on_request(fleet, model, monkeypatch):
    monkeypatch.setattr("fleetd.ops.listing.PAGE", 2)
    ended = (await fleet.run())["id"]
    model.script = lambda request: held()
    live = [await fleet.spawn() for _ in range(5)]
    for params, wanted in (({}, live), ({"ended": True}, [ended, *live])):
        async with streaming(fleet, **params) as wire:
            assert list(dict.fromkeys(item["agent"] for item in wire.events if item["type"] == "state")) == wanted


async def test_a_pending_wakeup_is_between_turns_and_a_running_turn_is_not(fleet, model):
    answer = held(says("Scheduled."))
    model.script = by_name(trunk=[calls("schedule", note="later", after=3600), answer])
    id = await fleet.spawn(kind="chat", allow_schedule=True)
    await model.until(lambda: len(model.requests) == 2)
    assert not (await fleet.agent(id))["between_turns"]
    answer.until.set()
    await fleet.reaches(id, waiting_for="wakeup", between_turns=True)


@pytest.mark.parametrize("cursor", ["", "x", "1.2.3", "-1", "9" * 30])
async def test_a_cursor_that_the_daemon_did_not_give_is_refused(fleet, cursor):
    assert (await fleet.refusal("stream", cursor=cursor)).code == Code.INVALID_PARAMS


async def test_a_guest_can_stream_only_its_own_tree(fleet):
    other, guest = await fleet.run(), await fleet.call("guest", cwd=str(fleet.work))
    assert (await fleet.refusal("stream", socket=guest["socket"], conversation=other["id"])).code == Code.NO_SUCH_AGENT
    assert "subtree" in (await fleet.refusal("stream", id=guest["id"], conversation=other["id"])).message
    async with connect(guest["socket"]) as wire:
        await wire.call("stream", ended=True)
        await wire.event(type="caught_up")
    assert {item["agent"] for item in wire.events} == {guest["id"]}


async def test_a_refusal_has_data_for_programs(fleet):
    assert (await fleet.refusal("get", id="nobody")).data["reason"] == "unknown_agent"
    refusal = await fleet.refusal("limits", limits={"fuel": 99})
    assert refusal.data == {"reason": "bad_param", "param": "limits.fuel", "problem": "must be at most 32"}


async def test_a_replay_masks_the_secrets_in_tool_results_and_in_mail_that_was_read(fleet, model):
    secret = "sk_live_4f9a1c07be52d81e"
    (fleet.work / ".env").write_text(f"STRIPE_KEY={secret}\n")
    model.script = by_name(trunk=[calls("read", file_path=".env"), says("Read.")])
    id = await fleet.spawn(None, kind="chat")
    await say(fleet, id, f"Is it {secret}?")
    items = await replay(fleet, id)
    assert [kind for kind, text in story(items) if "[secret:STRIPE_KEY:" in str(text)] == ["mail", "tool_result"]
    assert secret not in str(items)
