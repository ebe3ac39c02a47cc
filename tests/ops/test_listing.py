"""The list of runs: its filters by folder and by kind."""

import pytest

from fleetd.protocol.errors import Code
from fleetd_scripted import says
from tests.support.folders import commit
from tests.support.scripts import by_name, spawns


async def names(fleet, **params):
    """The names on every page."""
    found, cursor = [], None
    while True:
        page = await fleet.call("agents", **{"ended": True, "trunks": True, "cursor": cursor, **params})
        found += [agent["name"] for agent in page["agents"]]
        if (cursor := page["cursor"]) is None:
            return found


@pytest.mark.parametrize("name", ["app", 'it\'s 100% "ü" \\ _*'])
async def test_a_folder_has_the_runs_in_it_and_below_it_and_not_those_of_its_neighbours(fleet, name):
    app = fleet.work / name
    places = {"top": app, "below": app / "src", "longer": fleet.work / f"{name}-2", "above": fleet.work}
    for label, place in places.items():
        place.mkdir(exist_ok=True)
        await fleet.run(name=label, cwd=str(place))
    (fleet.root / "link").symlink_to(app)
    for spelling in (app, f"{app}/", app / "src" / "..", fleet.root / "link"):
        assert await names(fleet, folder=str(spelling), page_size=1) == ["below", "top"]
    assert await names(fleet, folder=str(app), subfolders=False) == ["top"]
    assert await names(fleet, folder="/") == ["above", "longer", "below", "top"]
    (app / "src").rmdir()
    assert await names(fleet, folder=str(app / "src")) == ["below"]
    for wrong in ("app", "/a\0"):
        assert (await fleet.refusal("agents", folder=wrong)).code == Code.INVALID_PARAMS


async def test_a_run_in_a_worktree_belongs_to_the_folder_that_it_was_started_in(fleet):
    commit(fleet.work, {"pkg/a": "1\n"})
    run = await fleet.run(worktree=True, cwd=str(fleet.work / "pkg"))
    assert run["folder"] == str(fleet.work / "pkg") != run["cwd"]
    for folder in (fleet.work, fleet.work / "pkg", run["worktree"]["path"]):
        assert await names(fleet, folder=str(folder)) == ["trunk"]
    assert await names(fleet, folder=str(fleet.work / "pkg"), subfolders=False) == ["trunk"]
    assert await names(fleet, folder=str(fleet.work), subfolders=False) == []
    assert await names(fleet, folder=str(fleet.home)) == []


async def test_filters_combine_and_an_agent_is_in_the_folder_of_its_trunk(fleet, model):
    model.script = by_name(worker=[spawns("child"), says('{"kind":"chat"}')])
    await fleet.run(name="worker")
    await fleet.call("agent_cancel", id=(await fleet.run(name="old", kind="chat"))["id"])
    await fleet.run(name="new", kind="chat")
    await fleet.call("branch", id="worker", name="branch")
    here = str(fleet.work)
    assert await names(fleet, kind="chat", folder=here) == ["new", "old"]
    assert await names(fleet, kind="chat", ended=False) == ["new"]
    assert await names(fleet, kind="chat", trunks=False, folder=here, page_size=2) == ["old", "new", "branch"]
    assert await names(fleet, kind="worker", trunks=False, id="worker") == ["worker", "child"]


async def test_active_at_is_when_a_chat_was_last_talked_to(fleet, clock):
    chat = await fleet.run(kind="chat")
    clock.advance(100)
    await fleet.call("message", id=chat["id"], text="more")
    assert (await fleet.wait(chat["id"]))["active_at"] > chat["active_at"] + 99
