"""What a tree's commands may take of the machine. The amounts are small, so that a failure harms nothing."""

import asyncio
import os
import sys

import pytest

from fleetd.protocol.agents import Limits
from fleetd.workspace.process import usage
from fleetd.workspace.process.cgroups import Cgroup
from fleetd.workspace.sandbox import execution, machine_limits, scratch_space
from fleetd.workspace.sandbox.machine_limits import MachineLimits
from tests.support.commands import is_locked, need_sandbox, open_bench
from tests.support.waiting import eventually

PYTHON = f"{os.path.realpath(sys.executable)} -I -S"
SERVER = "exec 9> lock; flock 9; sleep 100 & until grep -qx sleep /proc/$!/comm; do sleep 0.01; done"


@pytest.fixture
async def bench(monkeypatch):
    await need_sandbox()
    with open_bench(monkeypatch) as opened:
        async with opened.keep_shells("a1", "a2"):
            yield opened


def hold(megabytes, then="time.sleep(100)"):
    return f"{PYTHON} -c 'import os, time; x = b\"x\" * ({megabytes} << 20); {then}'"


def limits(**chosen):
    return MachineLimits(Limits(**chosen))


@pytest.mark.parametrize("sandboxed", [True, False])
async def test_the_command_that_takes_the_most_memory_is_killed_and_told_why(bench, sandboxed):
    tree = limits(max_memory=100 << 20)
    small = hold(30, 'open("held", "w"); time.sleep(100)')
    await bench.output(f"flock lock {small} & until [ -e held ]; do sleep 0.01; done", limits=tree, agent="a2")
    finished = await bench.run(f"echo early; {hold(80)}", limits=tree, sandboxed=sandboxed)
    assert (finished.is_error, finished.text[:5], is_locked(bench.work / "lock")) == (True, "early", True)
    assert "more than 100 MiB of memory" in finished.text


async def test_memory_that_forked_processes_share_counts_once(bench):
    await bench.output(
        hold(50, "os.fork(); os.fork(); time.sleep(0.6)") + "; sleep 0.1", limits=limits(max_memory=100 << 20)
    )


async def test_pages_that_count_twice_as_forked_processes_exit_kill_nothing(bench, monkeypatch):
    counts = []

    def too_much_at_first(pids):
        counts.append(pids)
        if len(counts) == 3:
            (bench.work / "go").touch()
        return usage.Memory(200 << 20 if len(counts) == 1 else 0)

    monkeypatch.setattr(usage, "resident_memory", lambda _: usage.Memory(200 << 20))
    monkeypatch.setattr(usage, "exact_memory", too_much_at_first)
    await bench.output("until [ -e go ]; do sleep 0.01; done", limits=limits(max_memory=100 << 20))


async def test_a_leftover_that_is_killed_is_named_in_a_later_result(bench):
    tree = limits(max_memory=40 << 20)
    await bench.output(f"(until [ -e go ]; do sleep 0.01; done; {hold(60)}) &", limits=tree)
    (bench.work / "go").touch()
    await eventually(lambda: not bench.shells["a1"].has_leftovers)
    assert "had left running was killed" in (await bench.run("true", limits=tree)).text


async def test_a_leftover_that_is_killed_just_after_its_shell_has_exited_is_named_in_that_result(bench, monkeypatch):
    monkeypatch.setattr(execution, "_SHORTEST_WAIT", 60)
    text = f"exec > /dev/null 2>&1; (until [ -e go ]; do sleep 0.01; done; {hold(60)}) &"
    started = await bench.shells["a1"].start(bench.command(text, limits=limits(max_memory=40 << 20)))
    started.processes.exited.add_done_callback(lambda _: (bench.work / "go").touch())
    assert "more than 40 MiB of memory" in (await bench.shells["a1"].finish(started)).text


async def test_files_in_memory_are_bounded_and_counted(bench):
    tree = limits(max_memory=60 << 20)
    for place in ("/dev/shm", "/run", "/dev"):
        assert (await bench.run(f"head -c 40M /dev/zero > {place}/big", limits=tree)).is_error
    assert "of memory" in (await bench.run(hold(35), limits=tree)).text
    await bench.output(f"rm /dev/shm/big; {hold(35, 'time.sleep(0.3)')}", limits=tree)


