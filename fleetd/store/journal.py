"""The one way to read and write the journal."""

import asyncio
import sqlite3
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import count
from typing import Any, TypeVar

import msgspec

from fleetd.protocol.errors import Code, FleetError
from fleetd.store import opening

T = TypeVar("T")
Statement = tuple[str, tuple[Any, ...]]
_TEMPORARY = (
    *(sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM),
    *(sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_NOMEM, sqlite3.SQLITE_PROTOCOL),
)
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)  # the last: a table is missing
_BLOCK = 1000


class JournalError(FleetError):
    def __init__(self, message: str) -> None:
        super().__init__(Code.JOURNAL, message)


class Journal:
    """Writes collect until `commit`, which makes all of them durable with one sync.

    Reads see the writes so far. A commit that fails loses nothing: the writes stay, and the next one tries them again.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.damage: JournalError | None = None
        self.on_failure: Callable[[JournalError], None] = lambda error: None
        self._pending: dict[Hashable, Statement] = {}
        self._applied: list[Statement] = []
        self._unkeyed = count()
        try:
            self._db = opening.connect(path)
        except opening.Unusable as error:
            raise JournalError(str(error)) from None
        except (OSError, sqlite3.Error) as error:
            if _code_of(error) in _DAMAGE:
                raise self.explain(error) from None
            raise JournalError(
                f"cannot open the journal {path} ({error}): check its folder's space and rights"
            ) from None

    @property
    def dirty(self) -> bool:
        return bool(self._pending or self._applied)

    def write(self, sql: str, *values: Any, key: Hashable = None) -> None:
        """A later write with the same `key` replaces this one. A callable value is called when the write is applied."""
        self._pending[next(self._unkeyed) if key is None else key] = (sql, values)

    def read(self, sql: str, *values: Any) -> list[Any]:
        try:
            self._apply()
            return self._db.execute(sql, values).fetchall()
        except sqlite3.Error as error:
            raise self._failed(error) from error

    async def in_thread(self, read: Callable[[], T]) -> T:
        """Run a long read that opens a connection of its own. Its failure is the caller's alone, and stops no work."""
        try:
            return await asyncio.to_thread(read)
        except (sqlite3.Error, msgspec.DecodeError) as error:
            raise JournalError(f"cannot read the journal {self.path} ({error}): try again") from error

    def commit(self) -> None:
        try:
            self._apply()
            if self._db.in_transaction:
                self._db.execute("COMMIT")
        except sqlite3.Error as error:
            raise self._failed(error) from error
        self._applied.clear()

    def shrink(self, pages: int) -> int:
        """Give up to `pages` free pages back to the file system, and return their bytes."""
        self.commit()
        size = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        before: int = self.read(size)[0][0]
        try:
            self._db.executescript(f"PRAGMA incremental_vacuum({pages}); PRAGMA wal_checkpoint(TRUNCATE);")
        except sqlite3.Error as error:
            raise self._failed(error) from error
        after: int = self.read(size)[0][0]
        return before - after

    def close(self) -> None:
        if self.damage is None:
            self._db.close()
        else:
            opening.close_untouched(self._db, self.path)

    def explain(self, error: Exception) -> JournalError:
        """Report an SQLite error or an unreadable row to `on_failure`, which stops work. Return the error to raise."""
        if _code_of(error) in _TEMPORARY:
            failure = JournalError(
                f"cannot write the journal {self.path} ({error}), so work has stopped. If the disk is full, free "
                "some space: fleetd keeps what it had accepted, and goes on by itself"
            )
        else:
            failure = self.damage = self.damage or JournalError(
                f"the journal {self.path} is damaged ({error}), so work has stopped and fleetd will not write to it. "
                "Stop fleetd, move the file and its -wal file aside, and restore a backup or start afresh"
            )
        self.on_failure(failure)
        return failure

    def _apply(self) -> None:
        if self.damage is not None:
            raise self.damage.with_traceback(None)
        if not self._pending:
            return
        batch, self._pending = list(self._pending.values()), {}
        self._applied += batch
        if not self._db.in_transaction:
            self._db.execute("BEGIN IMMEDIATE")
        try:
            for sql, values in batch:
                self._db.execute(sql, _resolved(values))
        except Exception as error:
            if _code_of(error) not in (*_TEMPORARY, *_DAMAGE):  # half of a transaction must never be committed
                self.damage = JournalError(
                    f"a bug in fleetd made a change that cannot be stored ({type(error).__name__}: {error}), so work "
                    "has stopped. The journal is sound: run `fleetctl restart` to go on from its last commit"
                )
                raise self._failed(error) from error
            raise

    def _failed(self, error: Exception) -> JournalError:
        if self._db.in_transaction:
            self._db.rollback()
        again = [*self._applied, *self._pending.values()]
        self._applied, self._pending = [], {next(self._unkeyed): statement for statement in again}
        return self.explain(error)


class Counter(Iterator[int]):
    """Numbers that never repeat, even after a crash. A block is claimed at a time, and a restart skips its rest."""

    def __init__(self, journal: Journal, name: str) -> None:
        self._journal, self._name = journal, name
        self._claimed: int = journal.read("SELECT value FROM meta WHERE name = ?", name)[0][0]
        self.last: int = self._claimed

    def __next__(self) -> int:
        self.last += 1
        if self.last > self._claimed:
            self._claimed += _BLOCK
            self._journal.write("UPDATE meta SET value = ? WHERE name = ?", self._claimed, self._name)
        return self.last


def _code_of(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _resolved(values: Iterable[Any]) -> list[Any]:
    return [value() if callable(value) else value for value in values]
