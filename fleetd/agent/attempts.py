"""Sending one paid request: reserve, sync, send, and settle whatever happens."""

import asyncio
import random
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakValueDictionary

from msgspec import Raw
from msgspec.structs import replace

from fleetd.agent import billing
from fleetd.agent.background import BackgroundRequests
from fleetd.agent.billing import PaidRequest
from fleetd.agent.renewals import CacheRenewals
from fleetd.agent.session import Collaborators, Session
from fleetd.fleet import mail, progress, wallet
from fleetd.fleet.costs import Cost, Reservation
from fleetd.fleet.tree import Ask
from fleetd.model import failures
from fleetd.model.catalog import Model
from fleetd.model.conversation import OVERHEAD, RequestSettings
from fleetd.model.entries import Entry, Role
from fleetd.model.failures import Failure, Remedy
from fleetd.model.stream import Response
from fleetd.protocol.agents import Kind, WaitingFor
from fleetd.protocol.events import RetryEvent
from fleetd.workspace.process.programs import despite_cancellation

_SPREAD = 0.25
_WORTH_COUNTING = 4_000  # a count cannot lower a bound by more than the part of it that is unmeasured
_WORTH_WAITING_FOR = 40_000  # bytes that an interrupted request is writing to the cache
_LONGEST_WAIT = 30.0


class Attempts:
    """Shared by all agents, because they back off together and share a prompt cache."""

    def __init__(self, uses: Collaborators) -> None:
        self._background = BackgroundRequests(uses)
        self._renewals = CacheRenewals(uses, self._background)
        self._waiting_until: dict[tuple[str, str], tuple[float, str]] = {}  # by server and model
        self._first_requests: dict[tuple[str, str, bytes | None], asyncio.Event] = {}
        self._interrupted: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()  # by agent

    async def reserve(self, session: Session, model: Model, summary_prompt: Raw | None) -> Reservation | None:
        """None if the caller must prepare the request again: mail came, the config changed, or the API is to wait."""
        committer, tree, agent = session.committer, session.tree, session.agent
        if earlier := self._interrupted.pop(agent.id, None):
            session.commit()
            with suppress(TimeoutError):
                await asyncio.wait_for(earlier.wait(), _LONGEST_WAIT)
        wallet.ask(tree, agent, await _plan(session, _settings(session, model), summary_prompt))
        committer.commit(tree)
        await committer.until(
            agent.id, lambda: agent.reservation or (summary_prompt is None and mail.inbox(tree, agent))
        )
        if agent.reservation is None:
            return None
        await committer.syncer.durable()
        if self._first_requests and (sibling := self._first_requests.get(_shared_prefix(session, model))):
            await sibling.wait()  # if it is told to back off, so is this one, just below
        if session.uses.settings.notice_edit() or committer.registry.day.overcommitted:
            committer.settle(tree, agent, None)  # it was granted under settings that no longer hold
            committer.commit(tree)
            return None
        until, reason = self._waiting_until.get(model.route, (0.0, ""))
        delay = until - committer.clock.monotonic()
        if delay <= 0:
            return agent.reservation
        committer.settle(tree, agent, None)
        await self._wait(session, reason, delay + random.uniform(0, _SPREAD))
        return None

    async def send(self, session: Session, model: Model, summary_prompt: Raw | None) -> tuple[Response, Cost | None]:
        """It settles before it returns, and leaves the commit to the caller: they are one transaction."""
        committer, tree, agent = session.committer, session.tree, session.agent
        reservation = agent.reservation
        assert reservation is not None

        settings, sent, begun = _settings(session, model), committer.clock.wall(), asyncio.Event()
        let_siblings_go = self._go_first(session, model)

        def on_text(piece: str, thinking: bool) -> None:
            if summary_prompt is None and request.key is None:
                if not thinking:
                    session.streamed.append(piece)
                if committer.events.stream(agent, piece, thinking):
                    committer.syncer.later()

        def on_start() -> None:
            begun.set()
            let_siblings_go()
            if summary_prompt is None and agent.id not in tree.stopping and request.key is None:
                self._renewals.note_request(session, settings, request.response.usage, sent)

        if summary_prompt is not None:
            self._renewals.forget(agent.id)
        request = PaidRequest(tree, agent, settings, reservation, Response(on_text, on_start))
        body = session.conversation.request(settings, reservation.max_tokens, summary_prompt)
        sending = asyncio.create_task(session.uses.transport.send(model.name, body, request.response))
        sending.add_done_callback(lambda _: request.response.stop_reporting())
        session.in_flight = True
        try:
            await asyncio.shield(sending)
        except BaseException:
            if agent.id in tree.draining and request.response.billable and not sending.done():
                self._drain(session, request, sending, begun)
            else:
                await _hang_up(session, request, sending)
            raise
        finally:
            session.in_flight = False
            let_siblings_go()
        return request.response, billing.settle(session.uses, request)

    def _drain(self, session: Session, request: PaidRequest, sending: asyncio.Task[None], begun: asyncio.Event) -> None:
        """Some providers bill a whole response after a hang-up. Reading it to its end tells what it really cost."""
        request.key = wallet.move_to_background(session.tree, session.agent)
        self._background.adopt(request, sending, "the request was interrupted")
        if session.conversation.unmeasured > _WORTH_WAITING_FOR:  # the next request can read it once this one has begun
            self._interrupted[session.agent.id] = begun
            sending.add_done_callback(lambda _: begun.set())
        session.discard_streamed()
        session.commit()

    def _go_first(self, session: Session, model: Model) -> Callable[[], None]:
        """A cache entry exists only once its first response has begun, so forks of one history let one go first.

        Returns what to call when this agent's own response begins, or fails to.
        """
        key = _shared_prefix(session, model)
        if key[-1] is None or key in self._first_requests:
            return lambda: None
        begun = self._first_requests[key] = asyncio.Event()

        def on_begun() -> None:
            if not begun.is_set():
                begun.set()
                del self._first_requests[key]

        return on_begun

    async def back_off(self, session: Session, model: Model, failure: Failure, failures_so_far: int) -> None:
        delay = failures.backoff(failure, failures_so_far)
        until = session.committer.clock.monotonic() + delay
        if failure.remedy is Remedy.RETRY_TOGETHER and until > self._waiting_until.get(model.route, (0.0,))[0]:
            self._waiting_until[model.route] = (until, failure.reason)
        await self._wait(session, failure.reason, delay)

    async def _wait(self, session: Session, reason: str, delay: float) -> None:
        committer, agent = session.committer, session.agent
        if committer.closing.is_set():
            return  # the loop ends here, and nothing is gained by holding up the daemon's stop
        progress.set_action(session.tree, agent, reason)
        committer.events.emit(agent, RetryEvent(agent=agent.id, tree=agent.tree, reason=reason, delay=delay))
        with session.blocked(WaitingFor.NETWORK):
            await committer.clock.sleep(delay)


