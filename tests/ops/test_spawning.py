"""Narrowing, `mnemon` and `branch`. The stand-in refuses any history that the API would."""

import json

import pytest

from fleetd.model.endpoints import Endpoint
from fleetd.protocol.errors import Code
from fleetd_scripted import calls, says
from fleetd_scripted.script import blocks_of
from tests.support.scripts import by_name, held, looks, spawns


def kinds(request):
    return {block["type"] for message in request.body["messages"] for block in blocks_of(message)}


async def guest_socket(fleet, **params):
    return (await fleet.call("guest", cwd=str(fleet.work), **params))["socket"]


@pytest.mark.parametrize(
    "wider",
    [
        {"fuel": 9},
        {"limits": {"max_steps": 999}},
        {"allow_schedule": True},
        {"allow_network": True},
        {"allow_hosts": ["example.com"]},
        {"kind": "chat"},
        {"env": {}},
        {"mcp_servers": {}},
        {"model": "claude-opus-5-6"},
        {"cwd": "/"},
        {"cwd": ".."},
        {"cwd": "../work-too"},
        {"cwd": "way-out"},
        {"cwd": "missing"},
        {"cwd": "\0"},
    ],
    ids=str,
)
async def test_nothing_that_an_agent_sends_widens_a_child(fleet, model, wider):
    (fleet.root / "work-too").mkdir()
    (fleet.work / "way-out").symlink_to(fleet.root / "work-too")
    refusal = await fleet.refusal("spawn", socket=await guest_socket(fleet), prompt="go", **wider)
    assert (refusal.code, next(iter(wider)) in refusal.message) == (Code.INVALID_PARAMS, True)
    model.script = by_name(trunk=[spawns("child", **wider), says("over")])
    assert len(await fleet.tree((await fleet.run())["id"])) == 1


async def test_a_read_only_agents_child_is_read_only_whatever_it_asks(fleet, model):
    model.script = by_name(trunk=[spawns("child", access="write"), says("waiting")])
    await fleet.run(access="read")
    assert json.loads(model.of("trunk")[1].results[0])["access"] == "read"
    assert "write" not in model.of("child")[0].tools


async def test_a_child_can_have_less_access_an_inner_folder_and_a_model_that_the_owner_allows(fleet, model):
    fleet.config.write_text('child_models = ["claude-haiku-5-5", "local"]\n')
    (inner := fleet.work / "inner").mkdir()
    socket = await guest_socket(fleet)
    narrower = {"access": "read", "cwd": str(inner), "model": "claude-haiku-5-5"}
    child = await fleet.wait((await fleet.call("spawn", socket=socket, prompt="go", **narrower))["id"])
    assert narrower.items() <= child.items()
    assert model.requests[0].body["model"] == "claude-haiku-5-5"
    assert "price of local" in (await fleet.refusal("spawn", socket=socket, prompt="go", model="local")).message


async def test_mnemon_inherits_all_but_the_response_that_called_it_and_amnemon_nothing(fleet, model):
    delegate = says("secret plan") + spawns("heir", tool="mnemon") + spawns("stranger")
    model.script = by_name(trunk=[looks("I looked"), delegate, says("waiting")])
    await fleet.run("the big task")
    (heir,), (stranger,) = model.of("heir"), model.of("stranger")
    assert [words in json.dumps(heir.body) for words in ("the big task", "I looked", "secret plan")] == [
        True,
        True,
        False,
    ]
    assert "thinking" in kinds(heir)
    assert heir.bill.read > heir.bill.written
    assert (heir.prompt, "the big task" in stranger.heard) == ("be heir", False)


async def test_a_fork_with_another_view_drops_thinking_and_tells_of_lost_tools_as_text(fleet, model):
    work = calls("write", file_path="a.txt", content="x") + calls("agents")
    model.script = by_name(trunk=[work, spawns("heir", tool="mnemon", access="read"), says("waiting")])
    await fleet.run()
    (heir,) = model.of("heir")
    assert kinds(heir) == {"text", "tool_use", "tool_result"}
    assert "[The result of write]" in heir.heard


async def test_a_branch_works_at_fuel_zero_outside_the_spawn_count_and_on_the_same_wallet(fleet, model):
    model.script = by_name(trunk=[calls("reply", result="forty-two")])
    trunk = await fleet.run(limits={"fuel": 0, "max_spawns": 0})
    branch = await fleet.wait((await fleet.call("branch", id=trunk["id"], prompt="why?", name="side"))["id"])
    assert [branch[key] for key in ("kind", "state", "fuel", "tree")] == ["chat", "idle", 0, trunk["id"]]
    assert "forty-two" in json.dumps(model.of("side")[0].body["messages"])
    after = await fleet.agent(trunk["id"])
    assert (after["outcome"], after["subtree_spent"]["tokens"]) == ("done", model.tokens)


