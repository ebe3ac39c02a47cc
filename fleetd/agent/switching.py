"""Going on in a new conversation, with all that the old one held, after a change of access or model."""

from fleetd.agent import prompts
from fleetd.agent.session import Session
from fleetd.fleet import configuring, progress, wallet
from fleetd.model.catalog import Model
from fleetd.model.entries import notice
from fleetd.protocol.agents import Access

_WINDOW_SHARE = 0.85  # The size is an estimate, and a summary needs room too.


def model_for_summary(session: Session, new: Model) -> str | None:
    """The earlier model, if the conversation is too long for the new one even to summarise."""
    agent, conversation = session.agent, session.conversation
    if agent.made_for is None or agent.made_for.model == new.name or progress.is_last_step(session.tree, agent):
        return None
    is_too_long = conversation.responses and conversation.estimate > new.window * _WINDOW_SHARE
    return agent.made_for.model if is_too_long else None


def can_pay_for_summary(session: Session, model: Model) -> bool:
    reservation = model.price.reserve(session.conversation.bound, wallet.USUAL_MAX_TOKENS, for_an_hour=True)
    return wallet.has_room(session.tree, reservation)


def switch(session: Session, problems: list[str]) -> None:
    """It is one transaction, so a crash leaves the old conversation or the new one. The model hears of `problems`."""
    agent, before = session.agent, session.agent.made_for
    assert before is not None
    preamble = session.uses.toolbox.preamble(session.tree, agent)
    session.conversation = session.uses.history.reopen(agent, preamble)
    if (before.access, before.planning) != (agent.access, agent.planning):
        reads = f"{prompts.NOW_READS} {prompts.about_read_access(agent)}"
        session.append(notice(prompts.NOW_WRITES if agent.access is Access.WRITE else reads))
    for problem in problems:
        session.append(notice(problem))
    configuring.note_new_conversation(agent)
    session.commit()
