"""Starting a worktree from its folder, putting it back to a version, and saving it before it is removed."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from fleetd.fleet import finishing, merging
from fleetd.fleet.records import AgentRecord, SavedWorktree
from fleetd.fleet.tree import Tree
from fleetd.protocol.agents import Worktree
from fleetd.protocol.errors import wrong_state
from fleetd.runtime.committer import Committer
from fleetd.runtime.own_commands import in_sandbox
from fleetd.runtime.places import Places
from fleetd.runtime.workspaces import workspace_of
from fleetd.workspace.merges import archive, committing, setup_changes
from fleetd.workspace.merges.applying import apply
from fleetd.workspace.merges.combining import conflict_state
from fleetd.workspace.merges.versions import Checkout
from fleetd.workspace.paths.confine import check_in_place
from fleetd.workspace.paths.names import some
from fleetd.workspace.process.programs import finish_in_thread


def worktree_of(agent: AgentRecord) -> Worktree:
    assert agent.worktree is not None
    return agent.worktree


class WorktreeVersions:
    def __init__(self, committer: Committer, places: Places) -> None:
        self._committer, self._places = committer, places
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def worktree(self, agent: AgentRecord) -> Checkout:
        return self._checkout(agent, worktree_of(agent).path)

    def folder(self, agent: AgentRecord) -> Checkout:
        worktree = worktree_of(agent)
        check_in_place(top := worktree.checkout or worktree.repository)
        return self._checkout(agent, top)

    def store(self, agent: AgentRecord) -> Checkout:
        """For work on stored versions, which must be possible when the worktree and its folder are both gone."""
        return self._checkout(agent, worktree_of(agent).repository, f"{agent.id}-")

    def _checkout(self, agent: AgentRecord, top: str, name: str = "") -> Checkout:
        return Checkout(self._places.state_path("merges", agent.tree), top, name)

    def lock(self, folder: Checkout) -> asyncio.Lock:
        """It is held while a folder is recorded or written to, so that nobody records half of a merge."""
        return self._locks.setdefault(folder.top, asyncio.Lock())

    async def record_folder(self, agent: AgentRecord) -> str:
        async with self.lock(folder := self.folder(agent)):
            return await finish_in_thread(folder.record)

    def record_work(self, agent: AgentRecord) -> str:
        """The worktree's version as a merge would take it. This blocks."""
        return setup_changes.record_without(self.worktree(agent), merging.of(agent).base)

    def common_version(self, agent: AgentRecord) -> str:
        """The newest commit that a plain worktree shares with its folder. This blocks."""
        worktree = self.worktree(agent)
        folder = self._checkout(agent, self.folder(agent).top, f"{agent.id}-base-")
        heads = [checkout.real_git("rev-parse", "HEAD") for checkout in (worktree, folder)]
        commit = worktree.real_git("merge-base", *heads, most_status=1) or worktree_of(agent).base
        version = folder.version_of_commit(commit)
        folder.forget()
        return version

    async def before_checkout(self, agent: AgentRecord) -> None:
        if agent.merge is not None and (saved := agent.merge.saved) and not os.path.lexists(worktree_of(agent).path):
            store = await finish_in_thread(self.store(agent).open)
            await finish_in_thread(archive.give_back, store, saved.commit, worktree_of(agent).base)

    async def fill(self, tree: Tree, agent: AgentRecord) -> None:
        """Give a fresh checkout what it held when it was removed.

        A merging worker with no work starts from its folder.
        """
        if (merge := agent.merge) is None:
            return
        worktree = self.worktree(agent)
        await finish_in_thread(worktree.forget)
        await finish_in_thread(setup_changes.forget, worktree)
        if merge.saved is not None and (merge.is_discarded or not merge.is_automatic):
            await finish_in_thread(_force, worktree, merge.saved.with_ignored)
            tree, agent = self._committer.loader.get(agent.id)
            merging.end_restore(tree, agent, {path: conflict_state(worktree.top, path) for path in merge.conflicts})
        elif merge.is_automatic:
            base = await self.record_folder(agent)
            if await finish_in_thread(_force, worktree, base):
                await self.commit_all(tree, agent)
            tree, agent = self._committer.loader.get(agent.id)
            merging.set_base(tree, agent, base)
            merging.end_restore(tree, agent, {})
        else:
            return
        self._committer.commit(tree)
        await self._committer.syncer.durable()

    @asynccontextmanager
    async def setting_up(self, agent: AgentRecord) -> AsyncIterator[None]:
        """Note what the setup changes in a merging worker's worktree. Work that it overwrites is put back."""
        if not finishing.merges(agent):
            yield
            return
        worktree = self.worktree(agent)
        before = await finish_in_thread(worktree.record)
        yield
        if await finish_in_thread(setup_changes.note, worktree, before):
            base = merging.of(self._committer.loader.get(agent.id)[1]).base
            version = await finish_in_thread(setup_changes.added_to, before, worktree, base)
            await finish_in_thread(_force, worktree, version)

    async def commit_all(self, tree: Tree, agent: AgentRecord) -> None:
        """Commit the whole worktree, even for an agent in a subfolder.

        Hidden files are left out, because the agent can read the history.
        """
        run = in_sandbox(self._places, tree.record.grants.env, workspace_of(self._places, tree, agent))
        await run(worktree_of(agent).path, committing.SAVE_WORKTREE)

    async def after_checkout(self, id: str) -> None:
        """The worktree is whole. Finish whatever a crash cut short in it."""
        tree, agent = self._committer.loader.get(id)
        if agent.merge is not None and agent.merge.saved is not None:
            merging.set_saved(tree, agent, None)
            self._committer.commit(tree)
        if agent.merge is not None and agent.merge.restore is not None:
            await self.restore(tree, agent)

    async def restore(self, tree: Tree, agent: AgentRecord) -> None:
        """Put the worktree back to the version that its record names."""
        merge, worktree = merging.of(agent), self.worktree(agent)
        assert merge.restore is not None
        version = await finish_in_thread(setup_changes.added_to, merge.restore, worktree, merge.base)
        await finish_in_thread(_force, worktree, version)
        tree, agent = self._committer.loader.get(agent.id)
        merging.end_restore(tree, agent, {path: conflict_state(worktree.top, path) for path in merge.conflicts})
        self._committer.commit(tree)

    async def save(self, agent: AgentRecord, *, ignored_too: bool) -> None:
        """When this returns, the worktree can be removed."""
        worktree, merge = self.worktree(agent), merging.of(agent)

        def keep() -> SavedWorktree:
            version = merge.restore or self.record_work(agent)
            whole = worktree.record(ignored_too=True) if ignored_too else version
            start = worktree_of(agent).base
            branch = f"refs/heads/{worktree_of(agent).branch}"
            commit = worktree.real_git("rev-list", "--max-count=1", "--ignore-missing", branch, "--") or start
            if ignored_too or version != merge.base:
                archive.keep(worktree.open(), [version, whole, commit, merge.base or version], start)
            else:
                commit = start  # all of its work has arrived, so there is nothing to bring back
            worktree.forget()
            return SavedWorktree(version, whole, commit)

        saved = await finish_in_thread(keep)
        tree, agent = self._committer.loader.get(agent.id)
        merging.set_saved(tree, agent, saved)
        self._committer.commit(tree)
        await self._committer.syncer.or_fail()


def _force(worktree: Checkout, version: str) -> bool:
    """Make a worktree hold this version, and return whether that changed anything."""
    edits = worktree.edits(worktree.record(), version)
    # What is in the way are ignored files, and the version now has files of their names.
    if in_the_way := apply(worktree, edits, is_resumed=True):
        edits = worktree.edits(worktree.record(also=in_the_way), version)
        if in_the_way := apply(worktree, edits):
            raise wrong_state(f"cannot write {some(in_the_way)} in the worktree {worktree.top}: move them aside")
    return bool(edits)
