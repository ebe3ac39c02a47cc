import base64
import json

import PIL.Image
import pytest

from fleetd_scripted import Reply, calls, says
from tests.support.playing import cast


async def say(fleet, id, text):
    await fleet.call("message", id=id, text=text)
    return await fleet.wait(id)


def refuses_forbidden(request):
    if "FORBIDDEN" in request.heard:
        return says("no", stop="refusal")
    return calls("read", file_path="note") if request.prompt == "look" and not request.results else says("fine")


def picture(fleet, name, colour):
    PIL.Image.new("RGB", (30, 20), colour).save(fleet.work / name, "PNG")
    return base64.b64encode((fleet.work / name).read_bytes()).decode()


@pytest.mark.parametrize("kind", ["chat", "worker"])
@pytest.mark.parametrize("refused", ["FORBIDDEN", "look"])
async def test_a_refused_turn_is_left_out_and_the_next_message_works(fleet, model, kind, refused):
    (fleet.work / "note").write_text("FORBIDDEN")
    model.script = refuses_forbidden
    id = (await fleet.run("the opening", kind=kind))["id"]
    for _ in range(2):
        agent = await say(fleet, id, refused)
        assert (agent["cause"], "left out" in agent["error"]) == ("refused", True)
    await fleet.restart()
    assert (await say(fleet, id, "something else"))["result"] == "fine"
    last = model.requests[-1]
    assert (last.heard.count("the opening"), last.heard.count("Your workspace is")) == (1, 1)
    assert last.bill.read > 0
    said = [line["text"] for line in (await fleet.call("log", id=id))["lines"] if line.get("source") == "owner"]
    assert said == ["the opening", refused, refused, "something else"]


async def test_a_refused_first_message_leaves_a_chat_that_still_knows_who_it_is(fleet, model):
    model.script = refuses_forbidden
    id = (await fleet.run("FORBIDDEN", kind="chat"))["id"]
    assert (await say(fleet, id, "hello"))["result"] == "fine"
    assert model.requests[-1].agent == id


async def test_a_message_that_was_never_answered_goes_with_the_refused_turn(fleet, model):
    id = (await fleet.run(kind="chat"))["id"]
    model.script = lambda request: Reply(status=402)
    await say(fleet, id, "FORBIDDEN")
    model.script = refuses_forbidden
    assert (await say(fleet, id, "innocent"))["cause"] == "refused"
    assert (await say(fleet, id, "innocent"))["result"] == "fine"


async def test_compact_works_although_the_model_refuses_to_summarise(fleet, model):
    model.script = lambda request: says("no", stop="refusal") if request.wants_summary else says("the answer")
    id = (await fleet.run(kind="chat"))["id"]
    await fleet.call("compact", id=id)
    assert (await fleet.wait(id))["error"] is None
    await say(fleet, id, "go on")
    assert "You said: the answer" in model.requests[-1].heard


async def test_an_image_that_the_api_rejects_is_left_out_and_the_turn_goes_on(fleet, model):
    good, bad = picture(fleet, "good", "green"), picture(fleet, "bad", "red")
    model.bad_images = {bad}
    cast(model, trunk=[calls("read", file_path="good"), calls("read", file_path="bad")])
    async with fleet.watching() as watcher:
        trunk = await fleet.run()
        told = await watcher.event(type="retry")
    sent = json.dumps(model.requests[-1].body)
    assert (trunk["result"], trunk["steps"], good in sent, bad in sent) == ("ok", 3, True, False)
    assert "Could not process image), so 1 image had to be left out" in told["reason"]


async def test_an_older_image_that_is_now_rejected_goes_with_the_thinking_after_it(fleet, model):
    old = picture(fleet, "old", "green")
    cast(model, trunk=[calls("read", file_path="old")])
    id = (await fleet.run(kind="chat"))["id"]
    model.bad_images = {old}
    assert (await say(fleet, id, "again"))["error"] is None
    assert json.dumps(model.requests[-1].body["messages"]).count('"signature"') == 1


async def test_with_too_many_images_the_oldest_are_left_out(fleet, model):
    model.window = 999_000
    oldest, newest = picture(fleet, "oldest", "green"), picture(fleet, "newest", "red")
    many = Reply(calls=[("read", {"file_path": "oldest"})] * 45)
    cast(model, trunk=[many, many, Reply(calls=[("read", {"file_path": "newest"})] * 20)])
    fleet.config.write_text("compact_at = 900000")
    assert (await fleet.run(limits={"max_tree_tokens": 10**7}))["result"] == "ok"
    sent = json.dumps(model.requests[-1].body)
    assert (sent.count(oldest), sent.count(newest)) == (0, 20)


async def test_thinking_that_the_server_no_longer_accepts_is_left_out(fleet, model):
    id = (await fleet.run(kind="chat"))["id"]
    stale = Reply(status=400, text="messages.1.content.0: Invalid `signature` in `thinking` block")
    model.script = lambda request: stale if '"signature"' in json.dumps(request.body["messages"]) else says("fine")
    assert (await say(fleet, id, "go on"))["result"] == "fine"
    assert "thinking" in model.requests[-1].body


async def test_any_other_objection_to_a_message_loses_only_its_turn(fleet, model):
    objection = Reply(status=400, text="messages.2.content.0.text: not allowed")
    model.script = lambda request: objection if "odd" in request.prompt or "odd one" in request.heard else says("fine")
    id = (await fleet.run(kind="chat"))["id"]
    assert "left out" in (await say(fleet, id, "the odd one"))["error"]
    assert (await say(fleet, id, "next"))["result"] == "fine"
