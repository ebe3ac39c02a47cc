"""Tool calls and workers, as an editor shows them."""

import os
from typing import Any

from acp import schema

from fleetctl.bridges.acp import markdown
from fleetctl.bridges.acp.thread import new_id, text_block
from fleetctl.term import sanitise, wording
from fleetctl.term.changes import file_rows
from fleetd.protocol.agents import Agent, Outcome, State
from fleetd.protocol.figures import plural
from fleetd.protocol.results import Changes

_KINDS: dict[str, schema.ToolKind] = {
    "read": "read", "glob": "search", "grep": "search", "write": "edit", "edit": "edit", "bash": "execute",
    "web_fetch": "fetch",
}  # fmt: skip
_OUTPUT_CHARS = 4_000
_DIFF_CHARS = 100_000
_MOST_FILES = 100


def call_id(agent: str, call: str) -> str:
    """The agent's id is part of it, because a branch inherits its parent's calls with their ids."""
    return f"{agent}-{call}"


def card_id(card: str) -> str:
    return f"approval-{card}"


def started(agent: Agent, call: str, name: str, title: str, input: dict[str, Any]) -> schema.ToolCallStart:
    """`input` is as the model wrote it, so nothing in it is sure to be valid."""
    update = schema.ToolCallStart(
        tool_call_id=call_id(agent.id, call),
        title=sanitise.one_line(title),
        kind=_KINDS.get(name, "other"),
        status="in_progress",
        raw_input=input,
    )
    if name in _KINDS and isinstance(path := input.get("file_path"), str):
        line = offset if type(offset := input.get("offset")) is int and 0 < offset < 2**32 else None
        update.locations = [schema.ToolCallLocation(path=os.path.normpath(os.path.join(agent.cwd, path)), line=line)]
    return update


def ending(output: str, *, failed: bool = False) -> dict[str, Any]:
    """The fields of a row that has finished.

    Each needs a raw output. When the model refuses, Zed takes the whole turn out of its panel unless a completed row
    has one, and the turn's edits would stay on disk with nothing to show for them.
    """
    return {"status": "failed" if failed else "completed", "raw_output": {"output": sanitise.prose(_cut(output))}}


def _cut(text: str) -> str:
    return text[:_OUTPUT_CHARS] + f"\n[{len(text) - _OUTPUT_CHARS:,} more characters]" * (len(text) > _OUTPUT_CHARS)


def content(text: str) -> list[Any]:
    return [schema.ContentToolCallContent(type="content", content=text_block(text))]


def output(text: str) -> list[Any]:
    return content(markdown.block(_cut(text))) if text.strip() else []


def diff(path: str, old: str | None, new: str) -> list[Any]:
    return [schema.FileEditToolCallContent(type="diff", path=path, old_text=old, new_text=new)]


def replayed_edit(call: schema.ToolCallStart) -> list[Any]:
    """A replay has no whole files, so the diff of an edit is made from the text that it replaced."""
    input = call.raw_input or {}
    old, new = input.get("old_string"), input.get("new_string", input.get("content", ""))
    return diff(call.locations[0].path, old, new) if call.locations and len(old or "") + len(new) <= _DIFF_CHARS else []


def worker(agent: Agent, path: str, *, new: bool) -> schema.ToolCallStart | schema.ToolCallProgress:
    """Create or update the one row that shows a worker.

    `path` is the names of its ancestors below the chat, and its own.
    """
    word = wording.state(agent)[0]
    doing = sanitise.one_line(agent.action) if agent.state is State.RUNNING and agent.action else word
    spent = wording.amount(agent.spent.usd, agent.spent.tokens)
    bill = f"{plural(agent.steps, 'step')}, {spent}"
    fields: dict[str, Any] = {"tool_call_id": f"worker-{agent.id}", "title": f"Worker {path} ({bill}): {doing}"}
    if agent.state is State.ENDED:
        result = agent.result if isinstance(agent.result, str | None) else sanitise.as_json(agent.result, 2)
        text = "\n\n".join(filter(None, [agent.error, result]))
        fields |= ending(text, failed=agent.outcome is not Outcome.DONE) | {"content": output(text)}
    else:
        fields["status"] = "pending" if agent.state is State.QUEUED and new else "in_progress"
    return schema.ToolCallStart(kind="other", **fields) if new else schema.ToolCallProgress(**fields)


def changed(changes: Changes) -> schema.ToolCallStart:
    """All that a turn changed, by tools or by commands."""
    paths = [os.path.join(changes.root, file.path) for file in changes.files[:_MOST_FILES]]
    rows, more = file_rows(changes.files[:_MOST_FILES], markdown.PANEL), len(changes.files) - len(paths)
    text = "\n".join(rows + [f"and {more:,} more"] * bool(more))
    return schema.ToolCallStart(
        tool_call_id=f"changes-{new_id()}",
        title=f"{plural(len(changes.files), 'file')} changed: /diff shows how, and /undo puts them back",
        kind="other",
        content=content(markdown.block(text)),
        locations=[schema.ToolCallLocation(path=path) for path in paths],
        **ending(text),
    )


def loaded(line: str) -> schema.ToolCallStart:
    """What fleetd found of the person's set-up. It is a row, so that it is no part of the model's first answer."""
    title = sanitise.one_line(line)
    return schema.ToolCallStart(tool_call_id=f"loaded-{new_id()}", title=title, kind="read", **ending(line))
