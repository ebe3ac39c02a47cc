"""The stored steps of a merge. Each is on disk before the files change, so a crash can cut in anywhere."""

from fleetd.fleet import finishing
from fleetd.fleet.records import AgentRecord, MergeRecord, Purpose, SavedWorktree
from fleetd.fleet.tree import Tree
from fleetd.protocol.agents import Merge


def of(agent: AgentRecord) -> MergeRecord:
    assert agent.merge is not None
    return agent.merge


def set_base(tree: Tree, agent: AgentRecord, base: str) -> None:
    """A plain worktree gets its record only now, when the owner first merges or discards it."""
    if agent.merge is None:
        assert agent.worktree is not None
        top = agent.worktree.checkout or agent.worktree.repository
        folder = top + agent.cwd.removeprefix(agent.worktree.path)
        agent.merge = MergeRecord(folder=folder, top=top, root=folder, is_automatic=False)
    agent.merge.base = base
    tree.touch(agent)


def plan_restore(tree: Tree, agent: AgentRecord, base: str, version: str, conflicts: list[str]) -> None:
    """The worktree is to hold `version`, which has taken in the folder's version `base`."""
    merge = of(agent)
    merge.base, merge.restore, merge.conflicts = base, version, dict.fromkeys(conflicts)
    tree.touch(agent)


def end_restore(tree: Tree, agent: AgentRecord, conflicts: dict[str, str]) -> None:
    merge = of(agent)
    merge.restore, merge.conflicts = None, dict(conflicts)
    tree.touch(agent)


def begin_applying(tree: Tree, agent: AgentRecord, old: str, new: str, purpose: Purpose) -> None:
    of(agent).applying, of(agent).purpose = (old, new), purpose
    tree.touch(agent)


def end_applying(tree: Tree, agent: AgentRecord, arrived: Merge | None) -> None:
    """`arrived` is None if the folder is as it was. A worker is done in the same change in which its work arrives."""
    merge = of(agent)
    applied, merge.applying = merge.applying, None
    assert applied is not None
    tree.touch(agent)
    if arrived is None:
        return
    if merge.purpose is Purpose.UNDO:
        merge.is_undone = not merge.is_undone
    elif arrived.files or merge.shown is None:
        merge.arrived, merge.shown, merge.is_undone = applied, arrived, False
    if merge.purpose is Purpose.FINISH:
        merge.base = applied[1]
        finishing.deliver(tree, agent)


def set_saved(tree: Tree, agent: AgentRecord, saved: SavedWorktree | None) -> None:
    of(agent).saved = saved
    tree.touch(agent)
