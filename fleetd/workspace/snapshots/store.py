"""Where snapshots are kept: objects named by the hash of their content, and links to files that are not copied.

Objects are in one SQLite file. A large one is cut into chunks at places that its content decides, so two versions of a
file share every chunk but those around a change. Links are in `links/`. Format 1 kept large objects whole in `files/`.
"""

import fcntl
import hashlib
import os
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from msgspec import msgpack

from fleetd.protocol.errors import wrong_state
from fleetd.workspace.paths.atomic import closing_descriptor
from fleetd.workspace.snapshots.records import Listing, Node

T = TypeVar("T")

SMALL_BYTES = 4 << 20
DIGEST_BYTES = 20
_CHUNK_BYTES = 32 << 10
_WHOLE_BYTES = 4 * _CHUNK_BYTES
_BATCH_BYTES = 4 << 20
_BUSY_SECONDS = 120
_RECENT_LISTINGS = 64
_LISTING = msgpack.Decoder(Listing)
_VERSION = 3
# A store of format 1 has the same `objects`. Its other tables held nothing that cannot be worked out again.
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS objects (digest BLOB NOT NULL UNIQUE, data BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS chunked (digest BLOB NOT NULL UNIQUE, size INTEGER NOT NULL, chunks BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS latest (root BLOB PRIMARY KEY, recording BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS needed_links (name BLOB PRIMARY KEY);
CREATE TABLE IF NOT EXISTS collected (bytes INTEGER NOT NULL);
DROP TABLE IF EXISTS taken;
DROP TABLE IF EXISTS folders;
PRAGMA user_version = {_VERSION};
COMMIT;
"""


def digest_of(data: bytes | memoryview) -> bytes:
    return hashlib.sha256(data).digest()[:DIGEST_BYTES]


class Store:
    """Writes gather in memory and go out in short transactions, so that several scans can run at once.

    An object is always committed with or before whatever refers to it.
    """

    def __init__(self, folder: str) -> None:
        self.folder, self.path = folder, os.path.join(folder, "snapshots.db")
        self.files, self.links = os.path.join(folder, "files"), os.path.join(folder, "links")
        self.unsynced: set[str] = set()  # The folders that have gained a link since the last commit.
        self._objects: dict[bytes, bytes] = {}
        self._chunked: dict[bytes, tuple[int, bytes]] = {}
        self._waiting_bytes, self._syncs = 0, True
        self._listings: dict[bytes, Listing] = {}
        for part in (self.files, self.links):
            os.makedirs(part, 0o700, exist_ok=True)
        with closing_descriptor(os.open(self.files, os.O_RDONLY)) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # SQLite does not wait its turn to set a database up.
            if not os.path.exists(self.path):
                os.close(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600))
            self._inode = os.stat(self.path).st_ino
            self.database = sqlite3.connect(self.path, _BUSY_SECONDS, 0, "IMMEDIATE", check_same_thread=False)
            if self._value("PRAGMA user_version") < _VERSION:
                self.database.executescript(_SCHEMA)
            self.database.executescript(f"PRAGMA synchronous = FULL; PRAGMA journal_size_limit = {_BATCH_BYTES}")

    def is_in(self, folder: str) -> bool:
        """False once the owner has moved the store aside."""
        with suppress(OSError):
            return folder == self.folder and os.stat(self.path).st_ino == self._inode
        return False

    def put(self, data: bytes) -> bytes:
        if len(data) <= _WHOLE_BYTES:
            return self._put_whole(data, compress=True)
        digest = digest_of(data)
        if not self.has(digest):
            from pyfastcdc import FastCDC

            # To compress a large file would take ten times as long as to copy it.
            chunks, compress = FastCDC(_CHUNK_BYTES).cut_buf(data), len(data) <= SMALL_BYTES
            digests = b"".join([self._put_whole(chunk.data, compress=compress) for chunk in chunks])
            self._chunked[digest] = (len(data), digests)
        return digest

    def _put_whole(self, data: bytes | memoryview, *, compress: bool) -> bytes:
        digest = digest_of(data)
        if digest not in self._objects and not self._value("SELECT 1 FROM objects WHERE digest = ?", digest):
            self._add(digest, zlib.compress(data, int(compress)))
        return digest

    def _add(self, digest: bytes, packed: bytes) -> None:
        self._objects[digest] = packed
        self._waiting_bytes += len(packed)
        if self._waiting_bytes > _BATCH_BYTES:
            self.commit(sync=False)

    def get(self, digest: bytes) -> bytes:
        if packed := self._objects.get(digest) or self._value("SELECT data FROM objects WHERE digest = ?", digest):
            return zlib.decompress(packed)
        if chunks := self.chunks(digest):
            return b"".join(map(self.get, chunks))
        try:
            with open(os.path.join(self.files, digest.hex()), "rb") as file:
                return file.read()
        except FileNotFoundError:
            raise wrong_state("That snapshot is no longer stored, so it cannot be shown or put back.") from None

    def chunks(self, digest: bytes) -> list[bytes]:
        """The digests of an object's chunks. It has none if it is stored whole."""
        waiting = self._chunked.get(digest)
        joined = waiting[1] if waiting else self._value("SELECT chunks FROM chunked WHERE digest = ?", digest) or b""
        return [joined[start : start + DIGEST_BYTES] for start in range(0, len(joined), DIGEST_BYTES)]

    def has(self, digest: bytes) -> bool:
        query = "SELECT 1 FROM objects WHERE digest = ?1 UNION ALL SELECT 1 FROM chunked WHERE digest = ?1"
        return digest in self._chunked or bool(self._value(query, digest)) or self.is_large(digest)

    def is_large(self, digest: bytes) -> bool:
        size = self._value("SELECT size FROM chunked WHERE digest = ?", digest) or 0
        return size > SMALL_BYTES or os.path.exists(os.path.join(self.files, digest.hex()))

    def size(self) -> int:
        return int(self._value("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"))

    def _value(self, query: str, *values: bytes) -> Any:
        rows = self.database.execute(query, values).fetchall()
        return rows[0][0] if rows else None

    def save(self, value: object) -> bytes:
        """A record is nearly always new, and is mostly digests, which hardly compress."""
        data = msgpack.encode(value)
        if len(data) > _WHOLE_BYTES:
            return self.put(data)
        self._add(digest := digest_of(data), zlib.compress(data, 0))
        return digest

    def load(self, digest: bytes, kind: type[T]) -> T:
        return msgpack.decode(self.get(digest), type=kind)

    def save_listing(self, listing: Listing) -> bytes:
        self._remember(digest := self.save(listing), listing)
        return digest

    def listing(self, folder: Node) -> Listing:
        """The caller must not change it."""
        listing = self._listings.get(folder.digest) if folder.digest else {}
        if listing is None:
            self._remember(folder.digest, listing := _LISTING.decode(self.get(folder.digest)))
        return listing

    def _remember(self, digest: bytes, listing: Listing) -> None:
        if len(self._listings) >= _RECENT_LISTINGS:
            self._listings.clear()
        self._listings[digest] = listing

    def link_path(self, name: bytes) -> str:
        return os.path.join(self.links, name.decode())

    def latest(self) -> dict[bytes, bytes]:
        """The newest recording of each workspace. The next one starts from it, and reads only what has changed."""
        return dict(self.database.execute("SELECT root, recording FROM latest").fetchall())

    def commit(
        self, *, latest: Iterable[tuple[bytes, bytes]] = (), needed_links: Iterable[bytes] = (), sync: bool = True
    ) -> None:
        """Without `sync`, a power cut may lose this commit, until a later one is synced. A crash cannot."""
        while self.unsynced:
            with closing_descriptor(os.open(self.unsynced.pop(), os.O_RDONLY)) as folder:
                os.fsync(folder)
        if sync != self._syncs:
            self.database.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
            self._syncs = sync
        with self.database as database:
            database.executemany("INSERT OR IGNORE INTO objects VALUES (?, ?)", self._objects.items())
            if chunked := [(digest, *row) for digest, row in self._chunked.items()]:
                database.executemany("INSERT OR IGNORE INTO chunked VALUES (?, ?, ?)", chunked)
            if latest:
                database.executemany("REPLACE INTO latest VALUES (?, ?)", latest)
            if needed_links:
                database.executemany("INSERT OR IGNORE INTO needed_links VALUES (?)", zip(needed_links))
            if sync:  # SQLite syncs only a transaction that writes, and earlier ones may be waiting for a sync.
                database.execute(f"PRAGMA user_version = {_VERSION}")
        self.drop_uncommitted()

    def drop_uncommitted(self) -> None:
        self._objects, self._chunked, self._waiting_bytes = {}, {}, 0


_kept_open: list[Store] = []


@contextmanager
def opened(folder: str, *, alone: bool = False) -> Iterator[Store]:
    """`alone` waits for every other user, so that nothing is dropped under a scan in progress.

    A process keeps the store open between uses, because opening it takes longer than a small scan.
    """
    try:
        if not os.path.isdir(folder):
            os.makedirs(folder, 0o700, exist_ok=True)
        with closing_descriptor(os.open(folder, os.O_RDONLY)) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
            store = _already_open(folder) or Store(folder)
            try:
                yield store
            except BaseException:
                store.database.close()
                raise
            store.drop_uncommitted()
            _kept_open.append(store)
    except (sqlite3.Error, zlib.error, OSError) as error:
        raise wrong_state(
            f"The snapshots in {folder} cannot be used: {error}. Free some disk space, or move that folder aside "
            "if it is damaged."
        ) from None


def _already_open(folder: str) -> Store | None:
    with suppress(IndexError):
        while not (store := _kept_open.pop()).is_in(folder):
            store.database.close()
        return store
    return None
