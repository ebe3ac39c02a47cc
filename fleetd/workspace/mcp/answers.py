"""All that a tool's result holds, as text and binary data."""

import base64
import json
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:
    from mcp_types import CallToolResult, ContentBlock


class Binary(Struct, frozen=True):
    label: str
    media_type: str
    data: bytes


class Answer(Struct, frozen=True):
    parts: list[str | Binary]
    is_error: bool = False


def answer_of(result: "CallToolResult") -> Answer:
    parts = list(map(_part_of, result.content))
    data = result.structured_content
    if data is not None and not _is_repeated(data, [part for part in parts if isinstance(part, str)]):
        parts.append(json.dumps(data, ensure_ascii=False, separators=(",", ":")))
    return Answer(parts, result.is_error)


def _is_repeated(data: object, texts: list[str]) -> bool:
    """Many servers send their data as text too. Python's wrap it in `result`, and send a list as one text an item."""
    values = list(map(_value_in, texts))
    forms = [data, data["result"]] if isinstance(data, dict) and list(data) == ["result"] else [data]
    return bool(texts) and any(form in (*texts, *values, texts, values) for form in forms)


def _value_in(text: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _part_of(block: "ContentBlock") -> str | Binary:
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        return f"[resource {block.name}: {block.uri}]{f' {block.description}' if block.description else ''}"
    if block.type != "resource":
        return _binary(block.type, block.mime_type, block.data)
    label = f"resource {block.resource.uri}"
    if (text := getattr(block.resource, "text", None)) is not None:
        return f"[{label}]\n{text}"
    return _binary(label, block.resource.mime_type or "", getattr(block.resource, "blob", ""))


def _binary(label: str, media_type: str, encoded: str) -> str | Binary:
    """Some servers send a `data:` address, or leave the padding out."""
    try:
        return Binary(label, media_type, base64.b64decode(encoded.rpartition(",")[2] + "==", altchars=b"-_"))
    except ValueError:
        return f"[{label} is left out, because its data is not valid base64]"
