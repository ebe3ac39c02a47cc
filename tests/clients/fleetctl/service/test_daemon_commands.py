import asyncio
import json
import sqlite3
import stat
from contextlib import closing

from fleetctl.service.checks import _search
from fleetd_client.async_client import AsyncClient
from fleetd_scripted import says
from tests.support.terminal import finished, in_background, on_terminal, prints


async def test_ten_clients_at_once_start_one_daemon(cold):
    runs = await asyncio.gather(*(cold.fleetctl("agents", "--json") for _ in range(10)))
    assert [status for status, _, _ in runs] == [0] * 10
    log = cold.state / "daemon.log"
    assert log.read_text().count("ready") == 1
    assert "fleetd: " not in log.read_text()
    assert stat.S_IMODE(log.stat().st_mode) == 0o600


async def test_a_package_in_the_workspace_cannot_stand_in_for_the_daemon(cold):
    (cold.work / "fleetd").mkdir()
    (cold.work / "fleetd" / "__init__.py").write_text("raise SystemExit(9)")
    assert (await cold.fleetctl("agents"))[0] == 0


async def test_a_bad_config_is_shown_in_the_daemons_words(cold):
    cold.config.write_text("[limits]\nfule = 1\n")
    status, _, err = await cold.fleetctl("agents")
    assert status == 3
    assert "fule" in err
    status, out, _ = await cold.fleetctl("doctor")
    assert status == 1
    assert "fule" in out


async def test_a_failure_after_the_socket_is_bound_is_shown_too(cold):
    cold.state.mkdir()
    with closing(sqlite3.connect(cold.state / "journal.db")) as journal:
        journal.execute("PRAGMA user_version = 9999")
    status, _, err = await cold.fleetctl("agents")
    assert status == 3
    assert "could not start" in err
    assert "journal" in err


def test_doctor_says_how_to_install_a_missing_ripgrep(monkeypatch):
    monkeypatch.setattr("fleetd.protocol.places.ripgrep", lambda: None)
    assert "apt install ripgrep" in _search().fix


async def test_neither_a_sandbox_nor_status_starts_a_daemon(cold):
    assert (await cold.fleetctl("agents", env={"FLEETD_AGENT": "k3x9"}))[0] == 3
    assert (await cold.fleetctl("status"))[0] == 3
    assert (await cold.fleetctl("stop"))[0] == 0
    assert not cold.state.exists()


async def test_restart_makes_a_new_daemon_and_stop_leaves_none(cold):
    pids = {json.loads((await cold.fleetctl("restart", "--json"))[1])["pid"] for _ in range(2)}
    assert len(pids) == 2
    assert (await cold.fleetctl("stop"))[:2] == (0, "stopped\n")
    assert (await cold.fleetctl("status"))[0] == 3


async def test_an_attached_run_starts_a_daemon_that_crashed(cold, model):
    model.script = lambda request: says("second try") if request.attempt else says("lost", until=asyncio.Event())
    await cold.start()
    async with in_background(cold, "spawn", "go") as process:
        await prints(process.stderr, b"at most")
        await model.until(lambda: model.requests)
        await cold.stop()
        status, out, err = await finished(process)
    assert (status, out) == (0, "second try\n")
    assert "the daemon is back" in err


async def test_an_outage_is_told_even_if_it_falls_between_two_calls(fleet, monkeypatch):
    loop, told = asyncio.get_running_loop(), []
    monkeypatch.setenv("FLEETD_SOCKET", str(fleet.socket))
    monkeypatch.setattr(
        "fleetd_client.launch.start_daemon", lambda _: asyncio.run_coroutine_threadsafe(fleet.start(), loop).result()
    )
    async with AsyncClient(on_link=told.append) as client:
        await client.approvals()
        await client.close()
        await fleet.stop()
        await client.approvals()
    assert told == [False, True]


async def test_with_no_key_spawn_and_doctor_say_how_to_set_one_and_login_mends_it(cold, model):
    del cold.env["ANTHROPIC_API_KEY"]
    status, _, err = await cold.fleetctl("spawn", "go")
    assert status != 0
    assert "fleetctl login" in err
    assert "Fix: run `fleetctl login`" in (await cold.fleetctl("doctor"))[1]
    assert (await cold.fleetctl("login", stdin=b"\xef\xbb\xbfsk-ant-stored\r\nnotes\r\n"))[0] == 0
    assert stat.S_IMODE((cold.state / "api-key").stat().st_mode) == 0o600
    assert (await cold.fleetctl("spawn", "go"))[0] == 0
    assert [request.key for request in model.requests] == ["sk-ant-stored"]
    checks = json.loads((await cold.fleetctl("doctor", "--json"))[1])["checks"]
    assert [check["name"] for check in checks if check["verdict"] == "ok"][:4] == ["daemon", "socket", "config", "key"]


async def test_login_does_not_show_what_is_typed(cold):
    async with on_terminal(cold, "login") as terminal:
        await terminal.shows("API key")
        terminal.type("sk-ant-typed\r")
        assert await terminal.exits() == 0
        assert "sk-ant-typed" not in terminal.text
    assert (cold.state / "api-key").read_text() == "sk-ant-typed\n"


async def test_login_refuses_what_is_no_key_without_repeating_it(cold):
    status, _, err = await cold.fleetctl("login", stdin=b"export ANTHROPIC_API_KEY=sk-ant-secret\n")
    assert status == 2
    assert "sk-ant-secret" not in err
    assert not (cold.state / "api-key").exists()


SYSTEMCTL = """#!/bin/sh
echo "$*" >> "$HOME/asked"
case $2 in
    show) echo "Listen=$HOME/unit.sock (Stream)" ;;
    start) echo "Job for fleetd.service failed" >&2; exit 1 ;;
esac
"""


async def test_an_installed_unit_is_used_only_for_its_own_socket(cold):
    (cold.home / "systemctl").write_text(SYSTEMCTL)
    (cold.home / "systemctl").chmod(0o700)
    stand_in = {"PATH": f"{cold.home}:{cold.env['PATH']}"}
    assert (await cold.fleetctl("agents", env=stand_in))[0] == 0
    assert "start" not in (cold.home / "asked").read_text()
    status, _, err = await cold.fleetctl("agents", env=stand_in | {"FLEETD_SOCKET": f"{cold.home}/unit.sock"})
    assert status == 3
    assert "Job for fleetd.service failed" in err
    assert "--user start fleetd.service" in (cold.home / "asked").read_text()


async def test_restart_leaves_the_daemon_running_while_the_config_is_bad(cold):
    assert (await cold.fleetctl("agents"))[0] == 0
    cold.config.write_text("[limits]\nfule = 1\n")
    status, _, err = await cold.fleetctl("restart")
    assert status == 1
    assert "fule" in err
    assert (await cold.fleetctl("status"))[0] == 0
