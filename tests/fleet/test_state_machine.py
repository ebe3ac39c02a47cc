"""Random lives of several trees. The machine keeps its own books, and compares them with the rules' after each move."""

from collections import Counter
from contextlib import suppress

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from fleetd.fleet import approvals, finishing, lifecycle, mail, states, timers
from fleetd.fleet.costs import PICO, Cost
from fleetd.protocol.agents import Access, Budget, Kind, Need, Outcome, WaitingFor
from fleetd.protocol.errors import FleetError
from fleetd.protocol.results import Source
from tests.support.rules import MICRO, Rules

FLOOR = 20
picks = st.integers(0, 11)
trunks = st.fixed_dictionaries(
    {
        "kind": st.sampled_from(Kind),
        "access": st.sampled_from(Access),
        "fuel": st.sampled_from([3, 2, 1, 0]),
        "max_steps": st.sampled_from([4, 2, 1]),
        "max_concurrent": st.sampled_from([2, 1, 3]),
        "max_spawns": st.sampled_from([5, 2]),
        "max_tree_tokens": st.sampled_from([500, 250, 5000]),
        "max_tree_usd": st.sampled_from([None, 0.0004, 1.0]),
        "ceiling": st.sampled_from([100.0, 1e6]),
    }
)


class Forest(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.rules = Rules()
        self.agents, self.trees = self.rules.registry.agents, self.rules.registry.trees
        self.bills, self.days = Counter(), Counter()  # tokens by agent, and picodollars by date
        self.lives = Counter()  # revivals, by agent
        self.requests, self.allowed = Counter(), Counter()  # by tree

    def choose(self, pick, condition=lambda agent: True):
        """No agent or one, to loop over."""
        found = [agent for agent in self.agents.values() if condition(agent)]
        return [found[pick % len(found)]] if found else []

    def has_the_floor(self, agent):
        """Its task holds a slot, and is between requests."""
        tree = self.rules.tree(agent)
        return agent.id in tree.slots.holders and agent.id not in tree.stopping and agent.reservation is None

    def can_call(self, agent):
        return self.has_the_floor(agent) or (agent.kind is Kind.GUEST and agent.live)

    def try_to(self, rule, agent, *args, **kwargs):
        with suppress(FleetError):
            self.rules.do(rule, agent, *args, **kwargs)

    def allow_a_turn(self, agent):
        limits = self.rules.tree(agent).record.limits
        self.allowed[agent.tree] += (1 + limits.max_spawns) * limits.max_steps

    @initialize(
        daily=st.sampled_from([0.0007, None, 0.0003]),
        chosen=st.lists(trunks, min_size=1, max_size=3),
        workers=st.sampled_from([3, 1, 0]),
    )
    def make_trunk(self, daily, chosen, workers):
        self.rules.registry.day.limit = daily
        for trunk in chosen:
            self.allow_a_turn(self.rules.make_trunk(**trunk))
        for pick in range(len(chosen)):
            self.spawn(pick, workers)

    @rule(pick=picks, many=st.integers(1, 3))
    def spawn(self, pick, many):
        for parent in self.choose(pick, lambda agent: self.can_call(agent) and agent.fuel) * many:
            with suppress(FleetError):
                self.rules.spawn(parent)

    @rule(pick=picks)
    def branch(self, pick):
        for parent in self.choose(pick, lambda agent: agent.kind is not Kind.GUEST):
            self.rules.branch(parent)
            self.allowed[parent.tree] += self.rules.tree(parent).record.limits.max_steps

    @rule(pick=picks, input=st.sampled_from([130, 60, 1, 400]), everyone=st.booleans())
    def ask(self, pick, input, everyone):
        for agent in list(self.agents.values()) if everyone else self.choose(pick, self.has_the_floor):
            if self.has_the_floor(agent):
                agent.card = None
                if agent.steps >= self.rules.tree(agent).record.limits.max_steps:
                    self.rules.do(lifecycle.out_of_steps, agent)
                else:
                    self.rules.ask(agent, input, 100, FLOOR)

    @rule(pick=picks, share=st.sampled_from([1.0, 0.5, 0.1, None]), then=st.sampled_from(["work", "rest", "ask"]))
    def respond(self, pick, share, then):
        for agent in self.choose(pick, lambda agent: agent.reservation):
            self.pay(agent, share)
            if then == "rest" and self.has_the_floor(agent):
                self.rules.rest(agent)
            elif then == "ask":
                self.ask(pick, 100, everyone=True)

    @rule(rounds=st.sampled_from([2, 1, 4]), share=st.sampled_from([0.5, 1.0]))
    def all_take_steps(self, rounds, share):
        """Single moves alone would seldom get as far as an empty wallet."""
        for _ in range(rounds):
            self.respond(0, share, "work")
            self.ask(0, 90, everyone=True)
            self.nothing_is_overdrawn()

    def pay(self, agent, share):
        tokens = int(agent.reservation.tokens * (share or 0))
        self.bills[agent.id] += tokens
        self.days[self.rules.clock.today()] += tokens * MICRO
        self.requests[agent.tree] += share is not None
        self.rules.settle(agent, None if share is None else Cost(tokens, 7, tokens * MICRO))

    @rule(pick=picks, how=st.sampled_from(["rest", "reply", "unfinished", "fail"]))
    def finish(self, pick, how):
        for agent in self.choose(pick, self.has_the_floor):
            if how == "fail":
                self.rules.do(lifecycle.give_up, agent, Outcome.FAILED, "refused")
            elif how == "rest" or agent.kind is not Kind.WORKER:
                self.rules.rest(agent)
            else:
                self.try_to(finishing.reply, agent, "found", unfinished=how == "unfinished")

    @rule()
    def tasks_end(self):
        for tree in self.trees.values():
            for agent in map(tree.agents.get, sorted(tree.stopping)):
                if agent.reservation:
                    self.pay(agent, 1.0)
                self.rules.do(lifecycle.task_ended, agent)

    @rule(pick=picks, other=picks, cancels=st.booleans())
    def message_or_cancel(self, pick, other, cancels):
        for caller in self.choose(pick, self.can_call):
            for target in self.choose(other, lambda agent, tree=caller.tree: agent.tree == tree):
                if cancels:
                    self.try_to(lifecycle.cancel, target, caller)
                    assert caller.live
                else:
                    self.try_to(lambda tree, sender, to: mail.send(tree, sender, to, "hello"), caller, target)

    @rule(pick=picks)
    def owner_writes(self, pick):
        for agent in self.choose(pick):
            was_live, was_busy, turns = agent.live, agent.busy, agent.turns
            self.try_to(lifecycle.tell, agent, "and this")
            self.lives[agent.id] += agent.live and not was_live
            assert agent.busy or not agent.live or agent.kind is Kind.GUEST
            if agent.turns > turns:
                assert not was_busy
                self.allow_a_turn(agent)

    @rule(pick=picks, cancels=st.booleans())
    def owner_stops(self, pick, cancels):
        for agent in self.choose(pick, lambda agent: agent.parent or agent.kind is Kind.CHAT):
            if cancels:
                self.rules.do(lifecycle.cancel, agent, None)
                assert not any(kin.live and kin.within(agent) for kin in self.agents.values())
            else:
                self.try_to(lifecycle.interrupt, agent)

    @rule(pick=picks, what=st.sampled_from(["approval", WaitingFor.NETWORK, WaitingFor.CHILDREN]))
    def wait(self, pick, what):
        for agent in self.choose(pick, self.has_the_floor):
            if what == "approval":
                agent.card = None
                self.rules.do(approvals.request, agent, "call", "curl", Need.NETWORK, "why")
            else:
                self.rules.do(states.block, agent, what)

    @rule(pick=picks, allow=st.booleans(), always=st.booleans())
    def release(self, pick, allow, always):
        for agent in self.choose(pick, self.is_held_up):
            tree = self.rules.tree(agent)
            if approvals.pending(tree, agent):
                self.rules.do(approvals.answer, agent, allow=allow, note=None, always=always)
            else:
                self.rules.do(states.unblock, agent, tree.blocked[agent.id][0])

    def is_held_up(self, agent):
        return agent.id in self.rules.tree(agent).blocked or approvals.pending(self.rules.tree(agent), agent)

    @rule(pick=picks, tokens=st.sampled_from([300, 0]), usd=st.sampled_from([0.0003, 0]))
    def top_up(self, pick, tokens, usd):
        for agent in self.choose(pick, lambda agent: self.rules.tree(agent).record.pause):
            with suppress(FleetError):
                self.rules.resume(agent, add_tokens=tokens, add_usd=usd)

    @rule(pick=picks, after=st.sampled_from([0, 30]), every=st.sampled_from([None, 20]))
    def schedule(self, pick, after, every):
        for agent in self.choose(pick, self.has_the_floor):
            self.try_to(timers.schedule, agent, "look again", after, every)

    @rule(seconds=st.sampled_from([1, 35, 95, 86_400]), asleep=st.booleans())
    def time_passes(self, seconds, asleep):
        clock = self.rules.clock
        stopped = {tree.id: tree.now() for tree in self.trees.values() if asleep or tree.record.pause}
        if asleep:
            clock.suspend(seconds)
        else:
            clock.advance(seconds)
        due = [agent for agent in self.agents.values() if any(wakeup.due <= clock.wall() for wakeup in agent.wakeups)]
        self.rules.pass_time(0)
        for agent in due:
            assert agent.busy or not agent.live, "a wakeup was lost"
            self.allowed[agent.tree] += self.rules.tree(agent).record.limits.max_steps
        assert stopped == {id: self.trees[id].now() for id in stopped}
        for agent in self.agents.values():
            assert agent.deadline is None or agent.deadline > self.rules.tree(agent).now()

    @invariant()
    def nothing_is_overdrawn(self):
        held_today = 0
        for tree in self.trees.values():
            limits = tree.record.limits
            held = sum(agent.reservation.tokens for agent in tree.agents.values() if agent.reservation)
            owed = held + sum(self.bills[id] for id in tree.agents)
            assert owed <= limits.max_tree_tokens
            assert limits.max_tree_usd is None or owed * MICRO <= limits.max_tree_usd * PICO
            assert (tree.held_tokens, tree.held_pico) == (held, held * MICRO)
            assert not (held and tree.record.pause)
            assert self.requests[tree.id] <= self.allowed[tree.id]
            assert tree.record.spawns <= limits.max_spawns
            held_today += held * MICRO
        daily = self.rules.registry.day.limit
        assert daily is None or self.days[self.rules.clock.today()] + held_today <= daily * PICO

    @invariant()
    def slots_are_neither_exceeded_nor_wasted(self):
        for tree in self.trees.values():
            shown = Counter(self.rules.state(agent) for agent in tree.agents.values() if agent.kind is not Kind.GUEST)
            requesting = {agent.id for agent in tree.agents.values() if agent.reservation}
            assert requesting <= tree.slots.holders <= tree.working
            assert len(tree.slots.holders) <= tree.record.limits.max_concurrent
            assert all(tree.agents[id].busy or id in tree.stopping for id in tree.slots.holders)
            if tree.slots.free:
                assert shown["queued"] == sum(self.rules.state(tree.agents[id]) == "queued" for id in tree.stopping)
                assert not shown["money"] or self.rules.registry.day.held, "it waits for money that nobody holds"

    @invariant()
    def families_are_whole(self):
        for agent in self.agents.values():
            below = [kin for kin in self.agents.values() if kin.within(agent)]
            assert agent.subtree_spent.tokens == sum(self.bills[kin.id] for kin in below)
            assert agent.spent.tokens == self.bills[agent.id]
            if parent := self.agents.get(agent.parent):
                assert parent.live or not agent.live or agent.kind is Kind.CHAT, "an orphan"
                assert agent.fuel == max(parent.fuel - 1, 0)
                assert parent.access is Access.WRITE or agent.access is Access.READ

    @invariant()
    def mail_is_delivered_once_and_wakes_its_reader(self):
        unread = [letter for tree in self.trees.values() for inbox in tree.inboxes.values() for letter in inbox]
        outcomes = [letter for letter in self.rules.posted if letter.mail.source is Source.OUTCOME]
        unread += [letter for letter in outcomes if self.agents[letter.to].kind is Kind.GUEST]  # in the journal alone
        assert sorted(letter.id for letter in unread + self.rules.taken) == sorted(x.id for x in self.rules.posted)
        reports = Counter((x.mail.sender, x.to) for x in self.rules.posted if x.mail.source is Source.OUTCOME)
        for agent in self.agents.values():
            ends = self.lives[agent.id] + (not agent.live) if agent.parent and agent.kind is Kind.WORKER else 0
            assert reports[agent.id, agent.parent] == ends
            inbox = [letter.mail for letter in unread if letter.to == agent.id]
            assert all(sum(item.sender == wakeup.id for item in inbox) <= 1 for wakeup in agent.wakeups)
            if agent.live and not agent.busy and agent.kind is not Kind.GUEST and agent.turn_outcome is None:
                waits = any(x.live and x.parent == agent.id and x.kind is Kind.WORKER for x in self.agents.values())
                assert all(waits and item.outcome is Outcome.DONE for item in inbox), "it sleeps on its mail"
                assert waits or agent.wakeups or agent.kind is Kind.CHAT, "it waits for nothing"

    def teardown(self):
        """With money and answers, and no new work, everything comes to rest, and can then leave memory."""
        self.rules.registry.day.limit = None
        for _ in range(10 * len(self.agents)):
            self.tasks_end()
            self.release(0, allow=True, always=False)
            for agent in self.agents.values():
                self.drain(agent)
            if all(tree.at_rest for tree in self.trees.values()):
                break
        for tree in list(self.trees.values()):
            assert tree.at_rest
            assert not any([tree.slots.holders, tree.asks, tree.held_tokens, tree.record.pause, tree.blocked])
            self.rules.do(lifecycle.cancel, tree.trunk, None)
        for agent in list(self.agents.values()):
            self.rules.registry.forget(agent)
        assert (self.agents, self.trees, self.rules.registry.day.held) == ({}, {}, 0)

    def drain(self, agent):
        if pause := self.rules.tree(agent).record.pause:
            assert pause.add_tokens or pause.add_usd or pause.budget is Budget.DAILY
            self.rules.resume(agent, add_tokens=pause.add_tokens, add_usd=pause.add_usd)
        if agent.reservation:
            self.pay(agent, 0.1)
        for wakeup in agent.wakeups:
            self.rules.do(timers.unschedule, agent, wakeup.id)
        if self.has_the_floor(agent):
            self.rules.rest(agent)


TestForest = Forest.TestCase
TestForest.settings = settings(max_examples=300, stateful_step_count=60)
