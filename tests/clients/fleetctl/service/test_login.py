import asyncio
import json
import socket

import pytest

from fleetd.model import endpoints, key_trial
from tests.support.daemon import KEY

GOOD, BAD = "sk-ant-good-0123456789", "sk-ant-bad-0123456789"


async def login(fleet, key, *flags):
    status, out, err = await fleet.fleetctl("login", *flags, stdin=key.encode())
    assert key not in out + err
    return status, out + err


async def test_login_tries_the_key_and_starts_no_daemon(cold, model):
    assert "the key works" in (await login(cold, GOOD))[1]
    assert (GOOD in model.headers[0], model.tokens, cold.socket.exists()) == (True, 0, False)


async def test_a_refused_key_replaces_a_good_one_only_by_force(fleet, model):
    model.bad_keys = {BAD}
    await login(fleet, GOOD)
    status, said = await login(fleet, BAD)
    assert (status, "stays in use" in said, (fleet.state / "api-key").read_text()) == (1, True, f"{GOOD}\n")
    assert (await login(fleet, BAD, "--force"))[0] == 0
    status, out, _ = await fleet.fleetctl("doctor")
    assert (status, "refused the key" in out) == (1, True)


async def test_a_key_for_several_workspaces_is_stored_with_the_remedy_that_doctor_names_too(fleet, model):
    del fleet.env["ANTHROPIC_API_KEY"]
    await fleet.restart()
    model.needs_workspace = True
    status, said = await login(fleet, GOOD)
    assert (status, "workspace_id" in said) == (0, True)
    assert (await login(fleet, BAD))[0] == 1
    [key] = [c for c in json.loads((await fleet.fleetctl("doctor", "--json"))[1])["checks"] if c["name"] == "key"]
    assert (key["verdict"], "workspace_id" in key["fix"]) == ("FAIL", True)
    fleet.config.write_text('workspace_id = "wrkspc_1"')
    assert (await fleet.call("try_key"))["verdict"] == "works"


@pytest.mark.parametrize("listens", [False, True])
async def test_a_server_that_is_down_or_silent_does_not_stop_login(fleet, monkeypatch, listens):
    monkeypatch.setattr(key_trial, "SECONDS", 0.2)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        fleet.env["ANTHROPIC_BASE_URL"] = f"http://127.0.0.1:{server.getsockname()[1]}"
        await fleet.restart()
        status, said = await login(fleet, GOOD)
    assert (status, "not tried" in said, (fleet.state / "api-key").read_text()) == (0, True, f"{GOOD}\n")


async def test_another_servers_key_is_not_tried_at_anthropic(fleet, model, monkeypatch):
    monkeypatch.setattr(endpoints, "DEFAULT_BASE_URL", model.url)
    status, said = await login(fleet, "a-gateways-key")
    assert (status, "start with sk-ant-" in said, model.headers) == (1, True, [])


async def test_doctor_and_status_cover_each_provider(fleet, model):
    model.bad_keys = {"a-revoked-key"}
    for name, key in (("a", "a-working-key"), ("b", "a-revoked-key")):
        fleet.env[name.upper()] = key
        with fleet.config.open("a") as file:
            file.write(f'[providers.{name}]\nbase_url = "{model.url}"\napi_key_env = "{name.upper()}"\n')
            file.write(f'[models.{name}]\nprovider = "{name}"\n')
    await fleet.restart()
    (_, doctor, _), (_, status, _) = await asyncio.gather(fleet.fleetctl("doctor", "--json"), fleet.fleetctl("status"))
    a, b = (check for check in json.loads(doctor)["checks"] if check["name"] == "provider")
    assert (a["verdict"], b["verdict"], "login --provider b" in b["fix"]) == ("ok", "FAIL", True)
    assert f"b at {model.url}, for b; key: B" in status
    assert "It has a, b" in (await login(fleet, KEY, "--provider", "c"))[1]
