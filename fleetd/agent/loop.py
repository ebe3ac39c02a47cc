"""The loop that every agent runs: take the inbox, reserve, send, settle, run the tool calls, repeat."""

import asyncio
from typing import Any

import structlog

from fleetd.agent import prompts
from fleetd.agent.attempts import Attempts
from fleetd.agent.session import Collaborators, Session
from fleetd.agent.step import Step
from fleetd.fleet import configuring, lifecycle, progress
from fleetd.fleet.findings import clip
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree
from fleetd.model.entries import Call, notice, result_entry
from fleetd.protocol import sizes
from fleetd.protocol.agents import Outcome
from fleetd.protocol.errors import FleetError
from fleetd.protocol.events import ToolCallEvent, ToolResultEvent
from fleetd.runtime.describe import title
from fleetd.store.journal import JournalError
from fleetd.workspace.results import ToolResult

_EVENT_CHARS = 1_000
_TAIL_LINES = 16
_TAIL_LINE_CHARS = 240
_CALLS_IN_A_ROW = 32
_NO_ROOM = ToolResult(prompts.NO_ROOM, is_error=True)
log = structlog.get_logger()


class AgentRunner:
    def __init__(self, uses: Collaborators, sessions: dict[str, Session]) -> None:
        """`sessions` is kept up to date with the agents that are running, for the operations to look at."""
        self._uses, self._sessions = uses, sessions
        self._attempts = Attempts(uses)

    async def run(self, tree: Tree, agent: AgentRecord) -> None:
        """Whatever goes wrong in here fails this agent, and nothing else."""
        uses = self._uses
        try:
            await uses.transport.ready()  # so that after a start the socket answers before conversations load
            session = self._sessions[agent.id] = Session(uses, tree, agent, *await uses.toolbox.enter(tree, agent))
            await _loop(session, self._attempts)
        except JournalError:
            await uses.committer.syncer.durable()  # the agent is not at fault, and starts again from what is stored
        except Exception as error:
            if not isinstance(error, FleetError):
                log.exception("a bug failed an agent", agent=agent.id)
            cause = error.message if isinstance(error, FleetError) else f"a bug in fleetd: {error!r:.500}"
            if agent.id not in tree.stopping:
                lifecycle.give_up(tree, agent, Outcome.FAILED, uses.transport.credentials.scrub(cause))
                uses.committer.commit(tree)
        finally:
            self._sessions.pop(agent.id, None)

    def is_in_flight(self, agent: str) -> bool:
        return agent in self._sessions and self._sessions[agent].in_flight


async def _loop(session: Session, attempts: Attempts) -> None:
    """It runs while the agent is busy. Every fact that it goes on from is stored, so it can start anywhere."""
    tree, agent = session.tree, session.agent
    await session.uses.finisher.prepare(tree, agent)
    await _open(session)
    await session.secrets.refresh()
    step = Step(session, attempts)
    while agent.busy and agent.id not in tree.stopping and not session.committer.closing.is_set():
        if agent.has_open_proposal:
            return  # The answer starts a new task, which also closes the calls that came after a `reply`.
        if agent.abandoned:
            _close_open_calls(session)
        if agent.delivering:
            for call in list(session.conversation.unanswered.values()):  # those that came after its `reply`
                _record(session, call, ToolResult(prompts.NOT_RUN, is_error=True))
            await session.uses.finisher.deliver(tree, agent)
            continue
        await session.slot()
        # It hears of a worker's end only when that worker's processes are gone.
        await session.committer.until(tree.id, lambda: not tree.stopping & tree.ending_processes)
        await session.committer.until(agent.id, lambda: agent.id not in tree.ending_processes)
        if session.conversation.unanswered:
            await _run_call(session, next(iter(session.conversation.unanswered.values())))
        elif agent.steps >= tree.max_steps(agent):
            lifecycle.out_of_steps(tree, agent)
            session.commit()
        else:
            await step.take()


async def _open(session: Session) -> None:
    """Load or begin the conversation, and answer the calls that a stop or a crash left open."""
    history, toolbox, tree, agent = session.uses.history, session.uses.toolbox, session.tree, session.agent
    if conversation := history.load(agent):
        session.conversation = conversation
    else:
        problems = await toolbox.prepare(tree)
        session.conversation = history.begin(agent, toolbox.preamble(tree, agent))
        configuring.note_new_conversation(agent, is_first=True)
        for problem in problems:
            session.append(notice(problem))
    _close_open_calls(session)


def _close_open_calls(session: Session) -> None:
    agent = session.agent
    for call in list(session.conversation.unanswered.values()):
        if call.id == agent.started_call:
            _record(session, call, ToolResult(prompts.INTERRUPTED, is_error=True))
        elif agent.abandoned:
            _record(session, call, ToolResult(prompts.NOT_RUN, is_error=True))
    progress.resume(agent)
    session.commit()


async def _run_call(session: Session, call: Call) -> None:
    committer, tree, agent = session.committer, session.tree, session.agent
    progress.set_action(tree, agent, action := title(call))
    shown = {key: _shortened(value) for key, value in call.input.items()}
    event = ToolCallEvent(agent=agent.id, tree=tree.id, call=call.id, name=call.name, title=action, input=shown)
    committer.events.emit(agent, event)
    committer.syncer.later()
    try:
        await session.secrets.refresh()
        has_room = session.conversation.results_bound < sizes.STEP_RESULT_BYTES
        result = await session.uses.toolbox.run(session, call) if has_room else _NO_ROOM
    finally:
        session.in_flight = False
    _record(session, call, result)
    session.commit()
    # A cancel is over only when its processes are gone. The wait is here, so that effect and result are one commit.
    await committer.until(tree.id, lambda: not tree.stopping)
    if (left := len(session.conversation.unanswered)) and not left % _CALLS_IN_A_ROW:
        await asyncio.sleep(0)  # a thousand calls that never wait must not hold up the other trees


def _record(session: Session, call: Call, result: ToolResult) -> None:
    agent = session.agent
    text = clip(result.text if result.masked else session.secrets.now.mask(result.text), sizes.TOOL_RESULT_CHARS)
    entry = result_entry(call.id, text, is_error=result.is_error, images=result.images)
    entry.saw, entry.changed, entry.diff = result.saw, result.changed or None, result.diff
    session.append(entry)
    progress.end_call(agent)
    shown = text[:_EVENT_CHARS]
    event = ToolResultEvent(agent=agent.id, tree=agent.tree, call=call.id, is_error=result.is_error, text=shown)
    event.diff = result.diff
    if call.name == "bash" and len(text) > _EVENT_CHARS:
        event.tail = "\n".join(line[:_TAIL_LINE_CHARS] for line in text.rsplit("\n", _TAIL_LINES)[-_TAIL_LINES:])
    session.committer.events.emit(agent, event)


def _shortened(value: Any) -> Any:
    return clip(value, _EVENT_CHARS) if isinstance(value, str) else value
