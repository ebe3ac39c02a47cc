import os

import pytest

from fleetd.protocol.errors import wrong_state
from fleetd_scripted import calls, says
from tests.support.commands import need_sandbox
from tests.support.daemon import BIN, eventually
from tests.support.folders import commit, git, lay_out, picture
from tests.support.playing import bash, cast, hire, play
from tests.support.turns import files_of, git_picture, shell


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
    await daemon.stop()
    await eventually((daemon.state / "scratch" / id / "stopped").exists)
    await daemon.start()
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


def meanwhile(act, reply):
    """A response before which the person does something, while nothing of the run's runs."""
    return lambda _: (act(), reply)[1]


def reasons(changes):
    return {item["path"]: item["reason"] for item in changes["left_alone"]}


async def test_undo_leaves_what_the_person_edited_made_and_committed_during_a_pause(fleet, model):
    await need_sandbox()
    commit(fleet.work, {"a": "1\n", "mine": "1\n"})
    cast(model, trunk=[bash("echo 2 > a"), write("b", "word " * 9_000), write("c", "2")])
    id = (await fleet.run(limits={"max_tree_tokens": 22_000}))["id"]
    assert (await fleet.agent(id))["state"] == "paused"
    shell(fleet.work, "echo 2 | tee mine thesis; git commit -qm mine mine")
    await fleet.call("resume", id=id, add_tokens=500_000)
    await fleet.wait(id)
    assert reasons(await fleet.call("undo", id=id)) == dict.fromkeys(("mine", "thesis", "refs/heads/main"), "others")
    assert shell(fleet.work, "git status --short; git log -1 --format=%s") == "?? thesis\nmine"


async def test_undo_leaves_the_files_of_a_branch_that_the_person_switched_to(fleet, model):
    commit(fleet.work, {"a": "1\n", "only-main": ""})
    shell(fleet.work, "git switch -qc topic; git mv only-main only-topic; git commit -qm topic; git switch -q main")
    cast(model, trunk=[write("new", ""), meanwhile(lambda: git(fleet.work, "switch", "topic"), says("ok"))])
    await fleet.call("undo", id=(await fleet.run())["id"])
    assert shell(fleet.work, "git status --short --branch; ls") == "## topic\na\nonly-topic"


async def test_undo_leaves_what_another_tree_wrote_during_one_of_its_commands(fleet, model):
    await need_sandbox()
    waits = bash("touch started; until [ -e by-c* ]; do sleep 0.01; done")
    cast(model, first=[waits], second=[write("by-tool", ""), bash("touch by-command")])
    first = await fleet.spawn(name="first")
    await eventually((fleet.work / "started").exists)
    second = (await fleet.run(name="second"))["id"]
    await fleet.wait(first)
    assert reasons(await fleet.call("undo", id=first)) == {"by-command": "others", "by-tool": "others"}
    assert sorted(os.listdir(fleet.work)) == ["by-command", "by-tool"]
    await fleet.call("undo", id=second)
    assert os.listdir(fleet.work) == []


async def test_what_changes_outside_a_narrow_childs_folder_is_not_its_work(fleet, model):
    await need_sandbox()
    lay_out(fleet.work, {"sub/a": ""})
    cast(model, trunk=[hire("kid", cwd="sub")], kid=[bash("touch started; until [ ! -e a ]; do sleep 0.01; done")])
    id = await fleet.spawn()
    await eventually((fleet.work / "sub/started").exists)
    shell(fleet.work, "touch mine; rm sub/a")
    await fleet.wait(id)
    assert reasons(await fleet.call("undo", id=id)) == {"mine": "others"}


@pytest.mark.parametrize("worktree", [False, True])
async def test_undo_brings_back_branches_stashes_and_commits_that_a_command_destroyed(fleet, model, worktree):
    await need_sandbox()
    commit(fleet.work, {"a": "1\n"})
    shell(fleet.work, "git switch -qc topic; git commit -qm t --allow-empty; git switch -q main; echo 2 > a; git stash")
    old = git_picture(fleet.work)
    cast(model, trunk=[bash("git branch -D topic; git stash drop; git reflog expire --expire=now --all; git prune")])
    id = (await fleet.run(worktree=worktree))["id"]
    assert "refs/heads/topic" not in git_picture(fleet.work)
    await fleet.call("undo", id=id)
    assert (git_picture(fleet.work), git(fleet.work, "fsck", "--no-dangling")) == (old, "")


async def test_undo_brings_back_a_repository_that_a_command_emptied(fleet, model):
    await need_sandbox()
    commit(fleet.work, {"a": "1\n"})
    old = git_picture(fleet.work), files_of(fleet.work)
    cast(model, trunk=[bash("rm -rf .git/* *")])
    await fleet.call("undo", id=(await fleet.run())["id"])
    assert (git_picture(fleet.work), files_of(fleet.work)) == old


