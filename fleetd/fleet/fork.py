"""How agents are made: a trunk by the owner, and every other by the one fork primitive."""

from pathlib import PurePosixPath

from fleetd.fleet import mail
from fleetd.fleet.records import AgentRecord, NewAgent
from fleetd.fleet.registry import Registry
from fleetd.fleet.tree import Tree
from fleetd.fleet.tree_records import Grants, TreeRecord
from fleetd.protocol.agents import Access, Kind, Limits
from fleetd.protocol.errors import invalid, over_limit, wrong_state
from fleetd.protocol.results import Attached, Mail, Source


def make_trunk(registry: Registry, new: NewAgent, limits: Limits, grants: Grants) -> tuple[Tree, AgentRecord]:
    tree = registry.add_tree(TreeRecord(id=new.id, limits=limits, grants=grants))
    return tree, _make(tree, None, new, limits.fuel)


def fork(tree: Tree, parent: AgentRecord, new: NewAgent) -> AgentRecord:
    """The child has one unit of fuel less than its parent, and no more access."""
    if parent.access is Access.READ:
        new.access = Access.READ
    return _make(tree, parent, new, max(parent.fuel - 1, 0))


def branch(tree: Tree, parent: AgentRecord, new: NewAgent, turns: int) -> AgentRecord:
    """A fork that the owner asked for, which is not counted. It goes on from the end of the parent's turn `turns`."""
    child = fork(tree, parent, new)
    child.turns, child.planning, child.switched_in = turns, parent.planning, parent.switched_in
    return child


def attempt(tree: Tree, new: NewAgent) -> AgentRecord:
    """An attempt stands in for the trunk, so it has the owner's fuel and is not counted."""
    child = _make(tree, tree.trunk, new, tree.trunk.fuel)
    child.turns = 1
    return child


def check_spawn(tree: Tree, parent: AgentRecord) -> None:
    has_job = bool(parent.jobs) and parent.turn_outcome is None
    if not (parent.busy or has_job or (parent.kind is Kind.GUEST and parent.live)):
        raise wrong_state(f"{parent.id} has been stopped, and can spawn nothing")
    if tree.record.spawns >= (most := tree.record.limits.max_spawns):
        raise over_limit(f"this tree has used all {most} of its spawns for this turn (max_spawns): do the rest inline")


def check_within(parent: AgentRecord, cwd: str) -> None:
    if not PurePosixPath(cwd).is_relative_to(parent.cwd):
        raise invalid(f"cwd {cwd} is outside the parent's workspace: choose a folder within {parent.cwd}")


def spawn(
    tree: Tree, parent: AgentRecord, new: NewAgent, prompt: str, attached: tuple[Attached, ...] = ()
) -> AgentRecord:
    """A fork that an agent asked for, which is counted."""
    check_spawn(tree, parent)
    if parent.access is Access.READ and (new.merge or new.worktree):
        raise wrong_state(f"{parent.id} has just been made read-only, so its workers cannot have worktrees")
    tree.record.spawns += 1
    child = fork(tree, parent, new)
    child.turns = 1
    mail.post(tree, child, Mail(Source.AGENT, prompt, parent.id, parent.name, attachments=attached))
    return child


def _make(tree: Tree, parent: AgentRecord | None, new: NewAgent, fuel: int) -> AgentRecord:
    agent = AgentRecord(
        id=new.id,
        number=next(tree.numbers),
        lineage=f"{parent.lineage if parent else '/'}{new.id}/",
        tree=tree.id,
        parent=parent.id if parent else None,
        name=new.name,
        kind=new.kind,
        fuel=fuel,
        access=Access.READ if new.planning else new.access,
        planning=new.planning,
        cwd=new.cwd,
        root=parent.root if parent and not new.worktree else new.cwd,
        model=new.model,
        created=tree.clock.wall(),
        schema=new.schema,
        worktree=new.worktree,
        check=new.check,
        merge=new.merge,
        effort=new.effort,
        usual_effort=parent.usual_effort if parent else None,
        role=new.role,
        tool_limits=tuple(dict.fromkeys((*(parent.tool_limits if parent else ()), *new.tool_limits))),
        max_steps=new.max_steps,
        skills=new.skills,
    )
    tree.add(agent)
    if new.worktree:
        tree.record.worktrees[agent.id] = new.worktree
    tree.changes.tree = True
    tree.touch(agent)
    if parent:
        tree.touch(parent)
    return agent
