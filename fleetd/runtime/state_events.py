"""Turns changes into events, log lines and the owner's notifications."""

import asyncio
import os
from contextlib import suppress
from enum import StrEnum

import msgspec
import structlog
from msgspec import Struct
from msgspec.structs import replace

from fleetd.fleet import approvals, finishing
from fleetd.fleet.findings import clip
from fleetd.fleet.records import AgentRecord, Configuration, Letter
from fleetd.fleet.states import between_turns, state_of
from fleetd.fleet.tree import Tree, Uncommitted
from fleetd.protocol.agents import Agent, Approval, Effort, Kind, Limits, Outcome, Pause, Stage, State, WaitingFor
from fleetd.protocol.events import (
    ApprovalClosedEvent,
    ApprovalEvent,
    ConfiguredEvent,
    MailEvent,
    StateEvent,
    TurnEndedEvent,
)
from fleetd.runtime.committer import Committer
from fleetd.runtime.describe import describe
from fleetd.runtime.places import Places
from fleetd.runtime.settings import LiveSettings
from fleetd.workspace.process.programs import kill_session, start_process

_MAIL_CHARS = 4_000
log = structlog.get_logger()
NOTIFY_SECONDS = 30.0
_NOTIFIERS_AT_ONCE = 4
_MESSAGE_CHARS = 500


def mail_event(tree: Tree, letter: Letter) -> MailEvent:
    """The event for mail that has not been read yet. A long text is cut."""
    return MailEvent(agent=letter.to, tree=tree.id, mail=replace(letter.mail, text=clip(letter.mail.text, _MAIL_CHARS)))


class _Shown(Struct, frozen=True, gc=False):
    state: State
    waiting_for: WaitingFor | None
    stage: Stage | None
    between_turns: bool
    turn_outcome: Outcome | None
    limits: Limits
    pause: Pause | None
    jobs: tuple[str, ...]
    configuration: Configuration
    effort: Effort | None


class Occasion(StrEnum):
    ENDED = "ended"
    PAUSED = "paused"
    APPROVAL = "approval"


class Notifier:
    """Runs the owner's `notify_command`. The details are data on its stdin and in its environment, never shell text."""

    def __init__(self, committer: Committer, settings: LiveSettings) -> None:
        self._committer, self._settings = committer, settings
        self._room = asyncio.Semaphore(_NOTIFIERS_AT_ONCE)

    def notify(self, occasion: Occasion, agent: Agent, message: str, approval: Approval | None = None) -> None:
        if not (command := self._settings.now.notify_command):
            return
        details = {"event": occasion, "message": message, "agent": agent, "approval": approval}
        one_line = "".join(char if char.isprintable() else " " for char in message[:_MESSAGE_CHARS])
        variables = {
            "FLEETD_EVENT": occasion.value,
            "FLEETD_ID": agent.id,
            "FLEETD_NAME": agent.name,
            "FLEETD_MESSAGE": one_line,
        }
        program, *arguments = ["/bin/sh", "-c", command] if isinstance(command, str) else command
        argv = [os.path.expanduser(program), *arguments]
        self._committer.background.start(self._run(argv, variables, msgspec.json.encode(details) + b"\n"))

    async def _run(self, argv: list[str], variables: dict[str, str], details: bytes) -> None:
        await self._committer.syncer.durable()
        async with self._room:
            try:
                process = await start_process(*argv, stdin=asyncio.subprocess.PIPE, env=os.environ | variables)
            except (OSError, ValueError) as error:
                log.warning("notify_command could not start", why=str(error))
                return
            try:
                assert process.stdin is not None
                if not process.stdin.is_closing():  # The command may have closed it already, and a write would raise.
                    process.stdin.write(details)
                    process.stdin.close()
                with suppress(TimeoutError):
                    await asyncio.wait_for(process.wait(), NOTIFY_SECONDS)
            finally:
                if process.returncode is None:
                    kill_session(process)
                    await process.wait()
            if process.returncode:
                log.warning("notify_command failed", status=process.returncode)


