"""Finding agents, in memory or in the journal. Memory keeps an ended agent only until the next sync."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from fleetd.fleet.gates import Caller
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.registry import Registry
from fleetd.fleet.tree import Tree
from fleetd.protocol.errors import Code, ErrorReason, FleetError, with_advice
from fleetd.store.fleet_rows import FleetRows

_LETTERS = "abcdefghjkmnpqrstuvwxyz"
_DIGITS = "23456789"
_ALPHABETS = (_LETTERS, _DIGITS, *[_LETTERS + _DIGITS] * 4)


class AgentLoader:
    def __init__(self, registry: Registry, rows: FleetRows) -> None:
        self._registry, self._rows = registry, rows
        self._leaving: dict[str, AgentRecord] = {}
        self._held: list[str] = []  # trees

    def new_id(self) -> str:
        """A digit in second place keeps ids from spelling words, which could be taken for names."""
        while True:
            id = "".join(map(secrets.choice, _ALPHABETS))
            if id not in self._registry.agents and not self._rows.starting(id, None):
                return id

    def get(self, id: str) -> tuple[Tree, AgentRecord]:
        """After an await, ask again: an ended agent may have left memory."""
        agent = self._registry.agents.get(id) or self._load(id)
        return self._registry.trees[agent.tree], agent

    @contextmanager
    def held(self, id: str) -> Iterator[tuple[Tree, AgentRecord]]:
        """No agent of its tree leaves memory during this block."""
        tree, agent = self.get(id)
        self._held.append(tree.id)
        try:
            yield tree, agent
        finally:
            self._held.remove(tree.id)

    def _load(self, id: str) -> AgentRecord:
        agent = self._rows.agent(id)
        if agent is None:
            raise _unknown(id)
        if agent.parent is None:
            tree = self._registry.add_tree(self._rows.tree(id))
        else:
            for ancestor in agent.lineage_ids[:-1]:
                tree, _ = self.get(ancestor)
        self._registry.add(tree, agent, self._rows.loaded(agent))
        self.may_leave(agent)
        return agent

    def resolve(self, caller: Caller, wanted: str) -> tuple[Tree, AgentRecord]:
        """Find an agent by id, name or prefix. A caller that is an agent can find only those of its own tree.

        If several agents have the name and all have ended, the newest is meant.
        """
        known = self._registry.agents.get(wanted)
        if known is not None and caller.tree in (None, known.tree):
            return self.get(wanted)
        matches = self._rows.starting(wanted, caller.tree)
        if not any(id == wanted for id, _ in matches) and (named := self._rows.named(wanted, caller.tree)):
            matches = [match for match in named if match[1]] or named[:1]
        if not matches:
            raise _unknown(wanted)
        if len(matches) > 1:
            listed = ", ".join(id for id, _ in matches[:5]) + " and more" * (len(matches) > 5)
            raise FleetError(Code.NO_SUCH_AGENT, f"{wanted!r} could mean {listed}: use the whole id")
        return self.get(matches[0][0])

    def may_leave(self, agent: AgentRecord) -> None:
        if not agent.live:
            self._leaving[agent.id] = agent

    def sweep(self) -> list[AgentRecord]:
        leaving = [self._leaving.pop(id) for id, agent in list(self._leaving.items()) if agent.tree not in self._held]
        gone = [agent for candidate in leaving for agent in self._registry.forget(candidate)]
        for agent in gone:
            self._rows.unloaded(agent)
        return gone


def _unknown(wanted: str) -> FleetError:
    return with_advice(
        Code.NO_SUCH_AGENT, ErrorReason.UNKNOWN_AGENT, f"there is no agent {wanted!r}", "`agents` lists them"
    )
