"""Leases, which tie a guest or an unused chat to a client's connection, however that client ends."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from fleetd.fleet import lifecycle
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree
from fleetd.runtime.committer import Committer

RECONNECT_SECONDS = 10.0
"""After the daemon starts, a client has this long to take its lease again."""


class Leases:
    def __init__(self, committer: Committer) -> None:
        self._committer = committer
        self._holders: Counter[str] = Counter()

    def recover(self) -> None:
        for tree in self._committer.registry.trees.values():
            if tree.record.leased:
                self._committer.clock.call_later(RECONNECT_SECONDS, partial(self._end_if_unheld, tree.id))

    @contextmanager
    def held(self, tree: Tree, agent: AgentRecord) -> Iterator[None]:
        lifecycle.take_lease(tree, agent)
        self._committer.commit(tree)
        self._holders[tree.id] += 1
        try:
            yield
        finally:
            self._holders -= Counter([tree.id])
            self._end_if_unheld(tree.id)

    def _end_if_unheld(self, id: str) -> None:
        """A daemon that is stopping closes every connection itself, which says nothing about the clients."""
        committer = self._committer
        tree = committer.registry.trees.get(id)
        if tree is not None and tree.record.leased and id not in self._holders and not committer.closing.is_set():
            lifecycle.end_lease(tree)
            committer.commit(tree)
