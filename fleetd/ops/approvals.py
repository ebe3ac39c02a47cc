"""The owner's one inbox of approvals."""

import re

from fleetd.fleet import approvals
from fleetd.fleet.gates import Gate
from fleetd.ops.operation import Operation, Request, Via
from fleetd.protocol.agents import Approval
from fleetd.protocol.errors import Code, ErrorReason, with_advice
from fleetd.protocol.params import Approve, Params
from fleetd.protocol.results import Approvals, Empty

_CARD_ID = re.compile(r"[a-z][2-9][a-z2-9]{4}-[0-9]+")


def _pending(request: Request) -> list[Approval]:
    trees = request.committer.registry.trees.values()
    cards = [card for tree in trees for id in tree.asking if (card := approvals.pending(tree, tree.agents[id]))]
    return sorted(cards, key=lambda card: int(card.id.rpartition("-")[2]))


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
    tree, agent = request.committer.loader.get(matches[0].agent)
    note = params.text and request.runtime.credentials.scrub(params.text)
    approvals.answer(tree, agent, allow=params.allow, note=note, always=params.always)
    request.committer.commit(tree)
    return Empty()


_APPROVALS = "The commands that wait for the owner, from every depth of every tree, oldest first."
_APPROVE = "Answer a card. A yes runs its command once, and any hosts that it asks for last for the tree."
OPERATIONS = [
    Operation("approvals", Gate.OWNER, Via.METHOD, Params, list_approvals, _APPROVALS, Approvals),
    Operation("approve", Gate.OWNER, Via.METHOD, Approve, approve, _APPROVE, Empty),
]
