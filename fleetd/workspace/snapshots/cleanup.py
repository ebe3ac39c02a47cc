"""Freeing what no checkpoint needs. Call these only while no scan is under way."""

import os
from collections.abc import Iterable

from msgspec import ValidationError

from fleetd.workspace.snapshots import format1
from fleetd.workspace.snapshots.recording import files_of, steps_of
from fleetd.workspace.snapshots.records import Checkpoint, Node, Recording, State, is_folder
from fleetd.workspace.snapshots.store import Store, opened

GROWTH_BYTES = 512 << 20


def tidy(folder: str, is_recording: bool) -> bool:
    """Let go of the large files that were held only in case a run deleted them, unless a turn is still recorded.

    Returns whether the store has grown enough for a collection to be worth its time.
    """
    with opened(folder, alone=True) as store:
        if not is_recording:
            needed = store.database.execute("SELECT name FROM needed_links")
            _remove_all_but(store.links, {name.decode() for (name,) in needed})
        [(collected,)] = store.database.execute("SELECT total(bytes) FROM collected")
        return bool(_size(store) > collected + GROWTH_BYTES)


def collect(folder: str, keep: set[str], keep_latest: bool) -> int:
    """Drop all that these ids do not need, and say how many bytes that freed.

    The latest recording of a workspace only makes its next turn quicker, so it is kept only on request.
    """
    with opened(folder, alone=True) as store:
        latest = {root: id for root, id in store.latest().items() if keep_latest and os.path.isdir(root)}
        live = _Reachable(store)
        for id in keep:
            live.add(bytes.fromhex(id))
        links = set(live.links)
        for digest in latest.values():
            live.add(digest)
        with store.database as database:
            database.create_function("live", 1, live.objects.__contains__)
            [(freed,)] = database.execute("SELECT total(length(data)) FROM objects WHERE NOT live(digest)")
            database.execute("DELETE FROM objects WHERE NOT live(digest)")
            database.execute("DELETE FROM latest WHERE NOT live(recording)")
            for (name,) in database.execute("SELECT name FROM needed_links").fetchall():
                if name not in links:
                    database.execute("DELETE FROM needed_links WHERE name = ?", (name,))
        freed += _remove_all_but(store.files, {digest.hex() for digest in live.objects})
        freed += _remove_all_but(store.links, {name.decode() for name in links})
        with store.database as database:
            database.execute("DELETE FROM collected")
            database.execute("INSERT INTO collected VALUES (?)", (_size(store),))
        return int(freed)


class _Reachable:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.objects: set[bytes] = set()
        self.links: set[bytes] = set()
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
        self._add_states([*found.tops.values(), *found.pinned.values()])
        for repository in found.repositories.values():
            self.objects.add(repository.refs)
            self._add_states([repository.index])
        for name, step in steps_of(self._store, found).items():
            self.objects.add(name)
            self._add_states(files_of(step.changes))

    def _add_states(self, states: Iterable[State]) -> None:
        for entry in (state for state in states if isinstance(state, Node)):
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


def _size(store: Store) -> int:
    large = sum(entry.stat().st_size for entry in list(os.scandir(store.files)))
    return large + os.path.getsize(os.path.join(store.folder, "snapshots.db"))
