import asyncio
import os
from functools import partial

import pytest

from fleetd.workspace.sandbox import tracked_hooks
from tests.support.commands import need_sandbox, open_bench
from tests.support.daemon import eventually
from tests.support.folders import picture

ONE, TWO = "#!/bin/sh\n# one\n", "#!/bin/sh\n# two\n"
MAIN = {"pre-commit": (0o755, ONE), "removed": (0o755, ONE), "mode": (0o644, ONE)}
OTHER = {"pre-commit": (0o755, TWO), "added": (0o755, TWO), "mode": (0o755, ONE)}


def commit_hooks(bench, hooks):
    for name, (mode, text) in hooks.items():
        bench.write(f"work/.husky/{name}", text, mode)
    bench.git("add", "-A")
    bench.git("commit", "-m", "hooks")


def hooks(bench):
    found = picture(bench.work / ".husky").items()
    return {name: (mode & 0o777, text.decode()) for name, (mode, text) in found if not name.startswith("_")}


@pytest.fixture(params=["alone", "beside a server"])
async def bench(request, monkeypatch):
    await need_sandbox()
    with open_bench(monkeypatch) as bench:
        bench.command = partial(bench.command, turn=str(bench.state / "turns/t"))
        bench.write("home/.gitconfig", "[user]\nname = test\nemail = test@example.invalid\n")
        bench.git("init", "--initial-branch=main")
        bench.write("work/a", "1\n")
        bench.git("add", "a")
        bench.git("commit", "-m", "first")
        bench.git("branch", "bare")
        bench.write("work/.husky/_/.gitignore", "*\n")
        commit_hooks(bench, MAIN)
        bench.git("switch", "-c", "other")
        bench.git("rm", ".husky/removed")
        commit_hooks(bench, OTHER)
        bench.git("switch", "main")
        bench.git("config", "core.hooksPath", ".husky/_")
        async with bench.keep_shells():
            if request.param != "alone":
                await bench.output("sleep 100 &")
            yield bench


@pytest.mark.parametrize(
    "command",
    [
        "git switch other",
        "git checkout --detach other",
        "git switch other && echo 2 > a && git commit -am two",
        "git pull . other",
        "echo 2 > a; git commit -am two; git merge --no-edit other",
        "echo 2 > a; git commit -am two; git rebase other",
        "git reset --hard other",
    ],
)
async def test_hooks_from_an_older_commit_are_changed_added_and_removed(bench, command):
    await bench.output(command)
    assert (hooks(bench), bench.git("status", "-s"), bench.git("diff", "other", "--", ".husky")) == (OTHER, "", "")


async def test_a_merge_can_be_begun_and_given_up(bench):
    await bench.output("git merge --no-ff --no-commit other")
    assert hooks(bench) == OTHER
    await bench.output("git merge --abort")
    assert (hooks(bench), bench.git("status", "-s")) == (MAIN, "")


async def test_a_hooks_folder_that_the_branch_lacks_comes_with_the_switch(bench):
    bench.git("clean", "-fdx")
    bench.git("switch", "bare")
    await bench.output("git switch other")
    assert (hooks(bench), bench.git("status", "-s")) == (OTHER, "")


@pytest.mark.parametrize(
    "command",
    ["echo x >> .husky/pre-commit", "touch .husky/_/pre-push", "rm .husky/removed", "chmod -x .husky/removed",
     "git rm -q .husky/removed; git commit -qm gone", "ln -sf ../a .husky/pre-commit"],
)  # fmt: skip
async def test_a_commands_own_change_does_not_reach_the_hooks(bench, command):
    before = picture(bench.work / ".husky")
    finished = await bench.run(command)
    assert (finished.is_error, "may not change" in finished.text, picture(bench.work / ".husky")) == (
        True,
        True,
        before,
    )


