"""What happens between a worker's result and `done`: its check, or its merge."""

import os

from fleetd.fleet import finishing
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree
from fleetd.fleet.tree_records import Activity
from fleetd.protocol.agents import Access
from fleetd.runtime.agent_processes import AgentProcesses
from fleetd.runtime.checks import Checks
from fleetd.runtime.committer import Committer
from fleetd.runtime.merge_queue import MergeQueue
from fleetd.runtime.tree_resources import TreeResources


class Finisher:
    def __init__(
        self,
        committer: Committer,
        resources: TreeResources,
        processes: AgentProcesses,
        checks: Checks,
        queue: MergeQueue,
    ) -> None:
        self._committer, self._resources, self._processes = committer, resources, processes
        self._checks, self._queue = checks, queue

    async def prepare(self, tree: Tree, agent: AgentRecord) -> None:
        await self._checks.try_to_start(tree, agent)

    async def deliver(self, tree: Tree, agent: AgentRecord) -> None:
        """When this returns, the worker is done or has been sent back. Nothing that it started can sway the check."""
        await self._processes.end(agent)
        await self._committer.until(tree.id, lambda: not any(tree.agents[id].within(agent) for id in tree.stopping))
        await (self._queue.merge if finishing.merges(agent) else self._check)(tree, agent)

    async def _check(self, tree: Tree, agent: AgentRecord) -> None:
        assert agent.check is not None
        activity = Activity(agent.id, agent.root, [os.fsencode(agent.cwd)], agent.check.command, 0)
        async with self._resources.recording(tree, activity if agent.access is Access.WRITE else None):
            before = await self._resources.count_changes(tree, agent.root)
            result = await self._checks.run(tree, agent)
        after = await self._resources.count_changes(tree, agent.root) if result.is_error else before
        finishing.end_check(tree, agent, passed=not result.is_error)
        if result.is_error:
            self._checks.reject(tree, agent, result, (str(before), str(after)))
        else:
            finishing.deliver(tree, agent)
            self._committer.commit(tree)
