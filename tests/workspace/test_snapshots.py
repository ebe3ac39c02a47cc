import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fleetd.protocol.errors import FleetError
from fleetd.workspace import capture, snapshots, undo
from fleetd.workspace.confine import Workspace
from fleetd.workspace.files import edit, write
from fleetd.workspace.snapshots import changes, collect, include, not_covered, patch, restore, take
from tests.support.folders import commit, git, lay_out, picture, refused


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "state" / "snapshots")


def kinds(listed):
    return {change.path: change.kind for change in listed}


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


def test_any_run_can_be_undone_exactly_and_the_undo_can_be_undone(ws, store):
    chance = random.Random(3)
    for _ in range(60):
        old, before = picture(ws.root), take(store, ws)
        scramble(ws.root, chance, 6)
        new, after = picture(ws.root), take(store, ws, like=before)
        assert restore(store, ws, before, after) == changes(store, ws, after, before)
        assert picture(ws.root) == old
        assert restore(store, ws, before, after) == []
        restore(store, ws, after, take(store, ws, like=after))
        assert picture(ws.root) == new


def test_git_applies_the_patch_of_any_run(ws, store, tmp_path):
    def contents(root):
        return {path: (mode & 0o100, data) for path, (mode, data) in picture(root).items() if data is not None}

    chance = random.Random(5)
    for n in range(60):
        copy = shutil.copytree(ws.root, tmp_path / str(n), symlinks=True)
        before = take(store, ws)
        scramble(ws.root, chance, 3)
        old, new = contents(copy), contents(ws.root)
        # git apply cannot itself turn a folder into a file, or write where a link was.
        swapped = any(path in picture(copy) and path not in old for path in new)
        if (
            old != new
            and not swapped
            and not any(os.path.islink(copy / path.split("/")[0]) for path in new.keys() - old)
        ):
            git(copy, "apply", stdin=patch(store, ws, before, take(store, ws)).encode())
            assert contents(copy) == new


def test_a_patch_is_small_and_names_what_it_cannot_show(ws, store, tmp_path):
    lines = [f"{n % 500}\n" for n in range(100_000)]
    lay_out(ws.root, {"long": "".join(lines), "churn": "".join(lines[:30_000])})
    copy, before = shutil.copytree(ws.root, tmp_path / "copy"), take(store, ws)
    churned = "".join(f"{line}x\n" for line in lines[:30_000])
    lines[50_000] = "changed\n"
    lay_out(
        ws.root,
        {"long": "".join(lines), "churn": churned, "bin": b"\0", "caf\udce9": b"\xe9", "huge": "x\n" * 2_000_000},
    )
    text = patch(store, ws, before, take(store, ws))
    assert "@@ -49998,7 +49998,7 @@\n 497\n 498\n 499\n-0\n+changed\n 1\n 2\n 3\n#" in text
    assert text.endswith(
        "# Not shown: bin (binary)\n# Not shown: caf\\udce9 (not UTF-8)\n# Not shown: huge (the change is too large)\n"
    )
    git(copy, "apply", stdin=text.encode())
    assert (copy / "churn").read_text() == churned


def test_undo_refuses_whole_and_names_what_changed_after_the_run(ws, store):
    lay_out(ws.root, {"a": "1", "b": "1", "c": "1", "other": "1"})
    before = take(store, ws)
    os.unlink(f"{ws.root}/c")
    lay_out(ws.root, {"a": "2", "b": "2", "c/made": "2", "d/made": "2"})
    after = take(store, ws)
    assert kinds(changes(store, ws, before, after)) == {
        "a": "modified", "b": "modified", "c": "deleted", "c/made": "added", "d/made": "added",
    }  # fmt: skip
    lay_out(ws.root, {"b": "3", "c/mine": "3", "d/mine": "3", "other": "3"})
    present = picture(ws.root)
    with refused(r"later changes to: b, c/mine\."):
        restore(store, ws, before, after)
    assert picture(ws.root) == present
    lay_out(ws.root, {"b": "1"})
    os.unlink(f"{ws.root}/c/mine")
    assert "b" not in kinds(restore(store, ws, before, after))
    assert {path: data for path, (_, data) in picture(ws.root).items()} == {
        "a": b"1", "b": b"1", "c": b"1", "d": None, "d/mine": b"3", "other": b"3",
    }  # fmt: skip


