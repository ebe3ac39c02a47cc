"""The owner's one inbox of approvals."""

from fleetd.fleet import approvals
from fleetd.fleet.gates import Gate
from fleetd.ops.operation import Operation, Request, Via
from fleetd.protocol.agents import Approval
from fleetd.protocol.errors import Code, FleetError
from fleetd.protocol.params import Approve, Params
from fleetd.protocol.results import Approvals, Empty


def _pending(request: Request) -> list[Approval]:
    trees = request.runtime.registry.trees.values()
    cards = [card for tree in trees for id in tree.asking if (card := approvals.pending(tree, tree.agents[id]))]
    return sorted(cards, key=lambda card: int(card.id.rpartition("-")[2]))


async def list_approvals(request: Request, params: Params) -> Approvals:
    return Approvals(_pending(request))


async def approve(request: Request, params: Approve) -> Empty:
    cards = _pending(request)
    matches = [card for card in cards if params.id in (card.id, card.agent, card.path[-1])]
    matches = matches or [card for card in cards if card.agent.startswith(params.id)]
    if len(matches) != 1:
        problem = "matches more than one card" if matches else "is not a pending card; it may have been answered"
        raise FleetError(Code.NO_SUCH_AGENT, f"{params.id!r} {problem}: `approvals` lists them")
    tree, agent = request.runtime.roster.get(matches[0].agent)
    note = params.text and request.runtime.credentials.scrub(params.text)
    approvals.answer(tree, agent, allow=params.allow, note=note, always=params.always)
    request.runtime.commit(tree)
    return Empty()


_APPROVALS = "The commands that wait for the owner, from every depth of every tree, oldest first."
_APPROVE = "Answer a card. A yes runs its command once."
OPERATIONS = [
    Operation("approvals", Gate.OWNER, Via.METHOD, Params, list_approvals, _APPROVALS, Approvals),
    Operation("approve", Gate.OWNER, Via.METHOD, Approve, approve, _APPROVE, Empty),
]
