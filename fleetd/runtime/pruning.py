"""Forgetting old trees, on the owner's command or by the `retention` setting."""

import asyncio
import os

import structlog

from fleetd.fleet.tree import Changes, Tree
from fleetd.protocol.results import Pruned
from fleetd.runtime.checkpoints import Checkpoints
from fleetd.runtime.core import Runtime
from fleetd.runtime.own_commands import in_sandbox
from fleetd.store import pruning
from fleetd.workspace.git import worktrees

DEFAULT_AGE = 30 * 86_400.0
_PAGE = 100
_SHRINK_PAGES = 2_000
log = structlog.get_logger()


class Pruner:
    """Retention is applied once a day, when a tree next changes, so an idle daemon needs no timer for it."""

    def __init__(self, runtime: Runtime, checkpoints: Checkpoints) -> None:
        self._runtime, self._checkpoints = runtime, checkpoints
        self._lock = asyncio.Lock()
        self._last_day = ""

    def changed(self, tree: Tree, changes: Changes) -> None:
        if changes.tree:
            self.apply_retention()

    def apply_retention(self) -> None:
        retention = self._runtime.settings.retention
        if retention is not None and (today := self._runtime.clock.today()) != self._last_day:
            self._last_day = today
            self._runtime.background.start(self.prune(retention))

    async def prune(self, age: float) -> Pruned:
        runtime, total, after = self._runtime, Pruned(0, 0, 0, []), 0
        moment = runtime.clock.wall() - age
        async with self._lock:
            while page := pruning.finished_before(runtime.journal, moment, after, _PAGE):
                after = page[-1][0]
                for _, id, is_old in page:
                    if is_old:
                        await self._prune_tree(id, moment, total)
                runtime.syncer.later()
                await runtime.syncer.or_fail()
                await asyncio.sleep(0)
            total.bytes_freed += await self._checkpoints.collect()
            while freed := runtime.journal.shrink(_SHRINK_PAGES):
                total.bytes_freed += freed
                await asyncio.sleep(0)
        log.info("pruned", trees=total.trees, bytes=total.bytes_freed)
        return total

    async def _prune_tree(self, id: str, moment: float, total: Pruned) -> None:
        """A tree stays while one of its worktrees holds work, or while anything is using it."""
        runtime = self._runtime
        present = [tree for tree in pruning.worktrees_of(runtime.journal, id) if os.path.exists(tree.path)]
        sandbox = in_sandbox(runtime, runtime.rows.tree(id).grants.env if present else {})
        kept = [worktree.path for worktree in present if not await worktrees.tidy(worktree, sandbox)]
        total.kept += kept
        await asyncio.sleep(0)
        if id in runtime.registry.trees:
            runtime.syncer.sync()  # a tree that was only looked at leaves memory now
        if (
            not kept
            and id not in runtime.registry.trees
            and (agents := pruning.delete_tree(runtime.journal, id, moment))
        ):
            total.trees += 1
            total.agents += agents
