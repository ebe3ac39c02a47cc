"""The check of a merge sees what will arrive, with what the checkout and the setup supply, and nothing else."""

import os

import pytest

from fleetd.runtime import agent_worktrees
from fleetd.workspace.sandbox import shell
from fleetd_scripted import calls, says
from tests.support.commands import need_sandbox
from tests.support.folders import commit, git, lay_out
from tests.support.playing import bash, cast

GIVES_UP = calls("reply", result="stuck", unfinished=True)


@pytest.fixture(autouse=True)
async def repository(fleet):
    await need_sandbox()
    commit(fleet.work, {"src/a": "a\n", "needs": "old\n", ".gitignore": "node_modules/\nbuild/\n*.log\n.env\n"})
    lay_out(fleet.work, {".env": "A=1\n"} | {f"node_modules/old/{n}": "theirs\n" for n in range(250)})


def set_up_with(fleet, command):
    fleet.config.write_text(f"[projects.\"{fleet.work}\"]\nsetup = '{command}'")


@pytest.mark.parametrize("overlays", [True, False])
async def test_the_check_sees_nothing_that_is_not_merged_and_the_worker_keeps_it_all(
    fleet, model, monkeypatch, overlays
):
    async def no_overlays(_):
        return False

    for module in () if overlays else (agent_worktrees, shell):
        monkeypatch.setattr(module, "overlays_work", no_overlays)
    work = (
        "mkdir -p build empty src/__pycache__ node_modules/new; mkfifo src/pipe; rm node_modules/old/1; "
        "printf '.gitignore\\nhid\\n' > src/.gitignore; "
        "echo mine | tee src/a src/hid src/x.log src/__pycache__/a.pyc build/out .env node_modules/{new/0,old/0}; "
        "chmod 555 build"
    )
    look = "echo BEGIN; find . | grep -v 'old/..' | LC_ALL=C sort | xargs; cat .env src/a */old/0; echo END"
    cast(model, trunk=[bash(f"{work}; {look}"), says("done"), bash(look), GIVES_UP])
    trunk = await fleet.run(merge=True, until=f"{look}; : > .gitignore; touch junk.log node_modules/junk; false")
    requests = model.of("trunk")
    before, checked, after = (
        text.rpartition("BEGIN\n")[2].partition("END")[0]
        for text in (requests[1].results[0], requests[2].news[-1], requests[3].results[0])
    )
    supplied = " ".join(f"./node_modules/old/{n}" for n in range(10))
    names = f". ./.env ./.git ./.gitignore ./needs ./node_modules ./node_modules/old {supplied} ./src ./src/a"
    assert (checked, after, "./src/pipe" in after) == (f"{names}\nA=1\nmine\ntheirs\n", before, True)
    assert ("without the changes to .env, build, node_modules" in trunk["error"], "pycache" in trunk["error"]) == (
        True,
        False,
    )


async def test_a_dependency_that_the_work_declares_is_installed_by_the_setup_for_the_check(fleet, model):
    set_up_with(fleet, "for name in $(cat needs); do mkdir -p node_modules/$name; done; cp needs installed")
    cast(
        model, trunk=[bash("mkdir node_modules/new; touch node_modules/new/0"), says("done"), bash("echo new >> needs")]
    )
    trunk = await fleet.run(commit=True, until="test -d node_modules/new && grep new installed")
    assert (trunk["outcome"], trunk["check"]["runs"]) == ("done", 2)
    assert "declare a new dependency" in model.of("trunk")[2].news[-1]
    assert git(fleet.work, "show", "--name-only", "--format=") == "needs"
    assert os.listdir(fleet.work / "node_modules") == ["old"]


async def test_what_the_setup_built_from_the_old_files_cannot_pass_the_check(fleet, model):
    set_up_with(fleet, "mkdir build && cp src/a build/a")
    cast(model, trunk=[bash("rm src/a"), says("done"), GIVES_UP])
    trunk = await fleet.run(merge=True, until="cat build/a")
    assert (trunk["outcome"], "not merged" in trunk["error"]) == ("failed", False)
    assert "and failed:\n\ncp: cannot stat" in model.of("trunk")[2].news[-1]


async def test_a_worker_in_a_subfolder_cannot_keep_a_file_from_the_check_by_untracking_it(fleet, model):
    cast(model, trunk=[bash("git rm --cached ../needs"), says("done"), GIVES_UP])
    trunk = await fleet.run(cwd=str(fleet.work / "src"), merge=True, until="! grep old ../needs")
    assert (model.of("trunk")[1].results, trunk["outcome"]) == (["rm 'needs'\n[exit status 0]"], "failed")


@pytest.mark.parametrize("is_discarded_first", [False, True])
async def test_the_owners_merge_of_a_plain_worktree_leaves_out_what_the_setup_made(fleet, model, is_discarded_first):
    set_up_with(fleet, "echo set | tee made edited needs")
    cast(model, trunk=[bash("echo mine | tee -a edited forced.log ignored.log; git add -f forced.log")])
    id = (await fleet.run(worktree=True))["id"]
    if is_discarded_first:
        await fleet.call("discard", id=id)
        await fleet.call("undo", id=id)
    assert [file["path"] for file in (await fleet.call("merge", id=id))["files"]] == ["edited", "forced.log"]
    assert (fleet.work / "edited").read_text() == "set\nmine\n"
