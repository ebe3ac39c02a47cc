"""The diff of a whole run, and a branch that puts the files back."""

import pytest

from fleetd.ops import spawn_checks
from fleetd.protocol.errors import Code
from fleetd_scripted import calls, says
from tests.support.commands import need_sandbox
from tests.support.folders import commit, git, lay_out, picture
from tests.support.playing import bash, cast
from tests.support.scripts import held

LINES = "".join(f"line {number}\n" for number in range(20))


def write(path, content):
    return calls("read", file_path=path) + calls("write", file_path=path, content=content)


def edit(path, old, new):
    return calls("read", file_path=path) + calls("edit", file_path=path, old_string=old, new_string=new)


async def turn(fleet, reply, id="trunk"):
    """One more turn of a chat, which makes these calls."""
    replies = iter([reply])
    fleet.model.script = lambda request: next(replies, says("ok"))
    await fleet.call("message", id=id, text="go on")
    await fleet.wait(id)


def texts(fleet):
    return {path.name: path.read_text() for path in fleet.work.iterdir() if path.is_file()}


def change(fleet, name, old, new):
    (fleet.work / name).write_text(texts(fleet)[name].replace(old, new))


async def whole(fleet, **params):
    found = await fleet.call("diff", id="trunk", all=True, **params)
    return {file["path"]: file["kind"] for file in found["files"]}, found


@pytest.fixture(autouse=True)
async def chat(fleet):
    commit(fleet.work, {"a": "0\n", "long": LINES})
    await fleet.spawn(None, kind="chat")


async def test_the_whole_run_is_its_net_change_without_undone_turns_or_the_persons_files(fleet):
    assert (await whole(fleet))[1]["checkpoint"] is None
    await turn(fleet, write("a", "1\n") + write("sub/new", "1\n") + edit("long", "line 5", "five"))
    lay_out(fleet.work, {"mine": "between the turns"})
    await turn(fleet, write("a", "2\n") + write("sub/new", "1\n2\n") + edit("long", "five", "line 5"))
    await turn(fleet, write("a", "3\n") + write("late", "3\n"))
    await fleet.call("undo", id="trunk")
    kinds, found = await whole(fleet)
    assert kinds == {"a": "modified", "sub/new": "added"}
    assert "-0\n+2\n" in found["patch"]
    assert found["lines"] == {"a": {"added": 1, "removed": 1}, "sub/new": {"added": 2, "removed": 0}}
    for path in ("sub", "sub/", str(fleet.work / "sub/new")):
        assert (await whole(fleet, paths=[path]))[0] == {"sub/new": "added"}
    assert (await whole(fleet, paths=["su"]))[0] == {}
    assert (await fleet.refusal("diff", id="trunk", all=True, checkpoint=1)).code == Code.INVALID_PARAMS


async def test_the_persons_lines_in_a_file_of_the_run_are_left_out_and_the_patch_applies(fleet):
    await turn(fleet, edit("long", "line 3\n", "three\n"))
    change(fleet, "long", "line 4\n", "mine\nmine too\n")
    await turn(fleet, edit("long", "three\n", "THREE\n") + edit("long", "line 17", "seventeen"))
    (fleet.root / "patch").write_text((await whole(fleet))[1]["patch"])
    git(fleet.work, "checkout", "long")
    git(fleet.work, "apply", str(fleet.root / "patch"))
    assert texts(fleet)["long"] == LINES.replace("line 3\n", "THREE\n").replace("line 17", "seventeen")


async def test_a_run_that_changed_the_persons_own_lines_has_a_patch_for_each_stretch(fleet):
    await turn(fleet, write("a", "1\n"))
    change(fleet, "a", "1", "mine")
    await turn(fleet, write("a", "2\n"))
    _, found = await whole(fleet)
    assert found["files"] == [{"path": "a", "kind": "modified"}]
    assert [line for line in found["patch"].split("\n") if line[1:] in ("0", "1", "2", "mine")] == [
        "-0",
        "+1",
        "-mine",
        "+2",
    ]


async def test_a_turn_that_is_under_way_is_in_the_whole_run_and_stops_a_branch_with_files(fleet, model):
    await turn(fleet, write("a", "1\n"))
    replies = iter([write("b", "2\n"), last := held()])
    model.script = lambda request: next(replies)
    await fleet.call("message", id="trunk", text="more")
    await model.until(lambda: len(model.requests) == 4)
    assert (await whole(fleet))[0] == {"a": "modified", "b": "added"}
    assert "still at work" in (await fleet.refusal("branch", id="trunk", turn=1, files=True)).message
    last.until.set()


