"""Checking JSON Schemas, and results against them.

The checks run in the pool, because a schema can take for ever. A reference to anything outside it is never fetched.
"""

import re
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec

from fleetd.protocol import sizes
from fleetd.protocol.errors import invalid, over_limit
from fleetd.workspace.process.pool import Pool

TIMEOUT = 10.0
_MOST_ERRORS = 5
_ERROR_CHARS = 300
_PARAMETER = re.compile(r"[a-zA-Z0-9_.-]{1,64}")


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


def schema_problem(schema: dict[str, Any]) -> str | None:
    from jsonschema import Draft202012Validator, SchemaError
    from jsonschema.validators import validator_for
    from referencing import Registry, Resource
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    if not isinstance(schema.get("$schema", ""), str):
        return "`$schema` must be a string"
    try:
        validator_for(schema, Draft202012Validator).check_schema(schema)
        root = Resource.from_contents(schema, default_specification=DRAFT202012)
        pending = [(Registry().resolver_with_root(root), root)]
        for resolver, resource in pending:
            for key in ("$ref", "$dynamicRef") if isinstance(resource.contents, dict) else ():
                reference = resource.contents.get(key)
                if reference is not None and not isinstance(resolver.lookup(reference).contents, dict | bool):
                    return f"the reference {reference[:_ERROR_CHARS]!r} leads to something that is not a schema"
            pending += [(resolver.in_subresource(part), part) for part in resource.subresources()]
    except SchemaError as error:
        return f"it is not a valid JSON Schema: at {error.json_path}, {error.message[:_ERROR_CHARS]}"
    except Unresolvable as error:
        return f"the reference {error.ref[:_ERROR_CHARS]!r} leads to nothing inside the schema"
    except (ValueError, TypeError, AttributeError) as error:  # how the library meets a malformed address or pointer
        return f"a `$schema`, `$id` or `$ref` in it is malformed: {str(error)[:_ERROR_CHARS]}"
    return None


def tool_schema_problems(schemas: list[dict[str, Any]]) -> list[str | None]:
    """For each tool's input schema, why the API would refuse every request that declares it."""
    from jsonschema import Draft202012Validator

    validator = Draft202012Validator(Draft202012Validator.META_SCHEMA)  # without formats: patterns are not Python's

    def problem(schema: dict[str, Any]) -> str | None:
        if error := next(validator.iter_errors(schema), None):
            return f"its schema is not valid in draft 2020-12, at {error.json_path[:_ERROR_CHARS]}"
        for name in schema.get("properties", ()):
            if not _PARAMETER.fullmatch(name):
                return f"the API does not allow a parameter named {name[:_ERROR_CHARS]!r}"
        return None

    return list(map(problem, schemas))


def validated(schema: dict[str, Any], result: Any) -> Any:
    """The result, or the value that it spells if a model sent its JSON as a string."""
    from jsonschema import Draft202012Validator
    from jsonschema.validators import validator_for
    from referencing import Registry

    validator = validator_for(schema, Draft202012Validator)(schema, registry=Registry())
    try:
        if isinstance(result, str) and not validator.is_valid(result):
            with suppress(ValueError, RecursionError):
                result = msgspec.json.decode(result)
        if sizes.too_deep(result):
            raise invalid(f"the result is nested more than {sizes.NESTING} levels deep: flatten it and reply again")
        errors = list(islice(validator.iter_errors(result), _MOST_ERRORS))
    except RecursionError:
        raise invalid("the schema refers to itself without end, so no result can satisfy it") from None
    if errors:
        listed = "; ".join(f"at {error.json_path}, {error.message[-_ERROR_CHARS:]}" for error in errors)
        raise invalid(f"the result does not satisfy the schema: {listed}. Correct it and reply again")
    return result
