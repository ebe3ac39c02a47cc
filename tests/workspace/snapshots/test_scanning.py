import errno
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fleetd.workspace.paths import inotify
from fleetd.workspace.snapshots import cleanup, contents, scan, watching
from fleetd.workspace.snapshots.recording import ScanContext, observe
from fleetd.workspace.snapshots.recording_ids import parse_id
from fleetd.workspace.snapshots.store import Store, opened
from tests.support.folders import lay_out, picture, refused
from tests.support.turns import kinds, shell

LARGE = random.Random(1).randbytes(5 << 20)


def stored_bytes(folder):
    with opened(folder) as store:
        return store.size()


@pytest.fixture
def no_reflinks(monkeypatch):
    monkeypatch.setattr(contents.ContentSaver, "_reflink", lambda *_: b"")


@pytest.fixture
def too_large_to_copy(monkeypatch, no_reflinks):
    monkeypatch.setattr(contents, "COPY_BYTES", 1000)


def test_only_the_names_that_changed_are_looked_at(ws, begin, monkeypatch):
    lay_out(ws.root, {f"{a}/{b}/{c}": "1" for a in "xyz" for b in "xyz" for c in ("file", "other")})
    turn, looked_at, keep = begin(), [], contents.ContentSaver.keep
    monkeypatch.setattr(contents.ContentSaver, "keep", lambda *args: looked_at.append(args[2]) or keep(*args))
    turn.scan()
    lay_out(ws.root, {"y/z/file": "2"})
    turn.scan()
    assert looked_at == [b"file"]


@pytest.mark.parametrize("trouble", ["none", "no room for watches", "no queue", "overflow"])
def test_every_change_is_seen_with_or_without_notifications(ws, begin, monkeypatch, trouble):
    if trouble == "no room for watches":
        monkeypatch.setattr(watching, "_most_watches", lambda: 2)
    elif trouble == "no queue":
        monkeypatch.setattr(inotify, "open_queue", lambda: None)
    elif trouble == "overflow":
        monkeypatch.setattr(inotify, "read_events", lambda _: [(inotify.OVERFLOWED, b"")])
    lay_out(ws.root, {"a/deep/er/f": "a", "b/deep/er/f": "b", "c/deep/f": "c"})
    old, turn = picture(ws.root), begin()
    turn.shell("mv a t; mv b a; mv t b; mkdir -p new/deep; mv c d").shell("touch new/deep/f; echo 2 > d/deep/f")
    assert len(turn.finish().diff().files) == 5
    turn.undo()
    assert picture(ws.root) == old


