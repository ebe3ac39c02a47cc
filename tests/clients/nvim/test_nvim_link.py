import asyncio
import json
import signal

import pytest

from fleetd.protocol import places
from fleetd_scripted import calls, says
from tests.support.waiting import eventually


async def test_a_command_starts_the_daemon_and_closing_the_editor_leaves_the_work_running(cold, open_editor, model):
    finish = asyncio.Event()
    model.script = lambda request: says("finished", until=finish)
    editor = await open_editor(cold)
    assert await editor.lua("vim.cmd('Fleet spawn go') return require('fleetd.link').connected()") is False
    await editor.told("started")
    await editor.lua("vim.schedule(function() vim.cmd('qall') end)")
    await eventually(lambda: editor.process.returncode is not None)
    finish.set()
    assert (await cold.wait("go"))["result"] == "finished"


async def test_a_daemon_that_crashed_is_started_again(cold, open_editor):
    await cold.start()
    editor = await open_editor(cold)
    await editor.follow()
    await cold.stop()
    await editor.until("not require('fleetd.fleet').loaded")
    await editor.until("require('fleetd.fleet').loaded")
    assert (await cold.call("status"))["pid"] != cold.process.pid


async def test_the_reason_that_no_daemon_starts_is_shown(cold, open_editor):
    editor = await open_editor(cold)
    await editor.lua("require('fleetd').setup({ fleetctl = 'no-such-program' })")
    await editor.command("Fleet spawn go")
    await editor.told("no-such-program is not there")
    cold.config.write_text("modle = 1")
    await editor.lua("require('fleetd').setup({ fleetctl = 'fleetctl' })")
    await editor.command("Fleet spawn go")
    await editor.told("modle")


async def test_what_happened_while_the_connection_was_down_is_replayed(fleet, editor, model):
    await editor.command("edit new.txt")
    model.script = lambda request: says("ok") if request.step else calls("write", file_path="new.txt", content="made")
    editor.process.send_signal(signal.SIGSTOP)
    await fleet.restart()
    await fleet.run()
    editor.process.send_signal(signal.SIGCONT)
    await editor.shows("made")


async def test_a_spawn_whose_answer_is_lost_is_sent_again_with_the_same_key(fleet, open_editor):
    keys = []

    async def hang_up(reader, writer):
        while line := await reader.readline():
            if (call := json.loads(line))["method"] == "spawn":
                keys.append(call["params"]["key"])
                break
            if call["method"] == "status":
                writer.write(json.dumps({"jsonrpc": "2.0", "id": call["id"], "result": {}}).encode() + b"\n")
        writer.close()

    async with await asyncio.start_unix_server(hang_up, fleet.root / "mute"):
        editor = await open_editor(fleet, FLEETD_SOCKET=str(fleet.root / "mute"))
        await editor.command("Fleet spawn go")
        await editor.told("hung up during `spawn`")
        await editor.close()
    assert keys == [keys[0]] * 3


async def test_the_editor_goes_on_while_the_daemon_is_frozen(daemon, open_editor):
    editor = await open_editor(daemon)
    await editor.follow()
    daemon.process.send_signal(signal.SIGSTOP)
    await editor.command("call setline(1, repeat([repeat('x', 99)], 5000)) | %Fleet spawn go")
    await editor.press("ggcGstill typing<Esc>")
    assert await editor.lines() == ["still typing"]
    daemon.process.send_signal(signal.SIGCONT)
    await editor.told("started")


async def test_a_socket_with_a_long_path_is_reached(fleet, open_editor):
    folder = fleet.root / ("é long" * 25)
    folder.symlink_to(fleet.socket.parent)
    editor = await open_editor(fleet, FLEETD_SOCKET=str(folder / fleet.socket.name))
    await editor.command("Fleet spawn go")
    await editor.told("done")


@pytest.mark.parametrize(
    "env",
    [
        {"XDG_RUNTIME_DIR": "/tmp"},
        {"XDG_RUNTIME_DIR": "/absent", "FLEETD_STATE_DIR": "/state"},
        {"XDG_RUNTIME_DIR": "relative", "FLEETD_STATE_DIR": "", "XDG_STATE_HOME": "/xdg"},
        {"XDG_RUNTIME_DIR": "/absent", "FLEETD_STATE_DIR": "", "XDG_STATE_HOME": "relative"},
    ],
)
async def test_the_socket_is_looked_for_where_the_daemon_puts_it(fleet, open_editor, monkeypatch, env):
    env = {"FLEETD_SOCKET": "", **env}
    editor = await open_editor(fleet, **env)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert await editor.lua("return require('fleetd.socket').path()") == places.socket_path()


async def test_checkhealth_starts_no_daemon_and_names_a_missing_key(unstarted, open_editor):
    editor = await open_editor(unstarted)
    await editor.command("checkhealth fleetd")
    await editor.shows("no daemon runs")
    assert not unstarted.state.exists()
    del unstarted.env["ANTHROPIC_API_KEY"]
    await unstarted.start()
    await unstarted.call("status")  # The first one tries the sandbox, and the health check waits only five seconds.
    await editor.command("bwipeout | checkhealth fleetd")
    await editor.shows("OK", "answers on")
    await editor.shows("ERROR", "no API key")
