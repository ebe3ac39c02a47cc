"""Every tree and agent that is in memory."""

from collections.abc import Iterable, Iterator

from fleetd.fleet.clock import Clock, Day
from fleetd.fleet.records import AgentRecord, Letter
from fleetd.fleet.tree import Tree
from fleetd.fleet.tree_records import TreeRecord
from fleetd.fleet.wallet import hold


class Registry:
    def __init__(self, clock: Clock, numbers: Iterator[int]) -> None:
        self.clock = clock
        self.trees: dict[str, Tree] = {}
        self.agents: dict[str, AgentRecord] = {}
        self.day = Day(clock)
        self.numbers = numbers  # for agents, letters, cards and wakeups; they only grow

    def tree_of(self, record: TreeRecord) -> Tree:
        return Tree(record, self.clock, self.numbers, self.day, self.agents)

    def add_tree(self, record: TreeRecord) -> Tree:
        tree = self.trees[record.id] = self.tree_of(record)
        return tree

    def add(self, tree: Tree, agent: AgentRecord, inbox: Iterable[Letter] = ()) -> None:
        """Take in an agent from the journal."""
        tree.add(agent)
        if letters := list(inbox):
            tree.inboxes[agent.id] = letters
        for reservation in filter(None, (agent.reservation, *agent.background.values())):
            hold(tree, reservation, 1)

    def forget(self, agent: AgentRecord) -> list[AgentRecord]:
        """Drop an ended agent that nothing needs any more, then each ancestor that only it held. Returns them."""
        gone: list[AgentRecord] = []
        candidate: AgentRecord | None = agent
        while candidate is not None and self.agents.get(candidate.id) is candidate:
            tree = self.trees[candidate.tree]
            if candidate.is_open or candidate.id in tree.working or tree.children[candidate.id]:
                break
            if candidate.parent is None and (tree.wrapping_up or tree.record.snapshots or tree.record.worktrees):
                break
            gone.append(candidate)
            del self.agents[candidate.id], tree.agents[candidate.id]
            tree.inboxes.pop(candidate.id, None)
            tree.children.pop(candidate.id, None)
            tree.children[candidate.parent] -= 1
            candidate = tree.parent_of(candidate)
            if candidate is None:
                del self.trees[tree.id]
                self.day.waiting.pop(tree.id, None)
        return gone
