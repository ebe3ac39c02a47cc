"""What the owner does with an ended agent's worktree: `merge` and `discard`, and seeing or undoing either."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from msgspec.structs import replace

from fleetd.fleet import holdings, merging
from fleetd.fleet.gates import Gate
from fleetd.fleet.records import AgentRecord, Purpose
from fleetd.fleet.tree import Tree
from fleetd.ops.operation import Operation, Request, Via
from fleetd.protocol.agents import Agent
from fleetd.protocol.errors import wrong_state
from fleetd.protocol.params import Target
from fleetd.protocol.results import Changes
from fleetd.runtime.worktree_versions import worktree_of
from fleetd.workspace.git import worktrees
from fleetd.workspace.merges import archive, combining
from fleetd.workspace.paths.names import some
from fleetd.workspace.process.programs import finish_in_thread


@asynccontextmanager
async def _ended_worktree(request: Request, wanted: str) -> AsyncIterator[tuple[Tree, AgentRecord]]:
    """The agent, held in memory with its worktree locked. Nobody works there, and its record has a base version."""
    agent, held = request.find(wanted)[1], request.runtime.resources.worktrees
    if agent.worktree is None:
        raise wrong_state(
            f"{agent.id} has no worktree: name an agent that was spawned with one, or one of the attempts"
        )
    await request.stopped(agent)
    async with held.lock(agent.worktree):
        with request.committer.loader.held(agent.id) as (tree, agent):
            if users := [kin.id for kin in tree.agents.values() if kin.live and kin.within(agent)]:
                raise wrong_state(f"the worktree is in use by {some(users)}: wait for that, or cancel it first")
            has_base = agent.merge is not None and (agent.merge.is_automatic or agent.merge.arrived)
            if not has_base and worktrees.is_whole(worktree_of(agent)):
                merging.set_base(tree, agent, await finish_in_thread(held.versions.common_version, agent))
                request.committer.commit(tree)
            try:
                yield tree, agent
            finally:
                request.committer.commit(tree)


async def merge(request: Request, params: Target) -> Changes:
    held = request.runtime.resources.worktrees
    async with _ended_worktree(request, params.id) as (tree, agent):
        is_on_disk, record = worktrees.is_whole(worktree_of(agent)), agent.merge
        if record is None or record.base is None or not (is_on_disk or record.is_discarded):
            raise wrong_state(f"{agent.id} has no work that is not merged: `diff` shows what it changed")
        if is_on_disk or record.saved is None:
            yours = record.restore or await finish_in_thread(held.versions.record_work, agent)
        else:
            yours = record.saved.version
        store = await finish_in_thread(held.versions.store(agent).open)
        if marked := await finish_in_thread(combining.with_markers, store, yours, list(record.conflicts)):
            raise wrong_state(
                f"its work has conflict markers in {some(marked)}: `undo` brings the worktree back to mend"
            )
        changes = await _write(request, tree, agent, record.base, yours, Purpose.OWNERS_MERGE)
        merging.set_base(tree, agent, yours)
        request.committer.commit(tree)
        if is_on_disk:
            await _put_away(request, tree, agent)
        return changes


async def _write(request: Request, tree: Tree, agent: AgentRecord, base: str, yours: str, purpose: Purpose) -> Changes:
    """Make the change from `base` to `yours` in the agent's folder, as that is now."""
    queue, versions = request.runtime.merges, request.runtime.resources.worktrees.versions
    async with queue.turn_at(merging.of(agent).top):
        store, folder = await finish_in_thread(versions.store(agent).open), await versions.record_folder(agent)
        combined = await finish_in_thread(combining.combine, store, base, yours, folder)
        if combined.conflicts:
            undoing = "someone has changed the same lines since: take the change back by hand"
            advice = undoing if purpose is Purpose.UNDO else _how_to_resolve(agent)
            raise wrong_state(f"nothing was changed, because of a conflict in {some(combined.conflicts)}: {advice}")
        if forbidden := await queue.forbidden(tree, agent, store, folder, combined.version):
            raise wrong_state(f"nothing was changed, because no merge may change {some(forbidden)}")
        if in_the_way := await queue.landing.land(tree, agent, folder, combined.version, purpose):
            raise wrong_state(f"nothing was changed, because the folder has its own {some(in_the_way)}: move it aside")
    changes = await finish_in_thread(lambda: archive.changes(store, folder, combined.version, with_patch=False))
    request.runtime.resources.checkpoints.announce(agent, merging.of(agent).top, changes.files)
    return replace(changes, root=merging.of(agent).top)


