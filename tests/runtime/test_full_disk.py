"""A limit on the size of a process's files fails its writes as a full disk does, and needs no root."""

import asyncio
import resource
import sqlite3
from contextlib import closing, suppress

from fleetd.protocol.errors import Code
from fleetd.store.journal import Journal
from fleetd_scripted import Reply, says
from tests.support.daemon import eventually
from tests.support.wire import RpcError


def limit_files(daemon, size):
    hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (hard if size is None else size, hard))


async def stalled_after_one_response(daemon, model):
    release = asyncio.Event()
    model.script = lambda request: says("ok") if request.step else Reply(calls=[("agents", {})], until=release)
    id = await daemon.spawn()
    await model.until(lambda: model.in_flight)
    limit_files(daemon, 4096)
    release.set()
    refusal = await daemon.refusal("wait", id=id)
    assert (refusal.code, "free some space" in refusal.message) == (Code.JOURNAL, True)
    return id


async def test_a_full_disk_stops_work_until_there_is_space_again(daemon, model):
    id = await stalled_after_one_response(daemon, model)
    assert (await daemon.refusal("spawn", prompt="more", cwd=str(daemon.work))).code == Code.JOURNAL
    assert (await daemon.call("status"))["live_agents"] == len(model.requests) == 1
    limit_files(daemon, None)

    async def ended():
        with suppress(RpcError):
            return await daemon.wait(id)

    trunk = await eventually(ended)
    assert (trunk["result"], trunk["spent"]["tokens"], len(model.requests)) == ("ok", model.tokens, 2)
    assert (daemon.log.count("work has stopped"), daemon.log.count("work goes on")) == (1, 1)


async def test_cancel_closes_a_request_even_on_a_full_disk(daemon, model):
    model.script = lambda request: says("slow", until=asyncio.Event())
    id = await daemon.spawn()
    await model.until(lambda: model.in_flight)
    limit_files(daemon, 4096)
    assert (await daemon.refusal("message", id=id, text="the first to meet it")).code == Code.JOURNAL
    assert (await daemon.refusal("agent_cancel", id=id)).code == Code.JOURNAL
    await model.until(lambda: not model.in_flight)
    assert (await daemon.call("status"))["live_agents"] == 0


async def test_a_daemon_that_is_stopped_on_a_full_disk_has_sent_nothing_unrecorded(daemon, model):
    id = await stalled_after_one_response(daemon, model)
    assert (await daemon.fleetctl("stop"))[0] == await daemon.process.wait() == 0
    assert "Traceback" not in daemon.log
    await daemon.start()
    trunk = await daemon.wait(id)
    assert (trunk["result"], trunk["steps"]) == ("ok", len(model.requests))
    assert trunk["spent"]["tokens"] >= model.tokens


async def test_a_daemon_that_starts_on_a_full_disk_says_so_and_waits(fleet, model, clock, monkeypatch):
    def no_room(journal):
        raise journal.explain(full)

    full = sqlite3.OperationalError("database or disk is full")
    full.sqlite_errorcode = sqlite3.SQLITE_FULL
    model.script = lambda request: says("ok", until=None if request.attempt else asyncio.Event())
    id = await fleet.spawn()
    await model.until(lambda: model.in_flight)
    await fleet.stop()
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "commit", no_room)
        await fleet.start()
        assert "free some space" in (await fleet.refusal("agents")).message
        assert len(model.requests) == 1
    clock.advance(2)
    assert (await fleet.wait(id))["outcome"] == "done"


async def test_a_conversation_that_is_damaged_stops_work_and_sends_nothing(fleet, model):
    await fleet.run(kind="chat")
    await fleet.stop()
    with closing(sqlite3.connect(fleet.state / "journal.db")) as db, db:
        db.execute("UPDATE entries SET body = x'00ff' WHERE NOT opens")
    await fleet.start()
    with suppress(RpcError):
        await fleet.call("message", id="trunk", text="go on")
    assert "is damaged" in (await fleet.refusal("wait", id="trunk")).message
    assert len(model.requests) == 1
