"""What the rules know of an agent's processes. A worker is `done` only when they are gone."""

from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree


def set_left(tree: Tree, agent: AgentRecord, has_processes: bool) -> None:
    """Note whether processes live on between the agent's tool calls."""
    if has_processes:
        tree.with_processes.add(agent.id)
    else:
        tree.with_processes.discard(agent.id)


def ask_to_end(tree: Tree, agent: AgentRecord) -> bool:
    """Have the agent's processes ended. Returns whether there are any to wait for."""
    if agent.id in tree.with_shell:
        tree.ending_processes.add(agent.id)
        tree.changes.agents[agent.id] = agent
    return agent.id in tree.with_shell


def all_gone(tree: Tree, agent: AgentRecord) -> None:
    for group in (tree.with_shell, tree.with_processes, tree.ending_processes):
        group.discard(agent.id)
    tree.touch(agent)
