import pytest

from fleetd.protocol import sizes
from fleetd.protocol.errors import Code
from fleetd_scripted import calls, says
from tests.support.scripts import by_name, held, spawns

COUNT = {"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]}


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
