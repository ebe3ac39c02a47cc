"""An agent and its stored conversation as clients see them: the Agent, the lines of `log` and the items of `stream`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from fleetd.fleet import findings, finishing
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.states import between_turns, state_of
from fleetd.fleet.tree import Tree
from fleetd.model.entries import Call, Entry, Role, opened, result_text
from fleetd.protocol import events
from fleetd.protocol.agents import (
    NEEDS_ANSWER,
    REFUSED,
    TRUNCATED,
    Agent,
    Cause,
    Check,
    Job,
    Kind,
    Merge,
    Outcome,
    State,
)
from fleetd.protocol.results import LineType, LogLine, Mail, Source
from fleetd.runtime.places import Places

_SUBJECTS = ("description", "command", "pattern", "file_path", "url", "name", "id", "prompt", "note", "question")
_CHARS = 200
_CAUSES = ((REFUSED, Cause.REFUSED), (TRUNCATED, Cause.TRUNCATED), (NEEDS_ANSWER, Cause.QUESTION))


def title(call: Call) -> str:
    """A tool call in one line, for people."""
    subject = next((value for key in _SUBJECTS if isinstance(value := call.input.get(key), str) and value), "")
    line = " ".join(f"{call.name} {subject[: 2 * _CHARS]}".split())
    return line if len(line) <= _CHARS else f"{line[: _CHARS - 1]}…"


def lines_of(entry: Entry) -> Iterator[LogLine]:
    line = partial(LogLine, at=entry.at, turn=entry.turn)
    if entry.carried:
        if entry.role is Role.OPENING:
            yield line(LineType.COMPACTED)
        return
    for block in replace(entry, blocks=entry.blocks[:1]).decoded() if entry.attached else entry.decoded():
        match block["type"]:
            case "text" if entry.role is Role.ASSISTANT:
                yield line(LineType.SAID, text=block["text"])
            case "text":
                text = opened(block["text"]) if entry.source else block["text"]
                yield line(
                    LineType.MAIL,
                    text=text,
                    source=entry.source or Source.FLEETD,
                    sender=entry.sender,
                    attachments=entry.attached,
                )
            case "thinking" if block["thinking"]:
                yield line(LineType.THINKING, text=block["thinking"])
            case "tool_use":
                call = Call(block["id"], block["name"], block["input"])
                yield line(LineType.TOOL_CALL, call=call.id, name=call.name, title=title(call), input=call.input)
            case "tool_result":
                failed = block.get("is_error", False)
                yield line(
                    LineType.TOOL_RESULT,
                    call=block["tool_use_id"],
                    text=result_text(block),
                    is_error=failed,
                    diff=entry.diff,
                )
    if entry.cost is not None:
        yield line(LineType.STEP, text=entry.text, cost=entry.cost.shown())


def items_of(agent: AgentRecord, entry: Entry) -> Iterator[events.Event]:
    """The entry as the items that a live client got, but with no text cut. fleetd's notes to the model are left out."""
    whose: dict[str, Any] = {"agent": agent.id, "tree": agent.tree}
    for line in lines_of(entry):
        match line:
            case LogLine(type=LineType.MAIL, source=Source() as source) if source is not Source.FLEETD:
                yield events.MailEvent(
                    mail=Mail(source, line.text, sender_name=line.sender, attachments=line.attachments), **whose
                )
            case LogLine(type=LineType.THINKING):
                yield events.ThinkingEvent(text=line.text, **whose)
            case LogLine(type=LineType.SAID):
                yield events.SaidEvent(text=line.text, **whose)
            case LogLine(type=LineType.TOOL_CALL, call=str(call), name=str(name), title=str(shown), input=dict(input)):
                yield events.ToolCallEvent(call=call, name=name, title=shown, input=input, **whose)
            case LogLine(type=LineType.TOOL_RESULT, call=str(call)):
                yield events.ToolResultEvent(call=call, is_error=line.is_error, text=line.text, diff=line.diff, **whose)
            case LogLine(type=LineType.COMPACTED):
                yield events.CompactedEvent(**whose)


def describe(places: Places, tree: Tree, agent: AgentRecord) -> Agent:
    state, waiting_for = state_of(tree, agent)
    return Agent(
        id=agent.id,
        name=agent.name,
        kind=agent.kind,
        parent=agent.parent,
        tree=agent.tree,
        fuel=agent.fuel,
        state=state,
        waiting_for=waiting_for,
        need=agent.open_card.need if agent.open_card else None,
        stage=finishing.stage_of(tree, agent),
        between_turns=between_turns(tree, agent),
        outcome=agent.outcome if state is State.ENDED else None,
        turn_outcome=agent.turn_outcome,
        result=_result(tree, agent, state),
        error=agent.error,
        cause=next((cause for start, cause in _CAUSES if (agent.error or "").startswith(start)), None),
        action=tree.actions.get(agent.id) if agent.busy else None,
        jobs=[Job(job.id, job.command) for job in agent.jobs],
        steps=agent.steps,
        turns=agent.turns,
        spent=agent.spent.shown(),
        subtree_spent=agent.subtree_spent.shown(),
        limits=tree.record.limits,
        pause=tree.record.pause,
        task=agent.task,
        model=agent.model,
        effort=tree.effort_of(agent),
        role=agent.role,
        cwd=agent.cwd,
        folder=agent.folder,
        access=agent.access,
        plan=agent.planning,
        worktree=agent.worktree,
        discarded=agent.merge is not None and agent.merge.is_discarded,
        check=Check(agent.check.command, agent.check.passed, agent.check.runs) if agent.check else None,
        merge=(agent.merge.shown or Merge(agent.merge.folder)) if agent.merge else None,
        attempts=tree.record.attempts.count if tree.record.attempts and agent.parent is None else None,
        socket=places.socket_of(agent.id) if agent.kind is Kind.GUEST and agent.live else None,
        created=agent.created,
        active_at=agent.active_at or agent.ended_at or agent.created,
        ended_at=agent.ended_at if state is State.ENDED else None,
    )


def _result(tree: Tree, agent: AgentRecord, state: State) -> Any:
    has_answered = agent.kind is Kind.CHAT and not agent.busy and agent.answer is not None
    if state is State.PAUSED:
        return findings.gathered(tree, agent) or None
    return agent.answer if agent.outcome is Outcome.DONE or has_answered else agent.notes or None
