"""One step: what to ask the model, and what its response means."""

from typing import Any

import structlog
from msgspec.structs import replace

from fleetd.fleet import findings, lifecycle, mail, wallet
from fleetd.fleet.limits import choose
from fleetd.fleet.records import Cost
from fleetd.model import compaction
from fleetd.model.catalog import Model
from fleetd.model.entries import Entry, Role, calls_in, notice, raw_blocks, text_in
from fleetd.model.failures import Failure, Remedy
from fleetd.model.prices import UNPRICED
from fleetd.model.stream import Response
from fleetd.protocol.agents import REFUSED, TRUNCATED, Kind, Outcome
from fleetd.protocol.errors import wrong_state
from fleetd.protocol.events import CompactedEvent, RetryEvent, SaidEvent
from fleetd.runtime import briefing
from fleetd.runtime.attempts import Attempts
from fleetd.runtime.session import Session

MOST_MISFIRES = 5
"""Paid attempts in a row that may come to nothing before the agent fails."""

_MOST_SUMMARIES = 3
_REASON_CHARS = 600
_FINAL_STOPS = ("end_turn", "stop_sequence")
_USABLE_STOPS = (*_FINAL_STOPS, "tool_use", "pause_turn")
log = structlog.get_logger()


class Step:
    def __init__(self, session: Session, attempts: Attempts) -> None:
        self._session, self._attempts = session, attempts
        self._runtime, self._tree, self._agent = session.runtime, session.tree, session.agent
        self._failures = 0

    async def take(self) -> None:
        session, agent = self._session, self._agent
        if not agent.briefed:
            await session.brief()
        model = await self._model()
        if agent.must_compact and not session.conversation.responses:
            self._compacted()
            return
        summary_prompt, reservation = None, None
        while reservation is None:
            summary_prompt = compaction.SUMMARY_PROMPT if self._should_compact(model) else None
            if summary_prompt is None:
                session.take_mail()
                self._announce_last_step()
            self._runtime.actions[agent.id] = "compacting" if summary_prompt else "thinking"
            reservation = await self._attempts.reserve(session, model, summary_prompt)
            if reservation is None and agent.id not in self._tree.asks:
                return
        response, cost = await self._attempts.send(session, model, summary_prompt)
        content = response.content() if response.complete else None
        if response.failure is not None:
            await self._failed(model, response.failure, cost)
        elif response.stop_reason == "model_context_window_exceeded":
            await self._failed(model, Failure(Remedy.SHORTEN, "the conversation filled the context window"), cost)
        elif flaw := _flaw(response, content, summary=summary_prompt is not None):
            self._misfired(response, flaw, cost, reservation.max_tokens, advise=summary_prompt is None)
            if summary_prompt is not None and agent.busy and agent.misfires >= _MOST_SUMMARIES:
                self._restart(model, self._transcript(model))
        elif summary_prompt is not None:
            self._drop("a summary was written", cost)
            self._restart(model, text_in(content or []))
        else:
            self._accept(response, content or [], cost)
        session.commit()

    async def _model(self) -> Model:
        runtime, record, name = self._runtime, self._tree.record, self._agent.model
        runtime.notice_config_edit()
        settings = runtime.settings
        model = await runtime.catalog.model(name, settings.of_model(name), record.aliases.get(name))
        has_limit = record.limits.max_tree_usd is not None
        if model.price is UNPRICED:
            if settings.daily_usd is not None or (has_limit and not record.began_unpriced):
                raise wrong_state(
                    f'{name} has no known price to keep a dollar limit by: set one under [models."{name}"]'
                )
        elif not has_limit and (usd := choose(settings.limits, priced=True).max_tree_usd) is not None:
            wallet.start_dollar_limit(self._tree, usd)
        return model

    def _should_compact(self, model: Model) -> bool:
        """Never on the last step, which is for findings."""
        due = compaction.is_due(self._session.conversation, model.window, self._runtime.settings.compact_at)
        return self._agent.only_compact or ((due or self._agent.must_compact) and not self._is_last_step())

    def _is_last_step(self) -> bool:
        return self._agent.steps + 1 >= self._tree.record.limits.max_steps

    def _announce_last_step(self) -> None:
        if self._is_last_step() and not self._agent.announced:
            self._agent.announced = True
            how = briefing.LAST_STEP_OF_WORKER if self._agent.kind is Kind.WORKER else ""
            self._session.append(notice(briefing.LAST_STEP.format(how=how)))

    def _accept(self, response: Response, content: list[dict[str, Any]], cost: Cost | None) -> None:
        session, tree, agent, usage = self._session, self._tree, self._agent, response.usage
        calls, text = calls_in(content), text_in(content)
        size = usage.input + usage.output_tokens if usage.input and usage.output_tokens is not None else 0
        hidden = 0 if size or cost is None else cost.tokens  # without usage, the thinking could be any length
        session.append(
            Entry(Role.ASSISTANT, raw_blocks(content), size=size, input=usage.input, bound=hidden, cost=cost), calls
        )
        findings.note(agent, text or text_in(content, "thinking"))
        if text:
            self._runtime.events.emit(agent, SaidEvent(agent=agent.id, tree=tree.id, text=text))
        self._failures = agent.truncated_at = 0
        pending = agent.id in tree.workers or agent.wakeups or mail.wakes(tree, agent)
        if not calls and agent.schema is not None and not pending:
            session.append(notice(briefing.REPLY_NEEDED))
            self._count_misfire("it did not return its result through `reply`")
            return
        agent.misfires = 0
        if not calls and response.stop_reason == "pause_turn":
            session.append(notice(briefing.GO_ON))
        elif not calls:
            agent.answer = text
            lifecycle.rest(tree, agent)

    def _misfired(self, response: Response, flaw: str, cost: Cost | None, max_tokens: int, *, advise: bool) -> None:
        agent, truncated = self._agent, response.stop_reason == "max_tokens"
        self._drop(flaw, cost)
        if response.stop_reason == "refusal":
            lifecycle.give_up(self._tree, agent, Outcome.FAILED, flaw)
            return
        if truncated:
            agent.truncated_at = max_tokens
        if advise and not agent.misfires and (truncated or response.stop_reason == "end_turn"):
            self._session.append(notice(briefing.TRUNCATED if truncated else briefing.EMPTY))
        if self._count_misfire(flaw):
            self._runtime.events.emit(agent, RetryEvent(agent=agent.id, tree=agent.tree, reason=flaw, delay=0))

    async def _failed(self, model: Model, failure: Failure, cost: Cost | None) -> None:
        session, agent = self._session, self._agent
        failure = replace(failure, reason=findings.clip(self._runtime.credentials.scrub(failure.reason), _REASON_CHARS))
        self._drop(failure.reason, cost)
        if failure.remedy is Remedy.SHORTEN and session.conversation.responses:
            self._restart(model, self._transcript(model))
        elif failure.remedy is Remedy.SHORTEN:
            # Mail alone is too long. That fails this turn, and is cut so that it does not fail every later one.
            self._restart(model, self._transcript(model), cut=True)
            lifecycle.give_up(self._tree, agent, Outcome.FAILED, failure.reason)
        elif failure.remedy is Remedy.NONE or (failure.remedy is Remedy.ADD_KEY and not session.conversation.responses):
            lifecycle.give_up(self._tree, agent, Outcome.FAILED, failure.reason)
        elif not _may_have_wasted_output(failure, cost) or self._count_misfire(failure.reason):
            log.warning("will try again", agent=agent.id, why=failure.reason)
            self._failures += 1
            await self._attempts.back_off(session, model, failure, self._failures - 1)

    def _drop(self, why: str, cost: Cost | None) -> None:
        if cost is not None:
            self._session.append(Entry(Role.DROPPED, text=why, cost=cost))

    def _count_misfire(self, flaw: str) -> bool:
        """Returns whether to try again."""
        self._agent.misfires += 1
        if self._agent.misfires >= MOST_MISFIRES:
            lifecycle.give_up(self._tree, self._agent, Outcome.FAILED, f"{flaw}, after {MOST_MISFIRES} attempts")
        return self._agent.busy

    def _transcript(self, model: Model) -> str:
        room = min(model.window // 2, self._session.conversation.estimate, self._runtime.settings.compact_at)
        return compaction.transcript(self._runtime.history.entries(self._agent), room)

    def _restart(self, model: Model, summary: str, *, cut: bool = False) -> None:
        """A new conversation for the same agent, with the same preamble."""
        session, history, agent = self._session, self._runtime.history, self._agent
        room = min(model.window, self._runtime.settings.compact_at) // 2
        kept = compaction.instructions(history.entries(agent), room)
        if cut:
            kept = [compaction.shortened(entry, room // 4) for entry in kept]
        inherited = sum(entry.inherited for entry in kept) if agent.kind is Kind.WORKER else 0
        session.conversation = history.begin(agent, session.conversation.preamble, summarised=True)
        agent.briefed = False
        for entry in (*kept, compaction.summary_entry(summary, inherited)):
            session.append(entry)
        self._runtime.events.emit(agent, CompactedEvent(agent=agent.id, tree=agent.tree))
        self._compacted()

    def _compacted(self) -> None:
        agent = self._agent
        if agent.only_compact:
            lifecycle.rest(self._tree, agent)
        agent.must_compact = agent.only_compact = agent.announced = False
        agent.misfires = agent.truncated_at = 0
        self._session.commit()


def _may_have_wasted_output(failure: Failure, cost: Cost | None) -> bool:
    """Such an attempt is repeated only a few times. An overload before any content is waited out like a 529."""
    if cost is None:
        return failure.remedy is Remedy.RETRY_A_FEW_TIMES
    return failure.remedy is not Remedy.RETRY_TOGETHER or cost.assumed > 0


def _flaw(response: Response, content: list[dict[str, Any]] | None, *, summary: bool) -> str | None:
    """Why a complete response cannot be used. A stop reason that is new to us is never taken for success."""
    if response.stop_reason == "refusal":
        return REFUSED + (f": {response.explanation}" if response.explanation else "")
    if response.stop_reason == "max_tokens":
        return f"{TRUNCATED} at its length limit"
    if response.stop_reason not in _USABLE_STOPS:
        return f"the response stopped with {response.stop_reason}"
    if content is None:
        return "the response was malformed"
    calls = calls_in(content)
    if summary and (calls or response.stop_reason not in _FINAL_STOPS):
        return "the model went on working when it was asked for a summary"
    if response.stop_reason == "tool_use" and not calls:
        return "the response stopped for a tool call that it does not hold"
    if not calls and not text_in(content):
        return "the response was empty"
    return None
