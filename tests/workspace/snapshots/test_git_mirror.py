"""Undo in a repository that is too large to copy, whose files are kept by links to git's objects."""

import os
import time
from pathlib import Path

import pytest

from fleetd.workspace.sandbox.link_index import link_index
from fleetd.workspace.snapshots import cleanup, contents, git_mirror
from fleetd.workspace.snapshots.git_blobs import blob_name
from fleetd.workspace.snapshots.git_index import tracked_files
from fleetd.workspace.snapshots.store import digest_of, opened
from tests.support.folders import commit, git, lay_out
from tests.support.turns import files_of, git_picture, kinds, shell

FILES = {"a": b"first\n", "deep/b": b"second\n", "deep/er/c": b"third\n"}
both_kinds = pytest.mark.parametrize("pack", ["true", "git gc -q"], ids=["loose", "packed"])


@pytest.fixture(autouse=True)
def every_repository_is_large(monkeypatch):
    monkeypatch.setattr(git_mirror, "MOST_COPIED_FILES", 0)
    monkeypatch.setattr(git_mirror, "_FEW_LOOSE", 0)


def trust_index(root):
    """An entry counts only if the index was written after the file."""
    os.utime(f"{root}/.git/index", ns=(0, time.time_ns() + 10**9))


def is_stored(folder, data):
    with opened(folder) as store:
        return store.has(digest_of(data))


@both_kinds
def test_what_git_holds_is_neither_read_nor_stored(ws, store, begin, monkeypatch, pack):
    commit(ws.root, FILES)
    shell(ws.root, f"{pack}; echo uncommitted > deep/b")
    trust_index(ws.root)
    read, keep = [], contents.ContentSaver._keep_file
    monkeypatch.setattr(contents.ContentSaver, "_keep_file", lambda *args: read.append(args[2]) or keep(*args))
    turn = begin()
    assert {b"a", b"b", b"c"}.intersection(read) == {b"b"}
    assert (is_stored(store, b"first\n"), is_stored(store, b"uncommitted\n")) == (False, True)
    diff = turn.shell("echo more >> a; touch deep/er/c").finish().diff()
    assert (kinds(diff.files), " first\n+more\n" in diff.patch) == ({"a": "modified"}, True)


def test_a_file_that_the_index_is_out_of_date_for_is_read_but_not_stored(ws, store, begin):
    commit(ws.root, FILES)
    shell(ws.root, "cp a copy; mv copy a")
    turn = begin()
    assert not is_stored(store, b"first\n")
    turn.shell("rm a").finish().undo()
    assert Path(ws.root, "a").read_bytes() == b"first\n"


@both_kinds
@pytest.mark.parametrize(
    "harm",
    [
        "rm -rf .git *",
        "git rm -qr .; git commit -q --amend --allow-empty -m x; git reflog expire --expire=now --all;"
        "git gc -q --prune=now",
        "chmod +x a; mv deep elsewhere; git add -A; git commit -qm moved",
    ],
)
@pytest.mark.parametrize("earlier_turns", [0, 1])
def test_undo_brings_everything_back_whatever_happened_to_git(ws, store, begin, pack, harm, earlier_turns):
    commit(ws.root, FILES)
    shell(ws.root, pack)
    trust_index(ws.root)
    for _ in range(earlier_turns):
        begin().finish()
        cleanup.collect(store, set(), True)
    before = files_of(ws.root), git_picture(ws.root)
    turn = begin().shell(harm).finish()
    cleanup.tidy(store, False)
    cleanup.collect(store, {turn.id}, False)
    assert turn.undo().lost == []
    assert (files_of(ws.root), git_picture(ws.root)) == before
    git(ws.root, "fsck", "--no-dangling")


@both_kinds
def test_files_that_git_converts_come_back_byte_for_byte(ws, begin, pack):
    shell(ws.root, "git init -q; for way in clean smudge; do git config filter.rot.$way 'tr a-z n-za-m'; done")
    rules = "secret filter=rot\nwindows text\nebcdic working-tree-encoding=IBM037\n"
    files = {"secret": b"hello\n", "windows": b"a\r\nb\n", "ebcdic": "hi\n".encode("cp037"), "once": b"a\r\n"}
    lay_out(ws.root, files | {".gitattributes": rules})
    shell(ws.root, "git -c core.autocrlf=true add once; git add .gitattributes secret windows ebcdic; git commit -qm x")
    shell(ws.root, pack)
    trust_index(ws.root)
    before = files_of(ws.root)
    begin().shell("rm -rf .git *").finish().undo()
    assert files_of(ws.root) == before


def test_objects_that_another_repository_holds_are_not_relied_on(ws, begin, tmp_path):
    commit(other := tmp_path / "other", FILES)
    shell(ws.root, f"git clone -q --shared {other} .")
    trust_index(ws.root)
    before = files_of(ws.root)
    begin().shell(f"rm -rf {other} *").finish().undo()
    assert files_of(ws.root) == before


def test_a_file_is_named_as_lost_if_its_object_was_overwritten_too(ws, begin):
    commit(ws.root, FILES)
    diff = begin().shell("chmod -R u+w .git; find .git/objects -type f | xargs truncate -s0; rm a").finish().diff()
    assert "a" in diff.lost


def test_a_mirror_goes_once_git_has_replaced_its_objects(ws, store, begin):
    commit(ws.root, FILES)
    begin().finish()
    (old,) = os.listdir(f"{store}/links/mirrors")
    shell(ws.root, "git gc -q")
    begin().finish()
    cleanup.collect(store, set(), True)
    (new,) = os.listdir(f"{store}/links/mirrors")
    cleanup.collect(store, set(), False)
    assert (old != new, os.listdir(f"{store}/links/mirrors")) == (True, [])


@both_kinds
def test_the_sandbox_tells_a_mirrors_links_from_those_of_a_local_clone(ws, store, begin, tmp_path, pack):
    commit(ws.root, FILES)
    shell(ws.root, pack)
    begin()
    with link_index(ws.root, frozenset(), f"{store}/links") as index:
        assert index.names() == []
    shell(ws.root, f"git clone -q . {tmp_path}/clone")
    with link_index(ws.root, frozenset(), f"{store}/links") as index:
        assert {count for _, count, _ in index.names()} == {2}


@pytest.mark.parametrize("most_copied", [0, 1_000], ids=["in a mirror", "linked by itself"])
def test_a_pack_that_git_only_touches_is_not_named_as_lost(ws, begin, monkeypatch, most_copied):
    monkeypatch.setattr(git_mirror, "MOST_COPIED_FILES", most_copied)
    monkeypatch.setattr(contents, "SMALL_BYTES", 100)
    commit(ws.root, FILES)
    shell(ws.root, "git gc -q; touch -d 2001-01-01 .git/objects/pack/*")
    assert begin().shell("cp a again; git add again").finish().diff().lost == []


@pytest.mark.parametrize("form", [2, 3, 4])
def test_each_format_of_the_index_is_read(ws, form):
    names = ["a", "deep/er/c", "deep/" + "long" * 40, "z"]
    commit(ws.root, dict.fromkeys(names, "same"))
    shell(ws.root, f"git update-index --index-version {form}; [ {form} = 2 ] || git update-index --skip-worktree a")
    trust_index(ws.root)
    found = tracked_files(f"{ws.root}/.git")
    assert [(os.fsdecode(path), blob) for path, _, blob in found] == [(n, blob_name(b"same")) for n in names]
    assert [version[0] == os.stat(Path(ws.root, os.fsdecode(path))).st_ino for path, version, _ in found] == [
        form == 2,
        *[True] * 3,
    ]
