"""Trees through a real LiteLLM proxy, in front of the stand-in. `make litellm` runs this, and sets LITELLM."""

import asyncio
import json
import os
import socket
from contextlib import suppress

import aiohttp
import pytest
import pytest_asyncio

from fleetd_scripted import Fault, Reply, ScriptedModel, calls, says
from tests.agent.test_cache import LARGE, interrupted, pass_minutes, waiting_trunk
from tests.agent.test_repairing import picture
from tests.support.clock import FakeClock
from tests.support.daemon import KEY, InProcess
from tests.support.playing import cast, hire
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")
MODELS = ("claude-sonnet-5-6", "claude-haiku-4-5")
GATEWAY_KEY, UPSTREAM_KEY = "sk-a-made-up-gateway-key", "sk-ant-made-up-upstream"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def gateway(tmp_path_factory):
    """The proxy's address, and the stand-in behind it."""
    folder, model = tmp_path_factory.mktemp("litellm"), ScriptedModel()
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    async with model.serving(), aiohttp.ClientSession() as http:
        upstream = {"api_base": model.url, "api_key": UPSTREAM_KEY}
        routes = [{"model_name": name, "litellm_params": {"model": f"anthropic/{name}", **upstream}} for name in MODELS]
        config = {"model_list": routes, "general_settings": {"master_key": GATEWAY_KEY}}
        (folder / "config.yaml").write_text(json.dumps(config | {"router_settings": {"num_retries": 0}}))
        # LiteLLM has addresses of its own for some calls. The stand-in as its proxy keeps those on this machine.
        env = {"HOME": str(folder), "PATH": os.defpath, "no_proxy": "127.0.0.1", "ANTHROPIC_API_BASE": model.url}
        env |= dict.fromkeys(("http_proxy", "https_proxy"), model.url) | {"AIOHTTP_TRUST_ENV": "True"}
        lists = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
        env |= {f"LITELLM_LOCAL_{name}": "True" for name in lists}
        env |= {"LITELLM_TELEMETRY": "False", "AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
        flags = f"--config config.yaml --host 127.0.0.1 --port {port} --telemetry False".split()
        with (folder / "log").open("wb") as log:
            proxy = await asyncio.create_subprocess_exec(
                os.environ["LITELLM"], *flags, env=env, cwd=folder, stdout=log, stderr=log
            )
        url = f"http://127.0.0.1:{port}"
        try:
            while True:
                assert proxy.returncode is None, (folder / "log").read_text()
                with suppress(aiohttp.ClientError):
                    async with http.get(f"{url}/health/liveliness"):
                        break
                await asyncio.sleep(0.2)
            yield url, model
        finally:
            with suppress(ProcessLookupError):
                proxy.kill()
            await proxy.wait()


@pytest.fixture
def model(gateway):
    model = gateway[1]
    fresh = ScriptedModel()
    vars(model).update(vars(fresh), url=model.url)
    yield model
    assert (model.refused, KEY in str(model.headers)) == ([], False)


@pytest_asyncio.fixture(loop_scope="module")
async def fleet(gateway, model, tmp_path):
    daemon = InProcess(tmp_path, model, FakeClock())
    model.now = daemon.clock.monotonic
    daemon.env["GATEWAY_KEY"] = GATEWAY_KEY
    tables = "".join(f'[models."{name}"]\nprovider = "litellm"\n' for name in MODELS)
    daemon.config.write_text(f'[providers.litellm]\nbase_url = "{gateway[0]}"\napi_key_env = "GATEWAY_KEY"\n{tables}')
    await daemon.start()
    yield daemon
    await daemon.stop()


async def test_a_tree_with_a_cheap_worker_is_charged_what_was_billed(fleet, model):
    cast(model, trunk=[calls("glob", pattern="*"), hire("w"), says("waiting")], w=[calls("glob", pattern="*")])
    trunk = await fleet.run(LARGE, effort="xhigh", worker_model=MODELS[1])
    assert [agent["error"] or agent["outcome"] for agent in await fleet.tree(trunk["id"])] == ["done", "done"]
    assert (trunk["subtree_spent"]["tokens"], trunk["subtree_spent"]["cached"]) == (model.tokens, model.bill.read)
    first = model.requests[0].body
    assert (first["thinking"]["type"], first["output_config"]) == ("adaptive", {"effort": "xhigh"})
    assert (first["tools"][0]["eager_input_streaming"], model.bill.read > 0) == (True, True)


async def test_its_key_is_tried_at_no_cost(fleet, model):
    assert (await fleet.call("try_key", provider="litellm"))["verdict"] == "works"
    wrong = await fleet.call("try_key", provider="litellm", api_key="sk-a-wrong-key")
    assert (wrong["verdict"], model.tokens) == ("refused", 0), wrong


async def test_a_chat_keeps_its_cache_for_an_hour(fleet, model):
    id = (await fleet.run(LARGE, kind="chat"))["id"]
    await pass_minutes(fleet, 40)
    await fleet.call("message", id=id, text="and then?")
    assert (await fleet.wait(id))["spent"]["usd"] == pytest.approx(model.usd)
    assert model.requests[1].bill.read == model.requests[0].bill.for_an_hour > 0


async def test_a_parent_that_waits_renews_its_entry(fleet, model):
    id, finish = await waiting_trunk(fleet, model)
    await pass_minutes(fleet, 12)
    finish.set()
    assert (await fleet.wait(id))["subtree_spent"]["usd"] == pytest.approx(model.usd)
    assert (len(model.renewals) > 1, model.of("trunk")[-1].bill.written < 500) == (True, True)


async def test_a_large_log_is_counted_by_the_server_behind_it(fleet, model):
    assert ((await fleet.run(LARGE * 7))["outcome"], model.counts) == ("done", 1)


async def test_if_that_server_cannot_count_the_bound_by_bytes_holds(fleet, model):
    model.is_gateway = True
    assert ((await fleet.run(LARGE * 7))["state"], model.tokens) == ("paused", 0)
    assert (await fleet.call("try_key", provider="litellm"))["verdict"] == "works"


async def test_too_long_is_recognised(fleet, model):
    model.window = 5_000
    assert "too long for the model" in (await fleet.run(LARGE))["error"]


@pytest.mark.parametrize("fault", [Reply(status=529), Reply(fault=Fault.ERROR_FIRST)])
async def test_an_overload_is_waited_out_at_no_cost(fleet, model, fault):
    model.script = lambda request: says("ok") if request.attempt > 6 else fault
    agent = await fleet.run()
    assert (agent["error"], agent["steps"], agent["spent"]["tokens"]) == (None, 1, model.tokens)


async def test_a_feature_that_the_server_behind_it_refuses_is_left_out(fleet, model):
    refusal = Reply(status=400, text="cache_control.ttl: Extra inputs are not permitted")
    model.script = lambda request: refusal if "ttl" in request.body["cache_control"] else says("ok")
    assert ((await fleet.run(kind="chat"))["result"], len(model.requests)) == ("ok", 2)


@pytest.mark.parametrize("fault", [Fault.ERROR_BEFORE_CONTENT, Fault.ERROR_EVENT, Fault.CUT])
async def test_a_response_that_breaks_off_is_charged_at_least_its_bill(fleet, model, fault):
    model.script = lambda request: says("ok") if request.attempt else says("some words " * 20, fault=fault)
    agent = await fleet.run(LARGE)
    assert (agent["result"], agent["spent"]["tokens"] >= model.tokens) == ("ok", True)
    assert agent["spent"]["usd"] >= model.usd - 1e-9


async def test_an_interrupt_is_charged_its_true_usage(fleet, model):
    id, finish = await interrupted(fleet, model, 2)
    finish.set()
    await eventually(lambda: not fleet.committer.registry.trees[id].in_background)
    assert (await fleet.agent(id))["spent"]["usd"] == pytest.approx(model.usd)


async def test_a_rejected_image_is_left_out(fleet, model):
    model.bad_images = {picture(fleet, "a.png", "red")}
    cast(model, trunk=[calls("read", file_path="a.png")])
    assert (await fleet.run())["outcome"] == "done"
    assert "An image was left out" in model.requests[-1].heard
