import os
from contextlib import suppress
from pathlib import Path

import pytest

from fleetd.model import endpoints
from fleetd.model.credentials import Credentials
from fleetd_scripted import Reply, ScriptedModel, calls, says
from tests.support.daemon import KEY, eventually

STORED = "sk-ant-stored-0123456789"


def holders(folder, secret):
    """The daemon is still running, so a file or a folder may go while this looks."""
    found = []
    for file in (Path(parent, name) for parent, _, names in os.walk(folder) for name in names):
        with suppress(FileNotFoundError):
            if file.is_file() and secret.encode() in file.read_bytes():
                found.append(file.name)
    return found


def test_the_environment_comes_before_systemds_credential_and_that_before_the_stored_key(tmp_path):
    (tmp_path / "api-key").write_text("\ufeffstored\r\n")
    (tmp_path / "anthropic-api-key").write_text("credential\n")
    environ = {"CREDENTIALS_DIRECTORY": str(tmp_path), "ANTHROPIC_AUTH_TOKEN": "token", "ANTHROPIC_API_KEY": "key"}
    for expected in ("key", "token", "credential"):
        assert Credentials(environ, str(tmp_path)).keys()[0].secret == expected
        environ.popitem()
    assert Credentials({"ANTHROPIC_API_KEY": ""}, str(tmp_path)).keys()[0].secret == "stored"


async def test_a_key_that_is_stored_while_the_daemon_runs_is_used_from_the_next_request(fleet, model):
    await fleet.run()
    (fleet.state / "api-key").write_text(STORED)
    await fleet.run(f"the key is {STORED}")
    assert model.requests[-1].prompt == "the key is [API key]"
    (fleet.state / "api-key").unlink()
    await fleet.run()
    assert [request.key for request in model.requests] == [KEY, STORED, KEY]


@pytest.mark.parametrize("key", ["", "sk-ant-two\nlines-0123456789", "sk-ant-“quoted”-0123456789"])
async def test_without_a_usable_key_nothing_is_spawned(fleet, key):
    fleet.env["ANTHROPIC_API_KEY"] = key
    await fleet.restart()
    message = (await fleet.refusal("spawn", prompt="go", cwd=str(fleet.work))).message
    assert ("fleetctl login" in message, "0123456789" in message, await fleet.tree(None)) == (True, False, [])


@pytest.fixture
async def other(fleet, model, monkeypatch):
    """A second server, named in the config file. `model` takes the place of Anthropic's own address."""
    monkeypatch.setattr(endpoints, "DEFAULT_BASE_URL", model.url)
    server = ScriptedModel()
    server.needs_key = False
    async with server.serving():
        del fleet.env["ANTHROPIC_BASE_URL"]
        fleet.config.write_text(f'base_url = "{server.url}"\n')
        yield server


