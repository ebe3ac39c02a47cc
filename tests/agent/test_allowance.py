from itertools import pairwise

from fleetd.agent.prompts import RUNNING_LOW
from fleetd_scripted import Reply, says


def warnings(model):
    return [text for request in model.requests for text in request.news if "left to spend" in text]


async def test_an_agent_is_told_three_times_and_can_finish_before_the_wallet_stops_it(fleet, model):
    def script(request):
        is_last = any(RUNNING_LOW[-1] in text for text in request.news)
        return says("finished") if is_last else Reply(calls=[("agents", {})], thinking_tokens=3_000)

    model.script = script
    trunk = await fleet.run(limits={"max_tree_tokens": 200_000})
    assert trunk["result"] == "finished"
    assert [advice in text for advice, text in zip(RUNNING_LOW, warnings(model), strict=True)] == [True] * 3
    for earlier, later in pairwise(model.requests):
        assert later.bill.read == earlier.bill.read + earlier.bill.written


async def test_it_is_told_of_its_time_too(fleet, model, clock):
    def script(request):
        clock.advance(200 * (request.step < 2))
        return Reply(calls=[("agents", {})]) if request.step < 3 else says("ok")

    model.script = script
    await fleet.run(limits={"ceiling": 500})
    assert "600,000 tokens and $10.00, and you have 8m20s" in model.requests[0].heard
    (warning,) = warnings(model)
    assert "You have 1m40s before you are stopped" in warning
