"""Sending one paid request: reserve, sync, send, and settle whatever happens."""

import asyncio
import random
from collections.abc import Callable

from msgspec import Raw
from msgspec.structs import replace

from fleetd.fleet import mail, wallet
from fleetd.fleet.records import Cost, Reservation
from fleetd.fleet.tree import Ask
from fleetd.model import failures
from fleetd.model.catalog import Model
from fleetd.model.entries import Entry, Role
from fleetd.model.failures import Failure, Remedy
from fleetd.model.stream import Response
from fleetd.protocol.agents import WaitingFor
from fleetd.protocol.events import RetryEvent
from fleetd.runtime.session import Session

USUAL_MAX_TOKENS = 16_000
FLOOR_MAX_TOKENS = 2_048
_SPREAD = 0.25


class Attempts:
    """Shared by all agents, because they back off together and share a prompt cache."""

    def __init__(self) -> None:
        self._closed_until: dict[str, tuple[float, str]] = {}  # by model
        self._warming: dict[tuple[str, str, bytes | None], asyncio.Event] = {}

    async def reserve(self, session: Session, model: Model, summary_prompt: Raw | None) -> Reservation | None:
        """None if the caller must prepare the request again: mail came, the config changed, or the API is to wait."""
        runtime, tree, agent = session.runtime, session.tree, session.agent
        wanted = min(max(USUAL_MAX_TOKENS, 3 * agent.truncated_at), model.max_output)
        floor = min(max(FLOOR_MAX_TOKENS, agent.truncated_at + FLOOR_MAX_TOKENS), wanted)
        bound = session.conversation.bound + (len(summary_prompt) if summary_prompt else 0)
        wallet.ask(tree, agent, Ask(model.price.reserve(bound, wanted), floor))
        runtime.commit(tree)
        await runtime.until(agent.id, lambda: agent.reservation or (summary_prompt is None and mail.inbox(tree, agent)))
        if agent.reservation is None:
            return None
        await runtime.syncer.durable()
        if self._warming and (sibling := self._warming.get(_shared_prefix(session, model))):
            await sibling.wait()  # if it is told to back off, so is this one, just below
        if runtime.notice_config_edit() or runtime.registry.day.overcommitted:
            runtime.settle(tree, agent, None)  # it was granted under settings that no longer hold
            runtime.commit(tree)
            return None
        until, reason = self._closed_until.get(model.name, (0.0, ""))
        delay = until - runtime.clock.monotonic()
        if delay <= 0:
            return agent.reservation
        runtime.settle(tree, agent, None)
        await self._wait(session, reason, delay + random.uniform(0, _SPREAD))
        return None

    async def send(self, session: Session, model: Model, summary_prompt: Raw | None) -> tuple[Response, Cost | None]:
        """It settles before it returns, and leaves the commit to the caller: they are one transaction."""
        runtime, tree, agent = session.runtime, session.tree, session.agent
        reservation = agent.reservation
        assert reservation is not None

        def on_text(piece: str, thinking: bool) -> None:
            if summary_prompt is None and not thinking:
                session.streamed.append(piece)
            if summary_prompt is None and runtime.events.stream(agent, piece, thinking):
                runtime.syncer.later()

        warmed = self._go_first(session, model)
        response = Response(on_text, warmed)
        session.in_flight = True
        try:
            effort = tree.record.grants.effort
            body = session.conversation.request(model, reservation.max_tokens, effort, summary_prompt)
            await runtime.transport.send(model.name, body, response)
        except BaseException:
            if cost := self._settle(session, model, reservation, response):
                session.append(Entry(Role.DROPPED, text="the request was stopped", cost=cost))
            runtime.commit(tree)
            raise
        finally:
            session.in_flight = False
            warmed()
        return response, self._settle(session, model, reservation, response)

    def _settle(self, session: Session, model: Model, reservation: Reservation, response: Response) -> Cost | None:
        usage, cost, price = response.usage, None, model.price
        if response.model and (dearer := session.runtime.catalog.dearer_price(model, response.model)):
            wallet.note_alias(session.tree, model.name, response.model)
            price, reservation = dearer, dearer.reserve(reservation.input, reservation.max_tokens)
        if response.billable and not usage.input:
            cost = reservation.forfeited()
        elif response.billable and (usage.output_tokens is None or response.stop_reason is None):
            cost = replace(price.cost(usage, reservation.max_tokens), assumed=reservation.max_tokens)
        elif response.billable:
            cost = price.cost(usage, usage.output_tokens or 0)
        session.runtime.settle(session.tree, session.agent, cost, usage.input)
        return cost

    def _go_first(self, session: Session, model: Model) -> Callable[[], None]:
        """A cache entry exists only once its first response has begun, so forks of one history let one go first.

        Returns what to call when this agent's own response begins, or fails to.
        """
        key = _shared_prefix(session, model)
        if key[-1] is None or key in self._warming:
            return lambda: None
        begun = self._warming[key] = asyncio.Event()

        def warmed() -> None:
            if not begun.is_set():
                begun.set()
                del self._warming[key]

        return warmed

    async def back_off(self, session: Session, model: Model, failure: Failure, failures_so_far: int) -> None:
        delay = failures.backoff(failure, failures_so_far)
        until = session.runtime.clock.monotonic() + delay
        if failure.remedy is Remedy.RETRY_TOGETHER and until > self._closed_until.get(model.name, (0.0,))[0]:
            self._closed_until[model.name] = (until, failure.reason)
        await self._wait(session, failure.reason, delay)

    async def _wait(self, session: Session, reason: str, delay: float) -> None:
        runtime, agent = session.runtime, session.agent
        if runtime.closing.is_set():
            return  # the loop ends here, and nothing is gained by holding up the daemon's stop
        runtime.actions[agent.id] = reason
        runtime.events.emit(agent, RetryEvent(agent=agent.id, tree=agent.tree, reason=reason, delay=delay))
        with session.blocked(WaitingFor.NETWORK):
            await runtime.clock.sleep(delay)


def _shared_prefix(session: Session, model: Model) -> tuple[str, str, bytes | None]:
    return session.tree.id, model.name, session.conversation.inherited_prefix()