def test_unchanged_files_are_not_read_again_but_a_disguised_change_is_seen(ws, begin, monkeypatch):
    lay_out(ws.root, {"a": "content", "b": "content"})
    monkeypatch.setattr(contents, "SETTLED_NANOSECONDS", -(10**9))
    begin().finish()
    status, stored, put = os.stat(f"{ws.root}/a"), [], Store.put
    monkeypatch.setattr(Store, "put", lambda store, data: stored.append(data) or put(store, data))
    turn = begin()
    assert b"content" not in stored
    with turn.command():
        while os.stat(f"{ws.root}/a").st_ctime_ns == status.st_ctime_ns:
            lay_out(ws.root, {"a": "CONTENT"})
            os.utime(f"{ws.root}/a", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert kinds(turn.finish().diff().files) == {"a": "modified"}


def test_a_large_file_that_is_deleted_or_overwritten_comes_back(ws, begin):
    lay_out(ws.root, {".gitignore": "*.bin", "deleted.bin": LARGE, "overwritten": LARGE[1:]})
    old, turn = picture(ws.root), begin().shell("rm deleted.bin; echo 2 > overwritten").finish()
    assert turn.diff().lost == []
    turn.undo()
    assert picture(ws.root) == old


def test_past_the_size_of_a_copy_a_deleted_file_comes_back_and_an_overwritten_one_is_named(
    ws, begin, store, too_large_to_copy
):
    lay_out(ws.root, dict.fromkeys(("deleted", "moved", "overwritten", "replaced", "untouched"), LARGE))
    turn = begin().shell("rm deleted; mv moved there; echo 2 > overwritten; sed -i 1d replaced").finish()
    cleanup.tidy(store, False)
    assert (turn.diff().lost, os.stat(f"{ws.root}/untouched").st_nlink) == (["overwritten"], 1)
    assert turn.undo().lost == ["overwritten"]
    intact = [file.name for file in sorted(Path(ws.root).iterdir()) if file.read_bytes() == LARGE]
    assert intact == ["deleted", "moved", "replaced", "untouched"]
    turn.undo()
    assert shell(ws.root, "echo *") == "overwritten replaced there untouched"


def test_a_large_file_on_another_disk_is_named_as_lost_and_is_never_removed(ws, begin, monkeypatch, too_large_to_copy):
    def other_disk(*_, **__):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", other_disk)
    lay_out(ws.root, {"big": LARGE})
    done = begin().shell("mv big moved").finish().undo()
    assert (done.lost, done.left_alone[0].reason, os.listdir(ws.root)) == (["big"], "cannot_save", ["moved"])


def test_ignored_data_has_a_budget_of_its_own_and_is_linked_past_it(ws, begin, monkeypatch, no_reflinks):
    monkeypatch.setattr(contents, "IGNORED_BYTES", 15)
    lay_out(ws.root, {".gitignore": "data", "data/1": "x" * 10, "data/2": "y" * 10, "source": "z" * 100})
    old, turn = picture(ws.root), begin()
    assert [os.stat(f"{ws.root}/{name}").st_nlink for name in ("data/1", "data/2", "source")] == [1, 2, 1]
    turn.shell("rm -r data; echo > source").finish().undo()
    assert picture(ws.root) == old


def test_what_is_past_the_limits_is_named_and_so_is_its_loss(ws, begin, monkeypatch):
    monkeypatch.setattr(scan, "MOST_FILES", 3)
    lay_out(ws.root, {"a": "", "b": "", "z/1": ""})
    os.mkfifo(f"{ws.root}/pipe")
    diff = begin().shell("rm -r z pipe").finish().diff()
    assert ([gap.rpartition(": ")[2] for gap in diff.not_covered], diff.lost) == (["z."], ["z"])


def test_turns_can_begin_at_once_and_the_store_is_private(ws, begin, store):
    lay_out(ws.root, {f"{n % 7}/{n}": str(n) for n in range(200)} | {"large": LARGE})
    old = picture(ws.root)
    with ThreadPoolExecutor(6) as threads:
        turn, *_ = threads.map(lambda _: begin(), range(6))
    turn.shell("rm -r *").finish().undo()
    assert picture(ws.root) == old
    assert not any(mode & 0o077 for mode, _ in picture(os.path.dirname(store)).values())


def test_collecting_frees_the_rest_and_keeps_what_is_wanted(ws, begin, store, no_reflinks):
    lay_out(ws.root, {"a": "1", "large": LARGE})
    kept = begin().shell("echo 2 > a").finish()
    dropped = begin().shell("rm large").finish()
    open_turn = begin().shell("echo 3 > b")
    cleanup.collect(store, {kept.id, dropped.id, open_turn.id}, False)
    assert dropped.diff().lost == []
    assert cleanup.collect(store, {kept.id, open_turn.id}, False) > len(LARGE)
    with refused("no longer stored"):
        dropped.diff()
    open_turn.shell("rm a").finish().undo()
    kept.undo()
    assert shell(ws.root, "cat *") == "1"


def test_a_damaged_store_is_named(store, ws):
    lay_out(store, {"snapshots.db": "rubbish" * 1000})
    with refused("move that folder aside"):
        observe(store, ws, None, watching.Watches(), ScanContext())


def test_a_write_through_one_name_is_undone_for_the_files_other_names(ws, begin):
    lay_out(ws.root, {"a": "1\n", "deep/other": ""})
    os.link(f"{ws.root}/a", f"{ws.root}/deep/b")
    before = picture(ws.root)
    begin().shell("echo 2 >> a").finish().undo()
    assert picture(ws.root) == before


def test_a_large_file_that_keeps_changing_does_not_fill_the_disk(ws, store, begin, monkeypatch):
    monkeypatch.setattr(contents, "RECOPY_BYTES", 12 << 20)
    lay_out(ws.root, {"log": bytes(5 << 20)})
    before, turn = picture(ws.root), begin()
    for n in range(6):
        with turn.command():
            lay_out(ws.root, {"log": random.Random(n).randbytes(5 << 20)})
    assert stored_bytes(store) < 18 << 20
    turn.finish().undo()
    assert picture(ws.root) == before


@pytest.mark.parametrize("place", [0, len(LARGE) // 2, len(LARGE)])
def test_a_small_change_to_a_large_file_adds_little_and_survives_a_collection(ws, store, begin, no_reflinks, place):
    lay_out(ws.root, {"data": LARGE})
    begin().finish()
    size, data, turns = stored_bytes(store), LARGE, []
    for n in range(3):
        turns.append(begin())
        with turns[-1].command():
            lay_out(ws.root, {"data": (data := b"%sline %d\n%s" % (data[:place], n, data[place:]))})
        turns[-1].finish()
    assert stored_bytes(store) - size < len(LARGE) // 10
    cleanup.collect(store, {turn.id for turn in turns}, False)
    for turn in reversed(turns):
        turn.undo()
    assert Path(ws.root, "data").read_bytes() == LARGE
    assert cleanup.collect(store, set(), False) > len(LARGE)


def test_after_a_power_cut_the_changes_that_were_not_synced_are_still_the_runs(ws, store, begin):
    lay_out(ws.root, {"edited": "1", "deleted": "1", "theirs": "1"})
    turn = begin()
    lay_out(ws.root, {"theirs": "2"})
    turn.shell("echo 2 > edited").shell("rm deleted; echo > new")
    id = parse_id(turn.id)
    with opened(store) as open_store, open_store.database as database:
        assert id.newest != id.synced
        database.execute("DELETE FROM objects WHERE digest = ?", (id.newest,))
    turn.id, _ = observe(store, ws, turn.id, watching.Watches(), ScanContext())
    turn.finish().undo()
    assert {file.name: file.read_text() for file in Path(ws.root).iterdir()} == {
        "edited": "1",
        "deleted": "1",
        "theirs": "2",
    }
