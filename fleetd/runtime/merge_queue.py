"""The merge queue.

It takes one worker at a time for each folder, so a folder gets only work that passed together with all the work before
it.
"""

import asyncio
import os
from weakref import WeakValueDictionary

from fleetd.fleet import finishing, merging
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree
from fleetd.runtime.checks import Checks
from fleetd.runtime.commands import Commands
from fleetd.runtime.committer import Committer
from fleetd.runtime.landing import Landing
from fleetd.runtime.places import Places
from fleetd.runtime.tree_resources import TreeResources
from fleetd.runtime.workspaces import workspace_of
from fleetd.runtime.worktree_versions import worktree_of
from fleetd.workspace.merges.combining import combine, unresolved
from fleetd.workspace.merges.versions import Checkout
from fleetd.workspace.paths.gitpaths import git_protected, in_dot_git, repositories, repositories_above
from fleetd.workspace.paths.names import printable, some, within
from fleetd.workspace.process.programs import despite_cancellation, finish_in_thread

ROUNDS = 3
"""How often a merge is tried while its folder keeps changing during the check."""

_CONFLICTS = (
    "The folder's newer changes are now in your worktree. Resolve each conflict, so that both sides' intent is kept, "
    "and finish again. Remove the markers (<<<<<<< YOURS, >>>>>>> FOLDER). If a file has none, write it or remove it."
)
_TAKEN_IN = "The folder's newer changes are now in your worktree, and the check ran on both together. "
_UNMERGED = (
    "Ignored files and installed packages are not merged, so the check ran without your changes to them. They are "
    "still in your worktree. Put what the work needs in files that git does not ignore, and declare a new dependency "
    "in the project's manifest. If the check does not install it from there, give up, and say that the owner must "
    "install it, or add the install command to the check or to the project's `setup`. "
)
_SETUP_FAILED = "The project's setup ran on your work before the check, and failed:\n\n{output}\n\n"
_FORBIDDEN = (
    "They are protected, outside your workspace, or in a submodule that the merge's commit cannot cover. "
    "Put them back as they were, and say in your result what should change there."
)
_IN_THE_WAY = (
    "It has files of those names that git ignores, or that have just changed. Use other names, or finish again."
)


