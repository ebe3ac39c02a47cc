import asyncio

import pytest

from fleetd.fleet.progress import MOST_FAILED_ATTEMPTS
from fleetd.fleet.wallet import USUAL_MAX_TOKENS
from fleetd_scripted import Fault, Reply, ScriptedModel, calls, says
from tests.support.daemon import eventually


def first(reply, then="whole"):
    return lambda request: says(then) if request.attempt or request.step else reply


def delegates(count, child):
    def script(request):
        if request.name != "trunk":
            return child(request)
        spawns = [("mnemon", {"prompt": "go", "name": f"child-{i}"}) for i in range(count)]
        return says("gathered") if request.step else Reply(calls=spawns)

    return script


@pytest.mark.parametrize("stop", ["end_turn", "stop_sequence"])
async def test_a_response_that_ends_normally_is_the_result(fleet, model, stop):
    model.script = first(says("the answer", stop=stop))
    trunk = await fleet.run()
    assert (trunk["outcome"], trunk["result"], trunk["steps"]) == ("done", "the answer", 1)
    assert trunk["spent"] == {"tokens": model.tokens, "cached": 0, "usd": pytest.approx(model.usd), "assumed": 0}


async def test_a_paused_turn_is_continued(fleet, model):
    model.script = first(says("so far", stop="pause_turn"))
    assert (await fleet.run())["result"] == "whole"
    assert model.requests[-1].step == 1


@pytest.mark.parametrize("stop", ["max_tokens", "schema_enforcement_failed", "a_reason_from_the_future"])
async def test_a_response_that_stops_oddly_is_dropped_and_runs_none_of_its_tools(fleet, model, stop):
    model.script = lambda request: Reply(text="partial", calls=[("amnemon", {"prompt": "x"})], stop=stop)
    trunk = await fleet.run()
    assert (trunk["outcome"], trunk["result"], trunk["steps"]) == ("failed", None, MOST_FAILED_ATTEMPTS)
    assert len(await fleet.tree(trunk["id"])) == 1
    assert trunk["spent"]["tokens"] == model.tokens


@pytest.mark.parametrize("reply", [Reply(), says(" \n"), says("I will call it", stop="tool_use")])
async def test_an_empty_response_is_never_done(fleet, model, reply):
    model.script = lambda request: reply
    trunk = await fleet.run()
    assert (trunk["outcome"], len(model.requests)) == ("failed", MOST_FAILED_ATTEMPTS)


@pytest.mark.parametrize(
    ("reply", "advice"),
    [
        (says("no", stop="refusal"), "refused"),
        (Reply(status=400, text="no such parameter"), "no such parameter"),
        (Reply(status=401), "fleetctl login"),
        (Reply(status=402), "billing"),
        (Reply(status=400, text="Your credit balance is too low"), "billing"),
        (Reply(status=429, error={"details": {"error_code": "enforced_spend_limit_reached"}}), "billing"),
        (Reply(status=404), "Check the model"),
        (says("x", fault=Fault.ERROR_EVENT, error={"type": "invalid_request_error", "message": "bad"}), "bad"),
    ],
)
async def test_what_is_not_worth_retrying_fails_at_once_and_says_why(fleet, model, reply, advice):
    model.script = lambda request: reply
    trunk = await fleet.run()
    assert (trunk["outcome"], len(model.requests)) == ("failed", 1)
    assert advice in trunk["error"]


@pytest.mark.parametrize("status", [408, 409, 429, 500, 503, 529])
async def test_an_http_error_is_free_and_is_retried_for_as_long_as_it_takes(fleet, model, clock, status):
    model.script = lambda request: Reply(status=status) if request.attempt < 12 else says("whole")
    trunk = await fleet.run(limits={"max_steps": 2})
    assert (trunk["result"], trunk["steps"], trunk["spent"]["tokens"]) == ("whole", 1, model.tokens)
    assert len(clock.slept) == 12


@pytest.mark.parametrize("fault", [Fault.CUT, Fault.ERROR_EVENT, Fault.STALL])
async def test_a_broken_stream_is_charged_its_input_and_all_of_max_tokens(fleet, model, fault):
    fleet.config.write_text("stall_timeout = 3" if fault is Fault.STALL else "")
    model.script = first(says("half of an answer " * 9, fault=fault))
    async with fleet.watching() as watcher:
        trunk = await fleet.run()
        retry = await watcher.event(type="retry")
    max_tokens = model.requests[0].body["max_tokens"]
    assert (trunk["result"], trunk["steps"], trunk["spent"]["assumed"]) == ("whole", 2, max_tokens)
    assert trunk["spent"]["tokens"] == model.tokens - model.requests[0].bill.output + max_tokens
    assert {Fault.CUT: "cut off", Fault.STALL: "stalled", Fault.ERROR_EVENT: "overloaded"}[fault] in retry["reason"]


async def test_streams_that_always_break_cannot_drain_the_wallet(fleet, model):
    model.script = lambda request: says("half", fault=Fault.CUT)
    trunk = await fleet.run()
    assert (trunk["outcome"], trunk["steps"]) == ("failed", MOST_FAILED_ATTEMPTS)


