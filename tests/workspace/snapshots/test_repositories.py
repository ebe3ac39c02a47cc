import os

import pytest

from tests.support.folders import commit, git, lay_out, picture, refused
from tests.support.turns import files_of, git_picture, kinds, reasons, shell

PRUNE = "git reflog expire --expire=now --all; git gc -q --prune=now"


@pytest.fixture(autouse=True)
def repository(ws):
    """A branch, a tag, three stashes and a staged file, none of which exists anywhere else."""
    commit(ws.root, {"a": "1\n", "b": "1\n", "sparse": "1\n"})
    shell(
        ws.root,
        """git switch -qc topic; echo topic | tee a t; git add .; git commit -qm topic; git tag -am note v1
        git switch -q main; for n in 1 2 3; do echo stash $n > b; git stash push -qm "number $n"; done
        echo staged > s; git add s; echo unstaged > s; git update-index --skip-worktree sparse""",
    )


def state(root):
    git(root, "fsck", "--no-dangling", "--no-reflogs")
    return files_of(root), git_picture(root)


HARM = [
    f"git branch -D topic; git tag -d v1; {PRUNE}",
    "git stash drop stash@{1}",
    "git stash drop stash@{2}; git stash drop; echo new > a; git stash",
    f"git stash clear; {PRUNE}",
    f"git reset --hard; {PRUNE}",
    "git rm -q --cached --sparse sparse",
    "echo 2 > a; git commit -qam mine",
    "git commit -q --amend -m other",
    "git switch -qc work; echo 2 > new; git add -A; git commit -qm mine",
    "git switch -qf topic",
    "git switch -qf --detach topic; git branch -m main main/old",
    "git reset -q; echo clash > a; git commit -qam clash; ! git merge topic",
    "git reset -q --hard; echo clash > a; git commit -qam clash; ! git rebase topic",
]
DAMAGE = [
    "rm -rf .git/*",
    "rm -rf .git",
    "rm -rf .git/objects/*",
    "echo junk | tee .git/HEAD .git/index",
    "rm -rf .git/*; git init -qb main; git add .; git commit -qm afresh",
]


@pytest.mark.parametrize("packed", [False, True], ids=["loose", "packed"])
@pytest.mark.parametrize("command", HARM + DAMAGE)
def test_whatever_a_run_does_to_a_repository_is_undone_and_redone(ws, begin, command, packed):
    shell(ws.root, "git gc -q" if packed else "")
    old, status, turn = state(ws.root), git(ws.root, "status"), begin()
    for part in command.split("; "):
        turn.shell(part)
    new = command in HARM and state(ws.root)
    assert turn.finish().diff().git
    assert turn.undo().left_alone == []
    assert (state(ws.root), git(ws.root, "status")) == (old, status)
    if new:
        turn.undo()
        assert state(ws.root) == new
        turn.undo()
        assert state(ws.root) == old


def test_a_commit_that_only_the_reflog_held_comes_back(ws, begin):
    shell(ws.root, "git commit -q --allow-empty -m dropped; git reset -q --soft HEAD~")
    log = git(ws.root, "reflog")
    begin().shell(PRUNE).finish().undo()
    assert (git(ws.root, "reflog"), git(ws.root, "log", "-1", "--format=%s", "HEAD@{1}")) == (log, "dropped")


def test_the_persons_own_gc_takes_nothing_from_undo_or_redo(ws, begin):
    shell(ws.root, "git stash clear; git gc -q")
    old = state(ws.root)
    turn = begin().shell("git branch -D topic; git tag -d v1; echo 2 > a; git commit -qam mine").finish()
    new = state(ws.root)
    for expected in (old, new):
        shell(ws.root, PRUNE)
        turn.undo()
        assert git_picture(ws.root).get("refs/heads/topic") == expected[1].get("refs/heads/topic")
        assert state(ws.root)[1]["refs/heads/main"] == expected[1]["refs/heads/main"]


def test_a_branch_that_someone_has_moved_since_is_left_alone(ws, begin):
    turn = begin().shell("echo 2 > a; git commit -qm run a; git branch -D topic").finish()
    shell(ws.root, "echo mine > b; git commit -qm mine b")
    tip = git(ws.root, "rev-parse", "main")
    assert reasons(turn.undo()) == {"refs/heads/main": "changed_since", "index": "changed_since"}
    assert (git(ws.root, "rev-parse", "main"), shell(ws.root, "cat a b; git show topic:t")) == (tip, "1\nmine\ntopic")