async def test_a_merged_workers_diff_takes_paths_and_counts_lines(fleet, model):
    cast(model, worker=[write("a", "1\n2\n") + write("b", "1\n")])
    await fleet.run(name="worker", worktree=True)
    await fleet.call("merge", id="worker")
    found = await fleet.call("diff", id="worker", all=True, paths=[str(fleet.work / "a")])
    assert (found["lines"], found["patch"].count("diff --git")) == ({"a": {"added": 2, "removed": 1}}, 1)
    assert (await fleet.call("diff", id="worker", paths=["../elsewhere"]))["files"] == []


async def test_a_branch_goes_back_and_forward_to_any_turn_and_undo_reverses_it(fleet):
    states = {}
    for number, reply in enumerate([write("a", "1\n"), says("no change"), write("a", "3\n"), write("d/b", "4\n")], 1):
        await turn(fleet, reply)
        states[number] = picture(fleet.work)
    await fleet.restart()
    branch = await fleet.call("branch", id="trunk", turn=2, files=True, name="back")
    assert [file["path"] for file in branch["undo"]["files"]] == ["a", "d/b"]
    assert (picture(fleet.work), (await whole(fleet))[0]) == (states[2], {"a": "modified"})
    await fleet.call("prune", older_than=0)
    await fleet.call("undo", id="back")
    assert (picture(fleet.work), len((await whole(fleet))[0])) == (states[4], 2)
    await fleet.call("undo", id="back")
    await turn(fleet, write("a", "other\n") + write("c", "other\n"), "back")
    on_the_branch = picture(fleet.work)
    for id, number, state in [("trunk", 4, states[4]), ("back", 3, on_the_branch), ("back", 1, states[1])]:
        await fleet.call("branch", id=id, turn=number, files=True)
        assert picture(fleet.work) == state
    assert not (await fleet.call("branch", id="trunk", turn=1, files=True))["undo"]["undone"]


@pytest.mark.parametrize("when", ["between the turns", "afterwards"])
async def test_the_persons_later_edits_stop_it_or_are_kept(fleet, when):
    await turn(fleet, write("a", "1\n"))
    change(fleet, "a", "1", "1 and mine")
    await turn(fleet, write("a", "2\n") + edit("long", "line 1\n", "one\n"))
    change(fleet, "long", "line 9", "mine")
    kept = texts(fleet)["long"]
    if when == "between the turns":
        await turn(fleet, edit("long", "line 15", "fifteen"))
    before = picture(fleet.work)
    assert "lose later changes to: long" in (await fleet.refusal("branch", id="trunk", turn=1, files=True)).message
    assert (picture(fleet.work), len(await fleet.tree("trunk"))) == (before, 1)
    await fleet.call("branch", id="trunk", turn=1, files=True, keep_later=True)
    assert texts(fleet) == {"a": "1 and mine\n", "long": kept}
    await fleet.call("undo", id="trunk")
    assert picture(fleet.work) == before


async def test_commits_of_the_later_turns_go_back_and_come_again(fleet):
    def state():
        return git(fleet.work, "rev-parse", "HEAD"), git(fleet.work, "status", "--short"), texts(fleet)

    await need_sandbox()
    states = []
    for number in (1, 2, 3):
        await turn(fleet, bash(f"echo {number} > a; git -c user.name=t -c user.email=t@t.invalid commit -qam {number}"))
        states.append(state())
    assert len({commit for commit, *_ in states}) == 3
    for number in (1, 3, 2):
        await fleet.call("branch", id="trunk", turn=number, files=True)
        assert state() == states[number - 1]
    await fleet.call("undo", id="trunk")
    assert state() == states[2]


async def test_a_turn_that_shares_its_checkpoint_with_later_work_is_refused(fleet, model):
    await turn(fleet, says("hello"))
    slow = held()
    model.script = lambda request: slow
    await fleet.call("branch", id="trunk", name="slow", prompt="think")
    await model.until(lambda: len(model.requests) == 2)
    for number in (2, 3):
        replies = iter([write("a", f"{number}\n")])
        model.script = lambda request, replies=replies: next(replies, says("ok"))
        await fleet.call("message", id="trunk", text="more")
        await fleet.reaches("trunk", state="idle", turns=number)
    slow.until.set()
    await fleet.wait("slow")
    assert "shares checkpoint 1" in (await fleet.refusal("branch", id="trunk", turn=2, files=True)).message
    await fleet.call("branch", id="trunk", turn=1, files=True)
    assert texts(fleet)["a"] == "0\n"


async def test_an_ended_run_stays_in_memory_while_it_is_branched(fleet, monkeypatch):
    id, name_of = (await fleet.run(name="ended"))["id"], spawn_checks.name_of

    async def after_a_sync(*args):
        fleet.committer.syncer.sync()
        return await name_of(*args)

    monkeypatch.setattr(spawn_checks, "name_of", after_a_sync)
    branch = await fleet.call("branch", id=id, prompt="why?")
    assert (await fleet.wait(branch["id"]))["result"] == "ok"
