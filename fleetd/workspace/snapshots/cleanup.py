"""Freeing what no checkpoint needs. Call these only while no scan is under way. They can be killed at any moment."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import ValidationError

from fleetd.workspace.paths.undo_links import MIRRORS
from fleetd.workspace.snapshots import format1
from fleetd.workspace.snapshots.recording import files_of, steps_of
from fleetd.workspace.snapshots.recording_ids import parse_id
from fleetd.workspace.snapshots.records import Checkpoint, Node, Recording, State, is_folder
from fleetd.workspace.snapshots.store import Store, opened

GROWTH_BYTES = 512 << 20
_BATCH_OBJECTS = 2_000


def tidy(folder: str, is_recording: bool) -> bool:
    """Let go of the large files that were held only in case a run deleted them, unless a turn is still recorded.

    Returns whether the store has grown enough for a collection to be worth its time.
    """
    with opened(folder, alone=True) as store:
        if not is_recording:
            needed = store.database.execute("SELECT name FROM needed_links")
            _remove_all_but(store.links, {MIRRORS, *(name.decode() for (name,) in needed)})
        [(collected,)] = store.database.execute("SELECT total(bytes) FROM collected")
        return bool(_size(store) > collected + GROWTH_BYTES)


def collect(folder: str, keep: set[str], keep_latest: bool) -> int:
    """Drop all that these ids do not need, and say how many bytes that freed.

    The latest recording of a workspace only makes its next turn quicker, so it is kept only on request.
    """
    with opened(folder, alone=True) as store:
        latest = {root: id for root, id in store.latest().items() if keep_latest and os.path.isdir(root)}
        live = _Reachable(store)
        for id in map(parse_id, keep):
            for digest in {id.newest, id.synced}:
                live.add(digest)
        links = set(live.links)
        for digest in latest.values():
            live.add(digest)
        store.commit()  # It leaves syncing on, so no file is deleted before the rows that name it.
        with store.database as database:
            database.create_function("live", 1, live.objects.__contains__)
            database.execute("DELETE FROM chunked WHERE NOT live(digest)")
            database.execute("DELETE FROM latest WHERE NOT live(recording)")
            for (name,) in database.execute("SELECT name FROM needed_links").fetchall():
                if name not in links:
                    database.execute("DELETE FROM needed_links WHERE name = ?", (name,))
        for (digest,) in store.database.execute("SELECT digest FROM chunked").fetchall():
            live.objects.update(store.chunks(digest))
        freed = _delete_objects(store, live.objects)
        freed += _remove_all_but(store.files, {digest.hex() for digest in live.objects})
        freed += _remove_all_but(store.links, {MIRRORS, *(name.decode() for name in links)})
        if os.path.isdir(mirrors := os.path.join(store.links, MIRRORS)):
            freed += _remove_mirrors(mirrors, live.mirrors, links)
        with store.database as database:
            database.execute("DELETE FROM collected")
            database.execute("INSERT INTO collected VALUES (?)", (_size(store),))
        store.database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return freed


def _delete_objects(store: Store, live: set[bytes]) -> int:
    """Each transaction is short, so a collection that is stopped has still made progress."""
    dead = [row for row in store.database.execute("SELECT digest FROM objects") if row[0] not in live]
    before = store.size()
    for start in range(0, len(dead), _BATCH_OBJECTS):
        with store.database as database:
            database.executemany("DELETE FROM objects WHERE digest = ?", dead[start : start + _BATCH_OBJECTS])
    return before - store.size()


class _Reachable:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.objects: set[bytes] = set()
        self.links: set[bytes] = set()
        self.mirrors: set[bytes] = set()
        self._listings: set[bytes] = set()

    def add(self, digest: bytes) -> None:
        if not self._store.has(digest):
            return  # The owner has moved a damaged store aside, and this id was in it.
        self.objects.add(digest)
        try:
            found: Recording | Checkpoint = self._store.load(digest, Recording | Checkpoint)  # type: ignore[arg-type]
        except ValidationError:
            self.objects.update(format1.Snapshot(self._store, digest.hex()).objects())
            return
        if isinstance(found, Checkpoint):
            self._add_states(files_of(found.changes))
            return
        self.mirrors.update([found.mirror.name] if found.mirror else ())
        self._add_states([*found.tops.values(), *found.pinned.values()])
        for repository in found.repositories.values():
            self.objects.add(repository.refs)
            self._add_states([repository.index])
        for name, step in steps_of(self._store, found).items():
            self.objects.add(name)
            self._add_states(files_of(step.changes))

    def _add_states(self, states: Iterable[State]) -> None:
        for entry in (state for state in states if isinstance(state, Node) and not state.in_git):
            (self.links if entry.stamp else self.objects).add(entry.digest)
            if is_folder(entry) and entry.digest not in self._listings:
                self._listings.add(entry.digest)
                self._add_states(self._store.listing(entry).values())


def _remove_all_but(folder: str, names: set[str]) -> int:
    freed = 0
    for entry in list(os.scandir(folder)):
        if entry.name not in names:
            status = entry.stat()
            freed += status.st_size * (status.st_nlink == 1)
            os.unlink(entry)
    return freed


def _remove_mirrors(folder: str, in_use: set[bytes], links: set[bytes]) -> int:
    """Of a mirror that no recording uses, only those objects stay that a run has deleted from the repository."""
    freed, store_links = 0, os.path.dirname(folder)
    for name in os.listdir(folder):
        if f"{MIRRORS}/{name}".encode() not in in_use:
            for parent, _, files in os.walk(f"{folder}/{name}", topdown=False):
                prefix = os.path.relpath(parent, store_links)
                needed = {file for file in files if f"{prefix}/{file}".encode() in links}
                freed += _remove_all_but(parent, needed | set(os.listdir(parent)).difference(files))
                with suppress(OSError):
                    os.rmdir(parent)
    return freed


def _size(store: Store) -> int:
    packs = (pack.stat() for pack in Path(store.links, MIRRORS).glob("*/objects/pack/*"))
    large = sum(entry.stat().st_size for entry in list(os.scandir(store.files)))
    return large + store.size() + sum(pack.st_size for pack in packs if pack.st_nlink == 1)
