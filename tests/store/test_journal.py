import sqlite3
from contextlib import closing

import pytest

from fleetd.store.journal import Counter, Journal, JournalError

ADD, NAMES = "INSERT INTO preambles VALUES (?, ?)", "SELECT id FROM preambles ORDER BY rowid"


@pytest.fixture
def path(tmp_path):
    folder = tmp_path / "état? 100% #1"
    folder.mkdir()
    return folder / "journal.db"


def files(path):
    """The shared-memory file is an index that SQLite makes again, and an empty log holds nothing."""
    found = {file: file.read_bytes() for file in path.parent.iterdir() if not file.name.endswith("-shm")}
    return {file: content for file, content in found.items() if content}


def committed(path):
    with closing(sqlite3.connect(path)) as db:
        return [id for (id,) in db.execute(NAMES)]


def crashed(path, sql="UPDATE meta SET value = 1"):
    """A journal whose last change, `sql`, is still in its log."""
    with closing(Journal(str(path))) as journal:
        for number in range(50):
            journal.write(ADD, str(number), b"x" * 3000)
        journal.commit()
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute(sql)
        left = files(path)
    for file, content in left.items():
        file.write_bytes(content)


def test_reads_see_writes_that_nobody_else_sees_before_the_commit(path):
    with closing(Journal(str(path))) as journal:
        journal.write(ADD, "replaced", b"", key="k")
        journal.write(ADD, "a", lambda: b"made late", key="k")
        assert (journal.read("SELECT * FROM preambles"), committed(path)) == ([("a", b"made late")], [])
        journal.commit()
        assert (committed(path), journal.dirty) == (["a"], False)
        assert journal.read("PRAGMA synchronous") == [(2,)]


def test_a_full_disk_commits_nothing_and_loses_nothing(path):
    with closing(Journal(str(path))) as journal:
        journal.read("PRAGMA max_page_count = 1")
        journal.write(ADD, "small", b"")
        journal.read(NAMES)
        journal.write(ADD, "big", b"x" * 100_000)
        for name in ("later", "last"):
            with pytest.raises(JournalError, match="free some space"):
                journal.commit()
            journal.write(ADD, name, b"")
        assert committed(path) == []
        journal._db.execute("PRAGMA max_page_count = 100000")
        journal.commit()
    assert committed(path) == ["small", "big", "later", "last"]


@pytest.mark.parametrize("name", ["\udcff", 2**70, "first", lambda: 1 / 0])
def test_a_change_that_cannot_be_stored_never_lets_half_of_a_transaction_through(path, name):
    with closing(Journal(str(path))) as journal:
        for id in ("first", name, "last"):
            journal.write(ADD, id, b"")
        for _ in range(2):
            with pytest.raises(JournalError, match="fleetctl restart"):
                journal.commit()
    assert committed(path) == []


def test_a_counter_never_repeats_a_number_after_a_restart(path):
    numbers = []
    for count in (1, 1000, 1001, 1):
        with closing(Journal(str(path))) as journal:
            counter = Counter(journal, "seq")
            numbers += [next(counter) for _ in range(count)]
            journal.commit()
    assert numbers == sorted(set(numbers))


def foreign(path):
    with closing(sqlite3.connect(path)) as db:
        db.executescript("CREATE TABLE recipes (name); PRAGMA user_version = 7")


def emptied(path):
    crashed(path)
    path.write_bytes(b"")


def without_its_header(path):
    crashed(path)
    path.write_bytes(bytes(100) + path.read_bytes()[100:])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.write_text("my notes, " * 500), "is damaged"),
        (without_its_header, "is damaged"),
        (emptied, "newest changes are in"),
        (foreign, "not a fleetd journal"),
        (lambda path: crashed(path, "PRAGMA user_version = 999"), "install the newer fleetd"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_and_left_as_it_was(path, make, message):
    make(path)
    before = files(path)
    with pytest.raises(JournalError, match=message):
        Journal(str(path))
    assert files(path) == before


def test_once_damage_is_found_nothing_more_is_written_even_on_closing(path):
    crashed(path)
    path.write_bytes(path.read_bytes()[:-40_960] + b"\xff" * 40_960)
    before = files(path)
    with closing(Journal(str(path))) as journal:
        with pytest.raises(JournalError, match="is damaged"):
            journal.read("SELECT * FROM preambles")
        journal.write("UPDATE meta SET value = 2")
        with pytest.raises(JournalError, match="is damaged"):
            journal.commit()
    assert files(path) == before
