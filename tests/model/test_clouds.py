"""Each cloud's client against a loopback stand-in. Every credential is made up, and no metadata server is asked."""

import asyncio
import json
import os
import threading

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from fleetd.model import endpoints
from fleetd.model.stream import Response
from fleetd_scripted import Fault, Reply, calls, says
from tests.support.clouds import AWS_ID, AWS_SECRET, Cloud
from tests.support.daemon import KEY

MODELS = {"bedrock": "eu.anthropic.claude-sonnet-5-6-v1:0", "vertex": "claude-sonnet-5-6@20261201"}
TABLES = {
    "bedrock": 'region = "eu-west-1"\nbase_url = "{url}"',
    "vertex": 'region = "global"\nproject = "made-up"\nbase_url = "{url}/v1"',
    "foundry": 'base_url = "{url}/anthropic"',
}
each_cloud = pytest.mark.parametrize("kind", TABLES)


@pytest.fixture(scope="module")
def private_key():
    pem = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return rsa.generate_private_key(65537, 2048).private_bytes(*pem).decode()


@pytest.fixture
async def cloud(fleet, model, monkeypatch, kind, private_key):
    async with Cloud(model).serving() as cloud:
        account = {"type": "service_account", "client_email": "a@example.com", "private_key": private_key}
        (fleet.home / "google.json").write_text(json.dumps(account | {"token_uri": f"{cloud.url}/token"}))
        for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
            monkeypatch.delenv(name)
        variables = {
            "no_proxy": "127.0.0.1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ACCESS_KEY_ID": AWS_ID,
            "AWS_SECRET_ACCESS_KEY": AWS_SECRET,
            "NO_GCE_CHECK": "true",
            "GOOGLE_APPLICATION_CREDENTIALS": str(fleet.home / "google.json"),
            "GOOGLE_CLOUD_PROJECT": "made-up",
            "AZURE_TOKEN_CREDENTIALS": "ManagedIdentityCredential",
            "IDENTITY_ENDPOINT": f"{cloud.url}/token",
            "IDENTITY_HEADER": "made-up",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        cloud.name = MODELS.get(kind, "claude-sonnet-5-6")
        table = TABLES[kind].format(url=cloud.url)
        fleet.config.write_text(
            f'model = "{cloud.name}"\n[providers.cloud]\nkind = "{kind}"\n{table}\nheaders = {{ x-team = "blue" }}\n'
            f'[models."{cloud.name}"]\nprovider = "cloud"\n'
        )
        yield cloud


@each_cloud
@pytest.mark.parametrize("has_key", [False, True])
async def test_a_tool_round_trip_is_authorised_and_billed_exactly(fleet, model, cloud, kind, has_key):
    if has_key:
        (fleet.state / "api-key.cloud").write_text(cloud.key)
    model.script = lambda request: says("très bien") if request.step else calls("glob", pattern="*")
    agent = await fleet.run(effort="high")
    assert (agent["result"], agent["error"], agent["spent"]["tokens"]) == ("très bien", None, model.tokens)
    assert model.requests[0].body["thinking"]["type"] == "adaptive"
    assert model.requests[0].body["output_config"] == {"effort": "high"}
    for _, headers in cloud.calls:
        assert (cloud.key in headers, KEY in headers, "blue" in headers) == (has_key, False, True)
    assert cloud.tokens_given == (kind != "bedrock" and not has_key)


@each_cloud
async def test_the_free_calls_and_a_renewal_reach_the_cloud(fleet, model, cloud):
    assert (await fleet.call("try_key", provider="cloud"))["verdict"] == "works"
    refused = await fleet.call("try_key", provider="cloud", api_key="a-wrong-key")
    assert (refused["verdict"], "login --provider cloud" in refused["problem"]) == ("refused", True)
    transport, body = fleet.runtime.transport, {"model": cloud.name, "messages": [{"role": "user", "content": "Hi"}]}
    counted = await transport.count_tokens(cloud.name, json.dumps(body).encode())
    response = Response(print, print)
    await transport.send(cloud.name, json.dumps(body | {"max_tokens": 0}).encode(), response, is_renewal=True)
    assert (response.failure, response.billable, response.usage.input) == (None, True, counted)
    assert (len(model.renewals), model.tokens) == (1, counted)


@each_cloud
async def test_an_http_error_is_free_and_a_cancel_hangs_up(fleet, model, cloud):
    held = says("never", until=asyncio.Event())
    model.script = lambda request: held if request.attempt else Reply(status=503)
    id = await fleet.spawn()
    await model.until(lambda: model.in_flight)
    await fleet.call("agent_cancel", id=id)
    await model.until(lambda: not model.in_flight)
    agent = await fleet.agent(id)
    assert (agent["steps"], agent["spent"]["tokens"] >= model.tokens) == (1, True)


@pytest.mark.parametrize("kind", ["bedrock"])
async def test_an_exception_or_a_damaged_frame_in_bedrocks_stream_is_tried_again(fleet, model, cloud):
    def script(request):
        cloud.corrupts = request.attempt == 6
        throttled = Reply(fault=Fault.ERROR_FIRST, error={"type": "throttlingException", "message": "Slow down"})
        return throttled if request.attempt < 6 else says("ok")

    model.script = script
    agent = await fleet.run()
    assert (agent["outcome"], agent["steps"], len(model.requests)) == ("done", 2, 8)


@pytest.mark.parametrize("kind", ["vertex"])
async def test_credentials_are_looked_for_off_the_loop_and_their_lack_costs_nothing(fleet, cloud, monkeypatch):
    import google.auth

    threads, find = [], google.auth.default
    monkeypatch.setattr(google.auth, "default", lambda **how: threads.append(threading.current_thread()) or find(**how))
    (fleet.home / "google.json").unlink()
    agent = await fleet.run()
    assert (agent["outcome"], agent["spent"]["tokens"], cloud.calls) == ("failed", 0, [])
    assert "gcloud auth application-default login" in agent["error"]
    assert threads
    assert threading.main_thread() not in threads


@each_cloud
async def test_a_missing_extra_is_refused_with_its_install_command(fleet, cloud, kind, monkeypatch):
    monkeypatch.setitem(endpoints._EXTRA_MODULES, kind, ("not_installed.at_all",))
    assert f"install --force '.[{kind}]'" in (await fleet.refusal("spawn", prompt="go", cwd=str(fleet.work))).message
