"""The loop that every agent runs: take the inbox, reserve, send, settle, run the tool calls, repeat."""

import asyncio
from typing import Any

from fleetd.fleet import lifecycle
from fleetd.fleet.findings import clip
from fleetd.model.entries import Call, notice, result_entry
from fleetd.protocol import sizes
from fleetd.protocol.events import ToolCallEvent, ToolResultEvent
from fleetd.runtime import briefing
from fleetd.runtime.attempts import Attempts
from fleetd.runtime.session import Session, Toolbox, ToolResult
from fleetd.runtime.step import Step
from fleetd.runtime.transcript import title

_EVENT_CHARS = 1_000
_CALLS_IN_A_ROW = 32


async def run_agent(session: Session, toolbox: Toolbox, attempts: Attempts) -> None:
    """It runs while the agent is busy. Every fact that it goes on from is stored, so it can start anywhere."""
    runtime, tree, agent = session.runtime, session.tree, session.agent
    await _open(session, toolbox)
    await session.secrets.refresh()
    step = Step(session, attempts)
    while agent.busy and agent.id not in tree.stopping and not runtime.closing.is_set():
        await session.slot()
        if session.conversation.unanswered:
            await _run_call(session, toolbox, next(iter(session.conversation.unanswered.values())))
        elif agent.steps >= tree.record.limits.max_steps:
            lifecycle.out_of_steps(tree, agent)
            session.commit()
        else:
            await step.take()


async def _open(session: Session, toolbox: Toolbox) -> None:
    runtime, tree, agent = session.runtime, session.tree, session.agent
    if conversation := runtime.history.load(agent):
        session.conversation = conversation
    else:
        problems = await toolbox.prepare(tree)
        session.conversation = runtime.history.begin(agent, toolbox.preamble(tree, agent))
        for problem in problems:
            session.append(notice(problem))
    for call in list(session.conversation.unanswered.values()):
        if call.id == agent.started_call:
            _record(session, call, ToolResult(briefing.INTERRUPTED, is_error=True))
        elif agent.abandoned:
            _record(session, call, ToolResult(briefing.NOT_RUN, is_error=True))
    agent.abandoned = False
    session.commit()


async def _run_call(session: Session, toolbox: Toolbox, call: Call) -> None:
    runtime, tree, agent = session.runtime, session.tree, session.agent
    action = runtime.actions[agent.id] = title(call)
    shown = {key: _shortened(value) for key, value in call.input.items()}
    event = ToolCallEvent(agent=agent.id, tree=tree.id, call=call.id, name=call.name, title=action, input=shown)
    runtime.events.emit(agent, event)
    runtime.syncer.later()
    try:
        await session.secrets.refresh()
        has_room = session.conversation.results_bound < sizes.STEP_RESULT_BYTES
        result = await toolbox.run(session, call) if has_room else ToolResult(briefing.NO_ROOM, is_error=True)
    finally:
        session.in_flight = False
    _record(session, call, result)
    session.commit()
    # A cancel is over only when its processes are gone. The wait is here, so that effect and result are one commit.
    await runtime.until(tree.id, lambda: not tree.stopping)
    if (left := len(session.conversation.unanswered)) and not left % _CALLS_IN_A_ROW:
        await asyncio.sleep(0)  # a thousand calls that never wait must not hold up the other trees


def _record(session: Session, call: Call, result: ToolResult) -> None:
    agent = session.agent
    text = clip(result.text if result.masked else session.secrets.now.mask(result.text), sizes.TOOL_RESULT_CHARS)
    entry = result_entry(call.id, text, is_error=result.is_error, image=result.image)
    entry.saw = result.saw
    session.append(entry)
    agent.started_call = agent.card = None
    shown = text[:_EVENT_CHARS]
    event = ToolResultEvent(agent=agent.id, tree=agent.tree, call=call.id, is_error=result.is_error, text=shown)
    session.runtime.events.emit(agent, event)


def _shortened(value: Any) -> Any:
    return clip(value, _EVENT_CHARS) if isinstance(value, str) else value
