"""JSON Schemas of params, generated from the structs that check them."""

from functools import cache
from typing import Any

import msgspec

_FOR_PROGRAMS = {"key", "trunks"}
_NOISE = {"title", "default", "pattern", "minLength", "maxLength", "additionalProperties"}


@cache
def tool_schema(params: type) -> dict[str, Any]:
    """Flat and brief, because every request pays for it. What is left out is still checked."""
    (top,), definitions = msgspec.json.schema_components([params], ref_template="{name}")
    struct = definitions[top["$ref"]]

    def brief(schema: dict[str, Any]) -> dict[str, Any]:
        if "anyOf" in schema:
            return brief(schema["anyOf"][0])
        if "$ref" in schema:
            schema = {"type": "string", "enum": definitions[schema["$ref"]]["enum"], **schema}
        return {key: value for key, value in schema.items() if key not in _NOISE and key != "$ref"}

    properties = {name: brief(field) for name, field in struct["properties"].items() if name not in _FOR_PROGRAMS}
    return {"type": "object", "properties": properties, "required": struct["required"]}
