import asyncio

import pytest

from fleetd_scripted import Reply, calls, says
from tests.support.playing import cast, hire

LOG = "a line of the log\n" * 35_000


def sizes(model, name="trunk"):
    return [request.body["max_tokens"] for request in model.of(name)]


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({}, 30_000),
        ({"limits": {"max_tree_tokens": 100_000}}, 16_000),
        ({"limits": {"max_tree_usd": 4.4}}, 20_000),
        ({"limits": {"max_tree_tokens": 10**7, "max_tree_usd": 100}}, 64_000),
        ({"effort": "xhigh"}, 64_000),
    ],
)
async def test_max_tokens_is_a_twentieth_of_what_is_left_within_bounds(fleet, model, params, expected):
    await fleet.run(**params)
    assert sizes(model) == [expected]


async def test_long_thoughts_are_cut_only_once_even_across_turns(fleet, model):
    thought = Reply(calls=[("agents", {})], thinking_tokens=50_000)
    cast(model, trunk=[thought, thought])
    id = (await fleet.run(kind="chat"))["id"]
    await fleet.call("message", id=id, text="more")
    assert (await fleet.wait(id))["result"] == "ok"
    assert sizes(model) == [30_000, 64_000, 64_000, 64_000, 64_000]


async def test_a_response_that_is_cut_at_64000_gets_the_most_that_the_model_can_write(fleet, model):
    model.script = lambda request: says("ok", thinking_tokens=100_000)
    assert (await fleet.run())["result"] == "ok"
    assert sizes(model) == [30_000, 64_000, 128_000]


async def test_when_money_is_tight_max_tokens_shrinks_before_anyone_waits(fleet, model):
    held = [says("ok", until=asyncio.Event())]
    cast(model, trunk=[hire("a") + hire("b") + hire("c"), says("waiting")], a=held, b=held, c=held)
    await fleet.spawn(effort="max", limits={"max_tree_tokens": 160_000})
    await model.until(lambda: all(map(model.of, "abc")))
    assert 16_000 in [size for name in "abc" for size in sizes(model, name)]


async def test_every_tool_streams_its_input_so_that_a_large_write_is_no_silence(fleet, model):
    await fleet.run()
    assert {tool["eager_input_streaming"] for tool in model.requests[0].body["tools"]} == {True}


async def test_a_prompt_is_counted_only_when_its_bound_would_not_fit(fleet, model):
    await fleet.run("short")
    assert model.counts == 0
    trunk = await fleet.run(LOG)
    assert (trunk["outcome"], model.counts) == ("done", 1)


async def test_a_counted_prompt_that_is_really_too_large_pauses_and_says_how_large(fleet, model):
    model.bytes_per_token = 1
    trunk = await fleet.run(LOG)
    assert (trunk["state"], model.tokens) == ("paused", 0)
    assert "for its input alone" in trunk["pause"]["message"]
    await fleet.call("resume", id=trunk["id"], add_tokens=trunk["pause"]["add_tokens"])
    assert (await fleet.wait(trunk["id"]))["outcome"] == "done"


async def test_a_server_that_cannot_count_keeps_the_safe_bound(fleet, model):
    model.is_gateway = True
    assert ((await fleet.run(LOG))["state"], model.requests) == ("paused", [])


async def test_characters_that_grow_when_normalised_are_reserved_at_their_grown_size(fleet, model):
    reserved = []

    def script(request):
        reserved.append(fleet.committer.registry.agents[request.agent].reservation.input)
        return says("ok")

    model.script = script
    await fleet.run("\ufdfa" * 2_000)
    assert reserved[0] > 5 * 3 * 2_000


async def test_a_model_whose_price_rises_with_its_context_is_compacted_before_that(fleet, model):
    (fleet.work / "part").write_text(("word " * 20 + "\n") * 200)

    def script(request):
        if request.wants_summary or len(model.requests) > 30:
            return says("all of it is read")
        return calls("read", file_path="part")

    model.script = script
    await fleet.run(model="claude-haiku-5-5")
    inputs = [request.bill.input + request.bill.written + request.bill.read for request in model.requests]
    assert any(request.wants_summary for request in model.requests)
    assert 75_000 < max(inputs) < 100_000
