"""When agents' worktrees are on the disk: each is made once its agent can work, and given up once it has ended."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from functools import partial
from weakref import WeakValueDictionary

import structlog
from msgspec.structs import replace

from fleetd.fleet import finishing, holdings, mail, merging, progress
from fleetd.fleet.findings import clip
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree, Uncommitted
from fleetd.protocol.agents import Access, Worktree
from fleetd.protocol.errors import FleetError, wrong_state
from fleetd.protocol.results import SETUP_FAILED, Mail, Source
from fleetd.protocol.toolchain import toolchain_env
from fleetd.runtime.committer import Committer
from fleetd.runtime.own_commands import in_sandbox
from fleetd.runtime.places import Places
from fleetd.runtime.workspaces import workspace_of
from fleetd.runtime.worktree_versions import WorktreeVersions, worktree_of
from fleetd.workspace.git import worktrees
from fleetd.workspace.paths.names import moved, within
from fleetd.workspace.process.programs import finish_in_thread
from fleetd.workspace.ready import supplying
from fleetd.workspace.ready.layers import supplies_at
from fleetd.workspace.results import ToolResult
from fleetd.workspace.sandbox.bubblewrap import overlays_work, sandbox_problem

RunSetup = Callable[[Tree, AgentRecord, str, float], Awaitable[ToolResult]]
SETUP_SECONDS = 1800
_SETUP_CHARS = 3_000
log = structlog.get_logger()


class AgentWorktrees:
    """`close_recordings` finishes a tree's checkpoints of a folder. No caller may hold the tree's lock."""

    def __init__(
        self,
        committer: Committer,
        places: Places,
        close_recordings: Callable[[Tree, str], Awaitable[None]],
        run_setup: RunSetup,
    ) -> None:
        self._run_setup = run_setup
        self._committer, self._places, self._close_recordings = committer, places, close_recordings
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._examined: set[str] = set()  # the agents whose worktrees have been looked at since they ended
        self.versions = WorktreeVersions(committer, places)
        committer.on_change.append(self._changed)

    def lock(self, worktree: Worktree) -> asyncio.Lock:
        """It is held while the worktree is made or removed. A slow setup therefore holds up no other worktree."""
        return self._locks.setdefault(worktree.path, asyncio.Lock())

    async def make_ready(self, tree: Tree, agent: AgentRecord) -> None:
        """Make the worktree that the agent works in, if it has one. It may be new, or may have been given up."""
        owner = tree.worktree_owner(agent)
        if owner is None or owner.worktree is None:
            return
        if agent.id in tree.working and not os.path.lexists(owner.worktree.path):
            # An agent in the queue takes no room on the disk.
            await self._committer.until(agent.id, lambda: agent.id in tree.slots.holders or not agent.busy)
        async with self.lock(owner.worktree):
            if not agent.live:
                return
            tree, _ = self._committer.loader.get(agent.id)  # a guest has no task to keep its tree in memory
            self._examined.difference_update(owner.lineage_ids)
            in_use = owner.id in tree.record.worktrees
            try:
                await self.ensure(owner, in_use=in_use)
                await self._adapt(tree, owner, agent)
            except OSError as error:
                raise wrong_state(f"The worktree {owner.worktree.path} could not be made ready: {error}") from None
            finally:
                if not in_use:
                    tree, _ = self._committer.loader.get(agent.id)
                    holdings.hold_worktree(tree, owner.id, owner.worktree)
                    self._committer.commit(tree)

    async def ensure(self, owner: AgentRecord, *, in_use: bool) -> None:
        """The caller holds the worktree's lock."""
        with self._committer.loader.held(owner.id) as (tree, owner):
            await self.versions.before_checkout(owner)
            sandbox, prepare = in_sandbox(self._places, tree.record.grants.env), partial(self._prepare, tree, owner)
            await worktrees.ensure(worktree_of(owner), sandbox, prepare, in_use=in_use)
            await self.versions.after_checkout(tree, owner)

    async def put_away(self, agent: AgentRecord, *, ignored_too: bool) -> None:
        """Save what a worktree holds, and remove it. The caller holds its lock."""
        with self._committer.loader.held(agent.id) as (tree, agent):
            await self._close_recordings(tree, worktree_of(agent).path)
            await self.versions.save(tree, agent, ignored_too=ignored_too)
        await worktrees.remove(worktree_of(agent))

    async def make_as_merged(self, tree: Tree, agent: AgentRecord) -> str:
        """Make a worktree what a fresh one would be after its merge, until it is restored. That is what a check sees.

        Returns what went wrong in the setup, if anything did.
        """
        try:
            await self.versions.keep_only_work(agent)
            return await self._supply(tree, agent)
        except OSError as error:
            raise wrong_state(f"the worktree could not be made ready for the check: {error}") from None

    async def _prepare(self, tree: Tree, owner: AgentRecord) -> None:
        """Make a fresh checkout ready to run. If this is cut short, the worktree is made again from nothing."""
        await self.versions.fill(tree, owner)
        if problem := await self._supply(tree, owner):
            mail.post(tree, owner, Mail(Source.FLEETD, f"{SETUP_FAILED}\n{problem}"))
            self._committer.commit(tree)

    async def _supply(self, tree: Tree, owner: AgentRecord) -> str:
        """Add what the checkout has and git does not, and run the setup. Returns the end of its output if it failed."""
        ws, grants = workspace_of(self._places, tree, owner), tree.record.grants
        if not ws.copies:
            return ""
        await finish_in_thread(partial(supplying.supply, ws, grants.env, overlays=await self._overlays_work()))
        if not grants.setup:
            return ""
        async with self.versions.setting_up(owner):
            return await self._set_up(tree, owner, ws.copies, grants.setup)

    async def _overlays_work(self) -> bool:
        return not await sandbox_problem() and await overlays_work(self._places.state_path("caches"))

    async def _set_up(self, tree: Tree, owner: AgentRecord, copies: tuple[tuple[str, str], ...], setup: str) -> str:
        """It runs in the folder that the tree started in, even for a child that has a narrower one."""
        folder = tree.trunk.cwd
        for worktree, checkout in reversed(copies):
            folder = moved(folder, checkout, worktree) if within(folder, checkout) else folder
        runner = replace(owner, cwd=folder if within(owner.cwd, folder) else owner.cwd, access=Access.WRITE)
        progress.set_action(tree, owner, "setting up its worktree")
        tree.touch(owner)
        self._committer.commit(tree)
        try:
            finished = await self._run_setup(tree, runner, setup, SETUP_SECONDS)
        except FleetError as error:
            finished = ToolResult(error.message, is_error=True)
        if not finished.is_error:
            return ""
        log.warning("a worktree's setup failed", agent=owner.id, output=finished.text[-500:])
        return clip(finished.text, _SETUP_CHARS)

    async def _adapt(self, tree: Tree, owner: AgentRecord, agent: AgentRecord) -> None:
        """Keep the shared dependencies of a worktree that exists usable for an agent that is about to work there."""
        ws = workspace_of(self._places, tree, owner)
        if not ws.copies or not supplies_at(ws.copies[0][0]).layers:
            return
        await finish_in_thread(partial(supplying.mend, ws, overlays=await self._overlays_work()))
        if agent.id != owner.id and agent.access is Access.WRITE:
            # Each agent has a sandbox of its own, and two overlays would not see each other's changes.
            supplies = supplies_at(ws.copies[0][0])
            for layer in supplies.shared():
                await finish_in_thread(supplies.copy_out, layer)

    def _changed(self, tree: Tree, changes: Uncommitted) -> None:
        """While the turn goes on, each worktree is looked at once. Those that stay are looked at again at its end."""
        if not tree.record.worktrees or not tree.in_turn or self._committer.closing.is_set():
            return
        ended = (agent for agent in changes.agents.values() if not agent.live and agent.id not in tree.working)
        owners = {id for agent in ended for id in agent.lineage_ids if id in tree.record.worktrees} - self._examined
        for id in owners and owners.intersection(holdings.vacant_worktrees(tree)):
            self._examined.add(id)
            self._committer.background.start(self.give_up(tree, id))

    async def give_up(self, tree: Tree, owner: str, *, turn_is_over: bool = False) -> None:
        """Remove an agent's worktree, unless it holds work or an agent is in it."""
        if (worktree := tree.record.worktrees.get(owner)) is None:
            return
        async with self.lock(worktree):
            if owner not in holdings.vacant_worktrees(tree):
                self._examined.discard(owner)
                return
            is_gone = False
            try:
                await self._committer.until(owner, lambda: not self._committer.loader.get(owner)[1].is_applying)
                is_gone = await self._remove_if_safe(tree, self._committer.loader.get(owner)[1])
            except Exception as error:
                log.warning("a worktree was left as it is", agent=owner, why=str(error))
            if is_gone or turn_is_over:
                self._examined.discard(owner)
                holdings.release_worktree(tree, owner)
                self._committer.loader.may_leave(tree.trunk)
                self._committer.commit(tree)

    async def _remove_if_safe(self, tree: Tree, agent: AgentRecord) -> bool:
        """A merging worker's worktree always goes, because its work is saved first."""
        worktree = worktree_of(agent)
        if finishing.merges(agent) and worktrees.is_whole(worktree):
            await self.put_away(agent, ignored_too=False)
            return True
        if finishing.merges(agent) and merging.of(agent).saved:  # A crash cut its removal short.
            await worktrees.remove(worktree)
        await self._close_recordings(tree, worktree.path)
        return await worktrees.tidy(worktree, in_sandbox(self._places, tree.record.grants.env))

    def clean_up_after_crash(self) -> None:
        committer = self._committer
        left = worktrees.left_by_a_crash(
            self._places.state_path("worktrees"), lambda id: bool(committer.rows.agent(id))
        )
        for worktree in left:
            worktrees.remove_stale_locks(worktree)
        # A tree that was recovered finishes or removes its own worktrees.
        held = {agent.worktree for agent in committer.registry.agents.values() if agent.live}
        held.update(each for tree in committer.registry.trees.values() for each in tree.record.worktrees.values())
        for worktree in set(left) - held:
            committer.background.start(self._sweep(worktree))

    async def _sweep(self, worktree: Worktree) -> None:
        async with self.lock(worktree):
            await worktrees.tidy(worktree, in_sandbox(self._places, toolchain_env(os.environ)))
