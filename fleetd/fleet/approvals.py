"""Cards, on which an agent asks the owner for approval or for an answer.

A yes to a command runs it once, or adds hosts to the tree. `proposals.py` has what follows from the answer to a plan.
"""

from collections.abc import Sequence

from fleetd.fleet import hosts
from fleetd.fleet.records import AgentRecord, Card
from fleetd.fleet.tree import Tree
from fleetd.protocol.agents import Approval, Need

WARNINGS = {
    Need.HOSTS: "Every agent of this tree can reach these hosts from now on, and can send them whatever it reads.",
    Need.NETWORK: "It stays in the sandbox, but can reach the network and the services of this machine.",
    Need.UNSANDBOXED: "It runs outside the sandbox with all of your power, including your files and fleetd's socket.",
    Need.QUESTION: "",
    Need.PLAN: "A yes lets the agent and its new workers change files in this folder.",
}
_ABOUT_PACKAGES = " `packages` is the registries that your package managers are set to use."


def granted_in_advance(tree: Tree, need: Need, command: str) -> bool:
    return (need is Need.NETWORK and tree.record.grants.allow_network) or (need, command) in tree.record.always_allowed


def has_card(agent: AgentRecord, need: Need) -> bool:
    """If the sandbox broke across a restart, a card that asked for the network is no approval to run without it."""
    return agent.card is not None and agent.card.need is need


def request(
    tree: Tree, agent: AgentRecord, call: str, command: str, need: Need, reason: str, wanted: Sequence[str] = ()
) -> Card:
    """A call that asked before a restart gets its old card back, with any answer."""
    card = agent.card
    if card is None or (card.call, card.need) != (call, need) or not set(wanted) <= set(card.hosts):
        card = agent.card = Card(f"{agent.id}-{next(tree.numbers)}", call, command, need, reason, hosts=list(wanted))
        tree.touch(agent)
    return card


def show(tree: Tree, agent: AgentRecord, need: Need, text: str, options: Sequence[str] = (), call: str = "") -> Card:
    """Put a question or a plan on a card. A call that asked before a restart gets its card back, with any answer."""
    card = agent.card
    if card is None or not call or card.call != call:
        card = agent.card = Card(f"{agent.id}-{next(tree.numbers)}", call, "", need, "", text=text, options=[*options])
        tree.touch(agent)
    return card


def answer(tree: Tree, agent: AgentRecord, *, allow: bool, note: str | None, always: bool) -> None:
    card = agent.card
    assert card is not None
    card.allow, card.note = allow, note
    tree.touch(agent)
    if allow and card.need is Need.HOSTS:
        add_hosts(tree, card.hosts)
    elif allow and always:
        tree.record.always_allowed.append((card.need, card.command))
        _grants_widened(tree)


def add_hosts(tree: Tree, wanted: Sequence[str]) -> None:
    tree.record.approved_hosts.extend(hosts.missing(tree, wanted))
    _grants_widened(tree)


def _grants_widened(tree: Tree) -> None:
    """Cards that now ask for nothing new are answered too."""
    tree.changes.tree = True
    for agent in map(tree.agents.__getitem__, list(tree.asking)):
        if (card := agent.card) and card.allow is None and _is_covered(tree, card):
            card.allow = True
            tree.touch(agent)


def _is_covered(tree: Tree, card: Card) -> bool:
    if card.need is Need.HOSTS:
        return not hosts.missing(tree, card.hosts)
    return granted_in_advance(tree, card.need, card.command)


def pending(tree: Tree, agent: AgentRecord) -> Approval | None:
    if (card := agent.open_card) is None:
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
        warning=WARNINGS[card.need] + (_ABOUT_PACKAGES if hosts.PACKAGES in card.hosts else ""),
        call=card.call,
        hosts=card.hosts,
        question=card.text if card.need is Need.QUESTION else None,
        options=card.options,
        plan=card.text if card.need is Need.PLAN else None,
    )
