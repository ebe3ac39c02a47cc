import asyncio
import os
import re
import socket
import sys

import pytest

from fleetd.protocol.errors import FleetError
from fleetd.workspace.paths.closed_folders import remove_tree
from fleetd.workspace.process import server_client
from fleetd.workspace.process.programs import PYTHON
from fleetd.workspace.sandbox import bubblewrap, output
from fleetd.workspace.sandbox.shell import run
from tests.support.commands import is_locked, need_sandbox, open_bench
from tests.support.daemon import eventually
from tests.support.programs import need

# Holds a lock from a new session, two forks away, deaf to SIGTERM, and with the output pipe open.
HIDE = """(setsid flock lock bash -c "trap '' TERM HUP; touch hidden; sleep 100" &)
until [ -e hidden ]; do sleep 0.01; done
"""


@pytest.fixture
def bench(monkeypatch):
    need("flock", "util-linux")
    with open_bench(monkeypatch) as opened:
        yield opened


@pytest.fixture(params=[True, False], ids=["sandboxed", "unsandboxed"])
async def sandboxed(request):
    if request.param:
        await need_sandbox()
    return request.param


async def test_a_result_has_both_streams_and_the_exit_status(bench, sandboxed):
    finished = await bench.run(r"cat; pwd; printf 'a\xff\0\n' >/dev/stderr; exit 3", sandboxed=sandboxed)
    assert (finished.text, finished.is_error) == (f"{bench.work}\na\ufffd\ufffd\n[exit status 3]", True)


async def test_a_command_gets_ordinary_signals_and_no_stray_descriptors(bench, sandboxed):
    assert await bench.output("yes | head -1; ls /proc/self/fd | xargs", sandboxed=sandboxed) == "y\n0 1 2 3"
    assert (await bench.run("kill -9 $$", sandboxed=sandboxed)).text == "[exit status 137]"


