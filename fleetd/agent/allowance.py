"""Telling an agent what is left of the wallet and of its time, so that it finishes before it is stopped."""

from fleetd.agent import prompts
from fleetd.agent.session import Session
from fleetd.fleet import ceiling, progress
from fleetd.fleet.costs import PICO
from fleetd.model.catalog import Model
from fleetd.model.entries import notice
from fleetd.protocol.figures import dollars, format_duration


def warn_if_running_low(session: Session, model: Model) -> None:
    """The notice goes at the end of the conversation like any mail, so it does not disturb the cache.

    A step must be able to pay for its whole input, so that much of the wallet does not count as left.
    """
    tree, agent = session.tree, session.agent
    limits, spent, input = tree.record.limits, tree.trunk.subtree_spent, session.conversation.estimate
    tokens = max(limits.max_tree_tokens - spent.tokens - input, 0)
    money, usd = tokens / limits.max_tree_tokens, None
    if limits.max_tree_usd:
        usd = max(limits.max_tree_usd - (spent.pico + input * model.price.tiers[0].write) / PICO, 0.0)
        money = min(money, usd / limits.max_tree_usd)
    seconds = ceiling.time_left(tree, agent)
    time = 1.0 if seconds is None else seconds / (agent.life or limits.ceiling)
    if progress.note_shares_left(agent, money, time):
        left = [prompts.WALLET_LEFT.format(tokens=round(tokens, -3), usd="" if usd is None else f" and {dollars(usd)}")]
        if seconds is not None:
            left.append(prompts.TIME_LEFT.format(time=format_duration(max(round(seconds), 1))))
        session.append(notice(" ".join([*left, prompts.RUNNING_LOW[max(agent.warnings) - 1]])))
