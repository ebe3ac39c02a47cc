"""The one table of operations, a caller's view of it, and `rpc.discover`, which describes that view."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import msgspec

from fleetd.fleet.gates import Gate
from fleetd.ops import (
    agents,
    approvals,
    attaching,
    changes,
    configuring,
    files,
    host,
    jobs,
    listing,
    logs,
    merges,
    own_setup,
    schedules,
    shell,
    spawning,
    streaming,
    waiting,
    web,
)
from fleetd.ops.operation import Operation, Request, Via
from fleetd.protocol import VERSION
from fleetd.protocol.events import AnyEvent
from fleetd.protocol.params import Params

_REFERENCE = "#/components/schemas/{name}"


@cache
def view_of(gates: frozenset[Gate], via: Via) -> dict[str, Operation]:
    """What a caller is shown, which is also all that it can call."""
    return {op.name: op for op in OPERATIONS if op.gate in gates and via in op.via}


def openrpc(operations: Iterable[Operation]) -> dict[str, Any]:
    """`x-events` is the schema of an event, which is also an item of `stream`."""
    listed = list(operations)
    results = [AnyEvent, *(op.result for op in listed)]
    schemas, definitions = msgspec.json.schema_components(
        [*results, *(op.params for op in listed)], ref_template=_REFERENCE
    )
    methods = []
    for op, result, params in zip(listed, schemas[1 : len(results)], schemas[len(results) :], strict=True):
        struct = definitions[params["$ref"].rpartition("/")[2]]
        fields = [
            {"name": name, "required": name in struct["required"], "schema": schema}
            for name, schema in struct["properties"].items()
        ]
        methods.append(
            {
                "name": op.name,
                "description": op.description,
                "paramStructure": "by-name",
                "params": sorted(fields, key=lambda field: not field["required"]),
                "result": {"name": "result", "schema": result},
            }
        )
    return {
        "openrpc": "1.3.2",
        "info": {"title": "fleetd", "version": VERSION},
        "methods": methods,
        "components": {"schemas": definitions},
        "x-events": schemas[0],
    }


async def discover(request: Request, params: Params) -> dict[str, Any]:
    return openrpc(view_of(request.caller.gates, Via.METHOD).values())


_DISCOVER = "An OpenRPC document of exactly this caller's view."
OPERATIONS: list[Operation] = [
    *files.OPERATIONS,
    *attaching.OPERATIONS,
    *shell.OPERATIONS,
    *jobs.OPERATIONS,
    *web.OPERATIONS,
    *own_setup.OPERATIONS,
    *spawning.OPERATIONS,
    *listing.OPERATIONS,
    *agents.OPERATIONS,
    *schedules.OPERATIONS,
    *waiting.OPERATIONS,
    *streaming.OPERATIONS,
    *approvals.OPERATIONS,
    *configuring.OPERATIONS,
    *changes.OPERATIONS,
    *merges.OPERATIONS,
    *logs.OPERATIONS,
    *host.OPERATIONS,
    Operation("rpc.discover", Gate.ALWAYS, Via.METHOD, Params, discover, _DISCOVER, dict[str, Any]),
]