async def test_a_command_knows_its_agent_and_no_secret(bench, sandboxed, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-hush")
    env = {"PATH": os.defpath, "MODE": "test", "GH_TOKEN": "hush"}
    seen = await bench.output("env; cat /proc/$PPID/environ || true", sandboxed=sandboxed, env=env)
    assert {"FLEETD_AGENT=a1", "MODE=test"} <= set(seen.splitlines())
    assert "hush" not in seen


async def test_long_output_keeps_its_ends_and_says_where_the_rest_is(bench, sandboxed):
    text = await bench.output("seq 500000", sandboxed=sandboxed)
    assert (text[:4], text[-6:], len(text) < 30_000) == ("1\n2\n", "500000", True)
    path = re.search(r"is in (.+?/output/\d+)", text)[1]
    await bench.output(f"seq 500000 | cmp - '{path}'", sandboxed=sandboxed)


async def test_endless_output_is_stopped_and_only_its_start_is_saved(bench, monkeypatch):
    monkeypatch.setattr(output, "FILE_BYTES", 1 << 20)
    finished = await bench.run("cat /dev/zero", sandboxed=False)
    assert finished.is_error
    assert finished.text.endswith("[stopped after 1 GiB of output]")
    assert (bench.state / "scratch/a1/shared/output/1").stat().st_size == 1 << 20


async def test_only_the_latest_long_outputs_are_kept(bench):
    for _ in range(10):
        await bench.output("seq 10000", sandboxed=False)
    assert sorted(map(int, os.listdir(bench.state / "scratch/a1/shared/output"))) == list(range(3, 11))


async def test_a_command_may_be_longer_than_an_argument(bench, sandboxed):
    assert await bench.output(f"wc -c <<END\n{'x' * 3_000_000}\nEND", sandboxed=sandboxed) == "3000001"


@pytest.mark.parametrize(("text", "cause"), [("echo \0", "NUL"), ("echo \ud800", "surrogate")], ids=["nul", "utf8"])
async def test_a_command_that_no_shell_can_read_is_refused(bench, text, cause):
    with pytest.raises(FleetError, match=cause):
        await bench.run(text, sandboxed=False)


async def test_a_process_that_hides_is_gone_when_a_command_that_runs_alone_ends(bench, sandboxed):
    assert (await bench.output(HIDE + "echo done", sandboxed=sandboxed)).startswith("done")
    assert not is_locked(bench.work / "lock")


async def test_a_process_that_hides_is_gone_when_cancelling_ends_however_often_it_is_cancelled(bench, sandboxed):
    running = asyncio.create_task(bench.run(HIDE + "sleep 100", sandboxed=sandboxed))
    await eventually((bench.work / "hidden").exists)
    assert is_locked(bench.work / "lock")
    while running.cancel():
        await asyncio.sleep(0.001)
    assert running.cancelled()
    assert not is_locked(bench.work / "lock")


async def test_cancelling_during_start_up_leaves_no_process_or_descriptor(bench, sandboxed):
    await bench.output("true", sandboxed=sandboxed)
    before = len(os.listdir("/proc/self/fd"))
    for delay in range(0, 80, 4):
        running = asyncio.create_task(bench.run("flock lock sleep 100", sandboxed=sandboxed))
        await asyncio.sleep(delay / 1000)
        running.cancel()
        await asyncio.wait([running])
        assert running.cancelled()
        assert not is_locked(bench.work / "lock")
    assert len(os.listdir("/proc/self/fd")) <= before


async def test_a_cancelled_command_may_clean_up_first(bench, sandboxed, monkeypatch):
    monkeypatch.setattr(server_client, "GRACE", 20)
    script = "bash -c \"trap 'rm busy; exit' TERM; sleep 100 & touch busy; wait\"; touch next"
    running = asyncio.create_task(bench.run(script, sandboxed=sandboxed))
    await eventually((bench.work / "busy").exists)
    running.cancel()
    await asyncio.wait([running])
    assert os.listdir(bench.work) == []


async def test_no_process_survives_the_daemons_death(bench, sandboxed):
    command = bench.command(HIDE + "sleep 100", sandboxed=sandboxed)
    names = ("text", "env", "scratch", "caches", "agent", "socket", "timeout", "config", "sandboxed")
    fields = {name: getattr(command, name) for name in names}
    program = f"""
import uvloop
from fleetd.workspace.paths.confine import Workspace
from fleetd.workspace.sandbox.command import Command
from fleetd.workspace.sandbox.shell import run
uvloop.run(run(Command(**{fields!r} | dict(workspace=Workspace({str(bench.work)!r}, ())))))
"""
    daemon = await asyncio.create_subprocess_exec(sys.executable, "-c", program)
    await eventually((bench.work / "hidden").exists)
    assert is_locked(bench.work / "lock")
    stopped = bench.state / "scratch/a1/stopped"
    assert not stopped.exists()
    daemon.kill()
    await daemon.wait()
    await eventually(stopped.exists)
    assert not is_locked(bench.work / "lock")


async def test_the_daemons_death_is_noted_if_the_command_server_hears_of_it_first(tmp_path):
    server = server_client.CommandServer([PYTHON, *server_client.PYTHON_ARGUMENTS], None, str(tmp_path / "stopped"))
    await server.ready()
    server._control.close()
    await eventually(lambda: not os.path.exists(f"/proc/{server.pid}"))
    if not server.ended.done():
        server._program._control.shutdown(socket.SHUT_RDWR)
    await server.close()
    assert (tmp_path / "stopped").exists()


async def test_a_late_command_is_stopped_and_keeps_its_output(bench, sandboxed):
    def on_hold():
        return 0.0 if (bench.work / "hidden").exists() else asyncio.get_running_loop().time() - started

    started = asyncio.get_running_loop().time()
    finished = await run(bench.command(f"echo early; {HIDE} sleep 100", sandboxed=sandboxed, timeout=0.05), on_hold)
    assert finished.is_error
    assert re.fullmatch(r"early\n(Terminated.*\n)?\[timed out after 0.1s, and was stopped\]", finished.text)
    assert not is_locked(bench.work / "lock")


async def test_time_on_hold_does_not_count_against_the_timeout(bench):
    finished = await run(bench.command("sleep 0.2", sandboxed=False, timeout=0.01), lambda: 100.0)
    assert not finished.is_error


async def test_without_bubblewrap_only_unsandboxed_commands_run(bench, monkeypatch):
    monkeypatch.setattr(bubblewrap, "_working", [])
    monkeypatch.setenv("PATH", str(bench.home))
    with pytest.raises(FleetError, match="apt install bubblewrap"):
        await bench.run("true")
    assert await bench.output("echo $FLEETD_SOCKET", sandboxed=False) == str(bench.state / "a1.sock")


async def test_a_bubblewrap_that_apparmor_stops_is_reported_with_the_remedy(bench, monkeypatch):
    bwrap = bench.write("bin/bwrap", "#!/bin/sh\necho 'uid map: Permission denied' >&2; exit 1", 0o755)
    bench.write("sys/kernel/apparmor_restrict_unprivileged_userns", "1\n")
    monkeypatch.setattr(bubblewrap, "_working", [])
    monkeypatch.setattr(bubblewrap, "_SYSCTL", str(bench.root / "sys"))
    monkeypatch.setenv("PATH", str(bwrap.parent))
    assert re.search(r"(?s)uid map: Permission denied.*apparmor_parser", await bubblewrap.sandbox_problem())


async def test_a_scratch_folder_is_discarded_whatever_a_command_left_in_it(bench):
    await need_sandbox()
    kept = bench.write("work/kept", "mine")
    deep = "/".join("d" * 1500)
    await bench.output(f'ln -s "$PWD" /tmp/link; mkdir -p /tmp/{deep}; chmod 0 /tmp/d/d /tmp')
    remove_tree(str(bench.state / "scratch/a1"))
    assert (os.listdir(bench.state / "scratch"), kept.read_text()) == ([], "mine")
