import asyncio
import threading

import pytest

from fleetd.runtime import threads
from tests.support.waiting import SECONDS, deadline


@pytest.fixture
async def run():
    executor = threads.Threads()
    yield lambda *call: asyncio.get_running_loop().run_in_executor(executor, *call)
    executor.shutdown()


async def test_quick_calls_share_one_thread_and_give_their_results_and_errors(run, monkeypatch):
    monkeypatch.setattr(threads, "QUICK_SECONDS", 3_600)
    release = threading.Event()
    first, dropped, failing = run(release.wait, SECONDS), run(pytest.fail, "it was cancelled"), run(int, "x")
    others = [run(threading.get_ident) for _ in range(50)]
    dropped.cancel()
    await asyncio.sleep(0)
    release.set()
    assert len(set(await asyncio.gather(*others))) == 1
    assert await first
    with pytest.raises(ValueError, match="invalid literal"):
        await failing


async def test_calls_that_block_hold_up_no_other(run):
    release = threading.Event()
    blocked = [run(release.wait, SECONDS) for _ in range(40)]
    async with deadline(lambda: "a quick call behind blocked ones"):
        assert await run(sum, [1, 2]) == 3
    assert not any(call.done() for call in blocked)
    release.set()
    assert all(await asyncio.gather(*blocked))
