"""Searching what was said, and keeping secrets out of the list of runs."""

import json

import pytest

from fleetd.protocol.errors import Code
from fleetd.runtime.search import find
from fleetd.store import said_rows
from fleetd_scripted import calls, says
from tests.support.folders import lay_out
from tests.support.scripts import by_name, spawns

SECRET = "zq81secretvalue77kx"


async def found(fleet, text, **params):
    page = await fleet.call("agents", **{"ended": True, "trunks": True, "search": text, **params})
    return {agent["name"]: agent["match"] for agent in page["agents"]}


async def test_prompts_messages_and_answers_are_found_and_nothing_else(fleet, model, monkeypatch):
    monkeypatch.setattr(said_rows, "_BATCH", 2)
    lay_out(fleet.work, {"notes": "a walnut"})
    model.script = by_name(
        boss=[calls("read", file_path="notes") + spawns("kid", tool="mnemon"), says("The QUINCE\nis ripe")],
        kid=[calls("reply", result="one medlar")],
    )
    await fleet.run("pick a plum", name="boss")
    await fleet.run("hello", name="chat", kind="chat")
    assert await found(fleet, "damson") == {}
    await fleet.call("message", id="chat", text="and a damson, or a plum")
    await fleet.wait("chat")
    boss, kid = [(await fleet.agent(name))["id"] for name in ("boss", "kid")]
    ripe = {"agent": boss, "before": "The ", "text": "QUINCE is", "after": " ripe"}
    assert await found(fleet, "quince  IS") == {"boss": ripe}
    assert (await found(fleet, "medlar"))["boss"]["agent"] == kid
    assert list(await found(fleet, "damson")) == ["chat"]
    assert list(await found(fleet, "plum")) == ["chat", "boss"]
    assert list(await found(fleet, "plum", kind="worker", trunks=False)) == ["boss"]
    assert list(await found(fleet, "plum", page_size=1)) == ["chat"]
    for unsaid in ("walnut", "notes", "<mail", "You are worker"):
        assert await found(fleet, unsaid) == {}


async def test_no_character_of_a_query_has_a_meaning(fleet):
    await fleet.run("""it's 100% "a_b" \\d* OR NOT (x)""", name="odd")
    await fleet.run("plain words", name="plain")
    for text in ("%", "_", '"', "'", "\\d*", "OR NOT (", "*"):
        assert list(await found(fleet, text)) == ["odd"]
    for text in ("p%s", "pl_in", "'; DROP TABLE said; --", "\0"):
        assert await found(fleet, text) == {}
    for text in ("", " \n", "x" * 1_001):
        assert (await fleet.refusal("agents", search=text)).code == Code.INVALID_PARAMS


@pytest.mark.parametrize(
    ("written", "query"),
    [
        ("Straße", "STRASSE"),
        ("ОШИБКА", "ошибка"),
        ("数据", "数据"),
        ("ΟΔΟΣ", "οδος"),
        ("cafe\N{COMBINING ACUTE ACCENT}", "CAFÉ"),
        ("İzmir", "izmir"),
        ("\N{LATIN SMALL LIGATURE FI}le", "FILE"),
    ],
)
async def test_any_script_is_found_in_any_case_and_shown_as_it_was_written(fleet, written, query):
    await fleet.run(f"ßßß İİ {written} ß")
    match = (await found(fleet, query))["trunk"]
    assert (match["before"], match["text"], match["after"]) == ("ßßß İİ ", written, " ß")


def test_a_match_in_a_long_text_has_only_its_surroundings():
    match = find("é" * 100_000 + " needle " + "z" * 500, "NEEDLE", "id")
    assert (match.before, match.text, match.after) == ("…" + "é" * 119 + " ", "needle", " " + "z" * 119 + "…")


async def test_a_pruned_run_is_forgotten_and_the_runs_after_it_are_found(fleet):
    await fleet.run("a quince", name="old")
    assert list(await found(fleet, "quince")) == ["old"]
    await fleet.call("prune", older_than=0)
    await fleet.run("a medlar", name="new")
    assert (await found(fleet, "quince"), list(await found(fleet, "medlar"))) == ({}, ["new"])


async def test_an_agent_searches_only_its_own_tree(fleet):
    await fleet.run("a quince")
    guest = await fleet.call("guest", cwd=str(fleet.work))
    assert await found(fleet, "quince", socket=guest["socket"]) == {}


async def test_a_default_name_holds_no_piece_of_a_secret(fleet, model):
    lay_out(fleet.work, {".env": f"API_TOKEN={SECRET}\nDB_PASSWORD=hunter2\n"})
    trunk = await fleet.run(f"Rotate {SECRET} right now", name=None)
    branch = await fleet.call("branch", id=trunk["id"], prompt="DB_PASSWORD=hunter2 fails")
    guest = await fleet.call("guest", cwd=str(fleet.work))
    child = await fleet.call("spawn", socket=guest["socket"], prompt=f"{SECRET} leaked")
    assert [each["name"] for each in (trunk, branch, child)] == ["rotate-right-now", "db-password-fails", "leaked"]
    assert SECRET[:8] not in json.dumps(model.of(trunk["id"])[0].body)


@pytest.mark.parametrize("start", ["Store", "word " * 38])
async def test_a_secret_that_became_known_later_is_neither_listed_nor_found(fleet, start):
    await fleet.run(f"{start} {SECRET} in .env, for redis://me:opensesame@db", name=None)
    lay_out(fleet.work, {".env": f"API_TOKEN={SECRET}\n"})
    listed = json.dumps([await fleet.call("agents", ended=True, **more) for more in ({}, {"search": "in .env"})])
    assert "[secret:API_TOKEN:" in listed
    assert SECRET[:4] not in listed
    assert "opensesame" not in listed
    assert await found(fleet, SECRET[:9]) == {}
