import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest
import uvloop

from fleetd.protocol.errors import Code
from fleetd.workspace.process.pool import Pool
from fleetd.workspace.process.subreaper import children
from tests.support.daemon import eventually
from tests.support.folders import refused
from tests.support.pool_jobs import block, refuse, spin, surroundings


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def with_pool(request):
    def run(scenario, **options):
        async def main():
            pool = Pool(**options)
            try:
                await scenario(pool)
            finally:
                await pool.close()

        request.param(main())

    return run


async def pid_in(file):
    await eventually(lambda: file.exists() and file.read_text())
    return int(file.read_text())


def gone(pid):
    try:
        return ") Z " in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return True


def test_a_helper_is_reused_and_has_none_of_the_daemons_secrets(with_pool, monkeypatch, tmp_path):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-made-up")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pickle.py").write_text("raise SystemExit")

    async def scenario(pool):
        first = await pool.call(os.getpid, timeout=None)
        env, cwd = await pool.call(surroundings, timeout=None)
        assert "sk-made-up" not in str(env)
        assert cwd == "/"
        assert await pool.call(bytes, b"x" * 5_000_000, timeout=None) == b"x" * 5_000_000
        assert await pool.call(os.getpid, timeout=None) == first != os.getpid()

    with_pool(scenario)


def test_failures_cross_back_and_the_pool_carries_on(with_pool):
    async def scenario(pool):
        with refused("^too much$") as refusal:
            await pool.call(refuse, timeout=None)
        assert refusal.value.code is Code.LIMIT
        with refused("memory"):
            await pool.call(bytearray, 3 << 30, timeout=None)
        with pytest.raises(RuntimeError, match="ValueError"):
            await pool.call(int, "x", timeout=None)
        with refused("was killed"):
            await pool.call(os._exit, 1, timeout=None)
        assert await pool.call(abs, -1, timeout=None) == 1

    with_pool(scenario)


def test_a_timeout_a_cancellation_and_closing_each_kill_the_helper(with_pool, tmp_path):
    async def scenario(pool):
        pid = await pool.call(os.getpid, timeout=None)
        with pytest.raises(TimeoutError):
            await pool.call(spin, tmp_path / "a", timeout=0.05)
        assert gone(pid)

        call = asyncio.create_task(pool.call(spin, tmp_path / "b", timeout=None))
        pid = await pid_in(tmp_path / "b")
        call.cancel()
        await asyncio.wait([call])
        assert gone(pid)

        call = asyncio.create_task(pool.call(spin, tmp_path / "c", timeout=None))
        pid = await pid_in(tmp_path / "c")
        await pool.close()
        assert gone(pid)
        with refused("was killed"):
            await call
        with refused("stopping"):
            await pool.call(abs, 1, timeout=None)

    with_pool(scenario)


@pytest.mark.parametrize("turns_of_the_loop", range(1, 5))
def test_a_call_that_is_cancelled_while_its_helper_starts_leaves_no_process(with_pool, turns_of_the_loop):
    async def scenario(pool):
        before = set(children(os.getpid()))
        call = asyncio.create_task(pool.call(os.getpid, timeout=None))
        for _ in range(turns_of_the_loop):
            await asyncio.sleep(0)
        while call.cancel():  # A stop of the daemon may follow the owner's cancel.
            await asyncio.sleep(0)
        await pool.close()
        assert set(children(os.getpid())) <= before

    with_pool(scenario)


def test_closing_takes_no_output_from_a_call_that_is_about_to_read_it(with_pool, tmp_path, monkeypatch):
    async def scenario(pool):
        await pool.call(os.getpid, timeout=None)
        [helper], held = pool._helpers, []
        with monkeypatch.context() as patch:
            patch.setattr(helper.stdout, "feed_data", held.append)
            call = asyncio.create_task(pool.call(block, tmp_path, timeout=None))
            await eventually(lambda: held)
        closing = asyncio.create_task(pool.close())
        await asyncio.sleep(0)
        helper.stdout.feed_data(*held)
        with refused("was killed"):
            await call
        await closing

    with_pool(scenario)


def test_an_idle_helper_leaves_and_no_call_is_lost_to_that(with_pool):
    async def scenario(pool):
        pids = [await pool.call(os.getpid, timeout=None) for _ in range(5)]
        await eventually(lambda: all(map(gone, pids)))
        assert await pool.call(os.getpid, timeout=None) not in pids

    with_pool(scenario, idle_seconds=0)


def test_endless_calls_hold_up_neither_each_other_nor_a_quick_one(with_pool, tmp_path, monkeypatch):
    monkeypatch.setattr("fleetd.workspace.process.pool.MOST_QUICK_CALLS", 1)

    async def scenario(pool):
        calls = [asyncio.create_task(pool.call(block, tmp_path, timeout=None)) for _ in range(3)]
        await eventually(lambda: len(os.listdir(tmp_path)) == len(calls))
        assert await pool.call(abs, -2, timeout=None) == 2
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)

    with_pool(scenario)


async def test_a_busy_helper_dies_with_a_daemon_that_is_killed(tmp_path):
    program = (
        "import sys, uvloop; from fleetd.workspace.process.pool import Pool; from tests.support.pool_jobs import spin;"
        "uvloop.run(Pool().call(spin, sys.argv[1], timeout=None))"
    )
    with subprocess.Popen([sys.executable, "-c", program, tmp_path / "pid"], cwd=Path(__file__).parents[2]) as daemon:
        try:
            pid = await pid_in(tmp_path / "pid")
            assert not gone(pid)
        finally:
            daemon.kill()
    await eventually(lambda: gone(pid))