@pytest.mark.parametrize("switch", ["git switch -qf topic", "git switch -qc copy"])
def test_the_files_of_a_branch_that_the_person_switched_to_stay(ws, begin, switch):
    start = git(ws.root, "rev-parse", "main")
    turn = begin().shell("echo 2 > a; git rm -q b; git commit -qam run").finish()
    shell(ws.root, switch)
    present = files_of(ws.root), git(ws.root, "status")
    assert reasons(turn.undo())["a"] == "other_branch"
    assert ((files_of(ws.root), git(ws.root, "status")), git(ws.root, "rev-parse", "main")) == (present, start)


def test_the_runs_branch_stays_checked_out_once_the_person_has_committed_on_it(ws, begin):
    turn = begin().shell("git switch -qc work; echo 2 > a; git commit -qam run")
    shell(ws.root, "echo mine > b; git commit -qam mine")
    present = state(ws.root)
    turn.shell("echo 2 > later").finish().undo()
    assert state(ws.root) == present


def test_a_branch_that_is_checked_out_elsewhere_is_not_the_runs_and_never_moves(ws, begin, tmp_path):
    git(ws.root, "worktree", "add", tmp_path / "other", "topic")
    turn = begin()
    with turn.command():
        commit(tmp_path / "other", {"theirs": "1"})
        git(ws.root, "branch", "made")
    assert reasons(turn.finish().diff()) == {"refs/heads/topic": "others"}
    git(tmp_path / "other", "switch", "made")
    present = state(ws.root)
    turn.undo()
    assert state(ws.root) == present


def test_a_repository_that_the_run_made_goes_unless_it_has_been_used(ws, begin):
    old, turn = picture(ws.root), begin().shell("git clone -q --no-local . copy; touch copy/new")
    turn.shell("cd copy; git add new; git commit -qm new").finish()
    new = state(f"{ws.root}/copy")
    assert kinds(turn.undo().git)["copy/.git"] == "deleted"
    assert picture(ws.root) == old
    turn.undo()
    assert state(f"{ws.root}/copy") == new
    shell(ws.root, "git -C copy commit -q --allow-empty -m mine")
    turn.undo()
    assert git(f"{ws.root}/copy", "log", "-2", "--format=%s") == "mine\nnew"


def test_a_submodule_is_put_back_too(ws, begin, tmp_path):
    commit(tmp_path / "library", {"code": "1"})
    git(ws.root, "submodule", "add", tmp_path / "library", "lib")
    old = state(ws.root), state(f"{ws.root}/lib")
    turn = begin().shell("cd lib; echo 2 > code; git commit -qam inner; cd ..; git commit -qam outer").finish()
    assert "refs/heads/main in .git/modules/lib" in kinds(turn.undo().git)
    assert (state(ws.root), state(f"{ws.root}/lib")) == old


def test_the_persons_settings_stay_and_undo_runs_none_of_them(ws, begin):
    turn = begin().shell("echo 2 > a; git commit -qam run; git stash drop; git config user.name mine")
    for hook in ("reference-transaction", "post-index-change"):
        lay_out(ws.root, {f".git/hooks/{hook}": f"#!/bin/sh\ntouch {ws.root}/ran"})
        os.chmod(f"{ws.root}/.git/hooks/{hook}", 0o755)
    turn.finish().undo()
    assert (shell(ws.root, "git config user.name"), os.path.exists(f"{ws.root}/ran")) == ("mine", False)


def test_an_undo_that_meets_a_lock_says_so_and_can_be_finished(ws, begin):
    old, turn = state(ws.root), begin().shell("git switch -qc work; echo 2 > a; git commit -qam run").finish()
    for lock in (".git/index.lock", ".git/refs/heads/work.lock"):
        lay_out(ws.root, {lock: ""})
        with refused("undo again to finish"):
            turn.undo()
        os.unlink(f"{ws.root}/{lock}")
    turn.undo()
    assert state(ws.root) == old


def test_the_modes_of_gits_own_files_come_back(ws, begin):
    before = picture(ws.root)
    begin().shell("chmod -R a-w .").finish().undo()
    assert picture(ws.root) == before


def test_scattered_changes_to_a_large_index_are_undone(ws, begin):
    commit(ws.root, {f"file{n:03}": str(n) for n in range(400)})
    before, turn = git_picture(ws.root), begin()
    turn.shell("git rm -q --cached file000 file2[01]?; echo >> file123; touch file300b z; git add file123 file300b z")
    turn.shell("git update-index --assume-unchanged file399; git rm -q --cached file05?").finish().undo()
    assert git_picture(ws.root) == before
