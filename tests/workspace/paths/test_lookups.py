"""A remembered result holds until something that it was worked out from changes."""

import gc
import os
import re
from pathlib import Path

import pytest

from fleetd.workspace.paths import inotify, lookups, path_events
from fleetd.workspace.paths.gitconfig import small_text
from fleetd.workspace.paths.gitpaths import repositories


@pytest.fixture
def root(tmp_path):
    (tmp_path / "real/deep").mkdir(parents=True)
    (tmp_path / "real/deep/file").write_text("one")
    (tmp_path / "link").symlink_to("real")
    return tmp_path


def relink(root):
    (root / "link").unlink()
    (root / "link").symlink_to("elsewhere")


def write_through_a_hard_link(root):
    (root / "other").hardlink_to(root / "real/deep/file")
    (root / "other").write_text("two")


@pytest.mark.parametrize(
    "change",
    [
        lambda root: (root / "real/deep/file").write_text("two"),
        lambda root: (root / "real/deep/file").unlink(),
        lambda root: (root / "real/deep").rename(root / "moved"),
        lambda root: (root / "real").rename(root / "moved"),
        write_through_a_hard_link,
        relink,
    ],
)
def test_a_change_to_a_file_or_on_the_way_to_it_is_noticed_at_once(root, change):
    remembered, path = lookups.Remembered(), str(root / "link/deep/../deep/file")
    assert remembered.get(lambda: small_text(path)) == "one"
    (root / "real/deep/unrelated").write_text("x")
    assert remembered.is_current()
    change(root)
    assert not remembered.is_current()
    assert remembered.get(lambda: small_text(path)) == small_text(path) != "one"


def test_a_missing_path_is_watched_however_deep_it_is(root):
    remembered, path = lookups.Remembered(), root / "a/b/c"
    for folder in (root / "a", root / "a/b", path):
        assert not remembered.get(lambda: lookups.exists(str(path)))
        assert remembered.is_current()
        folder.mkdir()
    assert remembered.get(lambda: lookups.exists(str(path)))


def test_a_result_depends_on_the_remembered_results_that_it_used(root):
    repositories(str(root))
    outer = lookups.Remembered()
    assert str(root / "real/deep") not in outer.get(lambda: repositories(str(root)))
    (root / "real/deep/source.py").touch()
    assert outer.is_current()
    (root / "real/deep/.git").mkdir()
    assert str(root / "real/deep") in outer.get(lambda: repositories(str(root)))


def test_another_key_or_a_change_during_the_work_is_not_remembered(root):
    remembered = lookups.Remembered()
    assert [remembered.get(lambda key=key: key, key) for key in "ab"] == ["a", "b"]
    remembered.get(lambda: (lookups.exists(str(root / "new")), (root / "new").touch()))
    assert not remembered.is_current()


def test_nothing_is_remembered_when_notifications_were_dropped(root):
    remembered = lookups.Remembered()
    remembered.get(lambda: lookups.exists(str(root / "wanted")))
    (root / "a").touch()
    for _ in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) // 4 + 1):
        (root / "a").rename(root / "b")
        (root / "b").rename(root / "a")
    (root / "wanted").touch()
    assert remembered.get(lambda: lookups.exists(str(root / "wanted")))


@pytest.mark.parametrize("obstacle", ["no watches", "remote", "loop"])
def test_what_cannot_be_watched_is_worked_out_each_time(root, monkeypatch, obstacle):
    if obstacle == "no watches":
        monkeypatch.setattr(path_events, "_most_watches", lambda: 0)
    elif obstacle == "remote":
        monkeypatch.setattr(inotify, "_REMOTE", re.compile(""))
        inotify.is_remote.cache_clear()
    else:
        (root / "real/deep/loop").symlink_to("loop")
    remembered = lookups.Remembered()
    try:
        remembered.get(lambda: lookups.exists(str(root / "real/deep/loop")))
    finally:
        inotify.is_remote.cache_clear()
    assert remembered.is_unwatched
    assert remembered.get(lambda: "again") == "again"


def test_a_forgotten_result_gives_its_watches_back(root):
    def is_watched():
        inode = f"ino:{(root / 'real/deep').stat().st_ino:x} "
        return any(inode in small_text(f"/proc/self/fdinfo/{name}") for name in os.listdir("/proc/self/fdinfo"))

    remembered = lookups.Remembered()
    remembered.get(lambda: lookups.entries(str(root / "real/deep")))
    assert is_watched()
    del remembered
    gc.collect()
    assert not is_watched()
