"""A gate says which callers an operation exists for."""

from enum import Enum, auto

from msgspec import Struct

from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree
from fleetd.protocol.agents import Access, Kind


class Gate(Enum):
    ALWAYS = auto()
    OWNER = auto()
    GUEST = auto()
    SPAWNS = auto()
    RETURNS = auto()
    SCHEDULES = auto()
    WRITES = auto()


class Caller(Struct, frozen=True):
    """An agent, or the owner, who stands outside every tree and has no id."""

    gates: frozenset[Gate]
    id: str | None = None
    tree: str | None = None


OWNER = Caller(frozenset({Gate.ALWAYS, Gate.OWNER}))


def caller_for(tree: Tree, agent: AgentRecord) -> Caller:
    is_open = {
        Gate.ALWAYS: True,
        Gate.GUEST: agent.kind is Kind.GUEST,
        Gate.SPAWNS: agent.fuel > 0,
        Gate.RETURNS: agent.kind is Kind.WORKER,
        Gate.SCHEDULES: tree.record.grants.allow_schedule,
        Gate.WRITES: agent.access is Access.WRITE,
    }
    return Caller(frozenset(gate for gate in Gate if is_open.get(gate)), agent.id, tree.id)
