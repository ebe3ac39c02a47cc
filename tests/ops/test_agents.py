"""Finding, listing and waiting on agents, keys, and a worker's `reply`."""

import asyncio
import json

import pytest

from fleetd.ops import listing
from fleetd.protocol import sizes
from fleetd.protocol.errors import Code
from fleetd.store import fleet_rows
from fleetd_scripted import calls, says
from tests.support.scripts import by_name, held, spawns

COUNT = {"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]}


@pytest.fixture
async def guest(fleet):
    return await fleet.call("guest", cwd=str(fleet.work), name="guest")


async def test_a_name_or_a_unique_prefix_works_as_an_id(fleet, monkeypatch):
    monkeypatch.setattr(fleet.committer.loader, "new_id", iter(["k2aaaa", "k2abbb", "m3cccc"]).__next__)
    await fleet.run(name="one")
    await fleet.run(name="two")
    await fleet.run(name="k2aaaa")
    assert [(await fleet.agent(id))["name"] for id in ("two", "k2ab", "k2aaaa")] == ["two", "two", "one"]
    assert "could mean k2abbb, k2aaaa" in (await fleet.refusal("wait", id="k2a")).message
    for unknown in ("k2c", "%", "k2a~", "\0"):
        assert (await fleet.refusal("wait", id=unknown)).code == Code.NO_SUCH_AGENT


async def test_a_name_means_the_live_agent_else_the_newest_and_never_one_of_two(fleet):
    await fleet.run()
    newest = await fleet.run()
    assert (await fleet.agent("trunk"))["id"] == newest["id"]
    live = await fleet.run(kind="chat")
    await fleet.run()
    assert (await fleet.agent("trunk"))["id"] == live["id"]
    await fleet.run(kind="chat")
    assert "could mean" in (await fleet.refusal("agent_cancel", id="trunk")).message


@pytest.mark.parametrize("kind", ["chat", "worker"])
async def test_other_trees_do_not_exist_for_an_agent(fleet, guest, kind):
    other = await fleet.run(kind=kind)
    unknown = (await fleet.refusal("wait", socket=guest["socket"], id="nobody")).message
    for method in ("agents", "agent_cancel", "wait", "watch", "log", "limits", "message"):
        for id in (other["id"], other["id"][:5], "trunk"):
            text = {"text": "hello"} if method == "message" else {}
            refusal = await fleet.refusal(method, socket=guest["socket"], id=id, **text)
            assert (refusal.code, refusal.message) == (Code.NO_SUCH_AGENT, unknown.replace("nobody", id))
    for choice in ({"ended": True}, {"trunks": True, "ended": True}):
        listed = (await fleet.call("agents", socket=guest["socket"], **choice))["agents"]
        assert [agent["id"] for agent in listed] == [guest["id"]]
    assert (await fleet.call("status", socket=guest["socket"]))["state_dir"] is None


async def test_pages_list_each_agent_once_with_parents_first(fleet, model, monkeypatch):
    monkeypatch.setattr(listing, "PAGE", 2)
    model.script = by_name(trunk=[spawns("a", "b", "c"), says("waiting")], a=[spawns("d"), says("waiting")])
    id = (await fleet.run(limits={"max_concurrent": 1}))["id"]
    chat = await fleet.run(kind="chat", name="chat")
    assert [agent["name"] for agent in await fleet.tree(id)] == ["trunk", "a", "b", "c", "d"]
    assert [agent["name"] for agent in await fleet.tree("a")] == ["a", "d"]
    assert await fleet.call("agents") == {"agents": [chat], "cursor": None}
    assert [agent["id"] for agent in (await fleet.call("agents", trunks=True, ended=True))["agents"]] == [
        chat["id"],
        id,
    ]
    assert (await fleet.refusal("agents", cursor="²")).code == Code.INVALID_PARAMS


async def test_a_model_lists_and_cancels_a_worker_and_gets_its_findings(fleet, model):
    stop = held(calls("agents") + calls("agent_cancel", id="child"))
    model.script = by_name(
        trunk=[spawns("child"), stop, says("over")], child=[says("a clue") + calls("agents"), held()]
    )
    id = await fleet.spawn()
    await model.until(lambda: len(model.of("child")) == 2 == len(model.of("trunk")))
    stop.until.set()
    await fleet.wait(id)
    listed, cancelled = map(json.loads, model.requests[-1].results)
    assert cancelled == {"cancelled": [listed["agents"][1]["id"]]}
    assert "a clue" in model.requests[-1].news[0]


async def test_an_agent_waits_only_on_its_own_workers_and_waiting_consumes_no_mail(fleet, model, guest):
    model.script = by_name(child=[spawns("grandchild"), says("waiting")])
    socket = guest["socket"]
    await fleet.call("spawn", socket=socket, prompt="go", name="child")
    assert (await fleet.call("wait", socket=socket, id="child"))["outcome"] == "done"
    for id in ("grandchild", "guest"):
        assert (await fleet.refusal("wait", socket=socket, id=id)).code == Code.WRONG_STATE
    assert [item["sender_name"] for item in (await fleet.call("inbox", socket=socket))["mail"]] == ["child"]
    assert await fleet.call("inbox", socket=socket) == {"mail": []}


async def test_a_wait_on_a_guest_returns_at_its_timeout_or_its_end(fleet, guest):
    waiting = asyncio.create_task(fleet.wait(guest["id"]))
    assert (await fleet.call("wait", id=guest["id"], timeout=0.01))["state"] == "running"
    await fleet.call("agent_cancel", id=guest["id"])
    assert (await waiting)["outcome"] == "cancelled"


async def test_a_repeated_key_does_nothing_twice_at_once_or_after_a_restart(fleet, model):
    (id,) = set(await asyncio.gather(*(fleet.spawn(kind="chat", key="k") for _ in range(5))))
    for _ in range(2):
        assert await fleet.spawn(kind="chat", key="k") == id
        await fleet.call("message", id=id, text="just once", key="k")
        await fleet.call("resume", id=id, add_tokens=1, key="k")
        await fleet.wait(id)
        await fleet.restart()
    assert (await fleet.agent(id))["limits"]["max_tree_tokens"] == 600_001
    assert model.requests[-1].heard.count("just once") == 1


async def test_a_key_belongs_to_its_caller_and_a_refusal_does_not_use_it_up(fleet, guest):
    await fleet.refusal("spawn", prompt="go", cwd="/no/such/folder", key="k")
    trunk = await fleet.spawn(key="k")
    assert (await fleet.call("spawn", socket=guest["socket"], prompt="go", key="k"))["id"] != trunk


async def test_resuming_a_tree_that_is_not_paused_needs_a_top_up(fleet, guest):
    assert (await fleet.refusal("resume", id=guest["id"])).code == Code.WRONG_STATE


@pytest.mark.parametrize("restart", [False, True])
async def test_a_guests_outcomes_wait_on_disk_and_come_in_order_a_page_at_a_time(fleet, guest, monkeypatch, restart):
    monkeypatch.setattr(fleet_rows, "_PAGE_BYTES", 1)
    door = guest["socket"]
    for name in ("first", "second"):
        await fleet.wait((await fleet.call("spawn", socket=door, prompt="go", name=name))["id"])
        await fleet.call("message", id=guest["id"], text=f"after the {name}")
    if restart:
        await fleet.restart()
    held = fleet.committer.registry.trees[guest["id"]].inboxes
    assert [letter.mail.text for letter in held[guest["id"]]] == ["after the first", "after the second"]
    pages = [[item["text"] for item in (await fleet.call("inbox", socket=door))["mail"]] for _ in range(5)]
    assert (pages, held) == ([["ok"], ["after the first"], ["ok"], ["after the second"], []], {})


async def test_a_reply_ends_the_worker_its_workers_and_the_rest_of_its_calls(fleet, model):
    leave = calls("reply", result="enough") + calls("write", file_path="late", content="x")
    model.script = by_name(trunk=[spawns("child"), leave], child=[held()])
    trunk = await fleet.run()
    assert (trunk["outcome"], trunk["result"]) == ("done", "enough")
    assert (await fleet.agent("child"))["outcome"] == "cancelled"
    assert list(fleet.work.iterdir()) == []


@pytest.mark.parametrize("unread", ["message", "agent_cancel"])
async def test_a_reply_is_an_error_while_the_owners_message_or_an_outcome_is_unread(fleet, model, unread):
    early = held(calls("reply", result="early"))
    model.script = by_name(trunk=[spawns("child"), early, calls("reply", result="informed")], child=[held()])
    id = await fleet.spawn()
    await model.until(lambda: len(model.of("trunk")) == 2)
    await fleet.call(unread, **{"id": id, "text": "wait"} if unread == "message" else {"id": "child"})
    early.until.set()
    assert (await fleet.wait(id))["result"] == "informed"
    assert model.of("trunk")[2].results[0].startswith("error: new mail")


async def test_an_empty_reply_is_an_error_and_an_unfinished_one_is_a_failure_with_findings(fleet, model):
    model.script = by_name(trunk=[calls("reply", result=" "), calls("reply", result="half", unfinished=True)])
    trunk = await fleet.run()
    assert (trunk["outcome"], trunk["result"], trunk["steps"]) == ("failed", "half", 2)


@pytest.mark.parametrize("valid", [{"count": 3}, '{"count": 3}'])
async def test_with_a_schema_only_a_reply_that_validates_is_a_result(fleet, model, valid):
    model.script = by_name(trunk=[says("three"), calls("reply", result={"count": "3"}), calls("reply", result=valid)])
    trunk = await fleet.run(schema=COUNT)
    assert (trunk["outcome"], trunk["result"]) == ("done", {"count": 3})
    assert "$.count" in model.requests[2].results[0]


async def test_a_worker_with_a_schema_that_never_replies_is_never_done(fleet):
    assert (await fleet.run(schema=COUNT))["outcome"] == "failed"


async def test_a_result_that_is_nested_too_deeply_is_an_error(fleet, model):
    deep = "[" * (sizes.NESTING + 1) + "]" * (sizes.NESTING + 1)
    model.script = by_name(trunk=[calls("reply", result=deep), calls("reply", result=[])])
    assert (await fleet.run(schema={"type": "array"}))["result"] == []


async def test_a_schema_that_could_never_be_used_is_refused_at_spawn(fleet):
    for schema in [
        {"type": "nonsense"},
        {"pattern": "("},
        {"$schema": 1},
        {"$schema": "http://["},
        {"$id": "http://[", "items": {"$id": "x"}},
        {"$ref": "#/$defs/missing"},
        {"$ref": "other.json"},
        {"$dynamicRef": "#missing"},
        {"$ref": "#/required/x", "required": ["a"]},
        {"$ref": "#/required/0", "required": ["a"]},
        {"$ref": "#/minimum/0", "minimum": 1},
    ]:
        refusal = await fleet.refusal("spawn", prompt="go", cwd=str(fleet.work), schema=schema)
        assert (schema, refusal.code, refusal.message[:8]) == (schema, Code.INVALID_PARAMS, "schema: ")
