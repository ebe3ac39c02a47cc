import asyncio
import os
import shutil
from pathlib import Path

import pytest

from fleetd.workspace.git.worktrees import ensure, plan, remove, tidy
from tests.support.folders import commit, git, lay_out, refused


async def create(cwd, folder, label):
    worktree, place = plan(cwd, folder, label)
    await ensure(worktree)
    return worktree, place


@pytest.fixture
def repository(ws):
    commit(ws.root, {"src/a": "1\n", ".gitignore": ".env\n__pycache__/\nnode_modules/\n"})
    return ws.root


@pytest.fixture
def place(tmp_path):
    return str(tmp_path / "state" / "é tree")


async def test_a_worktree_starts_from_the_last_commit_and_leaves_the_checkout_alone(repository, place):
    lay_out(repository, {"src/a": "uncommitted"})
    worktree, cwd = await create(f"{repository}/src", place, "fix it..now")
    assert (worktree.branch, worktree.repository, cwd) == ("fleetd/fix-it-now", repository, f"{place}/src")
    assert Path(cwd, "a").read_text() == "1\n"
    assert git(cwd, "status", "--porcelain", "--branch") == "## fleetd/fix-it-now"
    assert git(repository, "status", "--porcelain", "--branch") == "## main\n M src/a"


async def test_where_there_can_be_no_worktree_the_error_says_why(ws, place):
    with refused("not in a git repository"):
        await create(ws.root, place, "x")
    git(ws.root, "init")
    with refused("no commit"):
        await create(ws.root, place, "x")
    commit(ws.root, {"a": ""})
    lay_out(ws.root, {"new/a": ""})
    with refused("not in the last commit"):
        await create(f"{ws.root}/new", place, "x")
    git(ws.root, "branch", "fleetd/x")
    with refused("exists already"):
        await create(ws.root, place, "x")
    assert not os.path.exists(place)


async def test_a_git_file_that_points_at_another_repository_is_refused(repository, place, tmp_path):
    lay_out(tmp_path, {"other/.git": f"gitdir: {repository}/.git"})
    with refused("does not lead back"):
        await create(str(tmp_path / "other"), place, "x")


async def test_worktrees_without_work_are_tidied_and_come_back(repository, place):
    made = await asyncio.gather(*(create(repository, f"{place}{n}", f"w{n}") for n in range(3)))
    lay_out(made[0][1], {"src/__pycache__/a.pyc": "", "node_modules/x/index.js": ""})
    shutil.rmtree(made[1][1])
    assert [await tidy(worktree) for worktree, _ in made * 2] == [True] * 6
    assert git(repository, "branch", "--list", "fleetd/*") == ""
    assert os.listdir(os.path.dirname(place)) == []
    for _ in range(2):
        await ensure(made[0][0])
    assert Path(made[0][1], "src/a").read_text() == "1\n"


@pytest.mark.parametrize(
    "work",
    [
        lambda cwd: lay_out(cwd, {"src/a": "2\n"}),
        lambda cwd: lay_out(cwd, {"new/file": ""}),
        lambda cwd: lay_out(cwd, {".env": "key"}),
        lambda cwd: commit(cwd, {"b": ""}),
        lambda cwd: (git(cwd, "switch", "--detach"), commit(cwd, {"b": ""})),
        lambda cwd: (commit(cwd, {"b": ""}), git(cwd, "switch", "--detach", "main")),
        lambda cwd: (git(cwd, "update-index", "--assume-unchanged", "src/a"), lay_out(cwd, {"src/a": "2\n"})),
        lambda cwd: (git(cwd, "config", "status.showUntrackedFiles", "no"), lay_out(cwd, {"new": ""})),
        lambda cwd: os.unlink(f"{cwd}/.git"),
    ],
    ids=["changed", "untracked", "ignored", "committed", "detached", "left", "assumed", "not shown", "broken"],
)
async def test_a_worktree_that_holds_work_is_kept(repository, place, work):
    worktree, cwd = await create(repository, place, "x")
    work(cwd)
    assert not await tidy(worktree)
    assert Path(cwd, "src/a").exists()
    assert git(repository, "branch", "--list", "fleetd/x")


async def test_merged_work_is_tidied_and_a_revived_agent_finds_it_again(repository, place):
    parent, cwd = await create(repository, place, "parent")
    commit(cwd, {"b": "mine"})
    child, child_cwd = await create(cwd, place + "2", "child")
    assert Path(child_cwd, "b").exists()
    assert child.repository == repository
    assert (await tidy(parent), await tidy(child)) == (False, True)
    git(repository, "merge", parent.branch)
    assert await tidy(parent)
    await ensure(parent)
    assert Path(cwd, "b").read_text() == "mine"


async def test_nothing_that_the_repository_names_is_run(repository, place, tmp_path):
    commit(repository, {".gitattributes": "src/* filter=a=b\n.gitignore filter=late\n"})
    script, mark = tmp_path / "script", tmp_path / "ran"
    script.write_text(f"#!/bin/sh\ntouch '{mark}'\ncat\n")
    script.chmod(0o755)
    lay_out(repository, {".git/late": f'[filter "late"]\nsmudge = {script}\nclean = {script}\n'})
    for key in ("core.fsmonitor", "filter.a=b.smudge", "filter.a=b.clean"):
        git(repository, "config", key, str(script))
    git(repository, "config", "includeIf.onbranch:fleetd/**.path", "late")
    os.makedirs(f"{repository}/.git/hooks", exist_ok=True)
    for hook in ("post-checkout", "reference-transaction", "post-index-change"):
        Path(repository, ".git/hooks", hook).symlink_to(script)
    worktree, cwd = await create(repository, place, "x")
    os.utime(f"{cwd}/src/a", (1, 1))
    assert await tidy(worktree)
    await ensure(worktree)
    assert not mark.exists()


async def test_tools_leftovers_are_not_work_even_where_they_are_not_ignored(repository, place):
    worktree, _ = await create(repository, place, "x")
    lay_out(place, {"src/shop.egg-info/PKG-INFO": "", ".coverage": "", ".pytest_cache/v/a": ""})
    assert await tidy(worktree)


async def test_a_worktree_can_be_removed_whatever_it_holds(repository, place):
    worktree, _ = await create(repository, place, "x")
    commit(place, {"b": "committed"})
    lay_out(place, {"c": "draft"})
    await remove(worktree)
    assert (os.path.exists(place), git(repository, "branch", "--list", "fleetd/*")) == (False, "")