async def test_a_request_cancelled_before_any_usage_is_charged_its_whole_reservation(fleet, model):
    model.first_byte = 10_000
    id = await fleet.spawn()
    await eventually(lambda: model.in_flight)
    await fleet.call("agent_cancel", id=id)
    spent = (await fleet.agent(id))["spent"]
    assert spent["assumed"] == spent["tokens"] > model.tokens + USUAL_MAX_TOKENS


async def test_when_every_child_is_rate_limited_they_back_off_together_and_all_finish(fleet, model, clock):
    clock.skips_sleeps = False
    limited = Reply(status=429, headers={"retry-after": "20"})
    model.script = delegates(6, lambda request: limited if clock.elapsed < 20 else says("found it"))
    id = await fleet.spawn()
    for number in range(6):
        await eventually(lambda: len(clock.slept) >= 6)
        child = await fleet.reaches(f"child-{number}", state="waiting", waiting_for="network")
        assert "limiting the rate" in child["action"]
    assert sum(request.name != "trunk" for request in model.requests) == 1
    assert min(clock.slept) >= 20
    clock.advance(21)
    await fleet.wait(id)
    assert [(child["result"], child["steps"]) for child in (await fleet.tree(id))[1:]] == [("found it", 1)] * 6


async def test_with_no_network_an_agent_waits_says_so_and_spends_nothing(fleet, clock, closed_port):
    clock.skips_sleeps = False
    fleet.env["ANTHROPIC_BASE_URL"] = f"http://127.0.0.1:{closed_port}"
    id = await fleet.spawn(limits={"max_steps": 2})
    for attempts in range(1, 9):
        await eventually(lambda attempts=attempts: len(clock.slept) == attempts)
        waiting = await fleet.reaches(id, state="waiting", waiting_for="network", steps=0)
        assert (waiting["spent"]["tokens"], waiting["action"][:20]) == (0, "cannot reach the API")
        if attempts < 8:
            clock.advance(31)
    async with (later := ScriptedModel()).serving(closed_port):
        clock.advance(31)
        trunk = await fleet.wait(id)
    assert (trunk["outcome"], trunk["steps"], trunk["spent"]["tokens"]) == ("done", 1, later.tokens)


async def test_an_agent_that_backs_off_holds_up_neither_a_cancel_nor_the_daemons_stop(fleet, model, clock):
    clock.skips_sleeps = False

    async def script(request):
        if request.name == "late":
            await fleet.committer.closing.wait()
        return Reply(status=500, headers={"retry-after": "1000"})

    model.script = script
    await fleet.reaches(await fleet.spawn(), waiting_for="network")
    assert len((await fleet.call("agent_cancel", id="trunk"))["cancelled"]) == 1
    await fleet.spawn(name="late")
    await model.until(lambda: model.of("late"))
    await fleet.stop(grace=10_000)


@pytest.mark.parametrize("width", [1, 30])
async def test_each_step_reads_all_of_the_last_request_from_the_cache(fleet, model, width):
    model.script = lambda request: says("ok") if request.step == 3 else Reply(calls=[("agents", {})] * width)
    await fleet.run()
    bills = [request.bill for request in model.requests]
    assert [bill.read for bill in bills[1:]] == [bill.read + bill.written for bill in bills[:-1]]
    assert [bill.input for bill in bills] == [0] * 4


async def test_agents_with_equal_views_share_a_cached_prefix(fleet, model):
    await fleet.run("one job")
    await fleet.run("another job")
    assert model.requests[1].bill.read > 5 * model.requests[1].bill.written


async def test_forks_let_one_go_first_so_that_the_rest_find_their_history_cached(fleet, model):
    model.first_byte = 0.05
    together = asyncio.Event()
    model.script = delegates(4, lambda request: says("ok", until=together))
    id = await fleet.spawn("history " * 10_000, limits={"fuel": 1, "max_concurrent": 5})
    await model.until(lambda: model.in_flight == 4 and all(model.of(f"child-{i}") for i in range(4)))
    together.set()
    await fleet.wait(id)
    reads = [request.bill.read for request in model.requests if request.name != "trunk"]
    assert [read > 20_000 for read in reads] == [False, True, True, True]


async def test_a_fork_that_is_cancelled_while_it_goes_first_does_not_hold_up_its_siblings(fleet, model):
    async def child(request):
        if request.name == "child-0":
            await asyncio.Event().wait()
        return calls("reply", result="ok")

    model.script = delegates(2, child)
    id = await fleet.spawn()
    await model.until(lambda: model.of("child-0"))
    await fleet.call("agent_cancel", id="child-0")
    assert (await fleet.wait(id))["outcome"] == "done"
    assert (await fleet.agent("child-1"))["result"] == "ok"


@pytest.mark.parametrize("fault", [Fault.ERROR_FIRST, Fault.ERROR_BEFORE_CONTENT])
async def test_an_overload_inside_a_stream_is_waited_out_at_its_true_cost(fleet, model, clock, fault):
    model.script = lambda request: says("whole", fault=fault if clock.elapsed < 120 else None)
    trunk = await fleet.run()
    assert (trunk["result"], trunk["spent"]["assumed"]) == ("whole", 0)
    assert trunk["spent"]["usd"] == pytest.approx(model.usd)


async def test_the_few_attempts_after_an_overload_in_mid_response_span_half_a_minute(fleet, model, clock):
    model.script = lambda request: says("whole " * 20, fault=Fault.ERROR_EVENT if clock.elapsed < 30 else None)
    assert (await fleet.run())["outcome"] == "done"
