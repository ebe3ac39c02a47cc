"""One timer for each tree, which is set only while something can fall due: the reaper, a wakeup or a new day."""

import math
from asyncio import TimerHandle
from functools import partial

from fleetd.fleet import timers
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree, Uncommitted
from fleetd.runtime.committer import Committer
from fleetd.runtime.settings import LiveSettings


class TreeTimers:
    def __init__(self, committer: Committer, settings: LiveSettings) -> None:
        self._committer, self._settings = committer, settings
        self._set: dict[str, tuple[float, TimerHandle]] = {}
        self._ticking: set[str] = set()

    def changed(self, tree: Tree, changes: Uncommitted) -> None:
        """Only what changed can make the timer due sooner, unless the tree's clock has just started or stopped."""
        if (tree.ticking_since is not None) == (tree.id in self._ticking):
            self._bring_forward(tree, list(changes.agents.values()))
        else:
            self._ticking ^= {tree.id}
            self._clear(tree.id)
            self._bring_forward(tree, list(tree.agents.values()))

    def forgotten(self, agent: AgentRecord) -> None:
        self._clear(agent.id)
        self._ticking.discard(agent.id)

    def close(self) -> None:
        self._committer.on_change.remove(self.changed)
        for id in list(self._set):
            self._clear(id)

    def _bring_forward(self, tree: Tree, agents: list[AgentRecord]) -> None:
        clock, delay = self._committer.clock, timers.due_in(tree, agents)
        due = clock.monotonic() + delay
        if due < self._set.get(tree.id, (math.inf,))[0] - 0.001:
            self._clear(tree.id)
            self._set[tree.id] = (due, clock.call_later(delay, partial(self._fire, tree)))

    def _clear(self, id: str) -> None:
        if entry := self._set.pop(id, None):
            entry[1].cancel()

    def _fire(self, tree: Tree) -> None:
        del self._set[tree.id]
        self._settings.notice_edit()  # a tree that the daily limit paused goes on when that is raised
        timers.tick(tree)
        self._committer.commit(tree)
        self._bring_forward(tree, list(tree.agents.values()))
