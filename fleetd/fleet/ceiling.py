"""A worker's deadline, on its tree's clock."""

from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree
from fleetd.protocol.agents import Kind

CHILD_SHARE = 0.9


def time_left(tree: Tree, agent: AgentRecord) -> float | None:
    return None if agent.deadline is None else agent.deadline - tree.now()


def start(tree: Tree, agent: AgentRecord) -> None:
    """A child gets less than its parent has left, so that the parent can still use its findings."""
    if agent.kind is not Kind.WORKER:
        return
    life = tree.record.limits.ceiling
    parent = tree.parent_of(agent)
    if parent is not None and (left := time_left(tree, parent)) is not None:
        life = min(life, left * CHILD_SHARE)
    agent.deadline, agent.life = tree.now() + life, life
    tree.changes.tree = True
    tree.touch(agent)


def renew(tree: Tree, agent: AgentRecord) -> None:
    for ancestor in tree.ancestry(agent):
        if ancestor.deadline is not None:
            start(tree, ancestor)


def keep_time(tree: Tree) -> None:
    """The clock stands still while nothing in the tree can move without the owner."""
    ticking = tree.record.pause is None and bool(tree.moving or not tree.asking) and not tree.at_rest
    if ticking != (tree.ticking_since is not None):
        tree.now()
        tree.ticking_since = tree.clock.monotonic() if ticking else None
        tree.changes.tree = True


def save_clock(tree: Tree) -> None:
    """Bring the tree's clock up to date, and have it stored if it is running."""
    tree.now()
    tree.changes.tree |= tree.ticking_since is not None


def stop(tree: Tree, agent: AgentRecord) -> None:
    """Let this worker's clock stand still, while its tree's goes on."""
    if (left := time_left(tree, agent)) is not None:
        agent.time_kept, agent.deadline = left, None


def go_on(tree: Tree, agent: AgentRecord) -> None:
    if agent.time_kept is not None:
        agent.deadline, agent.time_kept = tree.now() + agent.time_kept, None
        tree.changes.tree = True
