"""The wallet and the daily limit, against the stand-in's own bill."""

import pytest
from msgspec.structs import replace

from fleetd.protocol.errors import Code
from fleetd_scripted import Fault, calls, says
from tests.support.scripts import by_name, held, looks, spawns
from tests.support.wire import connect

WORKERS = [f"w{number}" for number in range(8)]


def spendthrift(request):
    """It uses every output token that it is allowed."""
    if request.name == "trunk":
        return says("waiting") if request.step else spawns(*WORKERS)
    reply = says(f"{request.name} found something") + calls("read", file_path="dense.txt")
    reply.thinking_tokens = request.body["max_tokens"] - 150
    return reply


@pytest.mark.parametrize("bytes_per_token", [4, 1])
@pytest.mark.parametrize("limit", [{"max_tree_tokens": 150_000}, {"max_tree_usd": 1.0}], ids=["tokens", "usd"])
async def test_siblings_that_spend_at_once_stay_within_the_wallet(fleet, model, limit, bytes_per_token):
    (fleet.work / "dense.txt").write_text("漢字かな\n" * 400)
    model.script, model.bytes_per_token = spendthrift, bytes_per_token
    trunk = await fleet.run(limits={"max_concurrent": 8, **limit})
    assert trunk["state"] == "paused"
    assert (
        0.6 < max(model.tokens / trunk["limits"]["max_tree_tokens"], model.usd / trunk["limits"]["max_tree_usd"]) <= 1
    )
    spent = {"tokens": model.tokens, "cached": model.bill.read, "usd": pytest.approx(model.usd), "assumed": 0}
    assert trunk["subtree_spent"] == spent
    agents = await fleet.tree(trunk["id"])
    assert sum(agent["spent"]["tokens"] for agent in agents) == model.tokens
    assert {agent["state"] for agent in agents} == {"paused"}
    assert "found something" in trunk["result"]


async def test_a_reservation_covers_a_cache_miss_at_one_byte_per_token(fleet, model):
    (fleet.work / "dense.txt").write_text("漢字かな\n" * 1500)
    reserved = []

    def script(request):
        reserved.append(fleet.committer.registry.agents[request.agent].reservation)
        return says("over") if request.step == 3 else calls("read", file_path="dense.txt")

    model.script, model.bytes_per_token = script, 1
    await fleet.run("é" * 5000)
    for reservation, request in zip(reserved, model.requests, strict=True):
        input = request.bill.input + request.bill.written + request.bill.read
        assert input + 500 <= reservation.input
        assert request.body["max_tokens"] == reservation.max_tokens
        assert (input * 2.5 + reservation.max_tokens * 10) * 10**6 <= reservation.pico


async def test_max_tokens_shrinks_before_a_pause_and_a_top_up_repeats_nothing(fleet, model):
    model.script = lambda request: says("over") if request.step == 12 else looks("a finding " * 500)
    trunk = await fleet.run(limits={"max_tree_tokens": 22_000})
    allowed = [request.body["max_tokens"] for request in model.requests]
    assert 1024 <= allowed[-1] < allowed[0] <= 32_000
    assert "of its 22,000 tokens" in trunk["pause"]["message"]
    await fleet.call("message", id=trunk["id"], text="a message is no top-up")
    await fleet.call("resume", id=trunk["id"])
    assert ((await fleet.wait(trunk["id"]))["state"], len(model.requests)) == ("paused", len(allowed))
    await fleet.call("resume", id=trunk["id"], add_tokens=100_000)
    assert (await fleet.wait(trunk["id"]))["outcome"] == "done"
    assert [request.step for request in model.requests] == list(range(13))


async def test_a_new_turn_does_not_refill_the_wallet(fleet, model):
    model.script = lambda request: says("long", thinking_tokens=15_000)
    trunk = await fleet.run(limits={"max_tree_tokens": 30_000})
    await fleet.call("message", id=trunk["id"], text="again")
    assert (trunk["outcome"], (await fleet.wait(trunk["id"]))["state"]) == ("done", "paused")


async def test_an_agents_wait_sleeps_through_a_pause_that_the_owners_wait_returns_at(fleet):
    guest = await fleet.call("guest", cwd=str(fleet.work), limits={"max_tree_tokens": 100})
    child = await fleet.call("spawn", socket=guest["socket"], prompt="go")
    assert (await fleet.wait(guest["id"]))["state"] == "paused"
    async with connect(guest["socket"]) as wire:
        wire.send({"jsonrpc": "2.0", "id": "wait", "method": "wait", "params": {"id": child["id"]}})
        await wire.call("agents")
        await fleet.call("resume", id=guest["id"], add_tokens=100_000)
        assert (await wire.receive())["result"]["outcome"] == "done"