def _how_to_resolve(agent: AgentRecord) -> str:
    if merging.of(agent).is_automatic:
        return "`undo` brings its worktree back for you to mend, or a message has the agent go on"
    return f"commit in {worktree_of(agent).path}, and merge the branch {worktree_of(agent).branch} with git"


async def discard(request: Request, params: Target) -> Agent:
    async with _ended_worktree(request, params.id) as (tree, agent):
        if worktrees.is_whole(worktree_of(agent)):
            await _put_away(request, tree, agent)
    return request.describe(agent.id)


async def _put_away(request: Request, tree: Tree, agent: AgentRecord) -> None:
    await request.runtime.resources.worktrees.put_away(agent, ignored_too=True)
    if agent.id in tree.record.worktrees:
        holdings.release_worktree(tree, agent.id)
        request.committer.commit(tree)


def stands_for_a_merge(agent: AgentRecord) -> bool:
    """Whether `diff` and `undo` of this agent mean its one merge, or its removed worktree, and not a turn.

    A trunk's own merge is all that its turn did in the folder, and the turn's checkpoint covers its commit too.
    """
    if (record := agent.merge) is None or agent.worktree is None or agent.live:
        return False
    if record.is_discarded or (record.saved is not None and record.arrived is None and not record.is_automatic):
        return True
    return record.arrived is not None and (agent.parent is not None or record.purpose is not Purpose.FINISH)


async def diff(request: Request, agent: AgentRecord, *, patch: bool, paths: Sequence[str] = ()) -> Changes:
    record = merging.of(agent)
    if record.saved is not None and record.base is not None and (record.is_discarded or record.arrived is None):
        old, new = record.base, record.saved.version
    elif record.is_undone or record.arrived is None:
        return Changes(record.top, 1, [], "" if patch else None, [], undone=True)
    else:
        old, new = record.arrived
    store = await finish_in_thread(request.runtime.resources.worktrees.versions.store(agent).open)
    inside = [path.removeprefix(f"{record.top}/") if path != record.top else "." for path in paths]
    changes = await finish_in_thread(lambda: archive.changes(store, old, new, with_patch=patch, paths=inside))
    return replace(changes, root=record.top)


async def undo(request: Request, id: str) -> Changes:
    """Bring a removed worktree back, or take one merge out of the folder and leave the later ones in."""
    async with _ended_worktree(request, id) as (tree, agent):
        record = merging.of(agent)
        if record.is_discarded or record.arrived is None:
            changes = await diff(request, agent, patch=False)
            await request.runtime.resources.worktrees.ensure(agent, in_use=False)
            return replace(changes, root=worktree_of(agent).path, restored=True)
        was_undone, (old, new) = record.is_undone, record.arrived
        changes = await _write(request, tree, agent, *((old, new) if was_undone else (new, old)), Purpose.UNDO)
        return replace(changes, undone=not was_undone)


_MERGE = (
    "Merge an ended agent's worktree into the folder that it came from, as uncommitted changes, and remove it. "
    "No check runs. With a conflict, nothing changes."
)
_DISCARD = "Remove an ended agent's worktree and branch. Until the tree is pruned, `undo` brings them back."
OPERATIONS = [
    Operation("merge", Gate.OWNER, Via.METHOD, Target, merge, _MERGE, Changes),
    Operation("discard", Gate.OWNER, Via.METHOD, Target, discard, _DISCARD, Agent),
]
