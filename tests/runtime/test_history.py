"""A fork shares its parent's stored conversation."""

import gc
import weakref

import pytest

from fleetd.runtime import history
from fleetd_scripted import calls, says
from tests.support.scripts import by_name, spawns
from tests.support.waiting import eventually

LONG = "a long task " * 20_000


def stored(fleet):
    return fleet.committer.journal.read("SELECT sum(length(body)) FROM entries")[0][0]


async def said(fleet, id):
    """The texts of the whole log, but fleetd's own."""
    lines, page = [], {"more": True, "cursor": None}
    while page["more"]:
        page = await fleet.call("log", id=id, cursor=page["cursor"])
        lines += page["lines"]
    assert (await fleet.call("log", id=id, cursor=page["cursor"]))["lines"] == []
    return [line["text"] for line in lines if line["type"] == "said" or line.get("source") == "owner"]


@pytest.mark.parametrize("fuel", [3, 1], ids=["the same view", "another view"])
async def test_children_and_branches_store_no_copy(fleet, model, fuel):
    model.script = by_name(trunk=[calls("agents"), spawns(*"abcd", tool="mnemon"), says("ok")])
    await fleet.run(LONG, limits={"fuel": fuel})
    await fleet.wait((await fleet.call("branch", id="a", prompt="why?", name="branch"))["id"])
    assert [model.of(name)[-1].heard.count(LONG) for name in (*"abcd", "branch")] == [1] * 5
    assert len(LONG) < stored(fleet) < 1.1 * len(LONG)


async def test_a_change_of_access_or_model_stores_no_copy(fleet, model):
    await fleet.run(LONG, kind="chat")
    for change in ({"access": "read"}, {"model": "claude-opus-4-6"}, {"access": "write"}):
        await fleet.call("configure", id="trunk", **change)
        await fleet.call("message", id="trunk", text="go on")
        await fleet.wait("trunk")
    assert [request.heard.count(LONG) for request in model.requests] == [1] * 4
    assert (await said(fleet, "trunk"))[::2] == [LONG, *["go on"] * 3]
    assert stored(fleet) < 1.1 * len(LONG)


async def test_the_conversation_of_a_child_that_has_ended_is_freed_without_a_collection(fleet, model, monkeypatch):
    def load(agent, real=fleet.runtime.history.load):
        if (conversation := real(agent)) and agent.parent:
            loaded.append(weakref.ref(conversation))
        return conversation

    loaded = []
    monkeypatch.setattr(fleet.runtime.history, "load", load)
    model.script = by_name(trunk=[spawns("a", "b", tool="mnemon"), says("ok")])
    gc.disable()
    try:
        await fleet.run()
        await eventually(lambda: [each() for each in loaded] == [None, None])
    finally:
        gc.enable()


async def test_a_branch_of_a_branch_keeps_its_history_while_the_others_go_on(fleet, model, monkeypatch):
    async def say(id, text):
        await fleet.call("message", id=id, text=text)
        await fleet.wait(id)

    monkeypatch.setattr(history, "_PAGE", 2)
    model.script = lambda request: says("ok")
    await fleet.run("one", kind="chat")
    await say("trunk", "two")
    await fleet.call("branch", id="trunk", name="first")
    await say("trunk", "only the trunk")
    await say("first", "three")
    await fleet.call("branch", id="first", name="second")
    await fleet.call("branch", id="second", name="early", turn=1)
    await say("second", "four")
    await fleet.call("compact", id="first")
    await fleet.wait("first")
    await fleet.restart()
    await say("second", "five")
    assert model.requests[-1].heard.count("three") == 1
    assert (await said(fleet, "second"))[::2] == ["one", "two", "three", "four", "five"]
    assert await said(fleet, "early") == ["one", "ok"]
    assert "only the trunk" not in model.requests[-1].heard


async def test_pruning_keeps_an_old_parent_for_its_branch(fleet, model, clock):
    await fleet.run("a quince")
    await fleet.call("branch", id="trunk", name="branch")
    clock.advance(400 * 86_400)
    assert (await fleet.call("prune"))["trees"] == 0
    await fleet.restart()
    await fleet.call("message", id="branch", text="which fruit?")
    await fleet.wait("branch")
    assert "a quince" in model.requests[-1].heard