class MergeQueue:
    def __init__(
        self, committer: Committer, places: Places, resources: TreeResources, commands: Commands, checks: Checks
    ) -> None:
        self._committer, self._places, self._resources, self._checks = committer, places, resources, checks
        self._versions = resources.worktrees.versions
        self._queues: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.landing = Landing(committer, resources, commands)

    def turn_at(self, top: str) -> asyncio.Lock:
        return self._queues.setdefault(top, asyncio.Lock())

    def recover(self) -> None:
        """These tasks start before any worker can reach the queue, so they are first in it."""
        registry = self._committer.registry
        for agent in registry.agents.values():
            if agent.is_applying:
                self._committer.background.start(self._resume(registry.trees[agent.tree], agent))

    async def _resume(self, tree: Tree, agent: AgentRecord) -> None:
        async with self.turn_at(merging.of(agent).top):
            await despite_cancellation(self.landing.resume(tree, agent))

    async def merge(self, tree: Tree, agent: AgentRecord) -> None:
        """When this returns, the worker is done or has been sent back."""
        worktree = self._versions.worktree(agent)
        await self._resources.stop_servers_in(tree, worktree.top)  # One could write there during the check.
        async with self.turn_at(merging.of(agent).top):
            if not agent.delivering:
                return
            given = version = await finish_in_thread(self._versions.record_work, agent)
            if left := await finish_in_thread(unresolved, worktree.top, merging.of(agent).conflicts):
                self._checks.send_back(tree, agent, f"conflicts remain in {some(left)}", _CONFLICTS, (given, given))
                return
            for _ in range(ROUNDS):
                if (version := await self._round(tree, agent, worktree, given, version)) == "":
                    return
            why = f"the folder changed during each of {ROUNDS} checks"
            await self._send_back(tree, agent, why, "Finish again to try once more.", (given, version))

    async def _round(self, tree: Tree, agent: AgentRecord, worktree: Checkout, given: str, yours: str) -> str:
        """Returns the worktree's version if the merge must go round again, and otherwise nothing."""
        merge = merging.of(agent)
        assert merge.base is not None
        folder = await self._versions.record_folder(agent)
        combined = await finish_in_thread(combine, worktree, merge.base, yours, folder)
        version, states = combined.version, (given, combined.version)
        await self._plan_restore(tree, agent, folder, version, combined.conflicts)
        if version != yours:
            await self._versions.restore(tree, agent)
        if combined.conflicts:
            advice = printable("\n".join([_CONFLICTS, *combined.messages[:50]]))
            await self._send_back(
                tree, agent, f"it conflicts with the folder in {some(combined.conflicts)}", advice, states
            )
        elif forbidden := await self.forbidden(tree, agent, self._versions.folder(agent), folder, version):
            await self._send_back(tree, agent, f"no merge may change {some(forbidden)}", _FORBIDDEN, states)
        elif await self._passes(tree, agent, folder, states):
            if finishing.has_new_instructions(tree, agent):
                await self._hand_back(tree, agent)
                finishing.back_to_work(tree, agent)
            elif await self._versions.record_folder(agent) != folder:
                return version
            elif in_the_way := await self.landing.land(tree, agent, folder, version):
                await self._send_back(tree, agent, f"the folder has its own {some(in_the_way)}", _IN_THE_WAY, states)
            self._committer.commit(tree)
        return ""

    async def _passes(self, tree: Tree, agent: AgentRecord, folder: str, states: tuple[str, str]) -> bool:
        """The check sees what will arrive, and nothing else of the worker's. What it changes is then taken out."""
        merge = merging.of(agent)
        if agent.check is None:
            merging.end_restore(tree, agent, {})
            return True
        if merge.restore is None:
            await self._plan_restore(tree, agent, folder, states[1], [])
        if agent.cwd != worktree_of(agent).path:
            # Outside its subfolder, the check sees only the files in the index, which the worker may have changed.
            await self._versions.commit_all(tree, agent)
        setup_problem = await self._resources.worktrees.make_as_merged(tree, agent)
        result = await self._checks.run(tree, agent)
        await self._versions.restore(tree, agent)
        if not result.is_error:
            finishing.end_check(tree, agent, passed=True)
            self._committer.commit(tree)
            return True
        await self._hand_back(tree, agent)
        unmerged = await finish_in_thread(self._versions.unmerged_changes, agent)
        finishing.end_check(tree, agent, passed=False)
        note = _TAKEN_IN * (states[0] != states[1]) + _UNMERGED * bool(unmerged)
        note += _SETUP_FAILED.format(output=setup_problem) * bool(setup_problem)
        without = f" without the changes to {printable(some(unmerged))}, which are not merged" * bool(unmerged)
        self._checks.reject(tree, agent, result, states, note, without)
        return False

    async def _plan_restore(
        self, tree: Tree, agent: AgentRecord, base: str, version: str, conflicts: list[str]
    ) -> None:
        merging.plan_restore(tree, agent, base, version, conflicts)
        self._committer.commit(tree)
        await self._committer.syncer.durable()

    async def _send_back(self, tree: Tree, agent: AgentRecord, why: str, advice: str, states: tuple[str, str]) -> None:
        await self._hand_back(tree, agent)
        self._checks.send_back(tree, agent, why, advice, states)

    async def _hand_back(self, tree: Tree, agent: AgentRecord) -> None:
        """Leave the worktree fit for its agent to go on in."""
        if merging.of(agent).restore is not None:
            await self._versions.restore(tree, agent)
        await self._versions.commit_all(tree, agent)

    async def forbidden(self, tree: Tree, agent: AgentRecord, checkout: Checkout, old: str, new: str) -> list[str]:
        """The changed paths that no agent may change in the folder."""
        merge, workspace = merging.of(agent), workspace_of(self._places, tree, agent)
        own = [path for path in workspace.hidden if within(path, merge.top)]

        def find() -> list[str]:
            protected = {*workspace.protected, *own, *git_protected(repositories(merge.folder))}
            protected |= set(map(os.path.realpath, protected))

            def is_forbidden(path: str) -> bool:
                real = f"{merge.top}/{path}"
                if in_dot_git(path) or not within(real, merge.folder):
                    return True
                if merge.commits and agent.live and next(repositories_above(os.path.dirname(real)), None) != merge.top:
                    return True  # It is in a submodule, which one commit cannot cover.
                return any(within(real, place) or within(place, real) for place in protected)

            return [edit.path for edit in checkout.edits(old, new) if is_forbidden(edit.path)]

        return await finish_in_thread(find)
