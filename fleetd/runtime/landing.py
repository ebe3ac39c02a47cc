"""Writing a merge into its folder. Once it has begun, neither a cancel nor a crash leaves it half done."""

import os
import re
import textwrap

import structlog

from fleetd.fleet import merging
from fleetd.fleet.findings import as_text, clip
from fleetd.fleet.records import AgentRecord, Purpose
from fleetd.fleet.tree import Tree
from fleetd.fleet.tree_records import Activity
from fleetd.protocol.agents import Merge
from fleetd.protocol.errors import FleetError, wrong_state
from fleetd.runtime.commands import Commands
from fleetd.runtime.committer import Committer
from fleetd.runtime.tree_resources import TreeResources
from fleetd.runtime.worktree_versions import worktree_of
from fleetd.workspace.git.runner import CHECKOUT_SECONDS
from fleetd.workspace.merges import committing
from fleetd.workspace.merges.applying import apply
from fleetd.workspace.merges.versions import Checkout, FileEdit
from fleetd.workspace.paths.check_files import check_files
from fleetd.workspace.paths.names import printable
from fleetd.workspace.process.programs import despite_cancellation, finish_in_thread

_NAMED_FILES = 200  # Past this many, undo is told that the whole folder was written to, which is quicker to work out.
_CHECK_FILES_SHOWN = 50
_SUBJECT_CHARS, _BODY_CHARS = 72, 4_000
log = structlog.get_logger()


class Landing:
    """Callers hold the folder's place in the merge queue, and keep the agent in memory."""

    def __init__(self, committer: Committer, resources: TreeResources, commands: Commands) -> None:
        self._committer, self._resources, self._commands = committer, resources, commands
        self._versions = resources.worktrees.versions

    async def land(
        self, tree: Tree, agent: AgentRecord, old: str, new: str, purpose: Purpose = Purpose.FINISH
    ) -> list[str]:
        """Change the folder from one version to the other. Returns the paths in the way, if nothing was changed."""
        folder, commit = self._versions.folder(agent), None
        edits = await finish_in_thread(folder.edits, old, new)
        if merging.of(agent).commits and edits and purpose is Purpose.FINISH:  # If this fails, nothing has changed yet.
            commit = await self._make_commit(tree, agent, folder, edits)
        merging.begin_applying(tree, agent, old, new, purpose)
        self._committer.commit(tree)
        return await despite_cancellation(self._write(tree, agent, edits, commit, is_resumed=False))

    async def resume(self, tree: Tree, agent: AgentRecord) -> list[str]:
        """Finish what a crash cut short."""
        applying = merging.of(agent).applying
        assert applying is not None
        store = await finish_in_thread(self._versions.store(agent).open)
        return await self._write(tree, agent, await finish_in_thread(store.edits, *applying), None, is_resumed=True)

    async def _write(
        self, tree: Tree, agent: AgentRecord, edits: list[FileEdit], commit: tuple[str, str] | None, *, is_resumed: bool
    ) -> list[str]:
        merge, arrived, paths = merging.of(agent), None, [edit.path for edit in edits]
        is_runs = bool(edits) and merge.purpose is Purpose.FINISH
        try:
            await self._committer.syncer.durable()
            folder = self._versions.folder(agent)
            if is_resumed:
                await finish_in_thread(committing.remove_stale_locks, folder)
            reach = [os.fsencode(f"{folder.top}/{path}") for path in paths]
            activity = Activity(agent.id, merge.root, reach, None, 0)
            if len(paths) > _NAMED_FILES:
                activity.reach, activity.command = [os.fsencode(merge.root)], "merge"
            async with self._versions.lock(folder), self._resources.recording(tree, activity if is_runs else None):
                in_the_way = await finish_in_thread(lambda: apply(folder.open(), edits, is_resumed=is_resumed))
            if not in_the_way:
                id = await self._commit(tree, agent, folder, edits, commit) if is_runs and merge.commits else None
                new = {printable(edit.path) for edit in edits if edit.old is None}
                named = check_files(map(printable, paths), agent.check.command if agent.check else "", new)
                arrived = Merge(
                    merge.folder, merged=True, files=len(edits), checks_changed=named[:_CHECK_FILES_SHOWN], commit=id
                )
            return in_the_way
        except OSError as error:
            raise wrong_state(f"cannot write the merge into {merge.folder} ({error}), so that is as it was") from None
        finally:
            merging.end_applying(tree, agent, arrived)
            self._committer.commit(tree)

    async def _commit(
        self, tree: Tree, agent: AgentRecord, folder: Checkout, edits: list[FileEdit], made: tuple[str, str] | None
    ) -> str | None:
        """The files have arrived, so if this fails they stay as uncommitted changes."""
        activity = Activity(agent.id, merging.of(agent).root, [os.fsencode(folder.common)], "git commit", 0)
        for commit in (made, None):  # The second try is for a branch that has moved meanwhile.
            try:
                head, id = commit or await self._make_commit(tree, agent, folder, edits)
                async with self._resources.recording(tree, activity):
                    await finish_in_thread(committing.move_branch, folder, head, id, [edit.path for edit in edits])
                return id
            except FleetError as error:
                log.warning("a merge could not be committed", agent=agent.id, why=error.message)
        return None

    async def _make_commit(
        self, tree: Tree, agent: AgentRecord, folder: Checkout, edits: list[FileEdit]
    ) -> tuple[str, str]:
        """The branch's commit, and a new one on top of it."""
        head, paths = await finish_in_thread(committing.head_of, folder), [edit.path for edit in edits]
        files = await finish_in_thread(committing.tree_of, folder, worktree_of(agent).path, head, paths)
        if files is None:
            result = await self._commands.run_apart(tree, agent, committing.tree_script(head, paths), CHECKOUT_SECONDS)
            if result.is_error or not (found := re.search(r"^tree ([0-9a-f]+)$", result.text, re.MULTILINE)):
                raise wrong_state(f"git could not commit the merge: {clip(result.text, 1_000)}")
            files = found[1]
        env = tree.record.grants.env
        return head, await finish_in_thread(committing.make_commit, folder, head, files, _message(agent), env)


def _message(agent: AgentRecord) -> str:
    subject = textwrap.shorten(agent.task, _SUBJECT_CHARS, placeholder="...")
    trailers = [f"Check: {' '.join(agent.check.command.split())}"] if agent.check else []
    body = clip(as_text(agent.answer or ""), _BODY_CHARS).strip()
    return "\n\n".join(filter(None, (subject, body, "\n".join([*trailers, f"Fleetd-Agent: {agent.id}"])))) + "\n"