async def test_a_cut_stream_is_charged_all_of_max_tokens_as_assumed(fleet, model):
    model.script = lambda request: says("over", fault=None if request.attempt else Fault.CUT)
    trunk = await fleet.run()
    assert trunk["spent"]["assumed"] == model.requests[0].body["max_tokens"]
    assert trunk["spent"]["tokens"] == model.tokens - model.requests[0].bill.output + trunk["spent"]["assumed"]


async def test_a_cancelled_request_is_charged_no_less_than_it_could_cost(fleet, model):
    model.script = by_name(trunk=[held(says("long", thinking_tokens=15_000))])
    id = await fleet.spawn()
    await model.until(lambda: model.in_flight)
    await fleet.call("agent_cancel", id=id)
    assert (await fleet.agent(id))["spent"]["tokens"] >= model.tokens


async def test_trees_share_the_daily_limit_across_a_restart_and_go_on_at_midnight(fleet, model, clock):
    fleet.config.write_text("daily_usd = 0.5\n")
    (fleet.work / "dense.txt").write_text("text")
    model.script = spendthrift
    ids = [await fleet.spawn(name=f"tree-{number}") for number in range(3)]
    assert [(await fleet.wait(id))["pause"]["budget"] for id in ids] == ["daily"] * 3
    assert 0.4 < model.usd <= 0.5
    await fleet.restart()
    await fleet.call("resume", id=ids[0], add_usd=100)
    assert (await fleet.wait(ids[0]))["state"] == "paused"
    assert model.usd <= 0.5
    model.script = by_name()
    clock.suspend(12 * 3600)
    clock.advance(61)
    assert [(await fleet.wait(id))["outcome"] for id in ids] == ["done"] * 3


@pytest.mark.parametrize(("config", "limits"), [("", {"max_tree_usd": 1}), ("daily_usd = 1", {})])
@pytest.mark.parametrize("role", ["model", "worker_model"])
async def test_a_dollar_limit_on_a_model_without_a_price_is_refused(fleet, config, limits, role):
    fleet.config.write_text(config)
    refusal = await fleet.refusal("spawn", prompt="go", cwd=str(fleet.work), limits=limits, **{role: "local"})
    assert refusal.code == Code.INVALID_PARAMS
    assert '[models."local"]' in refusal.message
    assert (await fleet.call("agents", ended=True))["agents"] == []


async def test_a_family_behind_a_gateway_is_refused_with_the_cause_and_a_name_that_works(fleet):
    refusal = await fleet.refusal("spawn", prompt="go", cwd=str(fleet.work), worker_model="haiku")
    assert "only on Anthropic's own API" in refusal.message
    full_name = refusal.message.partition("such as ")[2].partition(". ")[0]
    assert full_name.startswith("claude-haiku-")
    assert (await fleet.run(worker_model=full_name))["outcome"] == "done"


async def test_workers_without_a_price_do_not_lift_the_dollar_limit_of_a_trunk_that_has_one(fleet):
    refusal = await fleet.refusal("spawn", prompt="go", cwd=str(fleet.work), worker_model="local")
    assert '[models."local"]' in refusal.message
    fleet.config.write_text("[models.local]\ninput = 0\noutput = 0\n")
    assert (await fleet.run(worker_model="local"))["limits"]["max_tree_usd"] == 10


async def test_a_model_without_a_price_runs_on_tokens_until_the_config_file_gives_one(fleet):
    unpriced = await fleet.run(model="local")
    assert (unpriced["outcome"], unpriced["limits"]["max_tree_usd"], unpriced["spent"]["usd"]) == ("done", None, 0)
    fleet.config.write_text("[models.local]\ninput = 1\noutput = 1\n")
    priced = await fleet.run(model="local")
    assert priced["limits"]["max_tree_usd"] == 10
    assert priced["spent"]["usd"] > 0


@pytest.mark.parametrize("name", ["anthropic/claude-sonnet-5.6", "claude-opus-9-9"])
async def test_a_claude_model_under_any_name_has_a_dollar_limit(fleet, model, name):
    trunk = await fleet.run(model=name)
    assert (trunk["limits"]["max_tree_usd"], trunk["spent"]["usd"] >= model.usd * 0.999 > 0) == (10, True)


