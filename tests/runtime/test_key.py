import pytest

from fleetd.model.credentials import Credentials
from fleetd_scripted import Reply, calls, says
from tests.support.daemon import KEY, eventually

STORED = "sk-ant-stored-0123456789"


def holders(folder, secret):
    return [file.name for file in folder.rglob("*") if file.is_file() and secret.encode() in file.read_bytes()]


def test_the_environment_comes_before_systemds_credential_and_that_before_the_stored_key(tmp_path):
    (tmp_path / "api-key").write_text("\ufeffstored\r\n")
    (tmp_path / "anthropic-api-key").write_text("credential\n")
    environ = {"CREDENTIALS_DIRECTORY": str(tmp_path), "ANTHROPIC_AUTH_TOKEN": "token", "ANTHROPIC_API_KEY": "key"}
    for expected in ("key", "token", "credential"):
        assert Credentials(environ, str(tmp_path)).require().secret == expected
        environ.popitem()
    assert Credentials({"ANTHROPIC_API_KEY": ""}, str(tmp_path)).require().secret == "stored"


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
    assert model.requests[-1].heard.count("KEY=[API key]") == 2
    assert "the proxy saw [API key]" in daemon.log
    assert KEY not in f"{model.requests[-1].body} {await daemon.call('status')} {daemon.log}"
    assert "CREDENTIALS_DIRECTORY" not in (daemon.root / "env").read_text()
    assert set(holders(daemon.root, KEY)) <= {".env", "AGENTS.md", "anthropic-api-key"}
