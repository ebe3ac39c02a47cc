"""One step: what to ask the model, and what its response means."""

from contextlib import suppress
from typing import Any

import structlog
from msgspec.structs import replace

from fleetd.agent import allowance, compacting, prompts, repairing, switching
from fleetd.agent.attempts import Attempts
from fleetd.agent.session import Session
from fleetd.fleet import findings, finishing, lifecycle, mail, processes, progress, questions, wallet
from fleetd.fleet.costs import Cost
from fleetd.fleet.limits import choose
from fleetd.model import compaction
from fleetd.model.catalog import Model
from fleetd.model.entries import Entry, Role, calls_in, notice, raw_blocks, text_in
from fleetd.model.failures import Blame, Failure, Remedy
from fleetd.model.prices import UNPRICED
from fleetd.model.stream import Response
from fleetd.protocol.agents import REFUSED, TRUNCATED, Kind, Outcome
from fleetd.protocol.errors import FleetError, wrong_state
from fleetd.protocol.events import RetryEvent, SaidEvent

_MOST_SUMMARIES = 3
_REASON_CHARS = 600
_FINAL_STOPS = ("end_turn", "stop_sequence")
_USABLE_STOPS = (*_FINAL_STOPS, "tool_use", "pause_turn")
log = structlog.get_logger()


