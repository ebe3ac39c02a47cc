"""One sandbox for all of an agent's commands."""

import asyncio
import os
import re
import shutil
import signal

import pytest

from fleetd.workspace.process import server_client
from fleetd.workspace.sandbox import output_log, shell
from tests.support.commands import is_locked, listening, need_sandbox, open_bench
from tests.support.daemon import eventually

SERVER = "flock /tmp/lock sleep 100 & until ! flock -n /tmp/lock true; do sleep 0.01; done"
ALIVE = "! flock -n /tmp/lock true"
WHICH = "cut -d ' ' -f 22 /proc/1/stat; readlink /proc/self/ns/mnt"


@pytest.fixture
async def bench(monkeypatch):
    await need_sandbox()
    with open_bench(monkeypatch) as opened:
        async with opened.keep_shells("a1", "a2"):
            yield opened


def lock(bench):
    return bench.state / "scratch/a1/tmp/lock"


async def test_commands_share_one_sandbox_whose_processes_last_until_it_is_closed(bench):
    first = await bench.output(WHICH)
    assert "left processes running" in (await bench.run(SERVER)).text
    assert await bench.output(f"{ALIVE} && {WHICH}") == first
    assert await bench.output("cat /proc/[0-9]*/comm | grep -c sleep || true", agent="a2") == "0"
    await bench.shells["a1"].close()
    assert not is_locked(lock(bench))


async def test_tmp_and_home_outlast_an_idle_sandbox_and_are_shared_with_a_network_command(bench, monkeypatch):
    monkeypatch.setattr(shell, "IDLE_SECONDS", 0.01)
    files = "/tmp/a /var/tmp/a ~/a ~/.cache/a ~/.config/a"
    await bench.output(f"mkdir -p ~/.config; echo x | tee {files}")
    await eventually(lambda: not bench.shells["a1"]._sandboxes)
    await bench.output(SERVER)
    assert (await bench.output(f"cat {files}", network=True)).split() == ["x"] * 5
    await bench.output(ALIVE)
    assert (await bench.run("cat ~/a", agent="a2")).is_error
    assert os.listdir(bench.home) == []


@pytest.mark.parametrize("grant", [{"network": True}, {"sandboxed": False}], ids=str)
async def test_what_an_approved_command_leaves_ends_with_it(bench, grant):
    finished = await bench.run(SERVER.replace("/tmp/", ""), **grant)
    assert ("run_in_background" in finished.text, is_locked(bench.work / "lock")) == (True, False)


async def test_a_timeout_stops_that_commands_processes_and_no_others(bench):
    await bench.output(SERVER)
    text = "(setsid flock mine bash -c \"trap '' TERM; touch held; sleep 100\" &); sleep 100"
    clock = asyncio.get_running_loop().time
    started, held = clock(), (bench.work / "held").exists
    finished = await bench.shells["a1"].run(
        bench.command(text, timeout=0.01), lambda: 0 if held() else clock() - started
    )
    assert ("timed out" in finished.text, is_locked(bench.work / "mine"), is_locked(lock(bench))) == (True, False, True)


async def test_a_process_that_holds_the_output_can_go_on_writing_into_a_bounded_file(bench, monkeypatch):
    monkeypatch.setattr(output_log, "LOG_BYTES", 200_000)
    started = await bench.run("(until [ -e go ]; do sleep 0.01; done; seq 200000 && touch done) &")
    log = re.search(r"goes to (\S+)]", started.text)[1]
    await bench.output(f"touch go; until [ -e done ] && grep -q 200000 {log}; do sleep 0.01; done")
    assert int(await bench.output(f"wc -c < {log}")) < 300_000


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("kill -9 -1; sleep 100", "kill -9 -1"),
        ("kill -9 $PPID; sleep 100", "killed"),
        ("kill -9 1; kill -STOP 1; kill -TERM -1; kill -INT 1; echo on", "on"),
        ("cat /proc/1/comm /proc/$PPID/comm; tr '\\0' ' ' < /proc/1/cmdline | grep -c python", "init\n0"),
        ("echo x > /proc/$PPID/fd/3 || echo x > /proc/1/fd/0 || echo barred", "barred"),
    ],
)
async def test_a_command_that_signals_everything_gets_a_clear_result_and_the_next_one_works(bench, text, said):
    await bench.output(SERVER)
    assert said in (await bench.run(text)).text
    assert (await bench.output("echo fine")).startswith("fine")


async def test_a_command_that_stops_its_supervisor_still_times_out(bench):
    assert "timed out" in (await bench.run("kill -STOP -1; sleep 100", timeout=0.2)).text
    assert await bench.output("echo fine") == "fine"


