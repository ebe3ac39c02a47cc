"""What git said is remembered, and every change that could alter its answer is noticed at once."""

import os
import subprocess

import pytest

from fleetd.workspace.git.runner import Git
from fleetd.workspace.git.surroundings import withheld
from tests.support.folders import commit, git, lay_out


@pytest.fixture
def top(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    lay_out(tmp_path / "home", {".config/git/ignore": ""})
    top = tmp_path / "top"
    commit(top, {"pkg/a": "", "lib/deep/b": "", "lib/edited": "1", "lib/kept.log": "1"})
    commit(top, {".gitignore": "*.log\n"})
    lay_out(top, {"lib/edited": "2", "loose/a": "", "loose/added/a": ""})
    return top


@pytest.fixture
def runs(monkeypatch):
    started, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda command, **more: started.append(command) or run(command, **more))
    return started


def shell(top, script):
    subprocess.run(["bash", "-ec", script], cwd=top, check=True)


def names(top):
    return {os.path.relpath(path, top) for path in withheld(str(top), [f"{top}/pkg", f"{top}/loose/added"])}


def test_git_is_not_asked_again_while_only_the_workspace_and_tracked_contents_change(top, runs):
    assert names(top) == {"loose/a"}
    lay_out(top, {"pkg/new/file": "", "pkg/.gitignore": "*", "lib/deep/b": "edited"})
    runs.clear()
    assert (names(top), runs) == ({"loose/a"}, [])


@pytest.mark.parametrize(
    ("script", "differs"),
    [
        ("touch new", "new"),
        ("touch lib/deep/new.log", "lib/deep/new.log"),
        ("mkdir lib/deep/new", "lib/deep/new"),
        ("touch loose/new", "loose/new"),
        ("rm loose/a", "loose/a"),
        ("git rm -q --cached lib/edited", "lib/edited"),
        ("git add loose/a", "loose/a"),
        ("echo 2 >> lib/kept.log", "lib/kept.log"),
        ("echo edited >> .gitignore", "lib/edited"),
        ("echo edited > lib/.gitignore; git add lib/.gitignore", "lib/edited"),
        ("mkdir -p .git/info; echo edited >> .git/info/exclude", "lib/edited"),
        ("echo edited >> ~/.config/git/ignore", "lib/edited"),
        ("echo edited > ~/list; git config core.excludesFile ~/list", "lib/edited"),
    ],
)
def test_a_change_to_what_is_withheld_is_noticed_at_once(top, script, differs):
    before = names(top)
    shell(top, script)
    assert names(top) ^ before == {differs}


def test_a_virtualenv_that_ignores_itself_is_shown_whole_for_as_long_as_it_is_one(top):
    lay_out(top, {"env/pyvenv.cfg": "", "env/.gitignore": "*\n", "env/lib/a": ""})
    assert names(top) == {"loose/a"}
    (top / "env/pyvenv.cfg").unlink()
    assert names(top) == {"loose/a", "env"}


def test_a_new_file_in_a_submodule_is_noticed_at_once(top):
    commit(top.parent / "inner", {"src/a": ""})
    git(top, "submodule", "add", str(top.parent / "inner"))
    before = names(top)
    lay_out(top, {"inner/src/new": ""})
    assert names(top) ^ before == {"inner/src/new"}


def test_the_config_is_listed_once(top, runs):
    for _ in range(3):
        Git(f"{top}/.git")("rev-parse", "HEAD")
    assert sum("config" in command for command in runs) == 1


@pytest.mark.parametrize(
    ("before", "change"),
    [
        ("true", "git config filter.new.clean x"),
        ("true", "git config --file ~/.gitconfig filter.new.clean x"),
        ("git config include.path ~/more", "git config --file ~/more filter.new.clean x"),
        ("git config extensions.worktreeConfig true", "git config --worktree filter.new.clean x"),
        ("git config filter.new.clean x; mv .git/refs refs", "mv refs .git"),
        (
            "git config --file ~/more filter.new.clean x; git config includeIf.onbranch:b.path ~/more",
            "git checkout -qb b",
        ),
    ],
)
def test_a_new_filter_is_switched_off_at_once(top, before, change):
    shell(top, before)
    assert "new" not in Git(f"{top}/.git").filters()
    shell(top, change)
    assert "new" in Git(f"{top}/.git").filters()
