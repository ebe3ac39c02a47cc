"""What a tree holds outside the journal (snapshots, worktrees, MCP servers, scratch folders), and when it lets go."""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from weakref import WeakValueDictionary

import structlog

from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Changes, Tree
from fleetd.protocol.agents import Worktree
from fleetd.protocol.toolchain import toolchain_env
from fleetd.runtime.checkpoints import Checkpoints
from fleetd.runtime.core import Runtime
from fleetd.runtime.own_commands import in_sandbox
from fleetd.workspace.git import worktrees
from fleetd.workspace.mcp.servers import McpServers
from fleetd.workspace.paths.removal import remove_tree
from fleetd.workspace.sandbox import tracked_hooks
from fleetd.workspace.sandbox.scratch import restore_after_crash

log = structlog.get_logger()


class Workplaces:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.checkpoints = Checkpoints(runtime)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._servers: dict[str, McpServers] = {}
        self._scratch: set[str] = set()
        self._turns: set[str] = set()

    @asynccontextmanager
    async def locked(self, tree: str) -> AsyncIterator[None]:
        """One thing at a time happens to a tree's snapshots, worktrees and servers."""
        async with self._locks.setdefault(tree, asyncio.Lock()), self.checkpoints.in_use():
            yield

    def servers(self, tree: Tree) -> McpServers:
        if tree.id not in self._servers:
            self._servers[tree.id] = McpServers(tree.record.grants.env, tree.trunk.cwd)
        return self._servers[tree.id]

    def scratch(self, agent: AgentRecord) -> str:
        self._scratch.add(agent.id)
        return self._runtime.state_path("scratch", agent.id)

    def turn(self, tree: Tree) -> str:
        """A folder for what a tree's commands note about the present turn. It outlasts a restart."""
        self._turns.add(tree.id)
        return self._runtime.state_path("turns", tree.id)

    def _end_turn(self, tree: str) -> None:
        self._turns.discard(tree)
        shutil.rmtree(self._runtime.state_path("turns", tree), ignore_errors=True)

    async def enter(self, tree: Tree, agent: AgentRecord) -> None:
        """An agent that is revived or branched may need a worktree that was tidied away."""
        owner = next((kin for kin in reversed(list(tree.ancestry(agent))) if kin.worktree), None)
        if owner is None or owner.worktree is None:
            return
        async with self.locked(tree.id):
            if not agent.live:
                return
            in_use = owner.id in tree.record.worktrees
            await worktrees.ensure(owner.worktree, in_sandbox(self._runtime, tree.record.grants.env), in_use=in_use)
            if not in_use:
                tree, _ = self._runtime.roster.get(agent.id)  # a guest has no task to keep its tree in memory
                tree.record.worktrees[owner.id] = owner.worktree
                tree.changes.tree = True
                self._runtime.commit(tree)

    def changed(self, tree: Tree, changes: Changes) -> None:
        for agent in changes.agents.values():
            if agent.id in self._scratch and not agent.live and agent.id not in tree.working:
                self._discard_scratch(agent.id)
        if tree.id in self._turns and tree.at_rest:
            self._end_turn(tree.id)
        # A chat is idle an instant before its task ends, and whoever waits for it must wait for the wrapping up too.
        if tree.in_turn or tree.wrapping_up or self._runtime.closing.is_set():
            return
        if tree.record.snapshots or tree.id in self._servers or _vacant_worktrees(tree):
            tree.wrapping_up = True
            self._runtime.background.start(self._wrap_up(tree))

    async def _wrap_up(self, tree: Tree) -> None:
        """A new turn may begin meanwhile. It waits for the lock before it writes."""
        runtime = self._runtime
        try:
            await runtime.until(tree.id, lambda: tree.busy or not tree.working)
            async with self.locked(tree.id):
                if tree.at_rest:
                    await self._let_go(tree)
        finally:
            tree.wrapping_up = False
            tree.changes.tree = True
            runtime.roster.may_leave(tree.trunk)
            runtime.commit(tree)
            runtime.wake(tree.id)

    async def _let_go(self, tree: Tree) -> None:
        if servers := self._servers.pop(tree.id, None):
            await servers.close()
        for root in list(tree.record.snapshots):
            await self.checkpoints.close(tree, root)
        for id in _vacant_worktrees(tree):
            try:
                await worktrees.tidy(tree.record.worktrees[id], in_sandbox(self._runtime, tree.record.grants.env))
            except Exception as error:
                log.warning("a worktree was left as it is", agent=id, why=str(error))
            del tree.record.worktrees[id]

    def sweep(self) -> None:
        """At start-up, for the folders that a crash left behind."""
        runtime = self._runtime
        self._sweep_scratch()
        with suppress(FileNotFoundError):
            for id in os.listdir(runtime.state_path("turns")):
                self._turns.add(id)
                if id not in runtime.registry.trees or runtime.registry.trees[id].at_rest:
                    self._end_turn(id)
        left = worktrees.left_by_a_crash(runtime.state_path("worktrees"), lambda id: bool(runtime.rows.agent(id)))
        # A tree that was recovered finishes or removes its own worktrees.
        agents = runtime.registry.agents.values()
        held = {agent.worktree for agent in agents if agent.live}
        held.update(each for tree in runtime.registry.trees.values() for each in tree.record.worktrees.values())
        for worktree in set(left) - held:
            runtime.background.start(self._sweep_worktree(worktree))

    async def _sweep_worktree(self, worktree: Worktree) -> None:
        owner = self._runtime.rows.agent(worktrees.agent_of(worktree.path))
        async with self.locked(owner.tree if owner else worktree.path):
            await worktrees.tidy(worktree, in_sandbox(self._runtime, toolchain_env(os.environ)))

    def _sweep_scratch(self) -> None:
        with suppress(FileNotFoundError):
            for id in os.listdir(self._runtime.state_path("scratch")):
                self._scratch.add(id)
                restore_after_crash(self._runtime.state_path("scratch", id))
                tracked_hooks.settle_after_crash(self._runtime.state_path("scratch", id))
                if not ((agent := self._runtime.registry.agents.get(id)) and agent.live):
                    self._discard_scratch(id)

    def _discard_scratch(self, id: str) -> None:
        """It is moved first, so that an agent which is revived at once gets a folder of its own."""
        self._scratch.discard(id)
        path = self._runtime.state_path("scratch", id)
        with suppress(OSError):
            os.rename(path, doomed := self._runtime.state_path("scratch", f"old-{os.urandom(8).hex()}"))
            self._runtime.background.start(asyncio.to_thread(remove_tree, doomed))

    async def close(self) -> None:
        await asyncio.gather(*(servers.close() for servers in self._servers.values()))


def _vacant_worktrees(tree: Tree) -> list[str]:
    if not tree.record.worktrees:
        return []
    occupied = {id for agent in tree.agents.values() if agent.live for id in agent.lineage_ids}
    return [id for id in tree.record.worktrees if id not in occupied]
