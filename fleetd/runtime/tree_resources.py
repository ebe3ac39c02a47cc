"""What a tree holds outside the journal (snapshots, worktrees, MCP servers and folders), and when it is freed."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from weakref import WeakValueDictionary

import structlog
from msgspec.structs import replace

from fleetd.fleet import holdings
from fleetd.fleet.tree import Tree, Uncommitted
from fleetd.fleet.tree_records import Activity
from fleetd.protocol.agents import Kind
from fleetd.protocol.errors import FleetError
from fleetd.runtime.agent_worktrees import AgentWorktrees, RunSetup
from fleetd.runtime.checkpoints import Checkpoints
from fleetd.runtime.committer import Committer
from fleetd.runtime.idle_timers import IdleTimers
from fleetd.runtime.places import Places
from fleetd.runtime.scratch_folders import ScratchFolders
from fleetd.workspace.mcp.servers import McpServers
from fleetd.workspace.paths.names import within
from fleetd.workspace.process.pool import Pool
from fleetd.workspace.process.programs import despite_cancellation

log = structlog.get_logger()


class TreeResources:
    def __init__(self, committer: Committer, places: Places, pool: Pool, run_setup: RunSetup) -> None:
        self._committer, self._places = committer, places
        self.checkpoints = Checkpoints(committer, places, pool)
        self.folders = ScratchFolders(committer, places)
        self.worktrees = AgentWorktrees(committer, places, self._close_recordings, run_setup)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._servers: dict[str, McpServers] = {}
        self._idle = IdleTimers(committer.clock)
        committer.on_change.append(self._changed)

    @asynccontextmanager
    async def locked(self, tree: str) -> AsyncIterator[None]:
        """Hold this while using a tree's snapshots or servers, so that only one task does at a time."""
        async with self._locks.setdefault(tree, asyncio.Lock()), self.checkpoints.in_use():
            yield

    @asynccontextmanager
    async def recording(self, tree: Tree, activity: Activity | None) -> AsyncIterator[None]:
        """For undo, what changes within the activity's reach during this block is the run's."""
        if activity is None:
            yield
            return
        activity = replace(activity)
        async with self.locked(tree.id):
            await self.checkpoints.recorder.begin(tree, activity)
        try:
            self._committer.commit(tree)
            await self._committer.syncer.durable()
            yield
        finally:
            await despite_cancellation(self.end_activity(tree, activity))

    async def end_activity(self, tree: Tree, activity: Activity) -> None:
        holdings.end_activity(tree, activity, time.time_ns())
        try:
            async with self.locked(tree.id):
                await self.checkpoints.recorder.scan(tree, activity.root)
        except (FleetError, RuntimeError) as error:
            log.warning("what a call changed will be recorded later", agent=activity.agent, why=str(error))
            self._committer.commit(tree)

    async def count_changes(self, tree: Tree, root: str) -> int:
        """A number that grows whenever a file changes in this turn."""
        async with self.locked(tree.id):
            return await self.checkpoints.count_changes(tree, root)

    def servers(self, tree: Tree) -> McpServers:
        if tree.id not in self._servers:
            self._servers[tree.id] = McpServers(tree.record.grants.env, tree.trunk.cwd)
        return self._servers[tree.id]

    def _changed(self, tree: Tree, changes: Uncommitted) -> None:
        if changes.access and any(each.server for each in tree.record.grants.found_mcp_servers.values()):
            self._close_servers(tree.id)  # A project's server runs in a sandbox, which keeps the access that it had.
        if tree.id in self._servers and not tree.in_turn and _has_chat(tree):
            self._idle.start(tree.id, tree.record.limits.ceiling, partial(self._close_servers, tree.id))
        else:
            self._idle.cancel(tree.id)
        # A chat is idle an instant before its task ends, and whoever waits for it must wait for the wrapping up too.
        if tree.in_turn or tree.wrapping_up or self._committer.closing.is_set():
            return
        if (
            tree.record.snapshots
            or (tree.id in self._servers and not _has_chat(tree))
            or holdings.vacant_worktrees(tree)
        ):
            holdings.set_wrapping_up(tree, True)
            self._committer.background.start(self._wrap_up(tree))

    def _close_servers(self, tree: str) -> None:
        if servers := self._servers.pop(tree, None):
            self._committer.background.start(servers.close())

    async def _wrap_up(self, tree: Tree) -> None:
        """A new turn may begin meanwhile. It waits for the lock before it writes."""
        committer = self._committer
        try:
            await committer.until(tree.id, lambda: tree.busy or not tree.working)
            async with self.locked(tree.id):
                if tree.at_rest:
                    await self._release(tree)
            for id in holdings.vacant_worktrees(tree):
                if tree.at_rest:
                    await self.worktrees.give_up(tree, id, turn_is_over=True)
        finally:
            holdings.set_wrapping_up(tree, False)
            committer.loader.may_leave(tree.trunk)
            committer.commit(tree)
            committer.wake(tree.id)

    async def _release(self, tree: Tree) -> None:
        if not _has_chat(tree) and (servers := self._servers.pop(tree.id, None)):
            await servers.close()
        for root in list(tree.record.snapshots):
            await self.checkpoints.close(tree, root)

    async def stop_servers_in(self, tree: Tree, folder: str) -> None:
        """Each starts again when it is next used."""
        if servers := self._servers.get(tree.id):
            await servers.close(folder)

    async def _close_recordings(self, tree: Tree, folder: str) -> None:
        """The folder is about to go, so the servers that run in it stop first."""
        await self.stop_servers_in(tree, folder)
        if any(within(root, folder) for root in tree.record.snapshots):
            async with self.locked(tree.id):
                for root in [root for root in tree.record.snapshots if within(root, folder)]:
                    await self.checkpoints.close(tree, root)

    def clean_up_after_crash(self) -> None:
        self.folders.clean_up_after_crash()
        self.worktrees.clean_up_after_crash()

    async def close(self) -> None:
        await asyncio.gather(*(servers.close() for servers in self._servers.values()))


def _has_chat(tree: Tree) -> bool:
    """A chat's MCP servers last between its turns."""
    return any(agent.kind is Kind.CHAT and agent.live for agent in tree.agents.values())
