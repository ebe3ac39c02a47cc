"""Filtered files (git-crypt, LFS and the like) in worktrees and in the sandbox."""

import base64
import os
import shutil
from pathlib import Path

import pytest

from fleetd.workspace.sandbox import bubblewrap
from fleetd_scripted import calls, says
from tests.support.commands import need_sandbox
from tests.support.folders import commit, git, lay_out
from tests.support.playing import bash, cast, results
from tests.support.programs import need

ODD = 'a "b"\né.conf'


@pytest.fixture(autouse=True)
async def repository(fleet, monkeypatch):
    await need_sandbox()
    monkeypatch.setenv("HOME", str(fleet.home))
    lay_out(fleet.home, {".gitconfig": "[user]\nname = test\nemail = test@example.invalid\n"})
    commit(fleet.work, {"a": "1\n"})


def use_filter(fleet, *scope, clean="base64", smudge="base64 -d"):
    git(fleet.work, "config", *scope, "filter.My.vault.clean", clean)
    git(fleet.work, "config", *scope, "filter.My.vault.smudge", smudge)
    commit(fleet.work, {".gitattributes": "*.conf filter=My.vault\n", "prod.conf": "blue\n", ODD: "odd\n"})


def hidden_program(fleet):
    lay_out(fleet.home, {"vault": '#!/bin/sh\nexec base64 "$@"\n'})
    (fleet.home / "vault").chmod(0o755)
    return fleet.home / "vault"


def stored(fleet, agent, name="prod.conf"):
    return git(fleet.work, "cat-file", "blob", f"{agent['worktree']['branch']}:{name}")


@pytest.mark.parametrize("scope", ["--local", "--global"])
async def test_a_filtered_file_is_decoded_and_an_edit_is_encoded_once(fleet, model, scope):
    use_filter(fleet, scope)
    cast(model, trunk=[bash("touch *; git status -s; cat *.conf; echo red > prod.conf; git commit -qam red")])
    trunk = await fleet.run(worktree=True)
    assert results(model) == ["odd\nblue\n[exit status 0]"]
    assert base64.b64decode(stored(fleet, trunk)) == b"red\n"
    assert git(fleet.work, "diff", "--name-only", "main", trunk["worktree"]["branch"]) == "prod.conf"


@pytest.mark.parametrize(("command", "kept"), [("touch -d tomorrow *.conf", False), ("echo red > prod.conf", True)])
async def test_clean_up_tells_a_touched_filtered_file_from_an_edited_one(fleet, model, command, kept):
    use_filter(fleet)
    cast(model, trunk=[bash(command)])
    assert os.path.exists((await fleet.run(worktree=True))["cwd"]) == kept


async def test_a_filter_runs_only_in_the_sandbox(fleet, model):
    mark = fleet.home / "ran"
    use_filter(fleet, clean=f"touch {mark}; base64", smudge=f"touch {mark}; base64 -d")
    mark.unlink()
    cast(model, trunk=[bash("touch -d tomorrow prod.conf; cat prod.conf")])
    await fleet.run(worktree=True)
    assert (results(model), mark.exists()) == (["blue\n[exit status 0]"], False)


async def test_git_crypt_commits_in_a_worktree(fleet, model):
    need("git-crypt", "git-crypt")
    git(fleet.work, "crypt", "init")
    commit(fleet.work, {".gitattributes": "*.conf filter=git-crypt diff=git-crypt\n", "prod.conf": "blue\n"})
    cast(model, trunk=[bash("git status -s; cat prod.conf; echo red >> prod.conf; git commit -qam red")])
    trunk = await fleet.run(worktree=True)
    assert results(model) == ["blue\n[exit status 0]"]
    assert stored(fleet, trunk).startswith("\0GITCRYPT")
    git(fleet.work, "merge", trunk["worktree"]["branch"])
    assert (fleet.work / "prod.conf").read_text() == "blue\nred\n"
    assert (await fleet.call("prune", older_than=0))["kept"] == []
    assert (fleet.work / ".git/git-crypt/keys/default").exists()


