"""What a batch must remember between runs. The daemon's journal knows the rest: how each worker of the guest ended."""

import fcntl
import hashlib
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from fleetctl.exits import CommandError
from fleetctl.private_file import write_private
from fleetd.protocol import places
from fleetd.protocol.agents import Agent, Check, Merge, Outcome, Spend, Worktree


class Item(msgspec.Struct, frozen=True):
    """One line of the list. `repeat` counts the equal lines before it."""

    line: int
    text: str
    repeat: int

    @property
    def key(self) -> str:
        """The key leaves out the line's number, so that a finished line is recognised after the list is edited."""
        return f"{self.repeat}:{self.text}"

    @property
    def worker_name(self) -> str:
        return f"line-{self.line}"


def items_of(lines: list[tuple[int, str]]) -> list[Item]:
    seen: Counter[str] = Counter()
    items = []
    for number, text in lines:
        items.append(Item(number, text, seen[text]))
        seen[text] += 1
    return items


class Row(msgspec.Struct):
    """One line of output. `earlier` marks a result that an earlier run paid for."""

    line: int
    input: str
    id: str
    outcome: Outcome | None
    result: Any
    error: str | None
    spent: Spend
    worktree: Worktree | None = None
    earlier: bool = False
    check: Check | None = None
    merge: Merge | None = None

    @classmethod
    def of(cls, item: Item, worker: Agent) -> "Row":
        ending = (worker.outcome, worker.result, worker.error)
        return cls(
            item.line,
            item.text,
            worker.id,
            *ending,
            worker.subtree_spent,
            worker.worktree,
            False,
            worker.check,
            worker.merge,
        )


class BatchRecord(msgspec.Struct):
    """`guest` is the id of the last run's guest, and `items` and `settings` are what it was opened with."""

    guest: str | None = None
    settings: str = ""
    items: list[Item] = []
    done: dict[str, Row] = {}


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:32]


class RecordFile:
    def __init__(self, identity: object) -> None:
        self._path = Path(places.state_dir(), "batches", f"{digest(identity)}.json")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the batch, because two runs at once would both start its unfinished lines."""
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Every batch locks its own byte of one file, so that no lock file is left behind for each.
        lock = os.open(self._path.with_name("lock"), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, int(self._path.stem[:15], 16))
            except (BlockingIOError, PermissionError):
                raise CommandError(
                    "this batch is already running in another terminal: wait for it, or stop it"
                ) from None
            yield
        finally:
            os.close(lock)

    def load(self, *, or_empty: bool) -> BatchRecord:
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=BatchRecord)
        except FileNotFoundError:
            return BatchRecord()
        except msgspec.DecodeError as error:
            if or_empty:
                return BatchRecord()
            raise CommandError(
                f"this batch's record, {self._path}, is damaged ({error}): --fresh starts over"
            ) from None

    def save(self, record: BatchRecord) -> None:
        write_private(self._path, msgspec.json.encode(record))

    def forget(self) -> None:
        self._path.unlink(missing_ok=True)