async def test_undo_brings_back_ignored_data_and_a_large_file(fleet, model):
    await need_sandbox()
    commit(fleet.work, {".gitignore": "data/\n"})
    lay_out(fleet.work, {"data/2026/results.csv": "rows", "model.bin": b"weights\0" * 8_000_000})
    old = files_of(fleet.work)
    cast(model, trunk=[bash("git clean -fdx")])
    id = (await fleet.run())["id"]
    assert kinds(await fleet.call("diff", id=id)) == dict.fromkeys(("model.bin", "data/2026/results.csv"), "deleted")
    await fleet.call("undo", id=id)
    assert files_of(fleet.work) == old


@pytest.mark.parametrize("fault", ["the folder is renamed", "the store cannot be written"])
async def test_undo_outlives_scans_that_fail_and_a_restart(fleet, model, fault):
    await need_sandbox()
    lay_out(fleet.work, {"precious": "1", "a": "1"})
    cast(model, trunk=[bash("rm precious; echo 2 > a; touch /tmp/started; sleep 100")])
    id = await fleet.spawn()
    await eventually((fleet.state / "scratch" / id / "tmp/started").exists)
    broken = fleet.work if "renamed" in fault else fleet.state / "snapshots"
    broken.rename(fleet.root / "aside")
    broken.touch()
    await fleet.call("agent_cancel", id=id)
    assert str(broken) in (await fleet.refusal("undo", id=id)).message
    await fleet.stop()
    broken.unlink()
    (fleet.root / "aside").rename(broken)
    lay_out(fleet.work, {"mine": "later"})
    await fleet.start()
    await fleet.call("prune", older_than=1_000)
    assert reasons(await fleet.call("undo", id=id)) == {"mine": "uncertain"}
    assert {file.name: file.read_text() for file in fleet.work.iterdir()} == {
        "precious": "1",
        "a": "1",
        "mine": "later",
    }


async def test_undo_outlives_a_killed_helper(fleet, model, monkeypatch):
    call, killed = fleet.runtime.pool.call, []

    async def killed_once(function, *args, **options):
        if (fleet.work / "new").exists() and function not in killed and function.__module__.endswith("recording"):
            killed.append(function)
            raise wrong_state("The helper process doing this was killed.")
        return await call(function, *args, **options)

    monkeypatch.setattr(fleet.runtime.pool, "call", killed_once)
    cast(model, trunk=[write("new", "")])
    id = (await fleet.run())["id"]
    assert (list(kinds(await fleet.call("undo", id=id))), len(killed) > 1) == (["new"], True)


async def test_what_the_person_does_after_a_crash_is_not_taken_for_the_interrupted_commands(daemon, model):
    await need_sandbox()
    lay_out(daemon.work, {"a": "1", "gone": "1", "mine": "1"})
    cast(model, trunk=[bash("echo 2 > a; rm gone; touch made; sleep 100")])
    id = await daemon.spawn()
    await eventually((daemon.work / "made").exists)
    await daemon.stop()
    stopped = daemon.state / "scratch" / id / "stopped"
    await eventually(stopped.exists)
    while (daemon.work / "mine").stat().st_ctime_ns <= stopped.stat().st_mtime_ns:
        lay_out(daemon.work, {"mine": "2"})
    await daemon.start()
    await daemon.wait(id)
    assert reasons(await daemon.call("undo", id=id)) == {"mine": "uncertain"}
    assert {file.name: file.read_text() for file in daemon.work.iterdir()} == {"a": "1", "gone": "1", "mine": "2"}
    await daemon.call("undo", id=id, paths=["mine"])
    assert (daemon.work / "mine").read_text() == "1"


async def test_the_ending_and_diff_name_a_loss_first(daemon, model):
    await need_sandbox()
    with open(daemon.work / "huge", "wb") as sparse:
        sparse.truncate(300 << 20)
    cast(model, trunk=[bash("echo > huge; echo > a")])
    _, _, ending = await daemon.fleetctl("spawn", "go", "--name", "trunk")
    await daemon.call("undo", id="trunk", paths=["huge"])
    if (daemon.work / "huge").stat().st_size == 300 << 20:
        return  # This file system has reflinks, so nothing was lost.
    _, _, remarks = await daemon.fleetctl("diff", "trunk")
    assert "Lost, because it was too large to copy first: huge\n2 files changed" in ending
    assert remarks.startswith("Lost")


async def test_undo_gets_into_folders_that_the_user_may_not_enter(unstarted, model):
    """Root keeps to a folder's mode, as any other user does, once it has lost these two capabilities."""
    await need_sandbox()
    as_user = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    await unstarted.start(*as_user, BIN / "fleetd")
    lay_out(unstarted.work, dict.fromkeys(("one/a", "one/deep/b", "two/c", "three/d", "four/e"), "1\n"))
    before = picture(unstarted.work)
    said = await play(
        unstarted,
        bash("echo 2 >> one/a; rm one/deep/b; chmod 644 one; echo 2 | tee two/c two/new; chmod 0 two/c two"),
        bash("mkdir new; touch new/f; chmod 0 new three; echo 2 >> four/e; chmod -R a-w four"),
        bash("chmod 755 three && rm -r three"),
    )
    assert all(text.endswith("[exit status 0]") for text in said), said
    assert (unstarted.work / "two").stat().st_mode & 0o777 == 0
    for _ in range(3):
        await unstarted.call("undo", id="trunk")
    assert picture(unstarted.work) == before
