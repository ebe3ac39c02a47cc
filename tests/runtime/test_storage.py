import math
import os
import random

from fleetd.runtime import storage

MEGABYTE = random.Random(0).randbytes(1 << 20)


def test_each_part_counts_only_the_space_that_is_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "SECONDS", math.inf)
    state = tmp_path / "state"
    for name in ("journal.db", "journal.db-wal", "worktrees/w/deep/file", "daemon.log.1", "odd", "../outside"):
        (state / name).parent.mkdir(parents=True, exist_ok=True)
        (state / name).write_bytes(MEGABYTE)
    os.link(state / "worktrees/w/deep/file", state / "worktrees/twice")
    os.link(tmp_path / "outside", state / "worktrees/shared")
    (state / "worktrees/link").symlink_to(tmp_path)
    found = storage.measure(str(state))
    assert {part: round(size / 2**20) for part, size in found.parts.items()} == {
        "journal": 2,
        "worktrees": 1,
        "logs": 1,
        "other": 1,
    }
    assert (found.bytes, found.unfinished) == (sum(found.parts.values()), [])


def test_counting_stops_at_its_deadline_and_says_where(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "SECONDS", -1)
    (tmp_path / "worktrees/w").mkdir(parents=True)
    (tmp_path / "journal.db").write_bytes(MEGABYTE)
    assert storage.measure(str(tmp_path)).unfinished == ["worktrees"]
