import os
import random
import shutil
from pathlib import Path

import pytest

from fleetd.workspace.paths.confine import Workspace
from fleetd.workspace.snapshots import contents
from tests.support.folders import commit, git, lay_out, picture, refused
from tests.support.turns import files_of, kinds, reasons, shell


def scramble(root, chance, moves):
    """Make, change and remove files, links and folders among a few names, so that they often trade places."""
    for _ in range(moves):
        path = Path(root)
        for _ in range(chance.randint(1, 3)):
            if path.is_symlink() or path.is_file():
                path.unlink()
            path.mkdir(exist_ok=True)
            path /= chance.choice(["a", "a.b", "é c", 'q"\n'])
        move = chance.choice(["file", "file", "file", "link", "remove", "folder"])
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)
        if move == "file":
            lines = chance.choices(["x\n", "y\r\n", "\n", "-- z\n", "\f\r."], k=chance.randrange(25))
            path.write_bytes("".join(lines).encode())
            path.chmod(chance.choice([0o644, 0o755]))
        elif move == "link":
            path.symlink_to(chance.choice(["a", "nowhere"]))
        elif move == "folder":
            path.mkdir(chance.choice([0o700, 0o755]))


def test_any_run_can_be_undone_exactly_and_the_undo_can_be_undone(ws, begin):
    chance = random.Random(3)
    for _ in range(40):
        old, turn = picture(ws.root), begin()
        for _ in range(2):
            with turn.command():
                scramble(ws.root, chance, 3)
        new, changed = picture(ws.root), kinds(turn.finish().diff().files)
        if turn.has_changes:
            assert kinds(turn.undo().files).keys() == changed.keys()
            assert picture(ws.root) == old
            assert kinds(turn.undo().files) == changed
            assert picture(ws.root) == new


def test_git_applies_the_patch_of_any_run(ws, begin, tmp_path):
    def contents(root):
        return {path: (mode & 0o100, data) for path, (mode, data) in picture(root).items() if data is not None}

    chance = random.Random(5)
    for n in range(60):
        copy, turn = shutil.copytree(ws.root, tmp_path / str(n), symlinks=True), begin()
        with turn.command():
            scramble(ws.root, chance, 3)
        old, new, patch = contents(copy), contents(ws.root), turn.finish().diff().patch
        # git apply cannot itself turn a folder into a file, or write where a link was.
        swapped = any(path in picture(copy) and path not in old for path in new)
        linked = any(os.path.islink(copy / path.split("/")[0]) for path in new.keys() - old)
        if old != new and not swapped and not linked:
            git(copy, "apply", stdin=patch.encode())
            assert contents(copy) == new


def test_a_patch_is_small_and_names_what_it_cannot_show(ws, begin, tmp_path):
    lines = [f"{n % 500}\n" for n in range(100_000)]
    lay_out(ws.root, {"long": "".join(lines), "churn": "".join(lines[:30_000])})
    copy, turn = shutil.copytree(ws.root, tmp_path / "copy"), begin()
    churned = "".join(f"{line}x\n" for line in lines[:30_000])
    lines[50_000] = "changed\n"
    with turn.command():
        lay_out(ws.root, {"long": "".join(lines), "churn": churned, "caf\udce9": b"\0", "huge": "x\n" * 2_000_000})
    text = turn.finish().diff().patch
    assert "@@ -49998,7 +49998,7 @@\n 497\n 498\n 499\n-0\n+changed\n 1\n 2\n 3\n#" in text
    assert text.endswith("# Not shown: caf\\udce9 (binary)\n# Not shown: huge (the change is too large)\n")
    git(copy, "apply", stdin=text.encode())
    assert (copy / "churn").read_text() == churned