def _settings(session: Session, model: Model) -> RequestSettings:
    """A person may take any time to answer, so a chat's cache entries last an hour."""
    for_an_hour = session.agent.kind is Kind.CHAT and model.hour_cache
    return RequestSettings(model, session.tree.effort_of(session.agent), for_an_hour)


async def _plan(session: Session, settings: RequestSettings, summary_prompt: Raw | None) -> Ask:
    """The bound of a token for each new byte is about four times too high. Where that matters, the server counts."""
    tree, conversation, model = session.tree, session.conversation, settings.model

    def ask_for(input: int) -> Ask:
        largest = model.price.reserve(input, model.max_output, for_an_hour=settings.for_an_hour)
        return wallet.plan(tree, session.agent, largest, settings.effort)

    ask = ask_for(conversation.bound + (len(summary_prompt) if summary_prompt else 0))
    if conversation.unmeasured < _WORTH_COUNTING or wallet.has_room(tree, replace(ask.wanted, max_tokens=ask.modest)):
        return ask
    session.commit()  # The mail that it has just read must not stay in its inbox while this waits.
    count = await session.uses.transport.count_tokens(model.name, conversation.request(settings, None, summary_prompt))
    if count is None:
        return ask
    return ask_for(min(count + count // (10 if model.on_anthropic else 2) + OVERHEAD, ask.wanted.input))


async def _hang_up(session: Session, request: PaidRequest, sending: asyncio.Task[None]) -> None:
    sending.cancel()
    try:
        await despite_cancellation(asyncio.wait([sending]))
    finally:
        if cost := billing.settle(session.uses, request):
            session.append(Entry(Role.DROPPED, text="the request was stopped", cost=cost))
        session.commit()


def _shared_prefix(session: Session, model: Model) -> tuple[str, str, bytes | None]:
    return session.tree.id, model.name, session.conversation.inherited_prefix()
