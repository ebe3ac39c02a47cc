"""Checking a result against its JSON Schema. It runs in the pool, because a schema can take for ever."""

from typing import Any

import msgspec

from fleetd.protocol import sizes
from fleetd.protocol.errors import invalid, over_limit
from fleetd.workspace.pool import Pool
from fleetd.workspace.validating import schema_problem, validated

TIMEOUT = 10.0


async def check_schema(pool: Pool, schema: dict[str, Any]) -> None:
    if len(msgspec.json.encode(schema)) > sizes.SCHEMA_BYTES:
        raise over_limit(f"schema: it is larger than {sizes.SCHEMA_BYTES:,} bytes")
    try:
        problem = await pool.call(schema_problem, schema, timeout=TIMEOUT)
    except TimeoutError:
        problem = "it took too long to check"
    if problem:
        raise invalid(f"schema: {problem}")


async def check_result(pool: Pool, schema: dict[str, Any], result: Any) -> Any:
    try:
        return await pool.call(validated, schema, result, timeout=TIMEOUT)
    except TimeoutError:
        raise invalid(f"checking the result against the schema took more than {TIMEOUT:g} seconds") from None
