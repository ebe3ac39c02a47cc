"""The owner's one inbox of cards, and the tool that puts a question in it."""

import re
from typing import Annotated

from msgspec import Meta

from fleetd.fleet import approvals, finishing, proposals
from fleetd.fleet.gates import Gate
from fleetd.ops.operation import Operation, Request, Via
from fleetd.protocol.agents import Approval, Need
from fleetd.protocol.errors import Code, ErrorReason, invalid, with_advice
from fleetd.protocol.params import Approve, Params
from fleetd.protocol.results import Approvals, Empty

_CARD_ID = re.compile(r"[a-z][2-9][a-z2-9]{4}-[0-9]+")


def _pending(request: Request) -> list[Approval]:
    trees = request.committer.registry.trees.values()
    cards = [card for tree in trees for id in tree.asking if (card := approvals.pending(tree, tree.agents[id]))]
    return sorted(cards, key=lambda card: int(card.id.rpartition("-")[2]))


class Ask(Params, kw_only=True):
    question: Annotated[str, Meta(pattern=r"\S", max_length=4_000)]
    options: Annotated[
        tuple[Annotated[str, Meta(pattern=r"\S", max_length=300)], ...],
        Meta(max_length=9, description="Likely answers, the best first. The owner may give another."),
    ] = ()


async def ask(request: Request, params: Ask) -> str:
    session, call = request.session, request.call
    assert call is not None
    tree, agent, options = session.tree, session.agent, list(dict.fromkeys(params.options))
    has_asked = agent.card is not None and agent.card.call == call.id  # before a restart
    if finishing.has_new_instructions(tree, agent) and not has_asked:
        return _WROTE
    card = approvals.show(tree, agent, Need.QUESTION, params.question, options, call.id)
    request.committer.commit(tree)
    await request.committer.until(agent.id, lambda: card.allow is not None)
    if card.allow:
        return f"The owner answers: {card.note}"
    if card.note:
        return f"The owner declined to answer, and says: {card.note}"
    return _WROTE if finishing.has_new_instructions(tree, agent) else proposals.NO_ANSWER


async def list_approvals(request: Request, params: Params) -> Approvals:
    return Approvals(_pending(request))


async def approve(request: Request, params: Approve) -> Empty:
    cards = _pending(request)
    if _CARD_ID.fullmatch(params.id):  # a model could name a worker like a card, to get the yes meant for that card
        matches = [card for card in cards if card.id == params.id]
    else:
        agent = request.find(params.id)[1]
        matches = [card for card in cards if card.agent == agent.id]
    if not matches:
        problem = f"{params.id!r} is not a pending card, and may have been answered"
        raise with_advice(Code.NO_SUCH_AGENT, ErrorReason.UNKNOWN_CARD, problem, "`approvals` lists them")
    _check_answer(card := matches[0], params)
    tree, agent = request.committer.loader.get(card.agent)
    note = params.text and request.runtime.credentials.scrub(params.text)
    approvals.answer(tree, agent, allow=params.allow, note=note, always=params.always)
    if not card.call:
        proposals.follow_answer(tree, agent)
    request.committer.commit(tree)
    return Empty()


def _check_answer(card: Approval, params: Approve) -> None:
    if params.always and card.need in (Need.QUESTION, Need.PLAN):
        raise invalid(f"always: {card.id} is a {card.need}, and only a command can be allowed for good")
    if card.need is Need.QUESTION and params.allow and not (params.text or "").strip():
        raise invalid(f"text: {card.id} is a question, so give the answer, or decline it")


_WROTE = "The owner has written to you. Read that mail, which follows, and ask again only if it does not answer this."
_ASK = (
    "Ask the owner a question, and wait for the answer, which is the result. Use it only for a choice that is theirs, "
    "that you cannot look up, and where a wrong guess would waste much work. The owner sees nothing but the question, "
    "so make it stand alone."
)
_APPROVALS = "The commands, questions and plans that wait for the owner, from every depth of every tree, oldest first."
_APPROVE = (
    "Answer a card. A yes runs its command once, and any hosts that it asks for last for the tree. "
    "A question is answered by a yes with `text`, and declined by a no. "
    "A yes to a plan gives write access, a no with `text` has it revised, and a bare no ends the worker or the turn."
)
OPERATIONS = [
    Operation("ask", Gate.ASKS, Via.TOOL, Ask, ask, _ASK),
    Operation("approvals", Gate.OWNER, Via.METHOD, Params, list_approvals, _APPROVALS, Approvals),
    Operation("approve", Gate.OWNER, Via.METHOD, Approve, approve, _APPROVE, Empty),
]
