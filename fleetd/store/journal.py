"""Opening the journal, and the one way to write to it."""

import os
import sqlite3
from collections.abc import Callable, Hashable, Iterable
from itertools import count
from typing import Any

from fleetd.protocol.errors import Code, FleetError
from fleetd.store import schema

Statement = tuple[str, tuple[Any, ...]]
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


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
            os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
            self._db = sqlite3.connect(path, isolation_level=None, timeout=1)
        except (OSError, sqlite3.Error) as error:
            raise JournalError(f"cannot open the journal {path}: {error}") from error
        try:
            self._prepare()
        except (sqlite3.Error, JournalError) as error:
            self._db.close()
            raise error if isinstance(error, JournalError) else self.explain(error) from None

    def _prepare(self) -> None:
        """Look before writing anything, so that a file which is not ours stays as it is."""
        application, version, tables = self._db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_schema) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if version > len(schema.MIGRATIONS):
            raise JournalError(
                f"the journal {self.path} has format {version}, and this fleetd reads up to {len(schema.MIGRATIONS)}: "
                "install the newer fleetd again, or set FLEETD_STATE_DIR to another folder"
            )
        if tables and application != schema.APPLICATION_ID:
            raise JournalError(f"{self.path} is not a fleetd journal: move it, or set FLEETD_STATE_DIR elsewhere")
        self._db.executescript(
            "PRAGMA auto_vacuum = INCREMENTAL;" * (not tables)
            + "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 8388608;"
        )
        for number, step in enumerate(schema.MIGRATIONS[version:], version + 1):
            self._db.executescript(
                f"BEGIN; {step}; PRAGMA application_id = {schema.APPLICATION_ID}; "
                f"PRAGMA user_version = {number}; COMMIT;"
            )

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
        self._db.close()

    def explain(self, error: Exception) -> JournalError:
        code = getattr(error, "sqlite_errorcode", None)
        if code is None or code & 0xFF in _DAMAGE:
            failure = self.damage = JournalError(
                f"the journal {self.path} is damaged ({error}), so work has stopped and fleetd will not write to it. "
                "Restore it from a backup, or move it aside to start afresh, then restart fleetd"
            )
        else:
            failure = JournalError(
                f"cannot write the journal {self.path} ({error}), so work has stopped. If the disk is full, free "
                "some space: fleetd keeps what it had accepted, and goes on by itself"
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
        for sql, values in batch:
            self._db.execute(sql, _resolved(values))

    def _failed(self, error: sqlite3.Error) -> JournalError:
        if self._db.in_transaction:
            self._db.rollback()
        again = [*self._applied, *self._pending.values()]
        self._applied, self._pending = [], {next(self._unkeyed): statement for statement in again}
        return self.explain(error)


def _resolved(values: Iterable[Any]) -> list[Any]:
    return [value() if callable(value) else value for value in values]
