"""Keeping an agent's cache entry alive while it waits for its workers, a command, an approval or a long response.

A renewal repeats the last request with no output, so it costs one cache read. Letting the entry expire would cost a
whole write, and renewals stop before they add up to that.
"""

import asyncio
from functools import partial

from msgspec import Struct

from fleetd.agent.background import BackgroundRequests
from fleetd.agent.billing import PaidRequest
from fleetd.agent.session import Collaborators, Session
from fleetd.fleet import wallet
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.states import between_turns
from fleetd.fleet.tree import Tree, Uncommitted
from fleetd.model.conversation import OVERHEAD, Conversation, Position, RequestSettings
from fleetd.model.failures import Remedy
from fleetd.model.stream import Response, TokenUsage

MARGIN = 25.0
"""A renewal is sent this many seconds before its entry expires."""

_RETRY = 5.0
_OUTPUT_ALLOWANCE = 8_192  # in case a gateway takes `max_tokens: 0` to mean its default


class _CacheEntry(Struct):
    conversation: Conversation
    position: Position
    settings: RequestSettings
    tokens: int
    used: float  # when the last request that used it was sent. It is Unix time, which goes on while the machine sleeps
    renewals: int = 0

    @property
    def lifetime(self) -> float:
        return 3_600.0 if self.settings.for_an_hour else 300.0

    @property
    def renewals_left(self) -> int:
        return self.settings.model.price.most_renewals(for_an_hour=self.settings.for_an_hour) - self.renewals


class CacheRenewals:
    def __init__(self, uses: Collaborators, background: BackgroundRequests) -> None:
        self._uses, self._committer, self._background = uses, uses.committer, background
        self._entries: dict[str, _CacheEntry] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._unsuited: set[str] = set()  # the models whose server wrote a response to a renewal
        uses.committer.on_change.append(self._changed)

    def note_request(self, session: Session, settings: RequestSettings, usage: TokenUsage, sent: float) -> None:
        """Call this when a response begins, which is when its entry exists."""
        conversation, agent = session.conversation, session.agent
        if not (usage.cache_read_input_tokens or usage.cache_creation_input_tokens):
            self.forget(agent.id)
            return
        self._entries[agent.id] = _CacheEntry(conversation, conversation.position, settings, usage.input, sent)
        if agent.id not in self._timers:
            self._check(session.tree, agent)

    def forget(self, agent: str) -> None:
        self._entries.pop(agent, None)
        if timer := self._timers.pop(agent, None):
            timer.cancel()

    def _changed(self, tree: Tree, changes: Uncommitted) -> None:
        for agent in changes.agents.values():
            if not agent.busy and agent.id in self._entries and between_turns(tree, agent):
                self.forget(agent.id)

    def _check(self, tree: Tree, agent: AgentRecord) -> None:
        """Renew the entry if it is due, and set the timer for the next look."""
        entry, clock = self._entries[agent.id], self._committer.clock
        left = entry.used + entry.lifetime - clock.wall()
        if left <= 0 or not self._is_worth_it(tree, agent, entry):
            self.forget(agent.id)
            return
        if left <= MARGIN and not agent.background:
            self._renew(tree, agent, entry)
        delay = left - MARGIN if left > MARGIN else _RETRY
        self._timers[agent.id] = clock.call_later(delay, partial(self._check, tree, agent))

    def _is_worth_it(self, tree: Tree, agent: AgentRecord, entry: _CacheEntry) -> bool:
        if self._committer.closing.is_set() or entry.settings.model.name in self._unsuited:
            return False
        if agent.made_for or (agent.planning and agent.has_open_proposal):
            return False  # Its next request will most likely begin a new conversation.
        if agent.wakeups and not agent.busy and agent.id not in tree.workers:  # the length of its wait is known
            reach = entry.used + entry.lifetime + entry.renewals_left * (entry.lifetime - MARGIN)
            return min(wakeup.due for wakeup in agent.wakeups) < reach and entry.renewals_left > 0
        return entry.renewals_left > 0

    def _renew(self, tree: Tree, agent: AgentRecord, entry: _CacheEntry) -> None:
        """A renewal never waits for money, and never pauses a tree."""
        self._uses.settings.notice_edit()
        price, for_an_hour = entry.settings.model.price, entry.settings.for_an_hour
        reservation = price.reserve(entry.tokens + OVERHEAD, _OUTPUT_ALLOWANCE, for_an_hour=for_an_hour)
        if tree.record.pause is None and wallet.has_room(tree, reservation):
            key = wallet.reserve_in_background(tree, agent, reservation)
            request = PaidRequest(tree, agent, entry.settings, reservation, Response(), key)
            self._background.adopt(request, asyncio.create_task(self._send(entry, request.response)), "a cache renewal")
            self._committer.commit(tree)

    async def _send(self, entry: _CacheEntry, response: Response) -> None:
        await self._committer.syncer.durable()
        model, sent = entry.settings.model.name, self._committer.clock.wall()
        body = entry.conversation.renewal(entry.settings, entry.position)
        await self._uses.transport.send(model, body, response, is_renewal=True)
        if (response.usage.output_tokens or 0) > 1:
            self._unsuited.add(model)
        elif 2 * (response.usage.cache_read_input_tokens or 0) > entry.tokens:
            entry.used, entry.renewals = sent, entry.renewals + 1
        elif response.billable or (response.failure and response.failure.remedy is Remedy.NONE):
            entry.renewals += entry.renewals_left  # it missed, or was refused, and another would fare no better
