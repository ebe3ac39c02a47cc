"""The history that a fork starts with, or an agent whose view or model has changed.

The journal does not store it, and it is worked out again at each load. So a change to what these functions return
changes conversations that are under way, and costs them their cache and their thinking.
"""

from msgspec import Raw, Struct, json
from msgspec.structs import replace

from fleetd.model.entries import Entry, Role, encode, escape_mail_tags, raw_blocks, result_text


class _Head(Struct):
    """What a block is. Decoding only this much skips its text."""

    type: str
    id: str | None = None
    name: str = ""


_head_of = json.Decoder(_Head).decode


def answered_part(history: list[Entry], *, without_last_response: bool) -> list[Entry]:
    """The history without a response whose tool calls are not all answered, and without what follows it."""
    entries = [entry for entry in history if entry.blocks]
    last = next((i for i in reversed(range(len(entries))) if entries[i].role is Role.ASSISTANT), None)
    if last is None:
        return entries
    answered = {entry.answers for entry in entries[last:]}
    if not without_last_response and all(call.id in answered for call in entries[last].calls()):
        return entries
    return [*entries[: last - 1], replace(entries[last - 1], size=entries[last].input)]


def inherit(history: list[Entry], tools: set[str] | None) -> list[Entry]:
    """Copy a parent's history for a fork. `tools` is None if both have the same preamble and model.

    Otherwise `tools` names the fork's tools.
    """
    copies = [replace(entry, inherited=True, carried=False, cost=None) for entry in history]
    return copies if tools is None else adapted(copies, tools)


def adapted(history: list[Entry], tools: set[str]) -> list[Entry]:
    """The history for another preamble or model, which has these tools.

    Thinking blocks are dropped, because the API accepts them only with the same preamble and model, and calls to other
    tools are rewritten as plain text. Sizes are forgotten, because another model counts tokens differently.
    """
    rewritten: list[Entry] = []
    as_text: list[Entry] = []  # held back, because real tool results must come first in their message
    missing: dict[str | None, str] = {}
    for entry in (replace(each, size=0, input=0) for each in history):
        if entry.answers is None:
            rewritten += as_text
            as_text = []
        if entry.role is Role.ASSISTANT:
            heads = [(_head_of(block), block) for block in entry.blocks]
            missing = {head.id: head.name for head, _ in heads if head.type == "tool_use" and head.name not in tools}
            kept = ((head, block) for head, block in heads if head.type in ("text", "tool_use"))
            entry.blocks = [_call_as_text(block) if head.id in missing else block for head, block in kept]
        if entry.answers and entry.answers in missing:
            text = f"[The result of {missing[entry.answers]}]\n{escape_mail_tags(result_text(entry.decoded()[0]))}"
            as_text.append(replace(entry, blocks=raw_blocks([{"type": "text", "text": text}]), answers=None, bound=0))
        elif entry.blocks:
            rewritten.append(entry)
    return rewritten + as_text


def _call_as_text(block: Raw) -> Raw:
    call = json.decode(block)
    return Raw(encode({"type": "text", "text": f"[Called {call['name']} with {encode(call['input']).decode()}]"}))
