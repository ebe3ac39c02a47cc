"""Opening the journal's file. One that cannot be used is left exactly as it was."""

import os
import sqlite3
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from fleetd.store import schema

_FIRST_PAGE = 4096


class Unusable(Exception):
    pass


def connect(path: str) -> sqlite3.Connection:
    """A connection to a journal of the present format, which is made or migrated if need be."""
    if _size(f"{path}-wal") and not _size(path):  # SQLite would delete the log, which may be all that is left
        raise Unusable(
            f"the journal {path} is missing or empty, but its newest changes are in {path}-wal: "
            "put the journal back, or move that file aside too to start afresh"
        )
    if not os.path.exists(path):
        Path(path).touch(0o600)
    version, tables = _inspect(path)
    os.chmod(path, 0o600)
    db = sqlite3.connect(path, isolation_level=None, timeout=1)
    try:
        db.executescript(
            "PRAGMA auto_vacuum = INCREMENTAL;" * (not tables)
            + "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 8388608;"
        )
        for number, step in enumerate(schema.MIGRATIONS[version:], version + 1):
            db.executescript(
                f"BEGIN; {step}; PRAGMA application_id = {schema.APPLICATION_ID}; "
                f"PRAGMA user_version = {number}; COMMIT;"
            )
    except sqlite3.Error:
        close_untouched(db, path)
        raise
    return db


def close_untouched(db: sqlite3.Connection, path: str) -> None:
    """The last connection to close writes the log into the file, unless it is read-only. So a read-only one is last."""
    with ExitStack() as outlasting:
        with suppress(sqlite3.Error):
            outlasting.enter_context(closing(read_only(path))).execute("PRAGMA user_version")
        db.close()


def _inspect(path: str) -> tuple[int, int]:
    """Its format and how many tables it has."""
    if not _size(path) or _is_unfinished(path):
        return 0, 0
    with closing(read_only(path)) as db:
        application, version, tables = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
    if (tables or version) and application != schema.APPLICATION_ID:
        raise Unusable(f"{path} is not a fleetd journal: move it, or set FLEETD_STATE_DIR elsewhere")
    if version > len(schema.MIGRATIONS):
        raise Unusable(
            f"the journal {path} has format {version}, and this fleetd reads up to {len(schema.MIGRATIONS)}: "
            "install the newer fleetd again, or set FLEETD_STATE_DIR to another folder"
        )
    return version, tables


def _is_unfinished(path: str) -> bool:
    """Whether a crash came as the file got its first page. Only a connection that may write can roll that back."""
    return _size(path) <= _FIRST_PAGE and os.path.exists(f"{path}-journal")


def read_only(path: str) -> sqlite3.Connection:
    return sqlite3.connect(f"{Path(path).absolute().as_uri()}?mode=ro", uri=True, timeout=1)


def _size(path: str) -> int:
    return os.path.getsize(path) if os.path.exists(path) else 0
