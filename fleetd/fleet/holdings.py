"""A tree's record of what it holds outside the journal: worktrees, MCP tools, and the recordings that undo needs."""

from collections.abc import Iterable

from fleetd.fleet.tree import Tree
from fleetd.fleet.tree_records import Activity, McpToolRecord
from fleetd.protocol.agents import Worktree


def set_mcp_tools(tree: Tree, tools: list[McpToolRecord], instructions: dict[str, str]) -> None:
    tree.record.mcp_tools, tree.record.mcp_instructions, tree.changes.tree = tools, instructions, True
    tree.record.mcp_tools_apart = tree.changes.mcp_tools = bool(tools)
    tree.record.mcp_tools_outdated = False


def hold_worktree(tree: Tree, agent: str, worktree: Worktree) -> None:
    tree.record.worktrees[agent], tree.changes.tree = worktree, True


def release_worktree(tree: Tree, agent: str) -> None:
    del tree.record.worktrees[agent]
    tree.changes.tree = True


def vacant_worktrees(tree: Tree) -> list[str]:
    """The agents whose worktrees no live agent works in."""
    if not tree.record.worktrees:
        return []
    present = (agent for agent in tree.agents.values() if agent.live or agent.id in tree.working)
    occupied = {id for agent in present for id in agent.lineage_ids}
    return [id for id in tree.record.worktrees if id not in occupied]


def set_wrapping_up(tree: Tree, wrapping_up: bool) -> None:
    tree.wrapping_up = wrapping_up


def set_recording(tree: Tree, root: str, recording: str) -> None:
    tree.changes.tree |= tree.record.snapshots.get(root) != recording
    tree.record.snapshots[root] = recording


def end_recording(tree: Tree, root: str) -> None:
    del tree.record.snapshots[root]
    tree.record.writes.pop(root, None)
    tree.changes.tree = True


def begin_activity(tree: Tree, activity: Activity, moment: int) -> None:
    activity.start, tree.changes.tree = moment, True
    tree.record.activities.append(activity)
    if not activity.is_background:
        now = next(tree.numbers)
        tree.record.writes[activity.root] = (tree.record.writes.get(activity.root, (now, now))[0], now)


def end_activity(tree: Tree, activity: Activity, moment: int) -> None:
    activity.end, tree.changes.tree = moment, True


def mark_late(activities: Iterable[Activity]) -> None:
    for activity in activities:
        activity.is_late = True


def drop_activities(tree: Tree, accounted_for: list[Activity]) -> None:
    gone = set(map(id, accounted_for))
    tree.record.activities = [activity for activity in tree.record.activities if id(activity) not in gone]
    tree.changes.tree = True
