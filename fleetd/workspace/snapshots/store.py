"""Where snapshots are kept: objects named by the hash of their content, and links to files too large to copy.

Small objects are compressed in one SQLite file. Large ones are plain files in `files/`. Links are in `links/`.
"""

import fcntl
import hashlib
import os
import sqlite3
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

from msgspec import msgpack

from fleetd.protocol.errors import wrong_state
from fleetd.workspace.paths.atomic import closing_descriptor
from fleetd.workspace.snapshots.records import Listing, Node

T = TypeVar("T")

SMALL_BYTES = 4 << 20
_BATCH_BYTES = 16 << 20
_BUSY_SECONDS = 120
_LISTING = msgpack.Decoder(Listing)
# A store of format 1 has the same `objects`. Its other tables held nothing that cannot be worked out again.
_SCHEMA = """
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS objects (digest BLOB NOT NULL UNIQUE, data BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS latest (root BLOB PRIMARY KEY, recording BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS needed_links (name BLOB PRIMARY KEY);
CREATE TABLE IF NOT EXISTS collected (bytes INTEGER NOT NULL);
DROP TABLE IF EXISTS taken;
DROP TABLE IF EXISTS folders;
PRAGMA user_version = 2;
COMMIT;
"""


def digest_of(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:20]


class Store:
    """Writes gather in memory and go out in short transactions, so that several scans can run at once.

    An object is always committed with or before whatever refers to it.
    """

    def __init__(self, folder: str, database: sqlite3.Connection) -> None:
        self.folder, self.database = folder, database
        self.files, self.links = os.path.join(folder, "files"), os.path.join(folder, "links")
        self.unsynced: set[str] = set()  # Those of the two folders that have gained a name since the last commit.
        self._objects: dict[bytes, bytes] = {}
        self._waiting_bytes = 0

    def put(self, data: bytes) -> bytes:
        digest = digest_of(data)
        if len(data) > SMALL_BYTES:
            self._put_large(os.path.join(self.files, digest.hex()), data)
        elif digest not in self._objects and not self._select("1", digest):
            self._objects[digest] = zlib.compress(data, 1)
            self._waiting_bytes += len(self._objects[digest])
            if self._waiting_bytes > _BATCH_BYTES:
                self.commit()
        return digest

    def _put_large(self, path: str, data: bytes) -> None:
        if not os.path.exists(path):
            with tempfile.NamedTemporaryFile(dir=self.files) as file, suppress(FileExistsError):
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
                os.link(file.name, path)
            self.unsynced.add(self.files)

    def get(self, digest: bytes) -> bytes:
        if packed := self._objects.get(digest) or self._select("data", digest):
            return zlib.decompress(packed)
        try:
            with open(os.path.join(self.files, digest.hex()), "rb") as file:
                return file.read()
        except FileNotFoundError:
            raise wrong_state("That snapshot is no longer stored, so it cannot be shown or put back.") from None

    def has(self, digest: bytes) -> bool:
        return bool(self._select("1", digest)) or self.is_large(digest)

    def is_large(self, digest: bytes) -> bool:
        return os.path.exists(os.path.join(self.files, digest.hex()))

    def _select(self, column: str, digest: bytes) -> bytes | None:
        rows = self.database.execute(f"SELECT {column} FROM objects WHERE digest = ?", (digest,)).fetchall()
        return rows[0][0] if rows else None

    def save(self, value: object) -> bytes:
        return self.put(msgpack.encode(value))

    def load(self, digest: bytes, kind: type[T]) -> T:
        return msgpack.decode(self.get(digest), type=kind)

    def listing(self, folder: Node) -> Listing:
        return _LISTING.decode(self.get(folder.digest)) if folder.digest else {}

    def link_path(self, name: bytes) -> str:
        return os.path.join(self.links, name.decode())

    def latest(self) -> dict[bytes, bytes]:
        """The newest recording of each workspace. The next one starts from it, and reads only what has changed."""
        return dict(self.database.execute("SELECT root, recording FROM latest").fetchall())

    def commit(self, *, latest: Iterable[tuple[bytes, bytes]] = (), needed_links: Iterable[bytes] = ()) -> None:
        while self.unsynced:
            with closing_descriptor(os.open(self.unsynced.pop(), os.O_RDONLY)) as folder:
                os.fsync(folder)
        with self.database as database:
            database.executemany("INSERT OR IGNORE INTO objects VALUES (?, ?)", self._objects.items())
            database.executemany("REPLACE INTO latest VALUES (?, ?)", latest)
            database.executemany("INSERT OR IGNORE INTO needed_links VALUES (?)", zip(needed_links))
        self._objects, self._waiting_bytes = {}, 0


@contextmanager
def opened(folder: str, *, alone: bool = False) -> Iterator[Store]:
    """`alone` waits for every other user, so that nothing is dropped under a scan in progress."""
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
            store = Store(folder, database)
            for part in (store.files, store.links):
                os.makedirs(part, 0o700, exist_ok=True)
            if database.execute("PRAGMA user_version").fetchall() == [(0,)]:
                database.executescript(_SCHEMA)
            yield store
    except (sqlite3.Error, zlib.error, OSError) as error:
        raise wrong_state(
            f"The snapshots in {folder} cannot be used: {error}. Free some disk space, or move that folder aside "
            "if it is damaged."
        ) from None
