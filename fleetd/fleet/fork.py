"""How agents are made: a trunk by the owner, and every other by the one fork primitive."""

from pathlib import PurePosixPath
from typing import Any

from msgspec import Struct

from fleetd.fleet import mail
from fleetd.fleet.records import AgentRecord, Grants, TreeRecord
from fleetd.fleet.registry import Registry
from fleetd.fleet.tree import Tree
from fleetd.protocol.agents import Access, Kind, Limits, Worktree
from fleetd.protocol.errors import invalid, over_limit, wrong_state
from fleetd.protocol.results import Mail, Source


class Seed(Struct, kw_only=True):
    """What the maker of an agent chooses. Fuel is not among it."""

    id: str
    name: str
    kind: Kind
    access: Access
    cwd: str
    model: str
    schema: dict[str, Any] | None = None
    worktree: Worktree | None = None


def plant(registry: Registry, seed: Seed, limits: Limits, grants: Grants) -> tuple[Tree, AgentRecord]:
    tree = registry.add_tree(TreeRecord(id=seed.id, limits=limits, grants=grants))
    return tree, _make(tree, None, seed, limits.fuel)


def fork(tree: Tree, parent: AgentRecord, seed: Seed) -> AgentRecord:
    """The child has one unit of fuel less than its parent, and no more access."""
    if parent.access is Access.READ:
        seed.access = Access.READ
    return _make(tree, parent, seed, max(parent.fuel - 1, 0))


def check_spawn(tree: Tree, parent: AgentRecord) -> None:
    if not (parent.busy or (parent.kind is Kind.GUEST and parent.live)):
        raise wrong_state(f"{parent.id} has been stopped, and can spawn nothing")
    if tree.record.spawns >= (most := tree.record.limits.max_spawns):
        raise over_limit(f"this tree has used all {most} of its spawns for this turn (max_spawns): do the rest inline")


def check_within(parent: AgentRecord, cwd: str) -> None:
    if not PurePosixPath(cwd).is_relative_to(parent.cwd):
        raise invalid(f"cwd {cwd} is outside the parent's workspace: choose a folder within {parent.cwd}")


def spawn(tree: Tree, parent: AgentRecord, seed: Seed, prompt: str) -> AgentRecord:
    """A fork that an agent asked for, which is counted."""
    check_spawn(tree, parent)
    tree.record.spawns += 1
    child = fork(tree, parent, seed)
    child.turns = 1
    mail.post(tree, child, Mail(Source.AGENT, prompt, parent.id, parent.name))
    return child


def _make(tree: Tree, parent: AgentRecord | None, seed: Seed, fuel: int) -> AgentRecord:
    registry = tree.registry
    agent = AgentRecord(
        id=seed.id,
        number=next(registry.numbers),
        lineage=f"{parent.lineage if parent else '/'}{seed.id}/",
        tree=tree.id,
        parent=parent.id if parent else None,
        name=seed.name,
        kind=seed.kind,
        fuel=fuel,
        access=seed.access,
        cwd=seed.cwd,
        root=parent.root if parent and not seed.worktree else seed.cwd,
        model=seed.model,
        created=registry.clock.wall(),
        schema=seed.schema,
        worktree=seed.worktree,
    )
    registry.add(tree, agent)
    if seed.worktree:
        tree.record.worktrees[agent.id] = seed.worktree
    tree.changes.tree = True
    tree.touch(agent)
    if parent:
        tree.touch(parent)
    return agent