async def test_a_branch_from_an_earlier_turn_knows_nothing_of_later_ones(fleet, model):
    id = (await fleet.run("apples", kind="chat"))["id"]
    for text in ("pears", "plums"):
        await fleet.call("message", id=id, text=text)
        await fleet.wait(id)
    branch = await fleet.wait((await fleet.call("branch", id=id, turn=2, prompt="figs"))["id"])
    assert [fruit in model.requests[-1].heard for fruit in ("apples", "pears", "plums")] == [True, True, False]
    assert (branch["fuel"], branch["turns"]) == (2, 3)
    await fleet.wait((await fleet.call("branch", id=branch["id"], turn=1, prompt="limes"))["id"])
    assert [fruit in model.requests[-1].heard for fruit in ("apples", "pears", "figs")] == [True, False, False]
    assert "no turn 4" in (await fleet.refusal("branch", id=id, turn=4)).message


async def test_a_branch_made_mid_tool_leaves_out_the_open_calls_and_outlives_its_parent(fleet, model):
    asks = calls("agents") + calls("bash", command="true", unsandboxed=True)
    model.script = by_name(trunk=[looks("settled"), asks, says("over")])
    id = await fleet.spawn()
    await fleet.reaches(id, waiting_for="approval")
    branch = await fleet.call("branch", id=id, name="side")
    await fleet.call("approve", id=id, allow=False)
    await fleet.wait(id)
    assert (await fleet.agent(branch["id"]))["state"] == "idle"
    await fleet.call("message", id="side", text="and you?")
    assert (await fleet.wait("side"))["result"] == "side is done"
    history = json.dumps(model.of("side")[0].body["messages"])
    assert ("settled" in history, "unsandboxed" in history) == (True, False)


async def test_a_branch_of_a_worker_that_is_still_queued_knows_its_task(fleet, model):
    model.script = by_name(first=[first := held()])
    socket = await guest_socket(fleet, limits={"max_concurrent": 1})
    await fleet.call("spawn", socket=socket, prompt="go", name="first")
    await fleet.call("spawn", socket=socket, prompt="count the apples", name="second")
    await fleet.call("branch", id="second", prompt="how?", name="side")
    first.until.set()
    for name in ("side", "second"):
        await fleet.wait(name)
        assert model.of(name)[0].heard.count("count the apples") == 1


@pytest.mark.parametrize(
    ("params", "named"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": " \n"}, "prompt"),
        ({"cwd": "relative"}, "relative"),
        ({"cwd": "/no/such/folder"}, "/no/such/folder"),
        ({"kind": "guest"}, "chat, worker"),
        ({"kind": "chat", "schema": {}}, "schema"),
        ({"name": "two\n"}, "name"),
        ({"limits": {"max_step": 1}}, "max_steps"),
        ({"limits": {"max_concurrent": 0}}, "max_concurrent"),
        ({"limits": {"fuel": -1}}, "fuel"),
        ({"env": {"A=B": "c"}}, "env"),
    ],
    ids=str,
)
async def test_a_bad_spawn_names_its_cause_and_makes_nothing(fleet, params, named):
    refusal = await fleet.refusal("spawn", **{"prompt": "go", "cwd": str(fleet.work), **params})
    assert (refusal.code, named in refusal.message) == (Code.INVALID_PARAMS, True)
    assert (await fleet.call("agents", ended=True))["agents"] == []


async def test_an_environment_past_the_limit_is_refused(fleet):
    assert (await fleet.run(env={"A": "x" * 124_000, "B": "x" * 125_000}))["outcome"] == "done"
    refusal = await fleet.refusal("spawn", prompt="go", cwd=str(fleet.work), env={"A": "x" * 250_000})
    assert (refusal.code, "250,000 bytes" in refusal.message) == (Code.LIMIT, True)


@pytest.mark.parametrize("is_anthropics", [True, False])
async def test_a_familys_name_stands_for_its_newest_model_except_at_a_gateway(fleet, model, monkeypatch, is_anthropics):
    monkeypatch.setattr(Endpoint, "is_anthropics", is_anthropics)
    await fleet.run(model="opus")
    asked = model.requests[0].body["model"]
    assert asked.startswith("claude-opus-") if is_anthropics else asked == "opus"
