import os

import pytest

from fleetd_scripted import calls, says
from tests.support.commands import need_sandbox
from tests.support.daemon import eventually
from tests.support.folders import commit, lay_out, picture
from tests.support.playing import bash, cast, hire


def write(path, content):
    return calls("write", file_path=path, content=content)


def kinds(changes):
    return {file["path"]: file["kind"] for file in changes["files"]}


@pytest.mark.parametrize("make", [commit, lay_out], ids=["in git", "outside git"])
async def test_what_tools_commands_and_children_changed_is_shown_undone_and_redone(fleet, model, make):
    await need_sandbox()
    make(fleet.work, {"a": "1\r\n", "gone": "x", "tool": "", "sub/kept": "", ".gitignore": ".env\nbuild/\n"})
    lay_out(fleet.work, {".env": "KEY=1"})
    old = picture(fleet.work)
    cast(
        model,
        trunk=[
            calls("edit", file_path="a", old_string="1", new_string="2"),
            hire("kid", cwd="sub"),
            bash("rm gone; chmod +x tool; echo lost > .env"),
        ],
        kid=[write("new/file", "made\n")],
    )
    id = (await fleet.run())["id"]
    new, diff = picture(fleet.work), await fleet.call("diff", id=id)
    changed = dict.fromkeys(("a", "tool", ".env"), "modified")
    assert kinds(diff) == changed | {"gone": "deleted", "sub/new/file": "added"}
    assert "-1\r\n+2\r\n" in diff["patch"]
    assert (await fleet.call("undo", id=id))["undone"]
    assert (picture(fleet.work), (await fleet.call("diff", id=id))["files"]) == (old, [])
    assert not (await fleet.call("undo", id=id))["undone"]
    assert picture(fleet.work) == new


async def test_a_turn_that_only_reads_takes_no_snapshot_and_has_nothing_to_undo(fleet, model):
    cast(model, trunk=[calls("glob", pattern="*")])
    id = (await fleet.run())["id"]
    assert (await fleet.call("diff", id=id))["checkpoint"] is None
    assert "nothing to undo" in (await fleet.refusal("undo", id=id)).message
    assert not (fleet.state / "snapshots").exists()


async def test_each_turn_of_a_chat_is_a_checkpoint_and_the_agent_hears_of_an_undo(fleet, model):
    cast(model, trunk=[write("a", "1"), says("one"), write("a", "2") + write("b", "2"), says("two")])
    id = (await fleet.run(kind="chat"))["id"]
    lay_out(fleet.work, {"mine": "between the turns"})
    await fleet.call("message", id=id, text="more")
    await fleet.wait(id)
    assert kinds(await fleet.call("diff", id=id)) == {"a": "modified", "b": "added"}
    assert kinds(await fleet.call("diff", id=id, checkpoint=1)) == {"a": "added"}
    assert "later changes to: a" in (await fleet.refusal("undo", id=id, checkpoint=1)).message
    assert "no checkpoint 3" in (await fleet.refusal("undo", id=id, checkpoint=3)).message
    for checkpoint in (2, 1):
        await fleet.call("undo", id=id, checkpoint=checkpoint)
    assert (os.listdir(fleet.work), (await fleet.agent(id))["state"], len(model.requests)) == (["mine"], "idle", 4)
    await fleet.call("message", id=id, text="again")
    await fleet.wait(id)
    assert "has undone the changes" in model.requests[-1].heard


async def test_a_running_turn_has_a_diff_and_can_be_undone_once_it_is_cancelled(fleet, model):
    await need_sandbox()
    cast(model, trunk=[bash("touch made; sleep 100")])
    id = await fleet.spawn()
    await eventually((fleet.work / "made").exists)
    assert kinds(await fleet.call("diff", id=id)) == {"made": "added"}
    assert "still at work" in (await fleet.refusal("undo", id=id)).message
    await fleet.call("agent_cancel", id=id)
    await fleet.call("undo", id=id)
    assert os.listdir(fleet.work) == []


async def test_undo_covers_a_turn_that_a_crash_cut_in_two_and_works_after_another(daemon, model):
    await need_sandbox()
    lay_out(daemon.work, {"a": "1"})
    old = picture(daemon.work)
    cast(model, trunk=[bash("echo 2 > a; touch made; sleep 100"), write("later", "")])
    id = await daemon.spawn()
    await eventually((daemon.work / "made").exists)
    await daemon.restart()
    await daemon.wait(id)
    await daemon.restart()
    assert set(kinds(await daemon.call("undo", id=id))) == {"a", "later", "made"}
    assert picture(daemon.work) == old


async def test_undo_refuses_to_lose_a_later_change_until_that_is_moved_aside(fleet, model):
    lay_out(fleet.work, {"a": "1"})
    cast(model, trunk=[calls("edit", file_path="a", old_string="1", new_string="2"), write("b", "")])
    id = (await fleet.run())["id"]
    lay_out(fleet.work, {"a": "mine"})
    present = picture(fleet.work)
    assert "later changes to: a." in (await fleet.refusal("undo", id=id)).message
    assert picture(fleet.work) == present
    (fleet.work / "a").rename(fleet.work / "aside")
    await fleet.call("undo", id=id)
    assert {file.name: file.read_text() for file in fleet.work.iterdir()} == {"a": "1", "aside": "mine"}


async def test_pruning_frees_the_package_caches_of_pruned_trees_only(fleet, model, clock):
    await need_sandbox()
    cast(model, trunk=[bash("head -c 300000 /dev/zero > ~/.cache/uv/wheel")])
    (fleet.root / "other").mkdir()
    await fleet.run(cwd=str(fleet.root / "other"))
    await fleet.run(kind="chat")
    clock.advance(100)

    async def prune(age):
        freed = (await fleet.call("prune", older_than=age))["bytes_freed"]
        return len(list((fleet.state / "caches").rglob("wheel"))), freed >= 300_000

    assert await prune(1_000) == (2, False)
    assert await prune(10) == (1, True)
