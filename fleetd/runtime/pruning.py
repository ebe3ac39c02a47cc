"""Forgetting old trees, on the owner's command or by the `retention` setting."""

import asyncio
import os
from functools import partial
from pathlib import Path

import structlog

from fleetd.fleet import lifecycle
from fleetd.fleet.tree import Tree, Uncommitted
from fleetd.protocol.agents import Kind
from fleetd.protocol.results import Pruned
from fleetd.runtime.attachments import Attachments
from fleetd.runtime.checkpoints import Checkpoints
from fleetd.runtime.committer import Committer
from fleetd.runtime.own_commands import in_sandbox
from fleetd.runtime.places import Places
from fleetd.runtime.settings import LiveSettings
from fleetd.workspace.git import worktrees
from fleetd.workspace.paths.closed_folders import remove_tree
from fleetd.workspace.sandbox import caches

DEFAULT_AGE = 30 * 86_400.0
_PAGE = 100
_SHRINK_PAGES = 2_000
log = structlog.get_logger()


class Pruner:
    """Retention is applied once a day, when a tree next changes, so an idle daemon needs no timer for it."""

    def __init__(
        self,
        committer: Committer,
        places: Places,
        settings: LiveSettings,
        checkpoints: Checkpoints,
        attachments: Attachments,
    ) -> None:
        self._committer, self._places, self._settings, self._checkpoints = committer, places, settings, checkpoints
        self._attachments = attachments
        self._lock = asyncio.Lock()
        self._last_day = ""
        committer.on_change.append(self._changed)

    def _changed(self, tree: Tree, changes: Uncommitted) -> None:
        if changes.tree:
            self.apply_retention()

    def apply_retention(self) -> None:
        retention = self._settings.now.retention
        if retention is not None and (today := self._committer.clock.today()) != self._last_day:
            self._last_day = today
            self._committer.background.start(self.prune(retention))

    async def prune(self, age: float, *, idle: bool = False) -> Pruned:
        committer, total, after = self._committer, Pruned(0, 0, 0, []), 0
        moment = committer.clock.wall() - age
        async with self._lock:
            for id in await self._end_idle_chats(moment) if idle else ():
                await self._prune_tree(id, committer.clock.wall(), total)
            while page := committer.rows.finished_before(moment, after, _PAGE):
                after = page[-1][0]
                for _, id, is_old in page:
                    if is_old:
                        await self._prune_tree(id, moment, total)
                committer.syncer.later()
                await committer.syncer.or_fail()
                await asyncio.sleep(0)
            total.bytes_freed += await self._checkpoints.collect() + await self._collect_leftovers()
            while freed := committer.journal.shrink(_SHRINK_PAGES):
                total.bytes_freed += freed
                await asyncio.sleep(0)
        log.info("pruned", trees=total.trees, bytes=total.bytes_freed)
        return total

    async def _end_idle_chats(self, moment: float) -> list[str]:
        """Cancel the trees that have nothing left but chats unused since `moment`, and return their ids."""
        committer = self._committer
        trees = [tree for tree in committer.registry.trees.values() if _is_abandoned(tree, moment)]
        trees = [tree for tree in trees if committer.rows.last_end(tree.id) <= moment]
        for tree in trees:
            lifecycle.cancel(tree, tree.trunk, None)
            committer.commit(tree)
        for tree in trees:
            await committer.until(tree.id, partial(_is_quiet, committer, tree))
        return [tree.id for tree in trees]

    async def _collect_leftovers(self) -> int:
        """Delete the package caches, and the notes for restoring worktrees, whose last agent has been pruned."""
        committer, freed = self._committer, 0

        def is_pruned(id: str) -> bool:
            return id not in committer.registry.agents and committer.rows.agent(id) is None

        for id, file in (await asyncio.to_thread(worktrees.tip_files, self._places.state_path("worktrees"))).items():
            if is_pruned(id):
                file.unlink(missing_ok=True)
        for store in await asyncio.to_thread(lambda: list(Path(self._places.state_path("merges")).glob("*"))):
            if is_pruned(store.name):
                freed += await asyncio.to_thread(remove_tree, str(store))
        for copies, id in (await asyncio.to_thread(caches.last_holders, self._places.state_path("caches"))).items():
            if is_pruned(id):
                freed += await asyncio.to_thread(caches.discard_copies, copies)
        for id in filter(is_pruned, await asyncio.to_thread(self._attachments.old_trees)):  # left by a crash
            freed += await asyncio.to_thread(self._attachments.forget, id)
        return freed

    async def _prune_tree(self, id: str, moment: float, total: Pruned) -> None:
        """A tree stays while one of its worktrees holds work, or while anything is using it."""
        committer = self._committer
        present = [tree for tree in committer.rows.worktrees_of(id) if os.path.exists(tree.path)]
        sandbox = in_sandbox(self._places, committer.rows.tree(id).grants.env if present else {})
        kept = [worktree.path for worktree in present if not await worktrees.tidy(worktree, sandbox)]
        total.kept += kept
        await asyncio.sleep(0)
        if id in committer.registry.trees:
            committer.syncer.sync()  # a tree that was only looked at leaves memory now
        if not kept and id not in committer.registry.trees and (agents := committer.rows.delete_tree(id, moment)):
            total.trees += 1
            total.agents += agents
            total.bytes_freed += await asyncio.to_thread(self._attachments.forget, id)


def _is_abandoned(tree: Tree, moment: float) -> bool:
    """A chat that has a job or a wakeup, or that a program holds open, is still in use."""
    live = [agent for agent in tree.agents.values() if agent.live]
    are_idle = all(agent.kind is Kind.CHAT and not (agent.jobs or agent.wakeups) for agent in live)
    are_old = all((agent.active_at or agent.created) <= moment for agent in live)
    return bool(live) and are_idle and are_old and tree.at_rest and not tree.record.leased


def _is_quiet(committer: Committer, tree: Tree) -> bool:
    return committer.syncer.stall is not None or not (tree.wrapping_up or tree.stopping)