def test_undo_never_writes_through_a_link(ws, store, tmp_path):
    lay_out(ws.root, {"d/f": "1"})
    before = take(store, ws)
    os.unlink(f"{ws.root}/d/f")
    after = take(store, ws)
    os.rmdir(f"{ws.root}/d")
    Path(ws.root, "d").symlink_to("../home")
    with refused(r"later changes to: d\."):
        restore(store, ws, before, after)
    assert os.listdir(tmp_path / "home") == []


def test_an_undo_that_broke_off_can_be_finished(ws, store, monkeypatch):
    def disk_full(*_, **__):
        raise OSError(28, "No space left on device")

    lay_out(ws.root, {"a": "1", "b/c": "1"})
    old, before = picture(ws.root), take(store, ws)
    os.unlink(f"{ws.root}/a")
    shutil.rmtree(f"{ws.root}/b")
    lay_out(ws.root, {"a/x": "2", "b": "2", "locked/f": "2"})
    os.chmod(f"{ws.root}/locked", 0o555)
    after = take(store, ws)
    with monkeypatch.context() as patched:
        patched.setattr(undo, "fill", disk_full)
        with refused("No space left"):
            restore(store, ws, before, after)
    restore(store, ws, before, after)
    assert picture(ws.root) == old


def test_a_run_that_edits_gitignore_loses_nothing(ws, store):
    lay_out(ws.root, {".gitignore": ".env\ndata/\n", ".env": "key", "data/x/y": "rows", "src/a": "1", "b": "1"})
    old, before = picture(ws.root), take(store, ws)
    lay_out(ws.root, {".gitignore": "src\nb\n", "src/a": "2", "b": "2"})
    after = take(store, ws, like=before)
    assert set(kinds(changes(store, ws, before, after))) == {".gitignore", "src/a", "b"}
    restore(store, ws, before, after)
    assert picture(ws.root) == old


def test_ignored_files_that_the_tools_change_are_covered(ws, store):
    lay_out(ws.root, {".gitignore": ".env*\nbuild/\nout/\n", ".env": "A=1", "build/kept": "1", "build/x": "A=1"})
    old, before = picture(ws.root), take(store, ws)
    assert include(store, ws, before, ".gitignore") == before
    for path in (".env", "build/x"):
        for was, now in ("12", "23"):
            before = include(store, ws, before, path)
            edit(ws, path, was, now, False, {})
    made = (".env.local", "build/deep/new", "out/a/new", "out/a/second")
    for path in made:
        before = include(store, ws, before, path)
        write(ws, path, "x", {})
    new, after = picture(ws.root), take(store, ws, like=before)
    assert kinds(restore(store, ws, before, after)) == {".env": "modified", "build/x": "modified"} | dict.fromkeys(
        made, "deleted"
    )
    assert picture(ws.root) == old
    restore(store, ws, after, take(store, ws, like=after))
    assert picture(ws.root) == new


def test_tracked_and_small_ignored_files_are_covered_and_by_products_are_not(ws, store):
    commit(ws.root, {"pkg/dist/deep/kept.js": "1", "pkg/big.bin": "x" * 2_000_000})
    lay_out(ws.root, {".gitignore": ".env\n*.log\ndist/\n*.bin\n", "pkg/.env": "1", "pkg/run.log": "1"})
    for place in (ws, Workspace(f"{ws.root}/pkg")):
        old, before = picture(ws.root), take(store, place)
        shutil.rmtree(f"{ws.root}/pkg/dist")
        lay_out(ws.root, {"pkg/.env": "2", "pkg/big.bin": "2"})
        os.chmod(f"{ws.root}/pkg/run.log", 0o600)
        undone = restore(store, place, before, take(store, place, like=before))
        assert [os.path.basename(change.path) for change in undone] == [".env", "big.bin", "kept.js"]
        assert picture(ws.root) == old | {"pkg/run.log": (0o100600, b"1")}


