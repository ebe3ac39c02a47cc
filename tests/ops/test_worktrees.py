import asyncio
import json
import os
import shutil
from pathlib import Path

import pytest

from fleetd.workspace.sandbox import policy
from fleetd_scripted import calls, says
from tests.support.commands import need_sandbox
from tests.support.daemon import eventually
from tests.support.folders import commit, git, lay_out
from tests.support.playing import bash, cast, hire, play, results

COMMIT = bash("echo new > b; git add -A; git commit -qm mine; git status --short")


@pytest.fixture(autouse=True)
async def repository(fleet):
    await need_sandbox()
    lay_out(fleet.home, {".gitconfig": "[user]\nname = test\nemail = test@example.invalid\n"})
    commit(fleet.work, {"a": "1\n", "pkg/a": "1\n"})


def branches(fleet):
    return git(fleet.work, "branch", "--list", "--format=%(refname:short)", "fleetd/*").split()


def kids_branch(model):
    return json.loads(results(model)[0])["branch"]


@pytest.mark.parametrize("folder", ["", "pkg"])
async def test_a_trunk_commits_on_a_branch_of_its_own_and_leaves_the_checkout_alone(fleet, model, folder):
    cast(model, trunk=[COMMIT])
    trunk = await fleet.run(worktree=True, cwd=str(fleet.work / folder))
    assert (results(model), git(fleet.work, "status", "--short")) == (["[exit status 0]"], "")
    assert git(fleet.work, "diff", "--name-only", "main", trunk["worktree"]["branch"]) == os.path.join(folder, "b")
    assert [file["path"] for file in (await fleet.call("diff", id=trunk["id"]))["files"]] == ["b"]


@pytest.mark.parametrize("parent_has_one", [False, True])
async def test_a_parent_merges_its_childs_branch_from_its_sandbox(fleet, model, parent_has_one):
    def merge(_):
        return bash(f"echo 2 > a; git commit -qam parent; git merge -q --no-edit {kids_branch(model)}; cat b")

    def after_the_child(request):
        return says("waiting") if request.step == 1 else merge(request)

    cast(model, trunk=[hire("kid", worktree=True), after_the_child, after_the_child], kid=[COMMIT])
    trunk = await fleet.run(worktree=parent_has_one)
    assert results(model)[-1] == "new\n[exit status 0]"
    assert (fleet.work / "b").exists() != parent_has_one
    assert len(branches(fleet)) == 2 * parent_has_one, "a branch is tidied once its work is on one of the person's"
    assert trunk["outcome"] == "done"


async def test_a_parent_in_a_subfolder_merges_its_childs_branch(fleet, model):
    def apply(_):
        return bash(f"git merge {kids_branch(model)}")

    cast(model, trunk=[hire("kid", worktree=True), says("waiting"), apply], kid=[COMMIT])
    await fleet.run(cwd=str(fleet.work / "pkg"))
    assert (fleet.work / "pkg/b").read_text() == "new\n"


async def test_a_narrower_child_in_its_parents_worktree_commits_and_only_reads_the_rest(fleet, model):
    cast(model, trunk=[hire("kid", cwd="pkg")], kid=[COMMIT, bash("cat ../a"), bash("echo 2 > ../a")])
    trunk = await fleet.run(worktree=True)
    _, read, written = results(model, "kid")
    assert (read, "Read-only" in written) == ("1\n[exit status 0]", True)
    assert git(fleet.work, "diff", "--name-only", "main", trunk["worktree"]["branch"]) == "pkg/b"


async def test_clean_up_and_pruning_keep_uncommitted_work(fleet, model, clock):
    cast(model, trunk=[calls("write", file_path="draft", content="precious")])
    trunk = await fleet.run(worktree=True)
    clock.advance(100)
    assert (await fleet.call("prune", older_than=0))["kept"] == [trunk["worktree"]["path"]]
    assert Path(trunk["cwd"], "draft").read_text() == "precious"


