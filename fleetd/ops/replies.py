"""`reply`: a worker's explicit result."""

from typing import Annotated, Any

from msgspec import Meta

from fleetd.fleet import findings, finishing
from fleetd.fleet.gates import Gate
from fleetd.ops import json_schemas
from fleetd.ops.operation import Operation, Request, Via
from fleetd.protocol.errors import invalid
from fleetd.protocol.params import Params


class Reply(Params, kw_only=True):
    result: Annotated[Any, Meta(description="Text, or the JSON value that your schema asks for.")]
    unfinished: Annotated[bool, Meta(description="You could not finish; `result` says how far you got.")] = False


async def reply(request: Request, params: Reply) -> str:
    tree, agent = request.me()
    if agent.schema is not None and not params.unfinished:
        result = await json_schemas.check_result(request.runtime.pool, agent.schema, params.result)
    elif params.result is None or not (result := findings.as_text(params.result)).strip():
        raise invalid("result: it is empty, so say what you found or did")
    finishing.reply(tree, agent, result, unfinished=params.unfinished)
    return "Delivered."


_REPLY = (
    "Return your result and end now, cancelling any workers of yours that are still live. Plain text without a tool "
    "call does the same once nothing is pending, so you need this only if you have a schema, want to stop early, or "
    "could not finish."
)
OPERATIONS = [Operation("reply", Gate.RETURNS, Via.TOOL, Reply, reply, _REPLY)]
