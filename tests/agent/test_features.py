import json

import pytest

from fleetd_scripted import Fault, Reply, calls, says


@pytest.mark.parametrize("is_gateway", [False, True])
@pytest.mark.parametrize(
    ("name", "effort", "thinks"),
    [
        ("claude-haiku-4-5", None, False),
        ("us.anthropic.claude-opus-4-6-v1", "high", True),
        ("claude-new", "xhigh", True),
    ],
)
async def test_a_model_is_asked_only_for_what_it_takes(fleet, model, is_gateway, name, effort, thinks):
    model.is_gateway = is_gateway
    assert (await fleet.run(model=name, effort="xhigh"))["outcome"] == "done"
    [body] = [request.body for request in model.requests]
    assert (body.get("output_config", {}).get("effort"), "thinking" in body) == (effort, thinks)


async def test_an_unknown_model_behind_a_gateway_gets_neither_effort_nor_thinking(fleet, model):
    model.is_gateway = True
    await fleet.run(model="llama-5", effort="low")
    assert not {"thinking", "output_config"} & model.requests[0].body.keys()


REFUSALS = {
    "output_config: Extra inputs are not permitted": lambda body: "output_config" in body,
    "This model does not support effort level 'xhigh'": lambda body: "xhigh" in str(body["output_config"]),
    "thinking.adaptive.display: Extra inputs are not permitted": lambda body: "display" in body["thinking"],
    "adaptive thinking is not supported on this model": lambda body: "thinking" in body,
    "tools.0.custom.eager_input_streaming: Extra inputs": lambda body: "eager_input_streaming" in body["tools"][0],
    "cache_control: Extra inputs are not permitted": lambda body: "cache_control" in body,
}


@pytest.mark.parametrize("error", REFUSALS)
async def test_a_feature_that_a_server_refuses_is_left_out_at_no_cost(fleet, model, error):
    def script(request):
        if REFUSALS[error](request.body):
            return Reply(status=400, text=error)
        return says("ok") if request.step else calls("glob", pattern="*")

    model.script = script
    agent = await fleet.run("words " * 3000, effort="xhigh")
    assert (agent["outcome"], agent["steps"], agent["spent"]["tokens"]) == ("done", 2, model.tokens)
    assert (len(model.requests), model.bill.input, model.bill.read > 4000) == (3, 0, True)
    await fleet.run(effort="xhigh")
    assert len(model.requests) == 5
    await fleet.run(effort="xhigh", model="claude-opus-5-6")
    assert len(model.requests) == 8


@pytest.mark.parametrize(
    ("error", "requests"), [("messages.1.content.0: Invalid `signature` in `thinking` block", 1), ("effort", 2)]
)
async def test_an_error_that_no_feature_explains_still_ends_the_agent(fleet, model, error, requests):
    model.script = lambda request: Reply(status=400, text=error)
    assert ((await fleet.run(effort="low"))["outcome"], len(model.requests)) == ("failed", requests)


async def test_a_models_name_in_an_error_is_not_taken_for_a_feature(fleet, model):
    model.script = lambda request: Reply(status=400, text="model group 'claude-opus-5-6-thinking' failed")
    assert ((await fleet.run(model="claude-opus-5-6-thinking"))["outcome"], len(model.requests)) == ("failed", 1)


@pytest.mark.parametrize(
    "reply",
    [
        Reply(status=400, text="This model's maximum context length is 8192 tokens"),
        Reply(status=422, text="Input is too long for requested model."),
        Reply(status=500, text="litellm.ContextWindowExceededError: see above"),
        Reply(status=429, error={"message": "no", "code": "context_length_exceeded"}),
        Reply(fault=Fault.ERROR_FIRST, error={"type": "api_error", "message": "prompt is too long"}),
    ],
)
async def test_too_long_is_recognised_in_any_wording(fleet, model, reply):
    model.script = lambda request: reply
    assert ("too long for the model" in json.dumps(await fleet.run()), len(model.requests)) == (True, 1)
