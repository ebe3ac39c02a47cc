import asyncio
import math
import sqlite3
from contextlib import closing

from fleetd.runtime import storage
from fleetd_scripted import calls, says
from tests.support.daemon import eventually

DAY = 86_400


async def names(fleet):
    return [agent["name"] for agent in await fleet.tree(None)]


def journal_bytes(fleet):
    return sum(file.stat().st_size for file in fleet.state.glob("journal.db*"))


async def test_pruning_shrinks_the_file_and_keeps_the_bill(fleet, model):
    model.script = lambda r: calls("amnemon", prompt="x") if r.name == "trunk" and not r.step else says("ok")
    for number in range(10):
        await fleet.run("a long task " * 20_000, key=str(number))
    await fleet.restart()
    size, bill = journal_bytes(fleet), await fleet.call("usage", by="tree")
    pruned = await fleet.call("prune", older_than=0)
    assert (pruned["trees"], pruned["agents"], await names(fleet)) == (10, 20, [])
    assert journal_bytes(fleet) < 300_000 < 2_000_000 < pruned["bytes_freed"] < size
    assert await fleet.call("usage", by="tree") == bill
    with closing(sqlite3.connect(fleet.state / "journal.db")) as db:
        tables = [name for (name,) in db.execute("SELECT name FROM sqlite_schema WHERE type = 'table'")]
        used = {table for table in tables if db.execute(f"SELECT 1 FROM {table}").fetchall()}
    assert used == {"meta", "preambles", "usage"}


async def test_a_tree_stays_while_any_of_it_is_live_or_recent(fleet, model, clock):
    await fleet.run(name="old")
    await fleet.run(name="idle", kind="chat")
    await fleet.run(name="branched")
    await fleet.call("branch", id="branched", name="branch")
    clock.advance(29 * DAY)
    await fleet.run(name="recent")
    clock.advance(2 * DAY)
    model.script = lambda request: says("ok", until=asyncio.Event())
    await fleet.spawn(name="working")
    assert (await fleet.call("prune"))["trees"] == 1
    assert await names(fleet) == ["idle", "branched", "branch", "recent", "working"]


async def test_nothing_is_forgotten_unless_retention_is_set(fleet, clock):
    await fleet.run(name="old")
    clock.advance(400 * DAY)
    await fleet.run(name="new")
    await fleet.restart()
    assert await names(fleet) == ["old", "new"]


async def test_retention_is_applied_as_the_days_pass_and_at_start_up(fleet, clock):
    async def only(*wanted):
        return await names(fleet) == list(wanted)

    fleet.config.write_text('retention = "7d"')
    await fleet.run(name="old")
    clock.advance(8 * DAY)
    await fleet.run(name="new")
    await eventually(lambda: only("new"))
    clock.advance(8 * DAY)
    await fleet.restart()
    await eventually(only)


async def test_the_snapshots_of_a_pruned_tree_go_with_it(fleet, model):
    def stored():
        return sum(file.stat().st_size for file in (fleet.state / "snapshots").rglob("*") if file.is_file())

    (fleet.work / "data").write_text(" ".join(str(number**3) for number in range(50_000)))
    model.script = lambda request: says("ok") if request.step else calls("write", file_path="new", content="x")
    await fleet.run()
    before = stored()
    await fleet.call("prune", older_than=0)
    assert stored() < before / 4
    assert (fleet.work / "new").read_text() == "x"


async def test_idle_chats_go_only_on_request_and_the_space_comes_back(fleet, model, clock, monkeypatch):
    monkeypatch.setattr(storage, "SECONDS", math.inf)
    model.script = lambda request: says("ok")
    for name in ("old", "used", "branched"):
        await fleet.run("a long task " * 40_000 * (name == "old") + name, name=name, kind="chat")
    await fleet.call("agents", search="task")
    clock.advance(8 * DAY)
    await fleet.call("message", id="used", text="again")
    await fleet.wait("used")
    await fleet.call("agent_cancel", id=(await fleet.call("branch", id="branched", name="branch"))["id"])
    assert (await fleet.call("prune", older_than=7 * DAY))["trees"] == 0
    before = await fleet.call("storage")
    assert (await fleet.call("prune", older_than=7 * DAY, idle=True))["trees"] == 1
    after = await fleet.call("storage")
    assert await names(fleet) == ["used", "branched", "branch"]
    assert (before["idle_chats"], after["idle_chats"]) == (3, 2)
    assert after["parts"]["journal"] < before["parts"]["journal"] - 900_000
