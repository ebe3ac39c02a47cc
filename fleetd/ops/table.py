"""The one table of operations, and the one function that turns a caller into its view."""

from functools import cache

from fleetd.fleet.gates import Gate
from fleetd.ops import (
    agents,
    approvals,
    changes,
    files,
    host,
    logs,
    replies,
    schedules,
    shell,
    spawning,
    streaming,
    waiting,
)
from fleetd.ops.discovery import discovery
from fleetd.ops.operation import Operation, Via


@cache
def view_of(gates: frozenset[Gate], via: Via) -> dict[str, Operation]:
    """What a caller is shown, which is also all that it can call."""
    return {op.name: op for op in OPERATIONS if op.gate in gates and via in op.via}


OPERATIONS: list[Operation] = [
    *files.OPERATIONS,
    *shell.OPERATIONS,
    *spawning.OPERATIONS,
    *agents.OPERATIONS,
    *replies.OPERATIONS,
    *schedules.OPERATIONS,
    *waiting.OPERATIONS,
    *streaming.OPERATIONS,
    *approvals.OPERATIONS,
    *changes.OPERATIONS,
    *logs.OPERATIONS,
    *host.OPERATIONS,
    discovery(view_of),
]
