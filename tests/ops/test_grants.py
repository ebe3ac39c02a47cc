"""Added folders, passed variables, `hide`, `protect` and the agent's own /tmp, through a daemon."""

import os

import pytest

from fleetd_scripted import calls
from tests.support.folders import commit, lay_out
from tests.support.playing import play


def read(path):
    return calls("read", file_path=str(path))


def write(path, content="new"):
    return calls("write", file_path=str(path), content=content)


def grep(pattern, **more):
    return calls("grep", pattern=pattern, **more)


async def test_the_file_tools_read_an_added_folder_and_nothing_beside_it(fleet):
    lay_out(fleet.root, {"specs/a/api.md": "THE-SPEC", "other/b.md": "PRIVATE"})
    specs = fleet.root / "specs"
    (specs / "link").symlink_to("../other/b.md")
    replies = (read(specs / "a/api.md"), grep("SPEC|PRIV", path=str(specs)), calls("glob", pattern=f"{specs}/**/*.md"))
    said = await play(fleet, *replies, write(specs / "new"), read(specs / "link"), add_dirs=["../specs"])
    assert said[:3] == ["1\tTHE-SPEC", f"{specs}/a/api.md:1:THE-SPEC", f"{specs}/a/api.md"]
    assert "only read" in said[3]
    assert not (specs / "new").exists()
    assert "outside the workspace" in said[4]
    assert "--add-dir" in said[4]


@pytest.mark.parametrize("worktree", [False, True])
async def test_no_file_tool_reads_what_is_hidden_under_any_name(fleet, worktree):
    files = {"a/key.pem": "HUSH", "data/people/list": "HUSH", "AGENTS.md": "HUSH", "target": "HUSH", "open": "seen"}
    (fleet.work / "link").symlink_to("a/key.pem")
    (fleet.work / "other.pem").symlink_to("target")
    commit(fleet.work, files)
    names = ["a/key.pem", "data/people/list", "link", "target"]
    if not worktree:
        os.link(fleet.work / "data/people/list", fleet.work / "alias")
        names.append("alias")
    hide = ["*.pem", "data/people/", "AGENTS.md"]
    said = await play(fleet, *map(read, names), write("new.pem"), grep("."), read("a"), hide=hide, worktree=worktree)
    assert all("hidden from agents by `hide`" in text for text in said[:-2]), said
    assert said[-2:] == ["open:1:seen", "[a is an empty folder.]"]
    assert not any("HUSH" in str(request.body) for request in fleet.model.requests)


@pytest.mark.parametrize("worktree", [False, True])
async def test_no_file_tool_changes_what_is_protected(fleet, worktree):
    (fleet.work / "link").symlink_to("tests")
    (fleet.work / "Makefile").symlink_to("rules.mk")
    commit(fleet.work, {"tests/a": "old", "rules.mk": "old"})
    refused = map(write, ["tests/a", "tests/new", "link/a", "rules.mk", "ci/new/job"])
    said = await play(fleet, *refused, write("free"), protect=["tests", "Makefile", "ci/new"], worktree=worktree)
    assert ["protected by the owner" in text for text in said] == [True] * 5 + [False]


@pytest.mark.parametrize(
    ("params", "why"),
    [
        ({"protect": ["test"]}, "Did you mean tests?"),
        ({"protect": ["../other"]}, "outside the workspace"),
        ({"protect": ["*.nothing"]}, "matches 0 paths"),
        ({"hide": ["."]}, "the whole workspace"),
        ({"hide": ["!a"]}, "exception"),
        ({"add_dirs": ["missing"]}, "does not exist"),
        ({"env": {"A": "x" * 200_000}}, "Put the value in a file"),
        ({"pass_env": {"HOME": "/"}}, "the sandbox has its own"),
    ],
)
async def test_a_grant_that_cannot_be_kept_is_refused_at_spawn(fleet, params, why):
    lay_out(fleet.work, {"tests/a": ""})
    assert why in (await fleet.refusal("spawn", prompt="go", cwd=str(fleet.work), **params)).message


async def test_grep_takes_ripgreps_options(fleet):
    lay_out(fleet.work, {"a.go": "one\nNeedle\nthree\n", "b.py": "needle\nneedle(\n  x)\n"})
    asked = {
        "a.go:2:Needle\na.go-3-three": grep("needle", type="go", **{"-i": True, "-A": 1}),
        "a.go-one\na.go:Needle": grep("Needle", **{"-n": False, "-C": 1, "-A": 0}),
        "a.go:1\nb.py:2": grep("eedle", output_mode="count"),
        "b.py": grep("eedle", output_mode="files_with_matches", type="python"),
        "b.py:2:needle(\nb.py:3:  x)": grep(r"needle\(.*?\)", multiline=True),
        "a.go\nb.py": grep("NEEDLE", ignore_case=True, files_only=True, context=1),
    }
    *said, page = await play(fleet, *asked.values(), grep("eedle", head_limit=1, offset=1))
    assert said == list(asked)
    assert page.startswith("b.py:1:needle\n[There are more")
    assert "offset 2" in page
