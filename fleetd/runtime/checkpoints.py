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
from fleetd.runtime.core import Runtime
from fleetd.runtime.recorder import Recorder
from fleetd.store.history_rows import CheckpointRow
from fleetd.workspace.git import worktrees
from fleetd.workspace.sandbox import caches
from fleetd.workspace.snapshots import cleanup, format1, recording, report, undo
from fleetd.workspace.snapshots.watching import Watches

T = TypeVar("T")
_MOST_EVENTS = 1_000
log = structlog.get_logger()


class Checkpoints:
    """Callers hold the tree's lock."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._store = runtime.state_path("snapshots")
        self.recorder = Recorder(runtime)
        self._users = 0
        self._will_tidy = False
        self._unused = asyncio.Condition()

    @asynccontextmanager
    async def in_use(self) -> AsyncIterator[None]:
        """A snapshot that is taken but not yet recorded must not be collected."""
        async with self._unused:
            self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            self._runtime.background.start(self._notify_unused())

    async def _notify_unused(self) -> None:
        async with self._unused:
            self._unused.notify_all()

    async def collect(self) -> int:
        """Free what only pruned trees used. Returns the bytes."""
        return await self._collect_snapshots() + await self._collect_leftovers()

    async def _collect_leftovers(self) -> int:
        """Package caches, and the notes that bring worktrees back, stay as long as the agent that last had them."""
        runtime, freed = self._runtime, 0

        def is_pruned(id: str) -> bool:
            return id not in runtime.registry.agents and runtime.rows.agent(id) is None

        for id, file in (await asyncio.to_thread(worktrees.tip_files, runtime.state_path("worktrees"))).items():
            if is_pruned(id):
                file.unlink(missing_ok=True)
        for copies, id in (await asyncio.to_thread(caches.last_holders, runtime.state_path("caches"))).items():
            if is_pruned(id):
                freed += await asyncio.to_thread(caches.discard_copies, copies)
        return freed

    async def _collect_snapshots(self, *, after_turn: bool = False) -> int:
        """After a turn, it lets go of large files, and collects the rest only if the store has grown much."""
        runtime, rows = self._runtime, self._runtime.history_rows
        async with self._unused:
            await self._unused.wait_for(lambda: not self._users)
            recordings = {id for tree in runtime.registry.trees.values() for id in tree.record.snapshots.values()}
            await runtime.syncer.or_fail()
            if not os.path.isdir(self._store):
                return 0
            if after_turn and not await self._call(cleanup.tidy, bool(recordings) or rows.has_unfinished_checkpoint()):
                return 0
            keep = rows.snapshots_in_use() | recordings
            return await self._call(cleanup.collect, keep, after_turn)

    async def _tidy(self) -> None:
        if not self._will_tidy:
            self._will_tidy = True
            try:
                with suppress(FleetError):  # It is tried again after the next turn.
                    await self._collect_snapshots(after_turn=True)
            finally:
                self._will_tidy = False

    async def _call(self, function: Callable[..., T], *args: Any) -> T:
        return await self._runtime.pool.call(function, self._store, *args, timeout=None)

    async def close(self, tree: Tree, root: str) -> None:
        """A turn that changed nothing leaves no checkpoint. One that cannot be finished now is kept unfinished."""
        runtime, record = self._runtime, None
        try:
            with suppress(FleetError):  # This last scan matters only if an activity is not yet accounted for.
                await self.recorder.scan(tree, root)
            if not any(activity.root == root for activity in tree.record.activities):
                record, has_changes = await self._call(recording.finish, tree.record.snapshots[root])
                if has_changes:
                    files = (await self._call(report.diff, record, False)).files
                    runtime.history_rows.add_checkpoint(tree.id, root, record)
                    self.announce(tree.trunk, root, files)
        except Exception as error:
            record = None
            log.warning("a checkpoint will be finished when it is next used", agent=tree.id, why=str(error))
        if record is None:
            activities = [activity for activity in tree.record.activities if activity.root == root]
            runtime.history_rows.add_checkpoint(tree.id, root, tree.record.snapshots[root], activities)
        self.recorder.stop(tree, root)
        runtime.background.start(self._tidy())

    def announce(self, agent: AgentRecord, root: str, files: list[FileChange]) -> None:
        for change in files[:_MOST_EVENTS]:
            event = FileChangedEvent(agent=agent.id, tree=agent.tree, path=os.path.join(root, change.path))
            self._runtime.events.emit(agent, event)

    async def diff(self, tree: Tree, root: str, number: int | None, *, patch: bool) -> Changes:
        """A turn that is still going is shown as far as it has got."""
        stored = self._runtime.history_rows.checkpoints(tree.id, root)
        if number in (None, len(stored) + 1) and root in tree.record.snapshots:
            await self.recorder.scan(tree, root)
            number, (record, _) = len(stored) + 1, await self._call(recording.finish, tree.record.snapshots[root])
        elif number is None and not stored:
            return Changes(root, None, [], "" if patch else None, [])
        else:
            number, record = await self._pick(tree, root, stored, number)
        return replace(await self._call(report.diff, record, patch), checkpoint=number)

    async def undo(self, tree: Tree, root: str, number: int | None, choice: undo.Choice) -> Changes:
        """Undoing what is undone brings it back."""
        rows = self._runtime.history_rows
        stored = rows.checkpoints(tree.id, root)
        if not stored:
            raise wrong_state(f"there is nothing to undo: this run changed no file that snapshots cover in {root}")
        number, record = await self._pick(tree, root, stored, number)
        if choice.paths:
            record = await self._call(undo.save_named, record, choice.paths)
            rows.replace_checkpoint(tree.id, root, number, record)
            await self._runtime.syncer.or_fail()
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
            workspace, context = self._runtime.workspace(root), recording.ScanContext(row.activities)
            record, _ = await self._call(recording.observe, workspace, row.record, Watches(), context)
            record, _ = await self._call(recording.finish, record)
        else:
            return row.number, row.record
        self._runtime.history_rows.replace_checkpoint(tree.id, root, row.number, record)
        return row.number, record
