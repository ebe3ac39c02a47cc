"""Sending one paid request: reserve, sync, send, and settle whatever happens."""

import asyncio
import random
from collections.abc import Callable

from msgspec import Raw
from msgspec.structs import replace

from fleetd.agent.session import Session
from fleetd.fleet import mail, progress, wallet
from fleetd.fleet.records import Cost, Reservation
from fleetd.fleet.tree import Ask
from fleetd.model import failures
from fleetd.model.catalog import Model
from fleetd.model.conversation import RequestSettings
from fleetd.model.entries import Entry, Role
from fleetd.model.failures import Failure, Remedy
from fleetd.model.stream import Response
from fleetd.protocol.agents import WaitingFor
from fleetd.protocol.events import RetryEvent

USUAL_MAX_TOKENS = 16_000
FLOOR_MAX_TOKENS = 2_048
_SPREAD = 0.25


class Attempts:
    """Shared by all agents, because they back off together and share a prompt cache."""

    def __init__(self) -> None:
        self._waiting_until: dict[str, tuple[float, str]] = {}  # by model
        self._first_requests: dict[tuple[str, str, bytes | None], asyncio.Event] = {}

    async def reserve(self, session: Session, model: Model, summary_prompt: Raw | None) -> Reservation | None:
        """None if the caller must prepare the request again: mail came, the config changed, or the API is to wait."""
        committer, tree, agent = session.committer, session.tree, session.agent
        wanted = min(max(USUAL_MAX_TOKENS, 3 * agent.truncated_at), model.max_output)
        floor = min(max(FLOOR_MAX_TOKENS, agent.truncated_at + FLOOR_MAX_TOKENS), wanted)
        bound = session.conversation.bound + (len(summary_prompt) if summary_prompt else 0)
        wallet.ask(tree, agent, Ask(model.price.reserve(bound, wanted), floor))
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
        until, reason = self._waiting_until.get(model.name, (0.0, ""))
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

        def on_text(piece: str, thinking: bool) -> None:
            if summary_prompt is None and not thinking:
                session.streamed.append(piece)
            if summary_prompt is None and committer.events.stream(agent, piece, thinking):
                committer.syncer.later()

        on_begun = self._go_first(session, model)
        response = Response(on_text, on_begun)
        session.in_flight = True
        try:
            effort = tree.record.grants.effort
            body = session.conversation.request(RequestSettings(model, effort), reservation.max_tokens, summary_prompt)
            await session.uses.transport.send(model.name, body, response)
        except BaseException:
            if cost := self._settle(session, model, reservation, response):
                session.append(Entry(Role.DROPPED, text="the request was stopped", cost=cost))
            committer.commit(tree)
            raise
        finally:
            session.in_flight = False
            on_begun()
        return response, self._settle(session, model, reservation, response)

    def _settle(self, session: Session, model: Model, reservation: Reservation, response: Response) -> Cost | None:
        usage, cost, price = response.usage, None, model.price
        if response.model and (dearer := session.uses.catalog.dearer_price(model, response.model)):
            wallet.note_alias(session.tree, model.name, response.model)
            price, reservation = dearer, dearer.reserve(reservation.input, reservation.max_tokens)
        if response.billable and not usage.input:
            cost = reservation.forfeited()
        elif response.billable and (usage.output_tokens is None or response.stop_reason is None):
            cost = replace(price.cost(usage, reservation.max_tokens), assumed=reservation.max_tokens)
        elif response.billable:
            cost = price.cost(usage, usage.output_tokens or 0)
        session.committer.settle(session.tree, session.agent, cost, usage.input)
        return cost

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
        if failure.remedy is Remedy.RETRY_TOGETHER and until > self._waiting_until.get(model.name, (0.0,))[0]:
            self._waiting_until[model.name] = (until, failure.reason)
        await self._wait(session, failure.reason, delay)

    async def _wait(self, session: Session, reason: str, delay: float) -> None:
        committer, agent = session.committer, session.agent
        if committer.closing.is_set():
            return  # the loop ends here, and nothing is gained by holding up the daemon's stop
        progress.set_action(session.tree, agent, reason)
        committer.events.emit(agent, RetryEvent(agent=agent.id, tree=agent.tree, reason=reason, delay=delay))
        with session.blocked(WaitingFor.NETWORK):
            await committer.clock.sleep(delay)


def _shared_prefix(session: Session, model: Model) -> tuple[str, str, bytes | None]:
    return session.tree.id, model.name, session.conversation.inherited_prefix()