async def test_the_command_with_the_most_processes_is_killed_and_told_why(bench):
    tree = limits(max_processes=30)
    await bench.output(SERVER, limits=tree)
    finished = await bench.run("for i in $(seq 50); do (setsid sleep 100 &); done; sleep 100", limits=tree)
    assert ("more than 30 processes" in finished.text, is_locked(bench.work / "lock")) == (True, True)
    assert await bench.output("cat /proc/[0-9]*/comm | grep -c sleep", limits=tree) == "1"


@pytest.mark.parametrize("sandboxed", [True, False])
async def test_commands_yield_to_the_persons_programs(bench, sandboxed):
    said = await bench.output("nice; cat /proc/self/oom_score_adj", sandboxed=sandboxed)
    assert said.split() == [str(min(os.nice(0) + 5, 19)), "800"]


@pytest.fixture
def small_scratch(monkeypatch):
    monkeypatch.setattr(scratch_space, "SCRATCH_BYTES", 10 << 20)
    monkeypatch.setattr(scratch_space, "ALWAYS_ALLOWED", 1 << 20)
    monkeypatch.setattr(scratch_space, "JOURNAL_BYTES", 0)
    monkeypatch.setattr(scratch_space, "_MEASURE_SECONDS", 0)


@pytest.mark.usefixtures("small_scratch")
@pytest.mark.parametrize("place", ["/tmp", "~", "/var/tmp"])
async def test_a_command_that_fills_its_scratch_space_is_killed_and_its_largest_files_go(bench, place):
    finished = await bench.run(f"echo kept > /tmp/small; head -c 20M /dev/zero > {place}/big; sleep 100")
    assert ("filled your /tmp and home" in finished.text, "may hold 10 MiB" in finished.text) == (True, True)
    assert await bench.output(f"test ! -e {place}/big && cat /tmp/small") == "kept"


@pytest.mark.usefixtures("small_scratch")
async def test_a_command_that_ends_before_anyone_looks_does_not_escape_the_bound(bench, monkeypatch):
    monkeypatch.setattr(machine_limits, "LOOK_SECONDS", 100)
    assert "deleted the largest 1 file" in (await bench.run("head -c 20M /dev/zero > /tmp/big")).text


async def test_a_command_that_writes_to_the_journals_nearly_full_disk_is_killed(bench, monkeypatch):
    big = bench.write("work/big", "")
    monkeypatch.setattr(scratch_space, "free_bytes", lambda _: (200 << 20) - big.stat().st_size)
    await bench.output(SERVER, limits=(tree := limits()))
    script = (
        f'{PYTHON} -c \'import time\nfor _ in range(200): open("big", "ab").write(bytes(1 << 20)); time.sleep(0.02)\''
    )
    assert "filling the disk" in (await bench.run(script, limits=tree)).text
    assert is_locked(bench.work / "lock")


async def test_a_cgroup_gets_the_limits_and_a_kill_by_the_kernel_is_explained(bench):
    """Plain files stand in for the kernel's, since few test machines let a user have the memory controller."""
    files = [
        bench.write(f"work/cgroup/{name}", "") for name in ("memory.max", "pids.max", "cgroup.procs", "memory.events")
    ]
    tree = MachineLimits(Limits(max_memory=100 << 20, max_processes=100), Cgroup(files[0].parent))
    finished = await bench.run("echo oom_kill 1 > cgroup/memory.events; kill -9 $$", limits=tree)
    assert "100 MiB of memory" in finished.text
    assert [int(file.read_text()) for file in files[:2]] == [164 << 20, 1600]
    assert os.path.exists(f"/proc/{files[2].read_text()}/status")
    assert (await bench.run("exit 1", limits=tree)).text == "[exit status 1]"


async def test_a_kill_by_the_kernel_is_explained_if_the_command_ends_during_a_look(bench, monkeypatch):
    monkeypatch.setattr(machine_limits, "LOOK_SECONDS", 100)
    events = bench.write("work/cgroup/memory.events", "")
    tree = MachineLimits(Limits(max_memory=100 << 20), Cgroup(events.parent))
    command = bench.command("echo oom_kill 1 > cgroup/memory.events; kill -9 $$", limits=tree)
    started = await bench.shells["a1"].start(command)
    looked_at = list(tree._running.values())
    await asyncio.wait([started.processes.gone])
    tree._check_memory_and_processes(looked_at, 0)
    assert "100 MiB of memory" in (await bench.shells["a1"].finish(started)).text
