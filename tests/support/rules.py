"""The rules of `fleet/` with no daemon around them: a test plays the part of each agent's task."""

from itertools import count

from fleetd.fleet import fork, lifecycle, mail, timers, wallet
from fleetd.fleet.advance import advance
from fleetd.fleet.costs import Reservation
from fleetd.fleet.registry import Registry
from fleetd.fleet.states import state_of
from fleetd.fleet.tree import Ask
from fleetd.fleet.tree_records import Grants
from fleetd.protocol.agents import Access, Kind, Limits
from tests.support.clock import FakeClock

MICRO = 10**6
"""The picodollars of one token at a dollar per million."""


class Rules:
    def __init__(self):
        self.clock = FakeClock()
        self.registry = Registry(self.clock, count(1))
        self.posted, self.taken = [], []
        self._ids = count(1)

    def tree(self, agent):
        return self.registry.trees[agent.tree]

    def state(self, agent):
        state, waiting_for = state_of(self.tree(agent), agent)
        return str(waiting_for or state)

    def commit(self, tree):
        advance(tree)
        changes = tree.take_changes()
        self.posted += changes.posted
        self.taken += changes.taken

    def do(self, rule, agent, *args, **kwargs):
        """Apply a rule that takes a tree and an agent, and draw the consequences."""
        tree = self.tree(agent)
        try:
            return rule(tree, agent, *args, **kwargs)
        finally:
            self.commit(tree)

    def seed(self, kind=Kind.WORKER, access=Access.WRITE):
        id = f"a{next(self._ids)}"
        return fork.NewAgent(id=id, name=id, kind=kind, access=access, cwd="/work", model="model")

    def make_trunk(self, kind=Kind.WORKER, access=Access.WRITE, **limits):
        _, trunk = fork.make_trunk(
            self.registry, self.seed(kind, access), Limits(**limits), Grants(allow_schedule=True)
        )
        if kind is Kind.GUEST:
            self.commit(self.tree(trunk))
        else:
            self.do(lifecycle.tell, trunk, "go")
        return trunk

    def spawn(self, parent):
        return self.do(fork.spawn, parent, self.seed(), "go")

    def branch(self, parent):
        return self.do(fork.fork, parent, self.seed(Kind.CHAT))

    def ask(self, agent, input, max_tokens, floor=1):
        """At a dollar per million tokens, in or out."""
        self.do(mail.take, agent)
        self.do(wallet.ask, agent, Ask(Reservation(input, max_tokens, MICRO, MICRO), max_tokens, floor))

    def settle(self, agent, cost):
        wallet.settle(self.tree(agent), agent, cost)
        day = self.registry.day
        waiting, day.waiting = day.waiting, {}
        for tree in (*map(self.registry.trees.get, waiting), self.tree(agent)):
            self.commit(tree)

    def rest(self, agent):
        """It reads its mail and calls no tool."""
        self.do(mail.take, agent)
        self.do(lifecycle.rest, agent)
        if not agent.busy:
            self.do(lifecycle.task_ended, agent)

    def resume(self, agent, **top_up):
        wallet.resume(self.tree(agent), **top_up)
        self.commit(self.tree(agent))

    def pass_time(self, seconds):
        self.clock.advance(seconds)
        for tree in self.registry.trees.values():
            timers.tick(tree)
            self.commit(tree)
