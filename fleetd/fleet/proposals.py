"""A final answer that goes to the owner on a card: a plan, or a question. Meanwhile the agent has no task."""

from fleetd.fleet import approvals, ceiling, configuring, findings, lifecycle, mail, questions
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree
from fleetd.protocol.agents import Access, Kind, Need, Outcome
from fleetd.protocol.results import Mail, Source

_APPROVED = "The owner has approved your plan. Carry it out now."
_REVISE = "The owner has not approved your plan, and says why below. Revise it, and give the whole plan again."
_ANSWERED = "The owner answers your question below."
NO_ANSWER = "The owner declined to answer. Make the reasonable choice yourself, and say which you made."


def propose(tree: Tree, agent: AgentRecord) -> None:
    """The agent holds its plan or its question in `answer`."""
    text = findings.as_text(agent.answer)
    if not agent.notes.endswith(text.strip()):
        findings.note(agent, text)
    lifecycle.stop_workers(tree, agent)
    agent.busy = agent.abandoned = True  # Calls that came after a `reply` are not run.
    approvals.show(tree, agent, Need.QUESTION if questions.is_only_a_question(text) else Need.PLAN, text)


def follow_answer(tree: Tree, agent: AgentRecord) -> None:
    """The owner has just answered the card. The agent goes on with fresh counts, unless its plan got a bare no."""
    card = agent.card
    assert card is not None
    note = (card.note or "").strip()
    if card.need is Need.QUESTION:
        notice = _ANSWERED if card.allow else NO_ANSWER
    elif card.allow:
        notice = _APPROVED
        configuring.set_access(tree, agent, Access.WRITE)
    elif note:
        notice = _REVISE
    else:
        if agent.kind is Kind.CHAT:
            lifecycle.rest(tree, agent)
        else:
            lifecycle.end(tree, agent, Outcome.CANCELLED, "the owner declined its plan")
            agent.card = card  # so that clients hear of a no, and not of a card that was withdrawn
        return
    lifecycle.go_on_after_proposal(tree, agent)
    ceiling.renew(tree, agent)
    mail.post(tree, agent, Mail(Source.FLEETD, notice))
    if note:
        mail.post(tree, agent, Mail(Source.OWNER, note))


def follow_access(tree: Tree, agent: AgentRecord) -> None:
    """The owner has set the access, which settles a plan that waits. Write access is a yes to a worker's plan."""
    if (card := agent.open_card) is None or card.need is not Need.PLAN or agent.planning:
        return
    if agent.kind is Kind.WORKER and agent.access is Access.WRITE:
        card.allow = True
        follow_answer(tree, agent)
    else:
        agent.card = None
        lifecycle.rest(tree, agent)
