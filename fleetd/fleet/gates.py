"""A gate says which callers an operation exists for."""

from enum import Enum, auto
from fnmatch import fnmatchcase
from functools import lru_cache

from msgspec import Struct

from fleetd.fleet.records import AgentRecord, ToolLimit
from fleetd.fleet.tree import Tree
from fleetd.protocol.agents import Access, Kind

# No role takes these away: they only end an agent, or reach its own tree.
_IN_EVERY_ROLE = ("reply", "agents", "message", "agent_cancel")


class Gate(Enum):
    ALWAYS = auto()
    OWNER = auto()
    GUEST = auto()
    SPAWNS = auto()
    RETURNS = auto()
    SCHEDULES = auto()
    ASKS = auto()
    WRITES = auto()


class Caller(Struct, frozen=True):
    """An agent, or the owner, who stands outside every tree and has no id."""

    gates: frozenset[Gate]
    id: str | None = None
    tree: str | None = None
    tool_limits: tuple[ToolLimit, ...] = ()

    def may_use(self, tool: str) -> bool:
        """Whether the roles of the agent and its ancestors, and the deny rules, all leave it this tool."""
        return tool in _IN_EVERY_ROLE or all(_leaves(limit, tool) for limit in self.tool_limits)


def _leaves(limit: ToolLimit, tool: str) -> bool:
    is_allowed = limit.allowed is None or any(fnmatchcase(tool, pattern) for pattern in limit.allowed)
    return is_allowed and not any(fnmatchcase(tool, pattern) for pattern in limit.denied)


OWNER = Caller(frozenset({Gate.ALWAYS, Gate.OWNER}))


def caller_for(tree: Tree, agent: AgentRecord) -> Caller:
    grants = tree.record.grants
    facts = (agent.kind, agent.access, agent.fuel > 0, grants.allow_schedule, grants.allow_questions)
    return Caller(_open_gates(*facts, agent.tool_limits), agent.id, tree.id, agent.tool_limits)


@lru_cache(maxsize=256)
def _open_gates(
    kind: Kind, access: Access, has_fuel: bool, may_schedule: bool, may_ask: bool, limits: tuple[ToolLimit, ...]
) -> frozenset[Gate]:
    # Closing the gate also takes `spawn` from the socket that the agent's commands have.
    may_spawn = any(all(_leaves(limit, tool) for limit in limits) for tool in ("amnemon", "mnemon"))
    is_open = {
        Gate.ALWAYS: True,
        Gate.GUEST: kind is Kind.GUEST,
        Gate.SPAWNS: has_fuel and (may_spawn or kind is Kind.GUEST),
        Gate.RETURNS: kind is Kind.WORKER,
        Gate.SCHEDULES: may_schedule,
        Gate.ASKS: may_ask,
        Gate.WRITES: access is Access.WRITE,
    }
    return frozenset(gate for gate in Gate if is_open.get(gate))