async def test_lfs_files_have_their_content_unless_it_was_never_fetched(fleet, model):
    need("git-lfs", "git-lfs")
    git(fleet.work, "lfs", "install")
    commit(fleet.work, {".gitattributes": "*.bin filter=lfs -text\n", "absent.bin": "far\n"})
    shutil.rmtree(fleet.work / ".git/lfs/objects")
    lay_out(fleet.work, {"here.bin": "near\n"})
    git(fleet.work, "add", "here.bin")
    git(fleet.work, "commit", "-m", "here")
    (fleet.work / "absent.bin").unlink()
    for found in (fleet.work / ".git/lfs/objects").glob("*/*/*"):
        if found.read_text() == "far\n":
            found.unlink()
    cast(model, trunk=[bash("touch *; git status -s; head -qc 5 *.bin; echo new > here.bin; git commit -qam new")])
    trunk = await fleet.run(worktree=True)
    assert results(model) == ["versinear\n[exit status 0]"]
    assert stored(fleet, trunk, "here.bin").endswith("size 4")


async def test_a_file_whose_filter_is_out_of_reach_stays_as_stored_and_no_plaintext_is_committed(fleet, model):
    use_filter(fleet, clean=str(hidden_program(fleet)), smudge=f"{hidden_program(fleet)} -d")
    steps = ["touch *; echo 2 > a; git commit -qam two; cat prod.conf", "echo plain > new.conf; git add new.conf"]
    cast(model, trunk=[*map(bash, steps), calls("edit", file_path="prod.conf", old_string="Y", new_string="x")])
    trunk = await fleet.run(worktree=True)
    committed, added, edited = results(model)
    assert (committed, "failed" in added, "read-only" in edited) == ("Ymx1ZQo=\n[exit status 0]", True, True)
    assert git(fleet.work, "diff", "--name-only", "main", trunk["worktree"]["branch"]) == "a"


@pytest.mark.parametrize("scope", ["--local", "--global"])
async def test_a_filter_that_fails_in_the_persons_checkout_stops_the_commit(fleet, model, scope):
    use_filter(fleet, scope, clean=str(hidden_program(fleet)))
    git(fleet.work, "config", scope, "filter.My.vault.required", "false")
    cast(model, trunk=[bash("echo plain > prod.conf; git commit -qam leak")])
    await fleet.run()
    assert git(fleet.work, "cat-file", "blob", "HEAD:prod.conf") == "Ymx1ZQo="


async def test_a_global_filter_with_a_password_is_not_shown_and_global_attributes_apply(fleet, model):
    git(fleet.work, "config", "--global", "filter.vault.clean", "openssl enc -aes-256-cbc -pass pass:hush")
    lay_out(fleet.home, {".config/git/attributes": "*.conf filter=vault\n"})
    cast(model, trunk=[bash("git config -l; echo plain > new.conf; git add new.conf")])
    await fleet.run()
    assert ("hush" in results(model)[0], git(fleet.work, "ls-files")) == (False, "a")


async def test_a_filter_that_only_cleans_still_lets_files_be_checked_out(fleet, model):
    git(fleet.work, "config", "filter.strip.clean", "grep -v output")
    commit(fleet.work, {".gitattributes": "*.nb filter=strip\n", "a.nb": "code\noutput\n"})
    cast(model, trunk=[bash("rm a.nb; git checkout -q a.nb; cat a.nb")])
    await fleet.run()
    assert results(model) == ["code\n[exit status 0]"]


async def test_without_a_sandbox_no_filter_runs_and_nothing_is_encoded_twice(fleet, monkeypatch):
    use_filter(fleet)
    monkeypatch.setattr(bubblewrap, "_working", [])
    monkeypatch.setattr(bubblewrap, "_diagnose", lambda: "There is none.")
    guest = await fleet.call("guest", cwd=str(fleet.work), worktree=True)
    os.utime(f"{guest['cwd']}/prod.conf", (1, 1))
    assert (Path(guest["cwd"], "prod.conf").read_text(), git(guest["cwd"], "status", "-s")) == ("Ymx1ZQo=\n", "")
    await fleet.call("agent_cancel", id=guest["id"])
    await fleet.wait(guest["id"])
    assert not os.path.exists(guest["cwd"])


async def test_a_worktree_of_an_earlier_release_is_decoded_and_keeps_its_edits(fleet, model):
    use_filter(fleet)
    cast(model, trunk=[bash("echo mine > a*.conf"), says("one"), bash("cat *.conf; touch *; git diff --shortstat")])
    trunk = await fleet.run(worktree=True)
    shutil.rmtree(fleet.state / "worktrees-notes")
    lay_out(trunk["cwd"], {"prod.conf": "Ymx1ZQo=\n"})
    await fleet.call("message", id=trunk["id"], text="again")
    await fleet.wait(trunk["id"])
    assert results(model)[-1].startswith("mine\nblue\n 1 file changed")
