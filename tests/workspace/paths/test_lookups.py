"""A remembered result holds until something that it was worked out from changes."""

import errno
import gc
import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from fleetd.protocol.errors import FleetError
from fleetd.workspace.git.runner import Git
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
    lookups.Remembered().get(list)
    assert not is_watched()


def test_a_watch_that_is_dropped_just_as_it_is_wanted_again_still_works(root, monkeypatch):
    events, add_watch = lookups._shared_events(), inotify.add_watch
    held = [events.watch(str(root), is_folder=True)]

    def add_and_drop(*args):
        number = add_watch(*args)
        held.clear()
        return number

    monkeypatch.setattr(inotify, "add_watch", add_and_drop)
    watch = events.watch(str(root), is_folder=True)
    events.catch_up()  # Another thread may do this at any moment.
    mark = events.mark(watch, "new")
    (root / "new").touch()
    events.catch_up()
    assert mark.has_changed


@pytest.mark.parametrize(
    ("call", "look", "path"), [("open", small_text, "real/deep/file"), ("scandir", lookups.entries, "real")]
)
def test_what_could_not_be_read_for_lack_of_descriptors_is_read_again(root, monkeypatch, call, look, path):
    def refuse(*_args, **_options):
        raise OSError(errno.EMFILE, "Too many open files")

    remembered = lookups.Remembered()
    remembered.get(list, "another key")
    with monkeypatch.context() as patch:
        patch.setattr(os, call, refuse)
        assert not remembered.get(lambda: look(str(root / path)))
    assert remembered.get(lambda: look(str(root / path)))


def test_a_result_that_did_without_a_failed_git_run_is_not_remembered(root):
    def work():
        with suppress(FleetError):
            return Git(str(root / ".git"), str(root))("rev-parse", "--verify", "missing")

    subprocess.run(["git", "init", "-q", root], check=True)
    remembered = lookups.Remembered()
    assert remembered.get(work) is None
    assert remembered.is_unwatched


def test_a_result_that_did_without_another_that_failed_is_not_remembered(root):
    def work():
        with suppress(ValueError):
            return lookups.Remembered().get(lambda: int(small_text(str(root / "real/deep/file"))))

    remembered = lookups.Remembered()
    assert remembered.get(work) is None
    (root / "real/deep/file").write_text("2")
    assert remembered.get(work) == 2