def test_a_hidden_file_is_in_no_snapshot_even_if_git_tracks_it(ws, store):
    commit(ws.root, {"config.toml": "1"})
    lay_out(ws.root, {".gitignore": "*.toml\n.env", ".env": ""})
    hiding = Workspace(ws.root, (f"{ws.root}/config.toml",))
    before = take(store, hiding)
    lay_out(ws.root, {"config.toml": "2"})
    assert changes(store, hiding, before, take(store, hiding, like=before)) == []


def test_nested_repositories_are_covered_and_git_is_left_alone(ws, store):
    commit(ws.root, {"a": "1", ".gitattributes": "* text eol=crlf"})
    commit(f"{ws.root}/inner", {"b": "1\n"})
    old, before = picture(ws.root), take(store, ws)
    lay_out(ws.root, {"a": "2", "inner/b": "2\n"})
    assert set(kinds(restore(store, ws, before, take(store, ws)))) == {"a", "inner/b"}
    assert picture(ws.root) == old


def test_a_snapshot_says_what_it_leaves_out_and_undo_leaves_that_alone(ws, store, monkeypatch):
    monkeypatch.setattr(capture, "FILE_BYTES", 10)
    monkeypatch.setattr(capture, "MOST_FILES", 3)
    lay_out(ws.root, {".gitignore": "*.log", "a.log": "", "big": "x" * 11, ".git/HEAD": "", "z/1": "", "z/2": ""})
    os.mkfifo(f"{ws.root}/pipe")
    before = take(store, ws)
    *named, about_git = not_covered(store, ws, before)
    assert [sentence.rpartition(": ")[2] for sentence in named] == ["a.log.", "big.", "z/2.", "pipe."]
    assert "commits" in about_git
    monkeypatch.setattr(capture, "MOST_FILES", 100)
    lay_out(ws.root, {"big": "small"})
    assert changes(store, ws, before, take(store, ws)) == []


def test_unchanged_files_are_not_read_again_but_a_disguised_change_is_seen(ws, store, monkeypatch):
    lay_out(ws.root, {"a": "1", "b": "1"})
    monkeypatch.setattr(capture, "SETTLED_NANOSECONDS", -(10**9))
    before, status, reads = take(store, ws), os.stat(f"{ws.root}/a"), []
    contents = capture.contents
    monkeypatch.setattr(capture, "contents", lambda *args: reads.append(args) or contents(*args))
    assert (take(store, ws), reads) == (before, [])
    while os.stat(f"{ws.root}/a").st_ctime_ns == status.st_ctime_ns:
        lay_out(ws.root, {"a": "2"})
        os.utime(f"{ws.root}/a", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert kinds(changes(store, ws, before, take(store, ws))) == {"a": "modified"}


def test_snapshots_taken_at_once_agree_and_are_private(ws, store):
    lay_out(ws.root, {f"{n % 7}/{n}": str(n) for n in range(200)})
    with ThreadPoolExecutor(6) as threads:
        assert len(set(threads.map(lambda _: take(store, ws), range(6)))) == 1
    assert not any(mode & 0o077 for mode, _ in picture(os.path.dirname(store)).values())


def test_collecting_frees_the_rest_and_keeps_what_is_wanted(ws, store, monkeypatch):
    monkeypatch.setattr(capture, "SETTLED_NANOSECONDS", -(10**9))
    lay_out(ws.root, {"a": "1"})
    kept = take(store, ws)
    data = random.Random(1).randbytes(500_000)
    lay_out(ws.root, {"a": data})
    dropped = take(store, ws)
    assert collect(store, {kept, dropped}) == 0
    assert collect(store, {kept}) > len(data) > os.path.getsize(f"{store}/snapshots.db")
    with refused("no longer stored"):
        changes(store, ws, kept, dropped)
    after = take(store, ws)
    restore(store, ws, kept, after)
    restore(store, ws, after, kept)
    assert Path(ws.root, "a").read_bytes() == data


def test_a_damaged_store_is_named(ws, store):
    lay_out(store, {"snapshots.db": "rubbish" * 1000})
    with pytest.raises(FleetError, match="move that folder aside"):
        snapshots.take(store, ws)
