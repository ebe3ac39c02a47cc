"""What a tree's commands may take of the machine. The amounts are small, so that a failure harms nothing."""

import os
import sys

import pytest

from fleetd.protocol.agents import Limits
from fleetd.workspace.process.cgroups import Cgroup
from fleetd.workspace.sandbox import machine_limits, scratch_space
from fleetd.workspace.sandbox.machine_limits import MachineLimits
from tests.support.commands import is_locked, need_sandbox, open_bench

PYTHON = f"{os.path.realpath(sys.executable)} -I -S"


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


async def test_a_leftover_that_is_killed_is_named_in_a_later_result(bench):
    tree = limits(max_memory=40 << 20)
    first = await bench.run(f"{hold(60)} & echo $! > pid", limits=tree)
    second = await bench.run("while [ -e /proc/$(cat pid) ]; do sleep 0.05; done", limits=tree)
    assert "had left running was killed" in first.text + second.text + (await bench.run("true", limits=tree)).text


async def test_files_in_memory_are_bounded_and_counted(bench):
    tree = limits(max_memory=60 << 20)
    for place in ("/dev/shm", "/run", "/dev"):
        assert (await bench.run(f"head -c 40M /dev/zero > {place}/big", limits=tree)).is_error
    assert "of memory" in (await bench.run(hold(35), limits=tree)).text
    await bench.output(f"rm /dev/shm/big; {hold(35, 'time.sleep(0.3)')}", limits=tree)


async def test_the_command_with_the_most_processes_is_killed_and_told_why(bench):
    tree = limits(max_processes=30)
    await bench.output("flock lock sleep 100 &", limits=tree)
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
    await bench.output("flock lock sleep 100 &", limits=(tree := limits()))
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
