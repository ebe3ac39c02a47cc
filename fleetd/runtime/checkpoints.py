"""Snapshots around each turn that writes, and the diff and undo that they allow."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree
from fleetd.protocol.errors import invalid, wrong_state
from fleetd.protocol.events import FileChangedEvent
from fleetd.protocol.results import Changes, FileChange
from fleetd.runtime.core import Runtime
from fleetd.store.history_rows import Checkpoint
from fleetd.workspace import caches, snapshots, worktrees

T = TypeVar("T")
_MOST_EVENTS = 1_000


class Checkpoints:
    """Callers hold the tree's lock. The first snapshot waits for the first write, so a turn that reads pays nothing."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._store = runtime.state_path("snapshots")
        self._users = 0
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

    async def _collect_snapshots(self) -> int:
        runtime = self._runtime
        async with self._unused:
            await self._unused.wait_for(lambda: not self._users)
            keep = runtime.history_rows.snapshots_in_use()
            keep.update(id for tree in runtime.registry.trees.values() for id in tree.record.snapshots.values())
            await runtime.syncer.or_fail()
            if not os.path.isdir(self._store):
                return 0
            return await runtime.pool.call(snapshots.collect, self._store, keep, timeout=None)

    async def _call(self, function: Callable[..., T], root: str, *args: Any) -> T:
        return await self._runtime.pool.call(function, self._store, self._runtime.workspace(root), *args, timeout=None)

    async def open(self, tree: Tree, root: str, file: str | None) -> None:
        """Before a write. `file` is covered even if it is ignored."""
        before = tree.record.snapshots.get(root) or await self._call(snapshots.take, root)
        if file is not None:
            before = await self._call(snapshots.include, root, before, file)
        if before != tree.record.snapshots.get(root):
            tree.record.snapshots[root] = before
            tree.changes.tree = True
            self._runtime.commit(tree)

    async def close(self, tree: Tree, root: str) -> None:
        """After the turn. One that changed nothing leaves no checkpoint."""
        before = tree.record.snapshots[root]
        after = await self._call(snapshots.take, root, before)
        if files := await self._call(snapshots.changes, root, before, after):
            self._runtime.history_rows.add_checkpoint(tree.id, root, before, after)
            self.announce(tree.trunk, root, files)

    def announce(self, agent: AgentRecord, root: str, files: list[FileChange]) -> None:
        for change in files[:_MOST_EVENTS]:
            event = FileChangedEvent(agent=agent.id, tree=agent.tree, path=os.path.join(root, change.path))
            self._runtime.events.emit(agent, event)

    async def diff(self, tree: Tree, root: str, number: int | None, *, patch: bool) -> Changes:
        """A turn that is still going is compared with the files as they are now."""
        stored = self._runtime.history_rows.checkpoints(tree.id, root)
        if number in (None, len(stored) + 1) and (before := tree.record.snapshots.get(root)):
            chosen = Checkpoint(len(stored) + 1, before, await self._call(snapshots.take, root, before), False)
        elif number is None and not stored:
            return Changes(root, None, [], "" if patch else None, [])
        else:
            chosen = _pick(stored, number)
        after = chosen.before if chosen.undone else chosen.after
        return Changes(
            root,
            chosen.number,
            await self._call(snapshots.changes, root, chosen.before, after),
            await self._call(snapshots.patch, root, chosen.before, after) if patch else None,
            await self._call(snapshots.not_covered, root, chosen.after),
            chosen.undone,
        )

    async def undo(self, tree: Tree, root: str, number: int | None) -> Changes:
        """Undoing a checkpoint that is undone brings its changes back."""
        rows = self._runtime.history_rows
        stored = rows.checkpoints(tree.id, root)
        if not stored:
            raise wrong_state(f"there is nothing to undo: this run changed no file that snapshots cover in {root}")
        chosen = _pick(stored, number)
        target, present = (chosen.after, chosen.before) if chosen.undone else (chosen.before, chosen.after)
        files = await self._call(snapshots.restore, root, target, present)
        rows.flip_checkpoint(tree.id, root, chosen.number)
        gaps = await self._call(snapshots.not_covered, root, chosen.after)
        return Changes(root, chosen.number, files, None, gaps, not chosen.undone)


def _pick(stored: list[Checkpoint], number: int | None) -> Checkpoint:
    if number is not None and number > len(stored):
        raise invalid(f"there is no checkpoint {number}: this run has {len(stored)}")
    return stored[-1 if number is None else number - 1]