@pytest.mark.parametrize("source", ["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "credential", "login", "header", None])
async def test_another_server_gets_no_anthropic_key_and_needs_none(fleet, other, source):
    del fleet.env["ANTHROPIC_API_KEY"]
    if source == "credential":
        (fleet.home / "anthropic-api-key").write_text(KEY)
        fleet.env["CREDENTIALS_DIRECTORY"] = str(fleet.home)
    elif source == "login":
        (fleet.state / "api-key").write_text(KEY)
    elif source == "header":
        fleet.env["ANTHROPIC_CUSTOM_HEADERS"] = f"x-api-key: {KEY}"
    elif source:
        fleet.env[source] = KEY
    await fleet.restart()
    assert (await fleet.run())["outcome"] == "done"
    assert [KEY in head or "authorization" in head.lower() for head in other.headers] == [False, False]
    status = await fleet.call("status")
    assert (status["key_source"], "is not for" in status["key_note"]) == (None, source not in ("header", None))


async def test_status_and_doctor_say_that_the_key_is_not_sent(fleet, other):
    for command in ("status", "doctor"):
        out = (await fleet.fleetctl(command))[1]
        assert ("the Anthropic key from ANTHROPIC_API_KEY is not for" in out, "login`" in out) == (True, False)


async def test_a_gateway_gets_the_anthropic_key_once_it_is_named_as_the_error_says(fleet, other):
    other.script = lambda request: says("ok") if request.key == KEY else Reply(status=401)
    line = f'send_anthropic_key_to = ["{other.url}"]'
    assert line in (await fleet.run())["error"]
    fleet.config.write_text(f'base_url = "{other.url}/"\n{line}')
    assert (await fleet.run())["outcome"] == "done"
    fleet.config.write_text(f'base_url = "{other.url}/another"\n{line}')
    assert (await fleet.call("status"))["key_source"] is None


async def test_a_gateways_own_key_goes_to_it_and_never_to_anthropic(fleet, model, other):
    (fleet.state / "api-key").write_text("the-gateways-own-key")
    await fleet.restart()
    await fleet.run()
    (fleet.state / "api-key").write_text("the-gateways-own-key\n")  # stored later, it beats the environment's
    fleet.config.write_text("")
    await fleet.run()
    assert (other.requests[0].key, model.requests[0].key) == ("the-gateways-own-key", KEY)


async def test_a_running_tree_that_is_moved_to_another_server_leaves_the_key_behind_and_waits(fleet, model, other):
    moved = fleet.config.read_text()

    def move(request):
        fleet.config.write_text(moved)
        return calls("agents")

    def gateway(request):
        if request.attempt == 7:
            fleet.config.write_text(f'{moved}send_anthropic_key_to = ["{other.url}"]')
        return says("ok") if request.key else Reply(status=401)

    model.script, other.script = move, gateway
    fleet.config.write_text("")
    assert (await fleet.run())["outcome"] == "done"
    assert [request.key for request in other.requests] == [""] * 8 + [KEY]


async def test_a_half_saved_config_does_not_move_a_running_tree_to_anthropic(fleet, model, other):
    def script(request):
        fleet.config.write_text("# my settings")
        return says("ok") if request.step else calls("agents")

    other.script = script
    assert ((await fleet.run())["outcome"], model.headers) == ("done", [])


async def test_no_part_of_the_key_survives_the_shortening_of_an_error(fleet, model):
    model.script = lambda request: Reply(status=401, text=KEY * 100)
    error = (await fleet.run())["error"]
    assert ("[API key]" in error, "sk-" in error, "cdef" in error, len(error) < 700) == (True, False, False, True)


@pytest.mark.parametrize("source", ["environment", "credential"])
async def test_the_key_reaches_no_log_no_state_no_agent_and_no_hook(unstarted, model, source):
    daemon = unstarted
    if source == "credential":
        (daemon.home / "anthropic-api-key").write_text(daemon.env.pop("ANTHROPIC_API_KEY"))
        daemon.env["CREDENTIALS_DIRECTORY"] = str(daemon.home)
    daemon.env["ANTHROPIC_LOG"] = "debug"
    daemon.config.write_text('notify_command = "env > env; cat > details; mv details told"')
    (daemon.work / ".env").write_text(f"KEY={KEY}\n")
    (daemon.work / "AGENTS.md").write_text(f"The key is {KEY}")
    replies = [
        Reply(status=500, text=f"the proxy saw {KEY}"),
        calls("read", file_path=".env") + calls("bash", command="env; cat .env", unsandboxed=True, reason="x"),
        says("ok"),
    ]
    model.script = lambda request: replies.pop(0)
    await daemon.start()
    id = await daemon.spawn(f"use {KEY}", name=KEY, env={"PATH": daemon.env["PATH"], "SECRET": KEY})
    await daemon.reaches(id, waiting_for="approval")
    await daemon.call("message", id=id, text=KEY)
    await daemon.call("approve", id=id, allow=True, text=KEY)
    await daemon.wait(id)
    await eventually((daemon.root / "told").exists)
    assert model.requests[-1].key == KEY
    assert model.requests[-1].heard.count("KEY=[secret:KEY:") == 2
    assert "the proxy saw [API key]" in daemon.log
    assert KEY not in f"{model.requests[-1].body} {await daemon.call('status')} {daemon.log}"
    assert "CREDENTIALS_DIRECTORY" not in (daemon.root / "env").read_text()
    assert set(holders(daemon.root, KEY)) <= {".env", "AGENTS.md", "anthropic-api-key"}
