import os
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from fleetd.protocol.agents import Access
from fleetd.protocol.errors import FleetError
from fleetd.workspace.files.grep import Query, grep
from fleetd.workspace.files.reading import read
from fleetd.workspace.files.search import glob
from fleetd.workspace.files.writing import edit, write
from fleetd.workspace.paths import confine
from fleetd.workspace.paths.confine import Workspace, check_workspace, hidden_within
from fleetd.workspace.paths.gitpaths import git_protected, repositories
from tests.support.folders import commit, git, lay_out, refused


def protected(root):
    return set(map(os.path.realpath, git_protected(repositories(root))))


@pytest.mark.parametrize(
    ("cwd", "saying"),
    [
        ("work", "absolute"),
        ("{}/missing", "does not exist"),
        ("{}/work/file", "not a folder"),
        ("{}/state/inner", "hidden"),
        ("{}/home", "home folder"),
        ("{}", "home folder"),
        ("{}/work/.git", "inside .git"),
        ("{}/a\0b", "character"),
    ],
)
def test_a_folder_that_is_no_place_to_write_is_refused(ws, tmp_path, cwd, saying):
    lay_out(tmp_path, {"work/file": "", "state/inner/x": "", "work/.git/HEAD": ""})
    with refused(saying):
        check_workspace(cwd.format(tmp_path), Access.WRITE, (str(tmp_path / "state"),))


def test_a_workspace_is_named_by_its_real_path(ws, tmp_path):
    (tmp_path / "link").symlink_to("work")
    assert check_workspace(f"{tmp_path}/link/", Access.WRITE, ()) == ws.root


def test_reading_the_home_folder_leaves_its_dot_files_hidden_also_from_children(ws, tmp_path):
    home = tmp_path / "home"
    lay_out(home, {".ssh/key": "secret", "notes/.plan": "open secret"})
    ws = Workspace(check_workspace(str(home), Access.READ, ()))
    assert hidden_within(ws) == [f"{home}/.ssh"]
    assert grep(ws, Query("secret", mode="files_with_matches")) == "notes/.plan"
    assert ".ssh" not in read(ws, ".").text + glob(ws, "**", None)
    with refused("hidden"):
        read(ws, "~/.ssh/key")
    with refused("hidden"):
        check_workspace(f"{home}/.ssh", Access.READ, tuple(hidden_within(ws)))


def test_from_above_the_whole_home_folder_is_hidden(ws, tmp_path):
    lay_out(tmp_path, {"home/notes": "secret"})
    assert hidden_within(Workspace(str(tmp_path))) == [f"{tmp_path}/home"]
    with refused("hidden"):
        read(Workspace(str(tmp_path)), "home/notes")
    assert {"/proc", "/run"} <= set(hidden_within(Workspace("/")))


def test_a_hidden_path_hides_what_is_below_it_but_not_a_workspace_inside_it(ws, tmp_path):
    lay_out(ws.root, {"a/state/key": "secret", "a/statement": "open secret"})
    ws = Workspace(ws.root, (str(tmp_path), f"{ws.root}/a/state"))
    assert grep(ws, Query("secret", mode="files_with_matches")) == "a/statement"
    for attempt in (lambda: read(ws, "a/state/key"), lambda: write(ws, "a/state/new", "", {})):
        with refused("hidden"):
            attempt()


@pytest.mark.parametrize("path", ["../home/key", "../home/none", "out/key", "link", "dangling", "../work-2/key"])
def test_nothing_outside_is_read_or_written_or_known_to_exist(ws, tmp_path, path):
    lay_out(tmp_path, {"home/key": "secret", "work-2/key": "secret"})
    for name, target in {"out": "../home", "link": "../home/key", "dangling": "../home/new"}.items():
        Path(ws.root, name).symlink_to(target)
    with refused("outside the workspace"):
        read(ws, path)
    with refused("outside the workspace"):
        write(ws, path, "x", {})
    assert "secret" not in grep(ws, Query("secret"))


def test_a_folder_swapped_for_a_link_meanwhile_leads_nowhere(ws, tmp_path):
    lay_out(tmp_path, {"home/file": "secret", "work/real/file": "plain"})
    root, done = Path(ws.root), threading.Event()
    (root / "link").symlink_to("../home")

    def swap():
        while not done.is_set():
            for name in ("real", "link"):
                with suppress(OSError):
                    (root / name).rename(root / "spot")
                    (root / "spot").rename(root / name)

    swapper = threading.Thread(target=swap)
    swapper.start()
    try:
        for n in range(200):
            with suppress(FleetError):
                assert "secret" not in read(ws, "spot/file").text
            assert "secret" not in grep(ws, Query("secret"))
            with suppress(FleetError):
                edit(ws, "spot/file", "secret", f"changed {n}", False, {})
    finally:
        done.set()
        swapper.join()
    assert (tmp_path / "home/file").read_text() == "secret"


def test_a_pipe_blocks_no_tool(ws):
    for name in ("pipe", ".gitignore"):
        os.mkfifo(f"{ws.root}/{name}")
    with refused("pipe, socket or device"):
        read(ws, "pipe")
    with refused("no regular file"):
        write(ws, "pipe", "x", {})
    assert grep(ws, Query("x")).startswith("No line matches")


@pytest.mark.parametrize(
    "path",
    [".git/config", ".git", "a/b/.git/hooks/x", "a/.GIT/config", "alias/x", "my hooks/x", "shared.conf", "lint.sh"],
)
def test_git_hooks_and_configuration_cannot_be_written(ws, path):
    lay_out(ws.root, {".git/config": "[include]\r\n\tpath = ../shared.conf # ours\r\n", "my hooks/old": ""})
    lay_out(ws.root, {"shared.conf": '\ufeff[Core]\nHooksPath = "my hooks"\n'})
    Path(ws.root, "alias").symlink_to(".git/hooks")
    Path(ws.root, "my hooks/pre-commit").symlink_to("../lint.sh")
    with refused("git"):
        write(ws, path, "x", {})
    assert write(ws, ".github/.gitignore", "x", {}).old_text is None


def test_submodules_worktrees_and_nested_repositories_are_protected_too(ws, tmp_path):
    commit(tmp_path / "library", {"a": ""})
    commit(ws.root, {"a": ""})
    git(ws.root, "submodule", "add", str(tmp_path / "library"), "deps/library")
    git(ws.root, "worktree", "add", str(tmp_path / "other"))
    git(ws.root, "config", "core.hooksPath", ".husky/_")
    commit(f"{ws.root}/vendor/clone", {"a": ""})
    expected = (
        ".git/hooks .git/config .git/commondir .git/config.worktree .git/worktrees/other/config.worktree .husky "
        ".git/modules/deps/library/hooks .git/modules/deps/library/config deps/library/.git vendor/clone/.git/hooks"
    )
    assert {f"{ws.root}/{path}" for path in expected.split()} <= protected(ws.root)
    assert {f"{tmp_path}/other/.git", f"{ws.root}/.git/hooks"} <= protected(f"{tmp_path}/other")


def test_a_workspace_that_was_renamed_is_not_made_again(ws):
    os.rename(ws.root, f"{ws.root}-renamed")
    for reach in (confine.locate_writable, confine.pin):
        with refused("no longer exists"):
            reach(ws, "src/new.py")
    assert not os.path.exists(ws.root)