@pytest.mark.parametrize(
    ("encoding", "line"), [("cp1252", "café crème"), ("utf-16", "Größe"), ("shift_jis", "ソースの一覧を表示する機能")]
)
def test_a_patch_shows_another_encoding_and_git_does_not_mix_utf_8_into_it(ws, begin, tmp_path, encoding, line):
    lay_out(ws.root, {"a": "1\n", "old": f"{line}\none\n".encode(encoding)})
    copy, turn = shutil.copytree(ws.root, tmp_path / "copy"), begin()
    with turn.command():
        lay_out(ws.root, {"a": "2\n", "old": f"{line}\n{line}!\n".encode(encoding)})
    patch = turn.finish().diff().patch
    assert f"{line}\n-one\n+{line}!\n" in patch
    git(copy, "apply", stdin=patch.encode())
    assert ((copy / "a").read_text(), (copy / "old").read_text(encoding)) == ("2\n", f"{line}\none\n")


def test_undo_refuses_whole_and_names_what_changed_after_the_run(ws, begin):
    lay_out(ws.root, {"a": "1", "b": "1", "c": "1", "other": "1"})
    turn = begin().shell("rm c; mkdir c d; printf 2 | tee a b c/made d/made").finish()
    assert kinds(turn.diff().files) == {
        "a": "modified", "b": "modified", "c": "deleted", "c/made": "added", "d/made": "added",
    }  # fmt: skip
    lay_out(ws.root, {"b": "3", "c/mine": "3", "d/mine": "3", "other": "3"})
    present = picture(ws.root)
    with refused(r"later changes to: b, c/mine\."):
        turn.undo()
    assert picture(ws.root) == present

    assert reasons(turn.undo(keep_later=True)) == {"b": "changed_since", "c": "changed_since"}
    assert shell(ws.root, "cat a b; echo; echo c/* d/*") == "13\nc/mine d/mine"
    turn.undo()
    assert picture(ws.root) == present

    lay_out(ws.root, {"b": "1"})
    os.unlink(f"{ws.root}/c/mine")
    assert "b" not in kinds(turn.undo().files)
    assert {path: data for path, (_, data) in picture(ws.root).items()} == {
        "a": b"1", "b": b"1", "c": b"1", "d": None, "d/mine": b"3", "other": b"3",
    }  # fmt: skip


def test_naming_paths_takes_back_exactly_those_and_saves_what_it_overwrites(ws, begin):
    lay_out(ws.root, {"a": "1", "b": "1", "docs/x": "1"})
    turn = begin().shell("printf 2 | tee a b docs/x docs/y").finish()
    lay_out(ws.root, {"a": "mine"})
    assert kinds(turn.undo("a", f"{ws.root}/docs/").files) == {
        "a": "modified",
        "docs/x": "modified",
        "docs/y": "deleted",
    }
    assert (shell(ws.root, "cat a b docs/*"), kinds(turn.diff().files)) == ("121", {"b": "modified"})
    assert not turn.undo("a").undone
    assert shell(ws.root, "cat a") == "mine"
    with refused("did not change nowhere"):
        turn.undo("b", "nowhere")
    assert shell(ws.root, "cat b") == "2"


def test_undo_never_writes_through_a_link(ws, begin, tmp_path):
    lay_out(ws.root, {"d/f": "1"})
    turn = begin().shell("rm d/f").finish()
    shell(ws.root, "rmdir d; ln -s ../home d")
    with refused(r"later changes to: d\."):
        turn.undo()
    assert os.listdir(tmp_path / "home") == []


def test_an_undo_that_broke_off_can_be_finished(ws, begin, monkeypatch):
    def disk_full(*_, **__):
        raise OSError(28, "No space left on device")

    lay_out(ws.root, {"a": "1", "b/c": "1"})
    old = picture(ws.root)
    turn = begin().shell("rm -r a b; mkdir a locked; touch a/x b locked/f; chmod 555 locked").finish()
    with monkeypatch.context() as patched:
        patched.setattr(contents, "fill", disk_full)
        with refused("No space left"):
            turn.undo()
    turn.undo()
    assert picture(ws.root) == old


