import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from fleetd.store import schema
from fleetd.store.journal import Journal, JournalError
from fleetd_scripted import says
from tests.support.folders import lay_out, picture
from tests.support.wire import connect

PRESENT = len(schema.MIGRATIONS)
DUMPS = [Path(__file__).with_name(f"format-{number}.sql") for number in range(1, PRESENT + 1)]


def restore(dump, path, work="/WORK"):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(dump.read_text(encoding="utf-8").replace("/WORK", str(work)))


def contents(path):
    with closing(sqlite3.connect(path)) as db:
        return db.execute("PRAGMA user_version").fetchone()[0], list(db.iterdump())


@pytest.mark.parametrize("dump", DUMPS, ids=lambda dump: dump.stem)
def test_an_old_journal_ends_up_with_the_tables_of_a_new_one(tmp_path, dump):
    """This fails if a released migration is edited."""
    restore(dump, tmp_path / "old")
    tables = "SELECT name, sql FROM sqlite_schema ORDER BY name"
    with closing(Journal(str(tmp_path / "old"))) as old, closing(Journal(str(tmp_path / "new"))) as new:
        assert old.read(tables) == new.read(tables)


async def test_a_journal_of_format_1_opens_whole_and_its_agents_go_on(fleet, model, clock):
    await fleet.stop()
    (fleet.state / "journal.db").unlink()
    restore(DUMPS[0], fleet.state / "journal.db", fleet.work)
    model.script = lambda request: says(f"answer of {request.name}")
    await fleet.start()

    assert (await fleet.wait("flying"))["spent"]["assumed"] > 16_000
    assert {agent["name"]: agent["state"] for agent in await fleet.tree(None)} == {
        **dict.fromkeys(["writer", "flying", "quick"], "ended"),
        **dict.fromkeys(["sleeper", "boss", "asker"], "waiting"),
        "chat": "idle",
        "paused": "paused",
        "guest": "running",
    }
    assert await fleet.spawn(key="first") == (await fleet.agent("writer"))["id"]
    assert "write" in [line.get("name") for line in (await fleet.call("log", id="writer"))["lines"]]
    assert (await fleet.call("usage"))["total"]["requests"] == 13
    inbox = await fleet.call("inbox", socket=(await fleet.agent("guest"))["socket"])
    assert [mail["text"] for mail in inbox["mail"]] == ["unread"]
    async with fleet.watching(id="chat", after=0) as replay:
        await replay.event(type="compacted")
    async with connect(fleet.socket) as wire:
        await wire.call("stream", id="chat", conversation="chat")
        await wire.event(type="caught_up")
    kinds = [item["type"] for item in wire.events]
    assert (kinds.count("mail"), kinds.count("compacted"), kinds.count("turn_ended")) == (2, 1, 2)

    await fleet.call("message", id="chat", text="third turn")
    await fleet.call("resume", id="paused", add_tokens=100_000)
    await fleet.call("approve", id="asker", allow=False)
    clock.advance(101)
    for name in ("chat", "paused", "boss", "sleeper"):
        assert (await fleet.wait(name))["result"] == f"answer of {name}"
    remembered = {"chat": ["quince", "a summary", "second turn"], "boss": ["answer of quick"], "sleeper": ["wake up"]}
    for name, texts in remembered.items():
        assert [model.of(name)[-1].heard.count(text) for text in texts] == [1] * len(texts)


async def test_the_snapshots_of_format_1_are_undone_and_redone_also_for_a_turn_that_the_upgrade_cut(fleet, model):
    def files():
        return {path: data for path, (_, data) in picture(fleet.work).items() if data is not None}

    await fleet.stop()
    (fleet.state / "journal.db").unlink()
    (fleet.state / "snapshots").mkdir()
    restore(Path(__file__).with_name("format-1-checkpoints.sql"), fleet.state / "journal.db", fleet.work)
    restore(Path(__file__).with_name("format-1-snapshots.sql"), fleet.state / "snapshots" / "snapshots.db")
    ignoring = {".gitignore": b"build/\n.env\n"}
    lay_out(fleet.work, ignoring | {".env": "A=2\n", "build/out": "2\n", "a": "2\n", "b": "1\n", "d": "2\n"})
    (fleet.work / "new").mkdir()
    (fleet.work / "new/link").symlink_to("../a")
    for path in (fleet.work, *fleet.work.rglob("[!l]*")):
        path.chmod(0o755 if path.is_dir() else 0o644)
    at_upgrade, model.script = files(), lambda _: says("ok")
    await fleet.start()

    await fleet.call("prune", older_than=10**9)
    await fleet.call("approve", id="midway", allow=False)
    await fleet.wait("midway")
    assert "-1\n+2\n" in (await fleet.call("diff", id="finished"))["patch"]
    assert (await fleet.call("diff", id="undone"))["undone"]
    names = ("midway", "undone", "finished")
    assert [(await fleet.call("undo", id=name))["undone"] for name in names] == [True, False, True]
    ones = dict.fromkeys(("a", "c", "build/out", "old/gone"), b"1\n")
    assert files() == ignoring | ones | {".env": b"A=1\n", "b": b"2\n"}
    await fleet.call("prune", older_than=10**9)
    for name in names:
        await fleet.call("undo", id=name)
    assert files() == at_upgrade


