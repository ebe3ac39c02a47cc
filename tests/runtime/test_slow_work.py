"""One tree's slow work never holds up another's."""

import asyncio
import threading

from fleetd.workspace.snapshots import cleanup, recording
from fleetd_scripted import calls
from tests.support.daemon import eventually
from tests.support.playing import cast
from tests.support.pool_jobs import block


def small_run(model):
    cast(model, trunk=[calls("write", file_path="new", content="text"), calls("grep", pattern="text")])


async def test_a_run_ends_while_other_trees_snapshots_and_threads_are_blocked(fleet, model, monkeypatch, tmp_path):
    call, blocked, release = fleet.runtime.pool.call, tmp_path / "blocked", threading.Event()
    blocked.mkdir()

    async def slow_elsewhere(function, *args, **options):
        if function is recording.observe and args[1].root != str(fleet.work) and not release.is_set():
            return await call(block, blocked, **options)
        return await call(function, *args, **options)

    monkeypatch.setattr(fleet.runtime.pool, "call", slow_elsewhere)
    small_run(model)
    threads, others = [asyncio.create_task(asyncio.to_thread(release.wait)) for _ in range(40)], []
    try:
        for n in range(6):
            (folder := tmp_path / f"large{n}").mkdir()
            others.append(await fleet.spawn(cwd=str(folder)))
        await eventually(lambda: len(list(blocked.iterdir())) == len(others))
        id = (await fleet.run())["id"]
        assert [file["path"] for file in (await fleet.call("undo", id=id))["files"]] == ["new"]
    finally:
        release.set()
        await asyncio.gather(*threads)
        for other in others:
            await fleet.call("agent_cancel", id=other)


async def test_a_collection_that_takes_long_gives_way_and_is_tried_again(fleet, model, monkeypatch):
    call, tries = fleet.runtime.pool.call, []

    async def endless_at_first(function, *args, **options):
        if function is cleanup.tidy:
            tries.append(function)
            if len(tries) == 1:
                await asyncio.Event().wait()
        return await call(function, *args, **options)

    monkeypatch.setattr(fleet.runtime.pool, "call", endless_at_first)
    small_run(model)
    await fleet.run()
    await eventually(lambda: tries)
    (fleet.work / "new").unlink()
    await fleet.run()
    await eventually(lambda: len(tries) > 1)
    assert (fleet.work / "new").exists()
