"""A tool call's wait for the owner's approval."""

from collections.abc import Sequence

from fleetd.fleet import approvals, hosts
from fleetd.fleet.allow_rules import allows
from fleetd.ops.operation import Request
from fleetd.protocol.agents import ApprovalPolicy, Need
from fleetd.protocol.errors import wrong_state

DO_WITHOUT = "Do without it, or report what it keeps you from doing."


def has_rule(request: Request, command: str, need: Need) -> bool:
    """Whether the owner has allowed this very command, with `always` or in the config file."""
    always = (need, command) in request.session.tree.record.always_allowed
    return always or allows(request.runtime.settings.now.approvals.parsed(need), command)


async def for_command(request: Request, command: str, need: Need, reason: str, advice: str = DO_WITHOUT) -> str | None:
    """Returns the owner's note, if a yes came with one. `advice` is for when there is nobody to ask."""
    tree, agent = request.session.tree, request.session.agent
    if not approvals.has_card(agent, need):
        if approvals.granted_in_advance(tree, need, command) or has_rule(request, command, need):
            return None
        if tree.record.grants.approvals is ApprovalPolicy.DENY:
            raise wrong_state(f"Not run: it needs approval ({need}), and this run has nobody to ask. {advice}")
    return await _answer(request, command, need, reason)


async def for_hosts(request: Request, command: str, wanted: list[str], reason: str) -> str | None:
    """When this returns, the tree has the hosts."""
    tree, card = request.session.tree, request.session.agent.card
    if not (lacking := hosts.missing(tree, wanted)):
        return card.note if card and card.need is Need.HOSTS else None  # It was answered before a restart.
    hosts.checked([*hosts.of_tree(tree), *lacking], "hosts")
    if tree.record.grants.allow_network:
        approvals.add_hosts(tree, lacking)
        request.committer.commit(tree)
        return None
    if tree.record.grants.approvals is ApprovalPolicy.DENY:
        flags = " ".join(f"--allow-host '{entry}'" for entry in lacking)
        raise wrong_state(
            f"Not run: it needs approval to reach {', '.join(lacking)}, and this run has nobody to ask. "
            f"{DO_WITHOUT} The owner can allow it next time with {flags}"
        )
    return await _answer(request, command, Need.HOSTS, reason, lacking)


async def _answer(request: Request, command: str, need: Need, reason: str, wanted: Sequence[str] = ()) -> str | None:
    session, call = request.session, request.call
    assert call is not None
    card = approvals.request(session.tree, session.agent, call.id, command, need, reason, wanted)
    request.committer.commit(session.tree)
    await request.committer.until(session.agent.id, lambda: card.allow is not None)
    if not card.allow:
        raise wrong_state(f"Not run: the owner said no. {f'Their reason: {card.note}' if card.note else DO_WITHOUT}")
    await session.slot()
    return card.note
