"""The history that a fork starts with."""

from typing import Any

from msgspec.structs import replace

from fleetd.model.entries import Entry, Role, encode, raw_blocks, result_text
from fleetd.model.envelopes import defuse


def settled(history: list[Entry], *, without_last_response: bool) -> list[Entry]:
    """The history without a response whose tool calls are not all answered, and without what follows it."""
    spoken = [entry for entry in history if entry.blocks]
    last = next((i for i in reversed(range(len(spoken))) if spoken[i].role is Role.ASSISTANT), None)
    if last is None:
        return spoken
    answered = {entry.answers for entry in spoken[last:]}
    if not without_last_response and all(call.id in answered for call in spoken[last].calls()):
        return spoken
    return [*spoken[: last - 1], replace(spoken[last - 1], size=spoken[last].input)]


def inherit(history: list[Entry], tools: set[str] | None) -> list[Entry]:
    """`tools` is None for a fork that shares its parent's preamble and model, and can take the history as it is.

    Any other must drop the thinking, which is bound to both, and tell of calls to tools that it lacks as plain text.
    """
    copies = [replace(entry, inherited=True, carried=False, cost=None) for entry in history]
    if tools is None:
        return copies
    rewritten: list[Entry] = []
    retold: list[Entry] = []  # held back, because real tool results must come first in their message
    lost: dict[str, str] = {}
    for entry in copies:
        entry.size = entry.input = 0
        if entry.answers is None:
            rewritten += retold
            retold = []
        if entry.role is Role.ASSISTANT:
            lost = {call.id: call.name for call in entry.calls() if call.name not in tools}
            kept = [block for block in entry.decoded() if block["type"] in ("text", "tool_use")]
            entry.blocks = raw_blocks([_told(block) if block.get("id") in lost else block for block in kept])
        if entry.answers in lost:
            text = f"[The result of {lost[entry.answers]}]\n{defuse(result_text(entry.decoded()[0]))}"
            retold.append(replace(entry, blocks=raw_blocks([{"type": "text", "text": text}]), answers=None, bound=0))
        elif entry.blocks:
            rewritten.append(entry)
    return rewritten + retold


def _told(call: dict[str, Any]) -> dict[str, Any]:
    return {"type": "text", "text": f"[Called {call['name']} with {encode(call['input']).decode()}]"}
