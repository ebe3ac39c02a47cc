"""Cards, on which an agent asks the owner for approval. One approval runs one command, once."""

from fleetd.fleet.records import AgentRecord, Card
from fleetd.fleet.tree import Tree
from fleetd.protocol.agents import Approval, Need

WARNINGS = {
    Need.NETWORK: "It stays in the sandbox, but can reach the network and the services of this machine.",
    Need.UNSANDBOXED: "It runs outside the sandbox with all of your power, including your files and fleetd's socket.",
}


def granted_in_advance(tree: Tree, need: Need, command: str) -> bool:
    return (need is Need.NETWORK and tree.record.grants.allow_network) or (need, command) in tree.record.always_allowed


def has_card(agent: AgentRecord, need: Need) -> bool:
    """If the sandbox broke across a restart, a card that asked for the network is no approval to run without it."""
    return agent.card is not None and agent.card.need is need


def request(tree: Tree, agent: AgentRecord, call: str, command: str, need: Need, reason: str) -> Card:
    """A call that asked before a restart gets its old card back, with any answer."""
    if agent.card is None or (agent.card.call, agent.card.need) != (call, need):
        agent.card = Card(f"{agent.id}-{next(tree.numbers)}", call, command, need, reason)
        tree.touch(agent)
    return agent.card


def answer(tree: Tree, agent: AgentRecord, *, allow: bool, note: str | None, always: bool) -> None:
    card = agent.card
    assert card is not None
    card.allow, card.note = allow, note
    tree.touch(agent)
    if allow and always:
        tree.record.always_allowed.append((card.need, card.command))
        tree.changes.tree = True
        for other in map(tree.agents.__getitem__, tree.asking):
            if (
                other.card
                and other.card.allow is None
                and granted_in_advance(tree, other.card.need, other.card.command)
            ):
                other.card.allow = True
                tree.touch(other)


def pending(tree: Tree, agent: AgentRecord) -> Approval | None:
    card = agent.card
    if card is None or card.allow is not None:
        return None
    return Approval(
        id=card.id,
        agent=agent.id,
        tree=tree.id,
        path=[ancestor.name for ancestor in tree.ancestry(agent)],
        command=card.command,
        cwd=agent.cwd,
        need=card.need,
        reason=card.reason,
        warning=WARNINGS[card.need],
        call=card.call,
    )
