import asyncio
import gc
import os
import signal
import socket
import stat
import subprocess
import sys
from contextlib import suppress

import pytest

from fleetd import instance
from fleetd.daemon import ALREADY_RUNNING, CANNOT_START
from fleetd.protocol import places
from fleetd_scripted import calls, says
from tests.support.daemon import BIN
from tests.support.waiting import deadline, eventually


async def launch(daemon, **env):
    return await asyncio.create_subprocess_exec(BIN / "fleetd", env=daemon.env | env, stderr=asyncio.subprocess.PIPE)


async def refusal(daemon, **env):
    process = await launch(daemon, **env)
    return (await process.communicate())[1].decode(), process.returncode


async def test_a_stale_socket_is_replaced(unstarted):
    unstarted.socket.parent.mkdir()
    with socket.socket(socket.AF_UNIX) as stale, places.socket_address(str(unstarted.socket)) as address:
        stale.bind(address)
    await unstarted.start()
    assert (await unstarted.call("status"))["pid"] == unstarted.process.pid


async def test_a_socket_that_has_outlived_its_daemon_is_replaced(fleet):
    await fleet.stop()
    with socket.socket(socket.AF_UNIX) as inherited, places.socket_address(str(fleet.socket)) as address:
        inherited.bind(address)
        listens_and_exits = "import socket; socket.socket(fileno=0).listen()"
        subprocess.run([sys.executable, "-c", listens_and_exits], stdin=inherited, check=True)
        await fleet.start()
        assert (await fleet.call("status"))["pid"] == os.getpid()


async def test_a_daemon_that_is_held_up_for_the_whole_handover_still_takes_a_free_lock(fleet, monkeypatch):
    monkeypatch.setattr(instance, "_HANDOVER", 0)
    await fleet.restart()
    assert (await fleet.call("status"))["pid"] == os.getpid()


@pytest.mark.parametrize("passes", range(4))
async def test_a_client_that_connects_just_before_a_stop_is_hung_up_on(fleet, passes):
    with socket.socket(socket.AF_UNIX) as client, places.socket_address(str(fleet.socket)) as address:
        client.connect(address)
        for _ in range(passes):
            await asyncio.sleep(0)
        await fleet.stop()
        client.setblocking(False)
        async with deadline("the daemon to hang up"):
            assert await asyncio.get_running_loop().sock_recv(client, 1) == b""
    gc.collect()  # A socket that nobody closed gives a warning.


@pytest.mark.parametrize("differs", ["NOTHING", "FLEETD_SOCKET", "FLEETD_STATE_DIR"])
async def test_a_second_daemon_on_the_same_socket_or_state_leaves_the_first_alone(fleet, differs):
    said, status = await refusal(fleet, **{differs: str(fleet.root / "other")})
    assert (status, said.startswith("fleetd: another fleetd")) == (ALREADY_RUNNING, True)
    assert (await fleet.run())["outcome"] == "done"


async def test_of_several_daemons_that_start_at_once_exactly_one_stays(unstarted):
    processes = [await launch(unstarted) for _ in range(3)]
    exits = asyncio.as_completed([process.communicate() for process in processes])
    await next(exits)
    await next(exits)
    [survivor] = [process for process in processes if process.returncode != ALREADY_RUNNING]

    async def status():
        with suppress(FileNotFoundError, ConnectionRefusedError):  # It has the locks, and may not be listening yet.
            return await unstarted.call("status")

    try:
        assert (await eventually(status))["pid"] == survivor.pid
    finally:
        survivor.kill()
        await next(exits)


@pytest.mark.parametrize(
    ("file", "advice"),
    [
        ("config.toml", "line 1"),
        ("state/journal.db", "is damaged"),
        ("run/fleetd.sock", "not a socket"),
        ("state", "state"),
    ],
)
async def test_what_keeps_the_daemon_from_starting_is_one_line_and_is_left_as_it_was(unstarted, file, advice):
    path = unstarted.root / file
    path.parent.mkdir(exist_ok=True)
    path.write_text(text := "somebody's notes\n" * 100)
    said, status = await refusal(unstarted)
    assert (status, said.count("\n"), advice in said, path.read_text()) == (CANNOT_START, 1, True, text)
    assert not unstarted.socket.is_socket()


async def test_long_paths_with_spaces_and_accents_work_and_state_is_private(unstarted, model):
    daemon, base = unstarted, unstarted.root / ("déjà vu " * 12) / ("ünïcödé " * 12)
    for variable in ("FLEETD_SOCKET", "FLEETD_STATE_DIR", "FLEETD_CONFIG"):
        del daemon.env[variable]
    daemon.env |= {f"XDG_{name}": str(base / name) for name in ("RUNTIME_DIR", "STATE_HOME", "CONFIG_HOME")}
    daemon.socket, state = base / "RUNTIME_DIR/fleetd/fleetd.sock", base / "STATE_HOME/fleetd"
    for folder in (base / "RUNTIME_DIR", state, base / "CONFIG_HOME/fleetd"):
        folder.mkdir(parents=True)
    (base / "CONFIG_HOME/fleetd/config.toml").write_text("limits.fuel = 1")
    model.script = lambda request: says("ok") if request.step else calls("write", file_path="a", content="a")
    await daemon.start("/bin/sh", "-c", 'umask 0; exec "$0"', BIN / "fleetd")
    guest = await daemon.call("guest", cwd=str(daemon.work))
    child = await daemon.call("spawn", socket=guest["socket"], prompt="go")
    assert ((await daemon.wait(child["id"]))["result"], child["fuel"]) == ("ok", 0)
    private = [state, *state.iterdir(), daemon.socket.parent, *daemon.socket.parent.rglob("*")]
    assert [path.name for path in private if stat.S_IMODE(path.stat().st_mode) & 0o077] == []


def test_with_no_runtime_folder_the_socket_is_in_the_state_folder(tmp_path, monkeypatch):
    for variable in ("FLEETD_SOCKET", "FLEETD_STATE_DIR", "XDG_RUNTIME_DIR", "XDG_STATE_HOME"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(os, "getuid", lambda: 2**31 - 7)  # a user with no login session
    assert places.socket_path() == f"{tmp_path}/.local/state/fleetd/run/fleetd.sock"


async def test_under_nohup_a_closed_terminal_does_not_stop_the_daemon(unstarted):
    await unstarted.start("/bin/sh", "-c", 'trap "" HUP; exec "$0"', BIN / "fleetd")
    unstarted.process.send_signal(signal.SIGHUP)
    assert (await unstarted.run())["outcome"] == "done"


async def test_a_folder_whose_name_is_not_utf_8_cannot_stop_the_journal(fleet):
    os.mkdir(odd := os.fsencode(fleet.root) + b"/caf\xe9")
    os.symlink(odd, fleet.root / "link")
    assert "UTF-8" in (await fleet.refusal("spawn", prompt="go", cwd=str(fleet.root / "link"))).message
    assert (await fleet.run())["outcome"] == "done"


async def test_a_path_variable_that_is_not_utf_8_cannot_stop_the_journal(unstarted):
    unstarted.env["PATH"] += ":/caf\udce9"
    await unstarted.start()
    assert (await unstarted.run())["outcome"] == "done"
