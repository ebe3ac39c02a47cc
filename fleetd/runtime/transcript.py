"""A stored conversation as clients see it: as the lines of `log`, and as the items of `stream`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from fleetd.fleet.records import AgentRecord
from fleetd.model.entries import Call, Entry, Role, result_text
from fleetd.model.envelopes import opened
from fleetd.protocol import events
from fleetd.protocol.results import LineType, LogLine, Mail, Source

_SUBJECTS = ("command", "pattern", "file_path", "name", "id", "prompt", "note")
_CHARS = 200


def title(call: Call) -> str:
    """A tool call in one line, for people."""
    subject = next((value for key in _SUBJECTS if isinstance(value := call.input.get(key), str)), "")
    line = " ".join(f"{call.name} {subject[: 2 * _CHARS]}".split())
    return line if len(line) <= _CHARS else f"{line[: _CHARS - 1]}…"


def lines_of(entry: Entry) -> Iterator[LogLine]:
    line = partial(LogLine, at=entry.at, turn=entry.turn)
    if entry.carried:
        if entry.role is Role.OPENING:
            yield line(LineType.COMPACTED)
        return
    for block in entry.decoded():
        match block["type"]:
            case "text" if entry.role is Role.ASSISTANT:
                yield line(LineType.SAID, text=block["text"])
            case "text":
                text = opened(block["text"]) if entry.source else block["text"]
                yield line(LineType.MAIL, text=text, source=entry.source or Source.FLEETD, sender=entry.sender)
            case "thinking" if block["thinking"]:
                yield line(LineType.THINKING, text=block["thinking"])
            case "tool_use":
                call = Call(block["id"], block["name"], block["input"])
                yield line(LineType.TOOL_CALL, call=call.id, name=call.name, title=title(call), input=call.input)
            case "tool_result":
                failed = block.get("is_error", False)
                yield line(LineType.TOOL_RESULT, call=block["tool_use_id"], text=result_text(block), is_error=failed)
    if entry.cost is not None:
        yield line(LineType.STEP, text=entry.text, cost=entry.cost.shown())


def items_of(agent: AgentRecord, entry: Entry) -> Iterator[events.Event]:
    """The entry as the items that a live client got, but with no text cut. fleetd's notes to the model are left out."""
    whose: dict[str, Any] = {"agent": agent.id, "tree": agent.tree}
    for line in lines_of(entry):
        match line:
            case LogLine(type=LineType.MAIL, source=Source() as source) if source is not Source.FLEETD:
                yield events.MailEvent(mail=Mail(source, line.text, sender_name=line.sender), **whose)
            case LogLine(type=LineType.THINKING):
                yield events.ThinkingEvent(text=line.text, **whose)
            case LogLine(type=LineType.SAID):
                yield events.SaidEvent(text=line.text, **whose)
            case LogLine(type=LineType.TOOL_CALL, call=str(call), name=str(name), title=str(shown), input=dict(input)):
                yield events.ToolCallEvent(call=call, name=name, title=shown, input=input, **whose)
            case LogLine(type=LineType.TOOL_RESULT, call=str(call)):
                yield events.ToolResultEvent(call=call, is_error=line.is_error, text=line.text, **whose)
            case LogLine(type=LineType.COMPACTED):
                yield events.CompactedEvent(**whose)
