"""What the tools' descriptions say of a tree's grants. Agents with equal `Powers` and gates share one cached preamble.

What differs from tree to tree, such as the names of hosts and folders, is in each agent's introduction instead.
"""

from msgspec import Struct
from msgspec.structs import replace

from fleetd.fleet.gates import Gate
from fleetd.fleet.tree_records import Grants
from fleetd.model.conversation import ToolSpec
from fleetd.protocol.agents import ApprovalPolicy

_ASKS = "The owner must approve."
_REFUSED = "Nobody can approve it in this run, so it is refused unless the owner has a rule for the command."
_GRANTED = "This run has that already, so nobody is asked."


class Powers(Struct, frozen=True):
    writes: bool
    can_ask: bool
    has_network: bool

    @classmethod
    def of(cls, gates: frozenset[Gate], grants: Grants) -> "Powers":
        return cls(Gate.WRITES in gates, grants.approvals is ApprovalPolicy.ASK, grants.allow_network)


def fitted(spec: ToolSpec, powers: Powers) -> ToolSpec:
    """Fill in the fields of a built-in tool's description, and of those of its params."""
    approval = _ASKS if powers.can_ask else _REFUSED
    other_hosts = "The owner is asked about another host." if powers.can_ask else "Another host is refused."
    fields = {
        "{writable}": "the workspace and a private /tmp and home" if powers.writes else "a private /tmp and home",
        "{approval}": approval,
        "{network_approval}": _GRANTED if powers.has_network else approval,
        "{other_hosts}": "Any public host is allowed." if powers.has_network else other_hosts,
    }

    def filled(text: str) -> str:
        for field, value in fields.items():
            text = text.replace(field, value)
        return text

    properties = {
        name: param | {"description": filled(param["description"])} if "description" in param else param
        for name, param in spec.input_schema["properties"].items()
    }
    return replace(
        spec, description=filled(spec.description), input_schema=spec.input_schema | {"properties": properties}
    )