async def start_from(fleet, format):
    """Its live agents are left where they are, and make no request."""
    await fleet.stop()
    (fleet.state / "journal.db").unlink()
    restore(DUMPS[format - 1], fleet.state / "journal.db", fleet.work)
    with closing(sqlite3.connect(fleet.state / "journal.db")) as db:
        db.executescript("DELETE FROM open_agents; UPDATE trees SET unfinished = 0")
    await fleet.start()


@pytest.mark.parametrize(("format", "name", "task"), [(1, "chat", "remember the word quince"), (3, "finished", "go")])
async def test_the_runs_of_an_old_journal_are_listed_searched_and_branched(fleet, format, name, task):
    await start_from(fleet, format)
    page = await fleet.call("agents", ended=True, trunks=True, folder=str(fleet.work), search=task.upper())
    [run] = [agent for agent in page["agents"] if agent["name"] == name]
    assert (run["task"], run["match"]["text"], run["folder"]) == (task, task, str(fleet.work))
    await fleet.call("branch", id=name, turn=1, name="new")
    assert task in [line.get("text") for line in (await fleet.call("log", id="new"))["lines"]]


async def test_a_later_message_does_not_become_the_task_of_an_old_run(fleet):
    async def task():
        page = await fleet.call("agents", ended=True, trunks=True)
        return next(agent["task"] for agent in page["agents"] if agent["name"] == "finished")

    await start_from(fleet, 3)
    before = await task()
    await fleet.call("message", id="finished", text="one more thing")
    assert await task() == before


async def test_the_files_of_a_turn_of_an_old_journal_are_not_guessed(fleet):
    await start_from(fleet, 3)
    assert "run by an older fleetd" in (await fleet.refusal("branch", id="finished", turn=1, files=True)).message


async def test_a_fork_of_format_4_still_inherits_the_same_blocks(fleet):
    """This fails if a change to `model/inheritance.py` would change the conversations that people have stored."""
    await start_from(fleet, 4)
    branch = fleet.committer.loader.get((await fleet.agent("branch"))["id"])[1]
    blocks = [block for entry in fleet.runtime.history.entries(branch) for block in entry.decoded()]
    assert {block["type"] for block in blocks} == {"text"}
    assert [block["text"] for block in blocks[1:5]] == [
        '<mail from="owner">\nremember the quince\n</mail>',
        "I will note it.",
        '[Called write with {"file_path":"a","content":"quince\\n"}]',
        "[The result of write]\nCreated a (1 line).",
    ]
    assert blocks[-1]["text"] == "kid is done"


def test_each_later_step_is_applied_once(tmp_path, monkeypatch):
    restore(DUMPS[0], path := tmp_path / "journal.db")
    later = ["ALTER TABLE meta ADD COLUMN applied DEFAULT 0", "UPDATE meta SET applied = applied + 1"]
    monkeypatch.setattr(schema, "MIGRATIONS", schema.MIGRATIONS + later)
    for _ in range(2):
        with closing(Journal(str(path))) as journal:
            assert journal.read("SELECT DISTINCT applied FROM meta") == [(1,)]
    assert contents(path)[0] == PRESENT + 2


def test_a_step_that_fails_changes_nothing(tmp_path, monkeypatch):
    restore(DUMPS[-1], path := tmp_path / "journal.db")
    before = contents(path)
    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, "DELETE FROM agents; SELECT * FROM nowhere"])
    with pytest.raises(JournalError, match="nowhere"):
        Journal(str(path))
    assert contents(path) == before
