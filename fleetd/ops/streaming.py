"""`stream` and `watch`. They send the same events, and `stream` first replays how things stand."""

import asyncio
import re
from collections.abc import Iterable, Iterator

import msgspec

from fleetd.fleet import approvals, mail
from fleetd.fleet.gates import Gate
from fleetd.fleet.states import between_turns
from fleetd.ops.listing import page_of_agents
from fleetd.ops.operation import Operation, Request, Via
from fleetd.protocol.agents import Kind
from fleetd.protocol.errors import FleetError, invalid
from fleetd.protocol.events import ApprovalEvent, Event, StateEvent, TextEvent, TurnEndedEvent
from fleetd.protocol.params import Agents, Stream, Watch
from fleetd.protocol.results import Empty, Watching
from fleetd.runtime.describe import items_of
from fleetd.runtime.events import Watcher
from fleetd.runtime.state_events import mail_event
from fleetd.store.journal import JournalError

# A live item's cursor is its `seq`. A replayed item's is the id of an entry, and how many of its items have been sent.
_CURSOR = re.compile(r"([0-9]{1,18})(?:\.([0-9]{1,9}))?")


async def watch(request: Request, params: Watch) -> Watching:
    last = request.committer.events.last
    after = last if params.after is None else min(params.after, last)
    assert request.peer is not None
    request.peer.watch(Watcher(request.peer, request.subtree(params.id), after, text=params.text))
    return Watching(after)


async def stream(request: Request, params: Stream) -> Empty:
    top, speaker = request.subtree(params.id), request.find(params.conversation)[1] if params.conversation else None
    if top is not None and speaker is not None and not speaker.within(top):
        raise invalid(f"conversation: {speaker.id} is not in the subtree of {top.id}")
    if (cursor := _CURSOR.fullmatch("0.0" if params.cursor is None else params.cursor)) is None:
        raise invalid("cursor: pass the one from the last item, unchanged")

    async def replay(watcher: Watcher) -> None:
        if cursor[2] is not None:
            id = speaker.id if speaker else None
            await _Replay(request, watcher, id, int(cursor[1]), int(cursor[2])).run(params.ended)

    assert request.peer is not None
    after = min(int(cursor[1]), request.committer.events.last)
    request.peer.watch(Watcher(request.peer, top, after, text=params.text, replay=replay))
    return Empty()


class _Replay:
    """Sends the stored conversation, then the state of each agent, then whatever is still open.

    The conversation's last page is read at the same moment as the `seq` that the live events go on from, with no await
    between the two. So nothing is missed, and nothing is sent twice.
    """

    def __init__(self, request: Request, watcher: Watcher, speaker: str | None, entry: int, sent: int) -> None:
        self._request, self._runtime, self._committer = request, request.runtime, request.committer
        self._watcher, self._speaker = watcher, speaker
        self._entry, self._sent = entry, sent

    async def run(self, ended: bool) -> None:
        while True:
            try:
                return await self._send_all(ended)
            except JournalError:
                await asyncio.sleep(1)
            except FleetError:
                return None  # the tree was pruned meanwhile, so there is nothing left to replay

    async def _send_all(self, ended: bool) -> None:
        await self._make_room()
        while self._speaker is not None and self._send_conversation_page(self._speaker):
            await self._make_room()
        top, still_open = self._watcher.top, list(self._still_open())
        self._watcher.cursor = self._committer.events.published
        # The trunk has the wallet's total, so it comes first even if it is outside the subtree.
        first = dict.fromkeys(filter(None, [top.tree, top.id, self._speaker] if top else [self._speaker]))
        agents, listing = [self._request.describe(id) for id in first], Agents(ended=ended)
        while True:
            page = page_of_agents(self._runtime, top, listing)
            agents += [agent for agent in page.agents if agent.id not in first]
            self._send(StateEvent(agent=each.id, tree=each.tree, state=each.state, info=each) for each in agents)
            if page.cursor is None:
                break
            agents, listing.cursor = [], page.cursor
            await self._make_room()
        self._send(still_open)

    async def _make_room(self) -> None:
        """Return when the client has read what was sent, and all that is in memory is on disk too."""
        syncer = self._committer.syncer
        await asyncio.sleep(0)
        await self._watcher.sink.drained()
        syncer.sync()
        while syncer.stall is not None:
            await syncer.durable()
            syncer.sync()

    def _send_conversation_page(self, id: str) -> bool:
        """Returns whether there are more pages."""
        agent = self._committer.loader.get(id)[1]
        entries, following = self._runtime.history.page(agent, self._entry - 1)
        turns = [*(entry.turn for _, entry in entries), following.turn if following else agent.turns]
        for (number, entry), next_turn in zip(entries, turns[1:], strict=True):
            items = list(items_of(agent, entry))
            if agent.kind is Kind.CHAT and next_turn > entry.turn > 0:
                items.append(TurnEndedEvent(agent=id, tree=agent.tree, turn=entry.turn))
            if number != self._entry:
                self._entry, self._sent = number, 0
            for item in items[self._sent :]:
                self._sent += 1
                self._send([item])
        if following is not None:
            self._entry, self._sent = self._entry + 1, 0
        return following is not None

    def _still_open(self) -> Iterator[Event]:
        """Unread mail, the response in flight, and the cards that wait for an answer."""
        if self._speaker is not None:
            tree, agent = self._committer.loader.get(self._speaker)
            yield from (mail_event(tree, letter) for letter in mail.inbox(tree, agent))
            session = self._request.sessions.get(agent.id)
            if agent.kind is Kind.CHAT and agent.turns and between_turns(tree, agent):
                yield TurnEndedEvent(agent=agent.id, tree=tree.id, turn=agent.turns)
            elif session is not None and session.streamed and self._watcher.text:
                yield TextEvent(agent=agent.id, tree=tree.id, text="".join(session.streamed))
        for tree in self._committer.registry.trees.values():
            for asker in map(tree.agents.__getitem__, tree.asking):
                if asker.lineage.startswith(self._watcher.lineage) and (card := approvals.pending(tree, asker)):
                    yield ApprovalEvent(agent=asker.id, tree=tree.id, approval=card)

    def _send(self, items: Iterable[Event]) -> None:
        self._watcher.send([(f"{self._entry}.{self._sent}", msgspec.json.encode(item)) for item in items])


_STREAM = (
    "Sends `item` notifications until the connection closes: first a replay of how things stand, then `caught_up`, "
    "then each event as it happens. A connection has one `stream` or `watch`, and a second replaces the first."
)
_WATCH = "Sends `event` notifications until the connection closes. It is `stream` with no replay of how things stand."
OPERATIONS = [
    Operation("stream", Gate.ALWAYS, Via.METHOD, Stream, stream, _STREAM, Empty, only_waits=True),
    Operation("watch", Gate.ALWAYS, Via.METHOD, Watch, watch, _WATCH, Watching, only_waits=True),
]