class Step:
    def __init__(self, session: Session, attempts: Attempts) -> None:
        self._session, self._attempts = session, attempts
        self._uses, self._tree, self._agent = session.uses, session.tree, session.agent
        self._failures = 0
        self._asked_earlier_model = False

    async def take(self) -> None:
        session, agent = self._session, self._agent
        if not agent.briefed:
            await session.brief()
        problems = await self._uses.toolbox.prepare(self._tree) if agent.made_for else []
        model = await self._model(agent.model)
        earlier = await self._earlier_model(model)
        if model.name != agent.model:
            return  # The owner has changed it meanwhile.
        if earlier is None and agent.made_for:
            switching.switch(session, problems)
        own, model = model, earlier or model  # What a summary leaves must fit the window of its own model.
        if agent.must_compact and not session.conversation.responses:
            progress.end_compaction(self._tree, agent)
            session.commit()
            return
        summary_prompt, reservation = None, None
        while reservation is None:
            summary_prompt = compaction.SUMMARY_PROMPT if earlier or compacting.is_wanted(session, model) else None
            if summary_prompt is None:
                await session.hear_of_files()
                session.tell_time()
                await session.take_mail()
                allowance.warn_if_running_low(session, model)
                if progress.announce_last_step(self._tree, agent):
                    how = prompts.LAST_STEP_OF_WORKER if agent.kind is Kind.WORKER else ""
                    session.append(notice(prompts.LAST_STEP.format(how=how)))
            repairing.leave_out_unseen_images(session, model)
            progress.set_action(self._tree, agent, "compacting" if summary_prompt else "thinking")
            reservation = await self._attempts.reserve(session, model, summary_prompt)
            if reservation is None and agent.id not in self._tree.asks:
                return
        response, cost = await self._attempts.send(session, model, summary_prompt)
        content = response.content() if response.complete else None
        if response.failure is not None and earlier:
            self._drop("the earlier model wrote no summary", cost)
        elif response.failure is not None:
            await self._failed(model, response.failure, cost)
        elif response.stop_reason == "model_context_window_exceeded":
            await self._failed(model, Failure(Remedy.SHORTEN, "the conversation filled the context window"), cost)
        elif response.stop_reason == "refusal":
            self._refused(own, response, cost, summary=summary_prompt is not None)
        elif flaw := _flaw(response, content, summary=summary_prompt is not None):
            self._reject(response, flaw, cost, reservation.max_tokens, advise=summary_prompt is None)
            if summary_prompt is not None and agent.busy and agent.failed_attempts >= _MOST_SUMMARIES:
                compacting.restart(session, own)
        elif summary_prompt is not None:
            self._drop("a summary was written", cost)
            compacting.restart(session, own, text_in(content or []))
        else:
            self._accept(response, content or [], cost)
        session.commit()

    async def _earlier_model(self, new: Model) -> Model | None:
        """It is asked for a summary only once, because the owner may have left it for being out of reach."""
        if not self._asked_earlier_model and (name := switching.model_for_summary(self._session, new)):
            self._asked_earlier_model = True
            with suppress(FleetError):
                earlier = await self._model(name)
                return earlier if switching.can_pay_for_summary(self._session, earlier) else None
        return None

    async def _model(self, name: str) -> Model:
        self._uses.settings.notice_edit()
        settings, record = self._uses.settings.now, self._tree.record
        model = await self._uses.catalog.model(name, settings.of_model(name), record.aliases.get(name))
        has_limit = record.limits.max_tree_usd is not None
        if model.price is UNPRICED:
            if settings.daily_usd is not None or (has_limit and not record.began_unpriced):
                raise wrong_state(
                    f'{name} has no known price to keep a dollar limit by: set one under [models."{name}"]'
                )
        elif not has_limit and (usd := choose(settings.limits, priced=True).max_tree_usd) is not None:
            wallet.start_dollar_limit(self._tree, usd)
        return model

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
            self._uses.committer.events.emit(agent, SaidEvent(agent=agent.id, tree=tree.id, text=text))
        self._failures = 0
        pending = agent.id in tree.workers or agent.wakeups or mail.wakes(tree, agent)
        if not calls and not pending and processes.tell_of_jobs(tree, agent):
            session.append(notice(prompts.JOBS_RUNNING.format(jobs=prompts.listed_jobs(agent))))
            progress.accept_response(tree, agent, None)
            return
        is_last = not (calls or pending or processes.waits_for_jobs(tree, agent))
        is_result = is_last and agent.kind is Kind.WORKER and not agent.planning
        if is_result and response.stop_reason != "pause_turn" and questions.is_only_a_question(text):
            self._only_asked(text)
            return
        if is_result and agent.schema is not None:
            session.append(notice(prompts.REPLY_NEEDED))
            progress.count_failed_attempt(tree, agent, "it did not return its result through `reply`")
            return
        if has_paused := not calls and response.stop_reason == "pause_turn":
            session.append(notice(prompts.GO_ON))
        progress.accept_response(tree, agent, None if calls or has_paused else text)

    def _only_asked(self, question: str) -> None:
        """A question may be the very result that was wanted, so the worker gets one chance to say which it is."""
        tree, agent = self._tree, self._agent
        progress.accept_response(tree, agent, None)
        if progress.tell_of_question(agent) and agent.steps < tree.max_steps(agent):
            has_ask = "ask" in self._session.conversation.preamble.tool_names()
            how = prompts.BY_ASKING if has_ask else prompts.BY_GIVING_UP
            self._session.append(notice(prompts.ONLY_A_QUESTION.format(how=how)))
        else:
            finishing.stop_for_question(tree, agent, question)

    def _refused(self, model: Model, response: Response, cost: Cost | None, *, summary: bool) -> None:
        reason = REFUSED + (f": {response.explanation.rstrip('. ')}" if response.explanation else "")
        self._drop(reason, cost)
        if summary:
            compacting.restart(self._session, model)
        else:
            self._lose_turn(reason)

    def _lose_turn(self, reason: str) -> None:
        repairing.leave_out_turn(self._session)
        lifecycle.give_up(self._tree, self._agent, Outcome.FAILED, f"{reason}. {repairing.TURN_LEFT_OUT}")

    def _reject(self, response: Response, flaw: str, cost: Cost | None, max_tokens: int, *, advise: bool) -> None:
        agent, truncated = self._agent, response.stop_reason == "max_tokens"
        self._drop(flaw, cost)
        if truncated:
            progress.note_truncation(agent, max_tokens)
        if advise and not agent.failed_attempts and (truncated or response.stop_reason == "end_turn"):
            self._session.append(notice(prompts.TRUNCATED if truncated else prompts.EMPTY))
        if progress.count_failed_attempt(self._tree, agent, flaw):
            self._uses.committer.events.emit(agent, RetryEvent(agent=agent.id, tree=agent.tree, reason=flaw, delay=0))

    async def _failed(self, model: Model, failure: Failure, cost: Cost | None) -> None:
        session, agent = self._session, self._agent
        failure = replace(
            failure, reason=findings.clip(self._uses.transport.credentials.scrub(failure.reason), _REASON_CHARS)
        )
        self._drop(failure.reason, cost)
        if failure.remedy is Remedy.SEND_AGAIN:
            return
        if failure.blame is Blame.IMAGE and (names := repairing.new_attached_images(session)):
            # An answer that was written without the image would be paid for, and of no use.
            repairing.leave_out_part(session, failure.blame)
            reason = f"{failure.reason}, so the model has not seen {', '.join(names)}. It may not take images"
            lifecycle.give_up(self._tree, agent, Outcome.FAILED, reason)
        elif failure.blame is not None and (what := repairing.leave_out_part(session, failure.blame)):
            repairing.report_left_out(session, failure.reason, what)
        elif failure.remedy is Remedy.NONE and Blame.MESSAGE.value.search(failure.reason):
            self._lose_turn(failure.reason)
        elif failure.remedy is Remedy.SHORTEN and session.conversation.responses:
            compacting.restart(session, model)
        elif failure.remedy is Remedy.SHORTEN:
            # Mail alone is too long. That fails this turn, and is cut so that it does not fail every later one.
            compacting.restart(session, model, cut=True)
            lifecycle.give_up(self._tree, agent, Outcome.FAILED, failure.reason)
        elif failure.remedy is Remedy.NONE or (failure.remedy is Remedy.ADD_KEY and not session.conversation.responses):
            lifecycle.give_up(self._tree, agent, Outcome.FAILED, failure.reason)
        elif not _may_have_wasted_output(failure, cost) or progress.count_failed_attempt(
            self._tree, agent, failure.reason
        ):
            log.warning("will try again", agent=agent.id, why=failure.reason)
            failures, self._failures = self._failures, self._failures + 1
            if failure.remedy is Remedy.RETRY_TOGETHER and cost is not None and cost.assumed:
                failures *= 2  # few such attempts are allowed, and together they must outlast an overload
            await self._attempts.back_off(session, model, failure, failures)

    def _drop(self, why: str, cost: Cost | None) -> None:
        if cost is not None:
            self._session.append(Entry(Role.DROPPED, text=why, cost=cost))


def _may_have_wasted_output(failure: Failure, cost: Cost | None) -> bool:
    """Such an attempt is repeated only a few times. An overload before any content is waited out like a 529."""
    if cost is None:
        return failure.remedy is Remedy.RETRY_A_FEW_TIMES
    return failure.remedy is not Remedy.RETRY_TOGETHER or cost.assumed > 0


def _flaw(response: Response, content: list[dict[str, Any]] | None, *, summary: bool) -> str | None:
    """Why a complete response cannot be used. A stop reason that is new to us is never taken for success."""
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
