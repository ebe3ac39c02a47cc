"""What one request is charged."""

from msgspec import Struct
from msgspec.structs import replace

from fleetd.agent.session import Collaborators
from fleetd.fleet import wallet
from fleetd.fleet.costs import Cost, Reservation
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree
from fleetd.model.conversation import RequestSettings
from fleetd.model.stream import Response


class PaidRequest(Struct):
    tree: Tree
    agent: AgentRecord
    settings: RequestSettings
    reservation: Reservation
    response: Response
    key: int | None = None  # the key of its reservation, if it is in the background


def settle(uses: Collaborators, request: PaidRequest) -> Cost | None:
    """Charge what the closed request reported, and assume the most for what it did not. The caller commits."""
    model, for_an_hour = request.settings.model, request.settings.for_an_hour
    response, reservation, price, cost = request.response, request.reservation, model.price, None
    usage = response.usage
    if response.model and (dearer := uses.catalog.dearer_price(model, response.model)):
        wallet.note_alias(request.tree, model.name, response.model)
        price, reservation = dearer, dearer.reserve(reservation.input, reservation.max_tokens, for_an_hour=for_an_hour)
    if response.billable and not usage.input:
        cost = reservation.forfeited()
    elif response.billable and (usage.output_tokens is None or response.stop_reason is None):
        cost = replace(
            price.cost(usage, reservation.max_tokens, for_an_hour=for_an_hour), assumed=reservation.max_tokens
        )
    elif response.billable:
        cost = price.cost(usage, usage.output_tokens or 0, for_an_hour=for_an_hour)
    uses.committer.settle(request.tree, request.agent, cost, usage.input, request.key, model.name)
    return cost
