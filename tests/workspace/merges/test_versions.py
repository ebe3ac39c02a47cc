import os
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetd.workspace.merges import applying
from fleetd.workspace.merges.applying import apply
from fleetd.workspace.merges.combining import combine, conflict_state, unresolved
from fleetd.workspace.merges.versions import Checkout
from fleetd.workspace.paths.check_files import check_files
from tests.support.folders import commit, git, lay_out, picture

LINES = "".join(f"line {number}\n" for number in range(20))


@pytest.fixture
def pair(tmp_path, monkeypatch):
    """A repository's checkout and a worktree of it."""
    monkeypatch.setenv("HOME", str(tmp_path))
    commit(tmp_path / "folder", {"a.txt": LINES, "src/b.txt": "b\n", ".gitignore": "*.log\n"})
    git(tmp_path / "folder", "worktree", "add", "../worktree")
    return [Checkout(str(tmp_path / "store"), str(tmp_path / name)) for name in ("folder", "worktree")]


def files(checkout):
    return {path: entry for path, entry in picture(checkout.top).items() if ".git" not in path.split("/")}


def copy_over(source, target):
    new, old = source.record(), target.record()
    assert apply(target, target.edits(old, new)) == []


def test_a_version_has_uncommitted_files_but_not_ignored_ones_or_tools_leftovers(pair):
    folder, _ = pair
    before, index = folder.record(), picture(f"{folder.top}/.git")
    lay_out(folder.top, {"a.txt": "new", "é\n.txt": "", "x.log": "", "__pycache__/a.pyc": "", "p.egg-info/x": ""})
    os.unlink(f"{folder.top}/src/b.txt")
    assert [edit.path for edit in folder.edits(before, folder.record())] == ["a.txt", "src/b.txt", "é\n.txt"]
    assert "x.log" in [edit.path for edit in folder.edits(before, folder.record(ignored_too=True))]
    assert "x.log" not in [edit.path for edit in folder.edits(before, folder.record())]
    assert picture(f"{folder.top}/.git") == index


def test_bytes_stay_as_they_are_on_the_disk_and_no_program_of_the_repository_runs(pair, tmp_path):
    folder, worktree = pair
    git(folder.top, "config", "filter.rot.clean", f"touch {tmp_path}/ran; tr a-z n-za-m")
    commit(folder.top, {".gitattributes": "*.bat text eol=crlf\n*.sec filter=rot\n", "r.bat": "x\r\n", "k.sec": "abc"})
    os.unlink(tmp_path / "ran")
    copy_over(folder, worktree)
    assert (files(worktree), (tmp_path / "ran").exists()) == (files(folder), False)


def test_the_files_of_a_submodule_and_a_nested_repository_count_like_any_others(pair, tmp_path):
    folder, worktree = pair
    commit(tmp_path / "lib", {"lib.c": "c"})
    git(folder.top, "submodule", "add", str(tmp_path / "lib"))
    commit(f"{folder.top}/nested", {"n.txt": "n"})
    folder.record()
    lay_out(folder.top, {"lib/lib.c": "edited", "lib/new.c": "new"})
    copy_over(folder, worktree)
    assert files(worktree) == files(folder)


@pytest.mark.parametrize(
    "setting", [("update-index", "--split-index"), ("update-index", "--assume-unchanged", "a.txt")]
)
def test_an_unusual_index_hides_no_change(pair, setting):
    folder, worktree = pair
    git(folder.top, *setting)
    lay_out(folder.top, {"a.txt": LINES.upper()})
    copy_over(folder, worktree)
    assert files(worktree) == files(folder)


PATHS = st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map("/".join)
LAYOUTS = st.dictionaries(PATHS, st.sampled_from(["one", "two", "program", "link"]), max_size=4)


def arrange(top, layout):
    for name in "ab":
        path = f"{top}/{name}"
        if os.path.lexists(path):
            shutil.rmtree(path) if os.path.isdir(path) and not os.path.islink(path) else os.unlink(path)
    for name, kind in layout.items():
        if not any(name.startswith(f"{other}/") for other in layout):
            os.makedirs(os.path.dirname(path := f"{top}/{name}"), exist_ok=True)
            os.symlink("../src", path) if kind == "link" else lay_out(top, {name: kind})
            if kind == "program":
                os.chmod(path, 0o755)