def test_a_run_that_edits_gitignore_or_tags_a_folder_as_a_cache_loses_nothing(ws, begin):
    lay_out(ws.root, {".gitignore": ".env\ndata/\n", ".env": "key", "data/x/y": "rows", "src/a": "1", "b": "1"})
    old, turn = picture(ws.root), begin()
    turn.shell("printf 'src\\nb\\ndata' > .gitignore; touch data/pyvenv.cfg").shell("echo 2 | tee src/a b data/x/y")
    assert set(kinds(turn.finish().diff().files)) == {".gitignore", "src/a", "b", "data/x/y"}
    turn.undo()
    assert picture(ws.root) == old


def test_what_the_tools_change_is_covered_and_shown_even_in_a_folder_that_tools_make(ws, begin):
    lay_out(ws.root, {".gitignore": ".env*\nnode_modules\nout/\n", ".env": "1", "node_modules/x": "1"})
    old, turn = picture(ws.root), begin()
    made = (".env.local", "node_modules/deep/new", "out/a/new", "out/a/second")
    for path in (".env", "node_modules/x", "node_modules/x", *made):
        with turn.tool(path):
            lay_out(ws.root, {path: os.urandom(4).hex()})
    turn.shell("echo again > node_modules/x")
    new = picture(ws.root)
    changed = dict.fromkeys((".env", "node_modules/x"), "modified")
    assert kinds(turn.finish().undo().files) == changed | dict.fromkeys(made, "deleted")
    assert picture(ws.root) == old
    turn.undo()
    assert picture(ws.root) == new


def test_ignored_data_comes_back_and_what_a_build_made_is_summed_up(ws, begin):
    commit(ws.root, {"a": "1", "dist/tracked.js": "1\n", "node_modules/vendored": "1"})
    lay_out(ws.root, {".gitignore": "*.log\ndist/\ndata/\nnode_modules\n", "run.log": "1", "data/2026/rows": "1"})
    lay_out(ws.root, {".venv/.gitignore": "*\n", ".venv/lib/big": "1"})
    old, turn = files_of(ws.root), begin()
    turn.shell("rm -r data run.log .venv node_modules; echo 2 | tee dist/{tracked.js,a.js,b.js} new.log").finish()
    diff = turn.diff()
    assert list(kinds(diff.files)) == ["dist/tracked.js", "node_modules/vendored", "data/2026/rows", "run.log"]
    assert (diff.ignored, diff.removed, diff.lost) == (["dist/ (2 files)", "new.log"], [".venv"], [])
    assert "-1\n+2\n" in diff.patch
    assert "# Not shown: data/2026/rows (in an ignored folder)" in diff.patch
    assert turn.undo().ignored == diff.ignored
    assert files_of(ws.root) == {path: state for path, state in old.items() if not path.startswith(".venv")}


def test_a_turn_that_only_builds_and_looks_at_git_is_no_checkpoint(ws, begin):
    commit(ws.root, {"a": "1", ".gitignore": "build/\n"})
    turn = begin().shell("mkdir build __pycache__; touch a build/x __pycache__/a.pyc; git status").finish()
    assert not turn.has_changes


def test_a_hidden_file_is_in_no_snapshot_even_if_git_tracks_it(ws, begin):
    commit(ws.root, {"config.toml": "1"})
    turn = begin(Workspace(ws.root, (f"{ws.root}/config.toml",)))
    assert not turn.shell("echo 2 > config.toml").finish().has_changes


def test_nested_repositories_are_covered_and_git_is_left_alone(ws, begin):
    commit(ws.root, {"a": "1", ".gitattributes": "* text eol=crlf"})
    commit(f"{ws.root}/inner", {"b": "1\n"})
    old, turn = picture(ws.root), begin().shell("echo 2 | tee a inner/b").finish()
    assert set(kinds(turn.undo().files)) == {"a", "inner/b"}
    assert picture(ws.root) == old
