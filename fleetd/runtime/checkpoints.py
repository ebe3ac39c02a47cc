"""The checkpoint of each turn that changed something, and the diff and undo that it allows."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

import structlog
from msgspec.structs import replace

from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree
from fleetd.protocol.errors import FleetError, invalid, wrong_state
from fleetd.protocol.events import FileChangedEvent
from fleetd.protocol.results import Changes, FileChange
from fleetd.runtime.committer import Committer
from fleetd.runtime.places import Places
from fleetd.runtime.recorder import Recorder
from fleetd.store.history_rows import CheckpointRow
from fleetd.workspace.process.pool import Pool
from fleetd.workspace.snapshots import cleanup, combined, format1, recording, report, undo
from fleetd.workspace.snapshots.watching import Watches

T = TypeVar("T")
_MOST_EVENTS = 1_000
_GRACE_SECONDS = 0.05
log = structlog.get_logger()


class Checkpoints:
    """Callers hold the tree's lock."""

    def __init__(self, committer: Committer, places: Places, pool: Pool) -> None:
        self._committer, self._places, self._pool = committer, places, pool
        self._store = self._places.state_path("snapshots")
        self.recorder = Recorder(committer, places, pool)
        self._users = 0
        self._will_tidy = False
        self._unused = asyncio.Event()
        self._collecting: asyncio.Task[int] | None = None

    @asynccontextmanager
    async def in_use(self) -> AsyncIterator[None]:
        """A snapshot that is taken but not yet recorded must not be collected.

        A collection that does not end in a moment is stopped, and begins again when nobody uses the store.
        """
        self._users += 1
        try:
            if (collecting := self._collecting) and (await asyncio.wait([collecting], timeout=_GRACE_SECONDS))[1]:
                if not collecting.cancelling():
                    collecting.cancel()
                await asyncio.wait([collecting])
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._unused.set()

    async def collect(self, *, after_turn: bool = False) -> int:
        """Delete the snapshots that no checkpoint needs, and return the bytes that this freed.

        After a turn, it deletes only large files, unless the store has grown much since the last collection.
        """
        while True:
            while self._users or self._collecting:
                self._unused.clear()
                await self._unused.wait()
            collecting = self._collecting = asyncio.create_task(self._collect(after_turn))
            collecting.add_done_callback(self._collected)
            try:
                return await collecting
            except asyncio.CancelledError:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise

    def _collected(self, _task: object) -> None:
        self._collecting = None
        self._unused.set()

    async def _collect(self, after_turn: bool) -> int:
        committer, rows = self._committer, self._committer.history_rows
        recordings = {id for tree in committer.registry.trees.values() for id in tree.record.snapshots.values()}
        await committer.syncer.or_fail()
        if not os.path.isdir(self._store):
            return 0
        if after_turn and not await self._call(cleanup.tidy, bool(recordings) or rows.has_unfinished_checkpoint()):
            return 0
        return await self._call(cleanup.collect, rows.snapshots_in_use() | recordings, after_turn)

    async def _tidy(self) -> None:
        if not self._will_tidy:
            self._will_tidy = True
            try:
                with suppress(FleetError):  # It is tried again after the next turn.
                    await self.collect(after_turn=True)
            finally:
                self._will_tidy = False

    async def _call(self, function: Callable[..., T], *args: Any) -> T:
        return await self._pool.call(function, self._store, *args, timeout=None)

    async def close(self, tree: Tree, root: str) -> None:
        """A turn that changed nothing leaves no checkpoint. One that cannot be finished now is kept unfinished."""
        committer, record = self._committer, None
        writes = tree.record.writes.get(root, (0, 0))
        self.recorder.follow_processes(tree)
        try:
            with suppress(FleetError):  # This last scan matters only if an activity is not yet accounted for.
                await self.recorder.scan(tree, root)
            if not any(activity.root == root for activity in tree.record.activities):
                record, has_changes = await self._call(recording.finish, tree.record.snapshots[root])
                if has_changes:
                    files = (await self._call(report.diff, record, False)).files
                    committer.history_rows.add_checkpoint(tree.id, root, record, writes)
                    self.announce(tree.trunk, root, files)
        except Exception as error:
            record = None
            log.warning("a checkpoint will be finished when it is next used", agent=tree.id, why=str(error))
        if record is None:
            activities = [activity for activity in tree.record.activities if activity.root == root]
            committer.history_rows.add_checkpoint(tree.id, root, tree.record.snapshots[root], writes, activities)
        self.recorder.stop(tree, root)
        committer.background.start(self._tidy())

    async def count_changes(self, tree: Tree, root: str) -> int:
        return await self._call(recording.count_changes, id) if (id := tree.record.snapshots.get(root)) else 0

    def announce(self, agent: AgentRecord, root: str, files: list[FileChange]) -> None:
        for change in files[:_MOST_EVENTS]:
            event = FileChangedEvent(agent=agent.id, tree=agent.tree, path=os.path.join(root, change.path))
            self._committer.events.emit(agent, event)

    async def diff(self, tree: Tree, root: str, number: int | None, *, patch: bool, paths: list[str]) -> Changes:
        """A turn that is still going is shown as far as it has got."""
        stored = self._committer.history_rows.checkpoints(tree.id, root)
        if number in (None, len(stored) + 1) and root in tree.record.snapshots:
            await self.recorder.scan(tree, root)
            number, (record, _) = len(stored) + 1, await self._call(recording.finish, tree.record.snapshots[root])
        elif number is None and not stored:
            return Changes(root, None, [], "" if patch else None, [])
        else:
            number, record = await self._pick(tree, root, stored, number)
        return replace(await self._call(report.diff, record, patch, paths), checkpoint=number)

    async def diff_all(self, tree: Tree, root: str, *, patch: bool, paths: list[str]) -> Changes:
        """Every checkpoint as one, with the turn that is still going. It has the number of the last."""
        stored = self._committer.history_rows.checkpoints(tree.id, root)
        records = [(await self._pick(tree, root, stored, row.number))[1] for row in stored]
        if root in tree.record.snapshots:
            await self.recorder.scan(tree, root)
            records.append((await self._call(recording.finish, tree.record.snapshots[root]))[0])
        if not records:
            return Changes(root, None, [], "" if patch else None, [])
        return replace(await self._call(combined.diff, records, patch, paths), checkpoint=len(records))

    async def rewind(self, tree: Tree, agent: AgentRecord, turn: int, *, keep_later: bool) -> Changes:
        """Undo all that the tree has changed since the agent's turn ended. A new checkpoint records that."""
        rows, root = self._committer.history_rows, agent.root
        stored, end = rows.checkpoints(tree.id, root), rows.turn_end(agent, turn)
        later = [row for row in stored if end is None or row.last_write > end]
        if not later:
            return Changes(root, None, [], None, [])
        if end is None or later[0].first_write < end:
            why = (
                "was run by an older fleetd" if end is None else f"shares checkpoint {later[0].number} with later work"
            )
            raise wrong_state(
                f"Nothing was undone, because turn {turn} {why}, so its files are not known. "
                "`undo --checkpoint N` takes back one checkpoint at a time."
            )
        records = [(await self._pick(tree, root, stored, row.number))[1] for row in later]
        record, changes = await self._call(combined.rewind, records, keep_later)
        if record is None:
            return replace(changes, undone=False)
        now = next(tree.numbers)
        rows.add_checkpoint(tree.id, root, record, (now, now))
        return replace(changes, checkpoint=len(stored) + 1)

    async def undo(self, tree: Tree, root: str, number: int | None, choice: undo.Choice) -> Changes:
        """Undoing what is undone brings it back."""
        rows = self._committer.history_rows
        stored = rows.checkpoints(tree.id, root)
        if not stored:
            raise wrong_state(f"there is nothing to undo: this run changed no file that snapshots cover in {root}")
        number, record = await self._pick(tree, root, stored, number)
        if choice.paths:
            record = await self._call(undo.save_named, record, choice.paths)
            rows.replace_checkpoint(tree.id, root, number, record)
            await self._committer.syncer.or_fail()
        record, changes = await self._call(undo.undo, record, choice)
        rows.replace_checkpoint(tree.id, root, number, record)
        return replace(changes, checkpoint=number)

    async def _pick(self, tree: Tree, root: str, stored: list[CheckpointRow], number: int | None) -> tuple[int, str]:
        """A checkpoint's number and its id in the store. One that is of format 1, or unfinished, is made ready."""
        if number is not None and number > len(stored):
            raise invalid(f"there is no checkpoint {number}: this run has {len(stored)}")
        row = stored[-1 if number is None else number - 1]
        if row.record is None:
            record = await self._call(format1.convert, root, row.before, row.after, row.undone)
        elif row.activities is not None:
            workspace, context = self._places.workspace(root), recording.ScanContext(row.activities)
            record, _ = await self._call(recording.observe, workspace, row.record, Watches(), context)
            record, _ = await self._call(recording.finish, record)
        else:
            return row.number, row.record
        self._committer.history_rows.replace_checkpoint(tree.id, root, row.number, record)
        return row.number, record
