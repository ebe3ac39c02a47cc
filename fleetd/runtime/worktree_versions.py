"""Starting a worktree from its folder, putting it back to a version, and saving it before it is removed."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from fleetd.fleet import merging
from fleetd.fleet.records import AgentRecord, SavedWorktree
from fleetd.fleet.tree import Tree
from fleetd.protocol.agents import Worktree
from fleetd.protocol.errors import wrong_state
from fleetd.runtime.committer import Committer
from fleetd.runtime.own_commands import in_sandbox
from fleetd.runtime.places import Places
from fleetd.runtime.workspaces import workspace_of
from fleetd.workspace.git import baseline
from fleetd.workspace.merges import archive, committing, setup_changes, unmerged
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
    """A caller that passes an ended agent keeps its tree in memory, with `AgentLoader.held`."""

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
        worktree = self.worktree(agent)
        return setup_changes.taken_from(worktree.record(), worktree, merging.of(agent).base)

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
        worktree, merge = self.worktree(agent), agent.merge
        await finish_in_thread(worktree.forget)
        if merge is None or not (merge.is_automatic or merge.saved):
            await finish_in_thread(setup_changes.forget, worktree)
            return
        if merge.saved is not None and (merge.is_discarded or not merge.is_automatic):
            await finish_in_thread(_bring_back, worktree, merge.saved, merge.base)
            merging.end_restore(tree, agent, {path: conflict_state(worktree.top, path) for path in merge.conflicts})
        else:
            base = await self.record_folder(agent)
            if await finish_in_thread(_force, worktree, base):
                await self.commit_all(tree, agent)
            merging.set_base(tree, agent, base)
            merging.end_restore(tree, agent, {})
        await finish_in_thread(setup_changes.forget, worktree)
        self._committer.commit(tree)
        await self._committer.syncer.durable()

    @asynccontextmanager
    async def setting_up(self, agent: AgentRecord) -> AsyncIterator[None]:
        """Note what the setup changes in a worktree, so that no merge takes it. Work that it overwrites is put back."""
        worktree = self.worktree(agent)
        before = await finish_in_thread(worktree.record)
        yield
        if await finish_in_thread(setup_changes.note, worktree, before) and agent.merge is not None:
            version = await finish_in_thread(setup_changes.added_to, before, worktree, agent.merge.base)
            await finish_in_thread(_force, worktree, version)
        if agent.merge is None:  # The owner's merge starts from the files that git tracks by then.
            await finish_in_thread(worktree.forget)

    async def keep_only_work(self, agent: AgentRecord) -> None:
        """Leave nothing in the worktree but the version that is to be merged, until `restore` brings the rest back."""
        merge, worktree = merging.of(agent), self.worktree(agent)

        def strip(version: str) -> None:
            present = setup_changes.added_to(version, worktree, merge.base)
            unmerged.move_aside(worktree, present, merge.top)
            if present != version:
                _force(worktree, version)
            setup_changes.forget(worktree)

        assert merge.restore is not None
        await finish_in_thread(strip, merge.restore)

    def unmerged_changes(self, agent: AgentRecord) -> list[str]:
        """What the agent has written in its worktree that a merge does not take. This blocks."""
        worktree = self.worktree(agent)
        return unmerged.written_since(worktree, worktree.record(), baseline.recorded_at(worktree_of(agent)))

    async def commit_all(self, tree: Tree, agent: AgentRecord) -> None:
        """Commit the whole worktree, even for an agent in a subfolder.

        Hidden files are left out, because the agent can read the history.
        """
        run = in_sandbox(self._places, tree.record.grants.env, workspace_of(self._places, tree, agent))
        await run(worktree_of(agent).path, committing.SAVE_WORKTREE)

    async def after_checkout(self, tree: Tree, agent: AgentRecord) -> None:
        """The worktree is whole. Finish whatever a crash cut short in it."""
        if agent.merge is not None and agent.merge.saved is not None:
            merging.set_saved(tree, agent, None)
            self._committer.commit(tree)
        if agent.merge is not None and agent.merge.restore is not None:
            await self.restore(tree, agent)

    async def restore(self, tree: Tree, agent: AgentRecord) -> None:
        """Put the worktree back to the version that its record names, with whatever was moved aside for a check."""
        merge, worktree = merging.of(agent), self.worktree(agent)
        assert merge.restore is not None
        await finish_in_thread(_restore, worktree, merge.restore, merge.base)
        merging.end_restore(tree, agent, {path: conflict_state(worktree.top, path) for path in merge.conflicts})
        self._committer.commit(tree)

    async def save(self, tree: Tree, agent: AgentRecord, *, ignored_too: bool) -> None:
        """When this returns, the worktree can be removed."""
        worktree, merge = self.worktree(agent), merging.of(agent)

        def keep() -> SavedWorktree:
            version = merge.restore or self.record_work(agent)
            if ignored_too and merge.restore:
                _restore(worktree, merge.restore, merge.base)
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
        merging.set_saved(tree, agent, saved)
        self._committer.commit(tree)
        await self._committer.syncer.or_fail()


def _bring_back(worktree: Checkout, saved: SavedWorktree, base: str | None) -> None:
    """Only what was work before is work again. The setup's files are left out, since the setup runs again."""
    _force(worktree, setup_changes.taken_from(saved.with_ignored, worktree, base))
    if saved.with_ignored != saved.version:
        work = worktree.files(saved.version)
        worktree.forget()
        worktree.record(also=work - worktree.files(worktree.record()))


def _restore(worktree: Checkout, version: str, base: str | None) -> None:
    """The check may have changed what git ignores, so the version is written while the ignored files are aside."""
    unmerged.finish_cut_move(worktree)
    unmerged.clear(worktree, version := setup_changes.added_to(version, worktree, base))
    _force(worktree, version)
    unmerged.move_back(worktree)


def _force(worktree: Checkout, version: str) -> bool:
    """Make a worktree hold this version, and return whether that changed anything."""
    edits = worktree.edits(worktree.record(), version)
    # What is in the way are ignored files, and the version now has files of their names.
    if in_the_way := apply(worktree, edits, is_resumed=True):
        edits = worktree.edits(worktree.record(also=in_the_way), version)
        if in_the_way := apply(worktree, edits):
            raise wrong_state(f"cannot write {some(in_the_way)} in the worktree {worktree.top}: move them aside")
    return bool(edits)