@settings(max_examples=40)
@given(LAYOUTS, LAYOUTS)
def test_files_links_and_folders_can_replace_each_other(pair, old, new):
    folder, worktree = pair
    arrange(folder.top, old)
    arrange(worktree.top, new)
    copy_over(worktree, folder)
    assert files(folder) == files(worktree)


def edited_worktree(pair):
    folder, worktree = pair
    base = worktree.record()
    lay_out(worktree.top, {"a.txt": "theirs", "new/c.txt": "c", "src/b.txt": "b2"})
    return folder.open().edits(base, worktree.record())


@pytest.mark.parametrize("mine", ["src/b.txt", "new/c.txt", "new", "new/c.txt/inside"])
def test_nothing_is_written_if_one_of_the_persons_files_is_in_the_way(pair, mine):
    folder, edits = pair[0], edited_worktree(pair)
    lay_out(folder.top, {mine: "mine"})
    before = files(folder)
    assert (len(apply(folder, edits)), files(folder)) == (1, before)


def test_a_write_that_was_cut_short_is_finished_or_else_taken_back(pair):
    folder, edits = pair[0], edited_worktree(pair)
    before = files(folder)
    apply(folder, edits[:1])
    lay_out(folder.top, {"src/b.txt": "mine"})
    assert apply(folder, edits, is_resumed=True) == ["src/b.txt"]
    lay_out(folder.top, {"src/b.txt": "b\n"})
    assert files(folder) == before
    apply(folder, edits[:1])
    lay_out(folder.top, {"src/.fleetd-staged-0": "half"})
    assert (apply(folder, edits, is_resumed=True), files(folder)) == ([], files(pair[1]))


def test_a_full_disk_halfway_leaves_the_folder_as_it_was(pair, monkeypatch):
    folder, edits, fill = pair[0], edited_worktree(pair), applying.fill
    before = files(folder)

    def fails_for_one(folder, name, data, *more):
        if data == b"b2":
            raise OSError("No space left on device")
        fill(folder, name, data, *more)

    monkeypatch.setattr(applying, "fill", fails_for_one)
    with pytest.raises(OSError, match="space"):
        apply(folder, edits)
    assert files(folder) == before


def test_a_merge_follows_a_rename_and_marks_a_conflict_until_it_is_resolved(pair):
    folder, worktree = pair
    base = worktree.record()
    os.rename(f"{folder.top}/a.txt", f"{folder.top}/moved.txt")
    lay_out(folder.top, {"src/b.txt": "the folder's\n"})
    os.unlink(f"{folder.top}/.gitignore")
    lay_out(worktree.top, {"a.txt": LINES + "more\n", "src/b.txt": "the worker's\n", ".gitignore": "*.tmp\n"})
    combined = combine(worktree, base, yours := worktree.record(), folder.record())
    apply(worktree, worktree.edits(yours, combined.version))
    assert (files(worktree)["moved.txt"][1], combined.conflicts) == (
        (LINES + "more\n").encode(),
        [".gitignore", "src/b.txt"],
    )
    assert len(combined.messages) == 2
    conflicts = {path: conflict_state(worktree.top, path) for path in combined.conflicts}
    lay_out(worktree.top, {"src/b.txt": files(worktree)["src/b.txt"][1] + b"touched\n"})
    assert unresolved(worktree.top, conflicts) == combined.conflicts
    lay_out(worktree.top, {"src/b.txt": "both\n", ".gitignore": "*.tmp\n\n"})
    assert unresolved(worktree.top, conflicts) == []


def test_tests_and_build_configuration_are_told_from_other_files():
    checks = ["tests/a.py", "x/test_a.py", "a_test.go", "a.spec.ts", "FooTest.java", "Makefile", "x/conftest.py"]
    others = ["src/contest.py", "latest.txt", "Latest.java", "docs/testing.md", "src/attests/a.py"]
    assert check_files(checks + others) == checks