async def test_a_tidied_worktree_comes_back_with_its_agent_and_goes_for_good_when_that_is_pruned(fleet, model, clock):
    cast(model, trunk=[bash("echo new > b; git add b; git commit -qm mine; git tag kept"), says("one"), bash("cat b")])
    id = (await fleet.run(worktree=True))["id"]
    assert branches(fleet) == []
    await fleet.call("prune", older_than=1_000)
    await fleet.call("message", id=id, text="again")
    await fleet.wait(id)
    assert results(model)[-1] == "new\n[exit status 0]"
    clock.advance(100)
    await fleet.call("prune", older_than=0)
    assert os.listdir(fleet.state / "worktrees") == []


async def test_a_revived_guest_gets_its_worktree_back_when_it_spawns(fleet):
    guest = await fleet.call("guest", cwd=str(fleet.work), worktree=True)
    await fleet.call("agent_cancel", id=guest["id"])
    await fleet.call("message", id=guest["id"], text="go on")
    for params in ({"worktree": True}, {"cwd": "pkg"}):
        child = await fleet.call("spawn", socket=guest["socket"], prompt="go", **params)
        assert (await fleet.wait(child["id"]))["outcome"] == "done"


async def test_a_hook_that_a_child_commits_reaches_the_checkout_only_in_a_later_turn(fleet, model):
    commit(fleet.work, {"checks/pre-push": "old\n"})
    git(fleet.work, "config", "core.hooksPath", "checks")
    steps = [hire("kid", worktree=True), says("waiting"), bash("git switch -q --detach made; git switch -q main")]
    switch = bash("git switch -q --detach made")
    kid = [bash("echo new > checks/pre-push; git commit -qam new; git tag made")]
    cast(model, trunk=[*steps, switch, bash("git switch -q main"), says("one"), switch], kid=kid)
    id = (await fleet.run())["id"]
    assert "no commit from before this turn" in results(model)[-2]
    assert (fleet.work / "checks/pre-push").read_text() == "old\n"
    await fleet.call("message", id=id, text="again")
    await fleet.wait(id)
    assert ((fleet.work / "checks/pre-push").read_text(), os.listdir(fleet.state / "turns")) == ("new\n", [])


async def test_a_worktree_is_on_the_disk_only_while_its_agent_works(fleet, model):
    gates = {name: asyncio.Event() for name in ("one", "two", "three")}
    cast(model, **{name: [bash("touch .coverage"), says("done", until=gate)] for name, gate in gates.items()})
    guest = await fleet.call("guest", cwd=str(fleet.work), limits={"max_concurrent": 1})
    kids = [await fleet.call("spawn", socket=guest["socket"], prompt=name, name=name, worktree=True) for name in gates]
    for kid in kids:
        alone = [each is kid for each in kids]
        await eventually(lambda alone=alone: [os.path.exists(each["cwd"]) for each in kids] == alone)
        gates[kid["name"]].set()
        assert (await fleet.wait(kid["id"]))["outcome"] == "done"
    await eventually(lambda: branches(fleet) == [])


async def test_a_guest_has_its_worktree_at_once(fleet):
    guest = await fleet.call("guest", cwd=str(fleet.work), worktree=True)
    assert Path(guest["cwd"], "a").read_text() == "1\n"


async def test_a_command_that_starts_while_another_worktree_is_half_made_leaves_it_whole(fleet, monkeypatch):
    git(fleet.work, "worktree", "add", "--detach", str(other := fleet.root / "other"))
    own, whole, protect = fleet.work / ".git/worktrees/other", fleet.root / "whole", policy.protect
    own.rename(whole)
    own.mkdir()

    def protect_and_let_git_finish(mounts, command):
        protection = protect(mounts, command)
        shutil.copytree(whole, own, dirs_exist_ok=True)
        return protection

    monkeypatch.setattr(policy, "protect", protect_and_let_git_finish)
    await play(fleet, bash("echo ran", run_in_background=True))  # A job's policy is worked out only once.
    assert "\nran\n[exit status 0]\n</mail>" in fleet.model.requests[-1].heard
    assert str(other) in git(fleet.work, "worktree", "list")