@pytest.mark.parametrize("server", ["true", SERVER], ids=["idle", "beside a server"])
async def test_what_appears_between_commands_is_protected_or_hidden(bench, server):
    bench.hidden.append(str(bench.work / "kept"))
    await bench.output(server)
    bench.git("init", "new")
    bench.write("work/kept/journal", "hush")
    with listening(bench.work / "dev.sock"):
        await bench.output("! git -C new config a.b c && ! mv new old && ! cat kept/journal && ! test -S dev.sock")
    bench.git("-C", "new", "config", "a.b", "mine")
    assert await bench.output("! test -w new/.git/config && git -C new config a.b") == "mine"
    assert is_locked(lock(bench)) == (server == SERVER)


async def test_a_process_that_already_works_in_a_new_repositorys_folder_cannot_change_its_config(bench):
    await bench.output("mkdir new; cd new; (until [ -e go ]; do sleep 0.01; done; git config a.b c; touch end) &")
    bench.git("init", "new")
    await bench.output("touch new/go; until [ -e new/end ]; do sleep 0.01; done")
    assert "[a]" not in (bench.work / "new/.git/config").read_text()


async def test_what_a_leftover_process_puts_at_a_protected_path_is_set_aside(bench):
    bench.git("init")
    await bench.output("(until [ -e go ]; do sleep 0.01; done; echo x > .git/commondir; sleep 100) &")
    (bench.work / "go").touch()
    await eventually(lambda: list(bench.work.glob(".git/commondir.refused-*")))
    assert "set aside" in (await bench.run("true")).text


async def test_the_persons_own_change_is_left_alone_while_no_process_lives(bench):
    bench.git("init")
    await bench.output("true")
    mine = bench.write("work/.git/config.worktree", "")
    assert (await bench.output("true"), mine.exists()) == ("", True)


async def test_a_toolchain_that_appears_is_shown_beside_a_server(bench):
    await bench.output(SERVER)
    tool = bench.write("home/.local/bin/tool", "#!/bin/sh\necho ran", 0o755)
    env = {"PATH": f"{tool.parent}:{os.defpath}"}
    assert await bench.output(f"{ALIVE} && ! test -w ~/.local/bin/tool && tool", env=env) == "ran"


async def test_a_workspace_that_is_replaced_ends_the_processes_and_says_so(bench):
    await bench.output(SERVER)
    shutil.rmtree(bench.work)
    bench.write("work/new", "")
    said = await bench.output("ls") + await bench.output("true")
    assert (said[:3], "was replaced" in said, is_locked(lock(bench))) == ("new", True, False)


async def test_a_server_that_no_longer_works_does_not_hold_up_a_timeout(bench, monkeypatch):
    monkeypatch.setattr(server_client, "_GONE_SECONDS", 0.05)
    await bench.output(SERVER)
    os.kill(bench.shells["a1"].server.pid, signal.SIGSTOP)
    assert "timed out" in (await bench.run("true", timeout=0.05)).text
    assert (await bench.output("echo fine")).startswith("fine")


async def test_what_a_second_sandbox_adds_to_a_cache_takes_no_memory_and_goes_with_it(bench):
    bench.write("home/.cache/uv/old", "")
    await bench.output(SERVER)
    assert "tmp-overlay" not in await bench.output("touch ~/.cache/uv/new; cat /proc/mounts", network=True)
    assert list((bench.state / "scratch/a1/layers").rglob("new")) == []


@pytest.mark.parametrize("name", ["KILL", "STOP"])
async def test_a_supervisor_takes_the_next_command_unless_it_was_signalled_meanwhile(bench, name):
    await bench.output("mkfifo /tmp/whom")
    await bench.run(f"(kill -{name} $(cat /tmp/whom)) &")
    first = await bench.output("echo $PPID; ls /proc/self/fd")
    assert await bench.output("echo $PPID; ls /proc/self/fd") == first
    assert first.split()[1:] == ["0", "1", "2", "3"]
    await asyncio.to_thread((bench.state / "scratch/a1/tmp/whom").write_text, first.split()[0])
    supervisor = bench.shells["a1"]._shared.server._spare[1]
    await eventually(lambda: server_client.process_status(supervisor)[0] in b"TZ")
    assert await bench.output("echo $PPID") != first.split()[0]


async def test_a_command_that_obeys_sigterm_is_not_waited_for_until_it_is_killed(bench, monkeypatch):
    monkeypatch.setattr(server_client, "GRACE", 20)
    execution = await bench.shells["a1"].start(bench.command("touch began; exec sleep 100"))
    await eventually(lambda: execution.processes.supervisor and (bench.work / "began").exists())
    await execution.processes.stop("stopped")
    assert "stopped" in (await bench.shells["a1"].finish(execution)).text
    assert not execution.processes.is_killed
    assert await bench.output("echo next") == "next"