class StateEvents:
    def __init__(self, committer: Committer, places: Places, notifier: Notifier) -> None:
        self._committer, self._places, self._notifier = committer, places, notifier
        self._shown: dict[str, _Shown] = {}
        self._cards: dict[str, str] = {}

    def recovered(self, tree: Tree, agent: AgentRecord) -> None:
        """Note what the last daemon has announced, so that it is not announced again."""
        self._shown[agent.id] = _shown(tree, agent)
        if card := approvals.pending(tree, agent):
            self._cards[agent.id] = card.id

    def changed(self, tree: Tree, changes: Uncommitted) -> None:
        for agent in changes.configured.values():
            self._announce_configuration(tree, agent)
        for agent in changes.agents.values():
            self._announce_state(tree, agent)
            if agent.card is not None or agent.id in self._cards:
                self._announce_card(tree, agent)
        for letter in changes.posted:
            self._committer.events.emit(tree.agents[letter.to], mail_event(tree, letter))

    def forgotten(self, agent: AgentRecord) -> None:
        self._shown.pop(agent.id, None)

    def _announce_configuration(self, tree: Tree, agent: AgentRecord) -> None:
        access, model, effort, plan = agent.access, agent.model, tree.effort_of(agent), agent.planning
        event = ConfiguredEvent(agent=agent.id, tree=tree.id, access=access, model=model, effort=effort, plan=plan)
        self._committer.events.emit(agent, event)
        log.info("configured", agent=agent.id, access=access.value, model=model, effort=effort and effort.value)

    def _announce_state(self, tree: Tree, agent: AgentRecord) -> None:
        before, now = self._shown.get(agent.id), _shown(tree, agent)
        if now == before or (before is None and not agent.live):  # the latter was only loaded, not changed
            return
        self._shown[agent.id] = now
        info = describe(self._places, tree, agent)
        self._committer.events.emit(agent, StateEvent(agent=agent.id, tree=tree.id, state=now.state, info=info))
        if before is not None and now.between_turns and not before.between_turns:
            self._committer.history_rows.end_turn(agent, next(tree.numbers))
            if agent.kind is Kind.CHAT:
                self._committer.events.emit(agent, TurnEndedEvent(agent=agent.id, tree=tree.id, turn=agent.turns))
        if before is None:
            log.info("started", agent=agent.id, name=agent.name, kind=agent.kind.value, parent=agent.parent)
        elif agent.outcome is not None and now.state is State.ENDED and before.state is not State.ENDED:
            spend = {"steps": agent.steps, "tokens": agent.spent.tokens}
            log.info(agent.outcome.value, agent=agent.id, name=agent.name, error=agent.error, **spend)
            if agent.parent is None and (agent.turns or agent.subtree_spent.tokens):  # the tree was used
                self._notifier.notify(Occasion.ENDED, info, agent.error or agent.outcome.value)
        elif agent.parent is None and now.pause is not None and before.pause is None:
            log.warning("paused", agent=agent.id, name=agent.name, why=now.pause.message)
            self._notifier.notify(Occasion.PAUSED, info, now.pause.message)

    def _announce_card(self, tree: Tree, agent: AgentRecord) -> None:
        before, card = self._cards.get(agent.id), approvals.pending(tree, agent)
        if before == (card and card.id):
            return
        emit = self._committer.events.emit
        if before is not None:
            del self._cards[agent.id]
            allow = agent.card.allow if agent.card and agent.card.id == before else None
            emit(agent, ApprovalClosedEvent(agent=agent.id, tree=tree.id, id=before, allow=allow))
        if card is not None:
            self._cards[agent.id] = card.id
            emit(agent, ApprovalEvent(agent=agent.id, tree=tree.id, approval=card))
            log.info("needs approval", agent=agent.id, card=card.id, need=card.need.value)
            info = describe(self._places, tree, agent)
            self._notifier.notify(Occasion.APPROVAL, info, _in_one_line(card), card)


def _in_one_line(card: Approval) -> str:
    if card.question is not None:
        return f"asks: {card.question}"
    if card.plan is not None:
        return f"has a plan: {card.plan[:_MESSAGE_CHARS]}"
    return f"asks to run ({', '.join(card.hosts) or card.need}): {card.command}"


def _shown(tree: Tree, agent: AgentRecord) -> _Shown:
    record = tree.record
    return _Shown(
        *state_of(tree, agent),
        finishing.stage_of(tree, agent),
        between_turns(tree, agent),
        agent.turn_outcome,
        record.limits,
        record.pause,
        jobs=tuple(job.id for job in agent.jobs),
        configuration=agent.configuration,
        effort=tree.effort_of(agent),
    )