async def test_an_alias_is_priced_and_limited_as_the_claude_model_that_answers(fleet, model):
    model.script = lambda request: says("ok", model="claude-sonnet-5-6")
    first = await fleet.run(model="smart", kind="chat")
    assert first["spent"]["usd"] == pytest.approx(model.usd)
    await fleet.restart()
    model.script = lambda request: says("ok")
    await fleet.call("message", id="trunk", text="again")
    later = await fleet.wait("trunk")
    assert (later["limits"]["max_tree_usd"], later["spent"]["usd"]) == (10, pytest.approx(model.usd))


@pytest.mark.parametrize(
    ("config", "answers", "times"),
    [
        ("", "claude-opus-5-6", 2),
        ("", "claude-haiku-5-5", 1),
        ("", "claude-sonnet-5-6-internal", 1),
        ("[models.claude-sonnet-5-6]\ninput = 2\noutput = 10", "claude-opus-5-6", 1),
    ],
)
async def test_a_response_from_a_dearer_model_raises_any_price_but_the_owners(fleet, model, config, answers, times):
    fleet.config.write_text(config)
    model.script = lambda request: says("ok", model=answers)
    assert (await fleet.run())["spent"]["usd"] == pytest.approx(model.usd * times)


async def test_a_stored_claude_tree_without_a_dollar_limit_gets_one_before_its_next_request(fleet, model):
    id = (await fleet.run(model="anthropic/claude-sonnet-5.6", kind="chat"))["id"]
    tree = fleet.committer.registry.trees[id]
    tree.record.limits = replace(tree.record.limits, max_tree_usd=None)  # as an earlier version stored it
    tree.touch_all()
    fleet.committer.commit(tree)
    fleet.config.write_text("[limits]\nmax_tree_usd = 0.01")
    await fleet.restart()
    await fleet.call("message", id=id, text="again")
    assert ((await fleet.wait(id))["pause"]["budget"], len(model.requests)) == ("usd", 1)


async def test_a_claude_worker_brings_the_dollar_limit_to_a_tree_without_a_price(fleet, model):
    fleet.config.write_text('child_models = ["claude-sonnet-5-6"]')
    hire = calls("amnemon", prompt="go", name="w", model="claude-sonnet-5-6")
    model.script = lambda request: hire if request.name == "trunk" and not request.step else says("ok")
    trunk = await fleet.run(model="local")
    assert (trunk["outcome"], trunk["limits"]["max_tree_usd"], len(model.of("w"))) == ("done", 10, 1)


@pytest.fixture(params=["", "daily_usd = 50"], ids=["newly set", "lowered"])
async def stopped(fleet, model, request):
    """A tree whose daily limit fell to a cent during its third request."""

    def script(asked):
        if asked.step == 2:
            fleet.config.write_text("daily_usd = 0.01")
        return says("over") if asked.step == 5 else calls("agents")

    fleet.config.write_text(request.param)
    model.script = script
    trunk = await fleet.run()
    assert (trunk["pause"]["budget"], len(model.requests)) == ("daily", 3)
    return trunk["id"]


async def test_a_lowered_daily_limit_stops_a_running_tree_and_a_raised_one_lets_it_go_on(fleet, clock, stopped):
    fleet.config.write_text("daily_usd = 20")
    clock.advance(3)
    assert (await fleet.wait(stopped))["outcome"] == "done"


async def test_a_half_saved_config_lifts_no_daily_limit_until_the_owner_resumes(fleet, model, clock, stopped):
    for text in ("", "daily_usd = ", "daily_u", "# my settings\n", None):
        fleet.config.unlink() if text is None else fleet.config.write_text(text)
        clock.advance(3)
        await fleet.call("status")
        clock.advance(3)
        assert ((await fleet.wait(stopped))["state"], len(model.requests)) == ("paused", 3)
    await fleet.call("resume", id=stopped)
    assert (await fleet.wait(stopped))["outcome"] == "done"


async def test_money_that_was_granted_before_the_daily_limit_fell_is_not_spent(fleet, model, monkeypatch):
    durable = fleet.committer.syncer.durable

    async def lower_meanwhile():
        if fleet.committer.registry.day.held:
            fleet.config.write_text("daily_usd = 0.01")
            fleet.runtime.settings.reload()
        await durable()

    monkeypatch.setattr(fleet.committer.syncer, "durable", lower_meanwhile)
    assert ((await fleet.run())["state"], model.requests) == ("paused", [])