async def test_a_hook_from_this_turn_is_refused_whatever_its_date_and_no_commit_reverts_it(bench):
    old = "GIT_COMMITTER_DATE=2001-01-01T00:00 GIT_AUTHOR_DATE=2001-01-01T00:00"
    await bench.output(f"git switch -qc new; echo x > .husky/pre-commit; {old} git commit -qam x; git switch -q main")
    finished = await bench.run("git switch new")
    assert (finished.is_error, "no commit from before this turn" in finished.text, hooks(bench)) == (True, True, MAIN)
    await bench.output("echo 2 > a; git commit -qam two", agent="a2")
    assert bench.git("show", "new:.husky/pre-commit") == "x\n"
    await bench.output("git switch other")
    assert (hooks(bench), os.listdir(bench.state / "hooks")) == (OTHER, [])
    await bench.output("git switch new", turn=str(bench.state / "turns/next"))
    assert hooks(bench)["pre-commit"] == (0o755, "x\n")


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize(
    "command", ["git reset --hard other", "git switch -f other", "git stash", "git checkout HEAD ."]
)
async def test_the_persons_uncommitted_edit_is_never_overwritten(bench, command, staged):
    hook = bench.write("work/.husky/pre-commit", "mine", 0o755)
    if staged:
        bench.git("add", hook)
    assert "uncommitted change to .husky/pre-commit" in (await bench.run(command)).text
    await bench.run("git switch bare")
    assert hook.read_text() == "mine"


async def test_the_persons_edit_can_be_stashed_brought_back_and_committed(bench):
    bench.write("work/.husky/pre-commit", "mine", 0o755)
    await bench.run("git stash")
    await bench.output("git stash pop")
    await bench.output("git commit -am theirs")
    assert (bench.git("show", "HEAD:.husky/pre-commit"), bench.git("status", "-s")) == ("mine", "")


async def test_an_edit_made_while_the_command_runs_is_kept(bench):
    running = asyncio.create_task(bench.run("touch started; until [ -e go ]; do sleep 0.01; done; git switch other"))
    await eventually((bench.work / "started").exists)
    hook = bench.write("work/.husky/pre-commit", "mine", 0o755)
    bench.write("work/go", "")
    assert ("uncommitted change" in (await running).text, hook.read_text()) == (True, "mine")


async def test_the_next_daemon_finishes_a_switch(bench, monkeypatch):
    with monkeypatch.context() as dead:
        dead.setattr(tracked_hooks, "settle", lambda _: [])
        await bench.output("git switch other")
    assert hooks(bench) == MAIN
    tracked_hooks.settle_after_crash(str(bench.state / "scratch/a1"))
    assert hooks(bench) == OTHER


@pytest.fixture
def linked(bench):
    """The hook is a link to one tracked file."""
    bench.git("config", "--unset", "core.hooksPath")
    (bench.work / ".git/hooks/pre-commit").symlink_to("../../.husky/pre-commit")
    return bench.work / ".husky/pre-commit"


async def test_a_switch_is_finished_for_a_single_file_that_a_hook_links_to(bench, linked):
    await bench.output("git switch other")
    assert (hooks(bench), bench.git("status", "-s")) == (OTHER, "")
    await bench.output("git reset -q main")
    assert linked.read_text() == TWO


async def test_a_commit_that_reverts_such_a_file_in_the_same_command_is_reported(bench, linked):
    finished = await bench.run("git switch other; echo 2 > a; git commit -am two")
    assert (finished.is_error, "reverted it" in finished.text) == (True, True)


@pytest.mark.parametrize("bench", ["alone"], indirect=True)
async def test_commands_that_leave_git_alone_share_a_sandbox_and_its_copy_of_the_hooks(bench):
    which = [await bench.output("stat -c %i.%Z .husky; readlink /proc/self/ns/mnt") for _ in range(5)]
    assert which[-2] == which[-1]
    bench.git("switch", "other")
    assert await bench.output("cat .husky/pre-commit") == TWO.strip()
    bench.write("work/.husky/added", "# the person's\n", 0o755)
    assert await bench.output("cat .husky/added") == "# the person's"
    finished = await bench.run("echo '# new' >> .husky/pre-commit")
    assert ("is in no commit" in finished.text, hooks(bench)["pre-commit"]) == (True, OTHER["pre-commit"])
    assert await bench.output("cat .husky/pre-commit") == TWO.strip()
    await bench.shells["a1"].close()
    assert not list((bench.state / "scratch/a1").glob("hooks-*"))
