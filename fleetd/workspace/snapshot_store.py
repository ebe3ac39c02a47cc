"""Where snapshots are kept: one SQLite file of compressed objects, each named by the hash of its content."""

import fcntl
import hashlib
import os
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from fleetd.protocol.errors import wrong_state

_BATCH_BYTES = 16 << 20
_BUSY_SECONDS = 120
_SCHEMA = """
PRAGMA auto_vacuum = FULL;
CREATE TABLE IF NOT EXISTS objects (digest BLOB NOT NULL UNIQUE, data BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS taken (digest BLOB PRIMARY KEY);
CREATE TABLE IF NOT EXISTS folders (path BLOB PRIMARY KEY, listing BLOB NOT NULL, versions BLOB NOT NULL);
"""


def digest_of(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:20]


class Store:
    """Writes gather in memory and go out in short transactions, so that two snapshots can be taken at once.

    An object is always committed with or before whatever refers to it.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._objects: dict[bytes, bytes] = {}
        self._folders: list[tuple[bytes, bytes, bytes]] = []
        self._waiting = 0

    def put(self, data: bytes) -> bytes:
        digest = digest_of(data)
        known = self._database.execute("SELECT 1 FROM objects WHERE digest = ?", (digest,)).fetchall()
        if not known and digest not in self._objects:
            self._objects[digest] = zlib.compress(data, 1)
            self._waiting += len(self._objects[digest])
            if self._waiting > _BATCH_BYTES:
                self.commit()
        return digest

    def get(self, digest: bytes) -> bytes:
        packed = self._objects.get(digest)
        if packed is None:
            rows = self._database.execute("SELECT data FROM objects WHERE digest = ?", (digest,)).fetchall()
            if not rows:
                raise wrong_state("That snapshot is no longer stored, so it cannot be shown or put back.")
            packed = rows[0][0]
        return zlib.decompress(packed)

    def versions(self, folder: str) -> bytes | None:
        """What the last snapshot noted about a folder's files, so that unchanged ones are not read again."""
        rows = self._database.execute("SELECT versions FROM folders WHERE path = ?", (os.fsencode(folder),)).fetchall()
        return rows[0][0] if rows else None

    def note_versions(self, folder: str, listing: bytes, versions: bytes) -> None:
        self._folders.append((os.fsencode(folder), listing, versions))

    def commit(self, snapshot: bytes | None = None) -> None:
        with self._database as database:
            database.executemany("INSERT OR IGNORE INTO objects VALUES (?, ?)", self._objects.items())
            database.executemany("REPLACE INTO folders VALUES (?, ?, ?)", self._folders)
            if snapshot:
                database.execute("INSERT OR IGNORE INTO taken VALUES (?)", (snapshot,))
        self._objects, self._folders, self._waiting = {}, [], 0

    def taken(self) -> list[bytes]:
        return [digest for (digest,) in self._database.execute("SELECT digest FROM taken")]

    def drop_all_but(self, live: set[bytes]) -> int:
        """The bytes that this freed."""
        with self._database as database:
            database.create_function("live", 1, live.__contains__)
            [(freed,)] = database.execute("SELECT total(length(data)) FROM objects WHERE NOT live(digest)")
            database.execute("DELETE FROM objects WHERE NOT live(digest)")
            database.execute("DELETE FROM taken WHERE NOT live(digest)")
            database.execute("DELETE FROM folders WHERE NOT live(listing)")
        return int(freed)


@contextmanager
def opened(folder: str, *, alone: bool = False) -> Iterator[Store]:
    """`alone` waits for every other user, so that nothing is dropped under a snapshot in progress."""
    path = os.path.join(folder, "snapshots.db")
    try:
        with ExitStack() as stack:
            os.makedirs(folder, 0o700, exist_ok=True)
            stack.callback(os.close, lock := os.open(folder, os.O_RDONLY))
            fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
            if not os.path.exists(path):
                os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
            database = sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level="IMMEDIATE")
            stack.callback(database.close)
            if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'folders'").fetchall():
                database.executescript(_SCHEMA)
            yield Store(database)
    except (sqlite3.Error, zlib.error, OSError) as error:
        raise wrong_state(
            f"The snapshots in {folder} cannot be used: {error}. Free some disk space, or move that folder aside "
            "if it is damaged."
        ) from None
