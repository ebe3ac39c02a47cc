"""Events: numbered, stored with the change that they describe, and sent once that change is on disk."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Protocol

import msgspec

from fleetd.fleet.records import AgentRecord
from fleetd.protocol.events import CaughtUpEvent, Event, TextEvent, ThinkingEvent
from fleetd.runtime.tasks import Background
from fleetd.store.history_rows import HistoryRows
from fleetd.store.journal import Counter, JournalError

_REPLAY_PAGE = 200
_encode = msgspec.json.Encoder().encode


class Sink(Protocol):
    """The connection that a watcher's events go to."""

    @property
    def congested(self) -> bool: ...

    def send_events(self, events: list[tuple[int | str, bytes]], *, with_cursors: bool) -> None: ...

    async def drained(self) -> None: ...


class Watcher:
    """One `watch` or `stream`. One that falls behind is fed from the journal, so it costs no memory and delays nobody.

    A `stream` has a `replay`, which runs before any event is sent and may move `cursor` forward.
    """

    def __init__(
        self, sink: Sink, top: AgentRecord | None, after: int, *, text: bool, replay: "Replay | None" = None
    ) -> None:
        self.sink, self.top, self.cursor, self.text, self.replay = sink, top, after, text, replay
        self.tree = top.tree if top else None
        self.lineage = top.lineage if top else "/"
        self.catching_up: asyncio.Task[None] | None = None

    def send(self, events: list[tuple[int | str, bytes]]) -> None:
        """Each event is a cursor and its JSON."""
        self.sink.send_events(events, with_cursors=self.replay is not None)


Replay = Callable[[Watcher], Awaitable[None]]


class Events:
    def __init__(self, rows: HistoryRows, seq: Counter, background: Background) -> None:
        self._rows, self._seq, self._background = rows, seq, background
        self.published = seq.last
        self._watchers: dict[str | None, set[Watcher]] = {}
        self._unsent: list[tuple[int, str, str, bool, bytes]] = []  # seq, tree, lineage, whether it is stored, JSON
        self._streams: dict[str, tuple[AgentRecord, bool, list[str]]] = {}

    @property
    def last(self) -> int:
        return self._seq.last

    def emit(self, agent: AgentRecord, event: Event) -> None:
        self._end_stream(agent.id)
        self._queue(agent, event, stored=True)

    def stream(self, agent: AgentRecord, piece: str, thinking: bool) -> bool:
        """Pieces collect until the next sync. Returns whether this one began a new event."""
        current = self._streams.get(agent.id)
        if current is not None and current[1] == thinking:
            current[2].append(piece)
            return False
        if None not in self._watchers and agent.tree not in self._watchers:
            return False
        self._end_stream(agent.id)
        self._streams[agent.id] = (agent, thinking, [piece])
        return True

    def _end_stream(self, id: str) -> None:
        if (stream := self._streams.pop(id, None)) is not None:
            agent, thinking, pieces = stream
            kind = ThinkingEvent if thinking else TextEvent
            self._queue(agent, kind(agent=agent.id, tree=agent.tree, text="".join(pieces)), stored=False)

    def _queue(self, agent: AgentRecord, event: Event, *, stored: bool) -> None:
        event.seq = next(self._seq)
        body = _encode(event)
        if stored:
            self._rows.add_event(event.seq, agent.tree, agent.lineage, body)
        self._unsent.append((event.seq, agent.tree, agent.lineage, stored, body))

    def seal(self) -> None:
        """Call this just before a sync. Text gets its `seq` here, so that no restart can use that number again."""
        for id in list(self._streams):
            self._end_stream(id)

    def publish(self) -> None:
        """Call this just after a sync."""
        unsent, self._unsent, self.published = self._unsent, [], self._seq.last
        batches: defaultdict[Watcher, list[tuple[int | str, bytes]]] = defaultdict(list)
        for seq, tree, lineage, stored, body in unsent if self._watchers else ():
            for watcher in (*self._watchers.get(None, ()), *self._watchers.get(tree, ())):
                if watcher.catching_up is None and (stored or watcher.text) and lineage.startswith(watcher.lineage):
                    batches[watcher].append((seq, body))
        for watcher, batch in batches.items():
            if watcher.sink.congested:
                watcher.catching_up = self._background.start(self._catch_up(watcher))
            else:
                watcher.send(batch)
                watcher.cursor = self.published

    def add(self, watcher: Watcher) -> None:
        self._watchers.setdefault(watcher.tree, set()).add(watcher)
        if watcher.replay is not None:
            watcher.catching_up = self._background.start(self._start_stream(watcher, watcher.replay))
        elif watcher.cursor < self.published:
            watcher.catching_up = self._background.start(self._catch_up(watcher))

    def remove(self, watcher: Watcher) -> None:
        if watcher.catching_up is not None:
            watcher.catching_up.cancel()
        group = self._watchers.get(watcher.tree, set())
        group.discard(watcher)
        if not group:
            self._watchers.pop(watcher.tree, None)

    async def _start_stream(self, watcher: Watcher, replay: Replay) -> None:
        await replay(watcher)
        await self._catch_up(watcher)
        marker = CaughtUpEvent(seq=watcher.cursor, agent=watcher.top.id if watcher.top else "", tree=watcher.tree or "")
        watcher.send([(watcher.cursor, _encode(marker))])

    async def _catch_up(self, watcher: Watcher) -> None:
        while True:
            await watcher.sink.drained()
            rows = None
            with suppress(JournalError):
                rows = self._rows.events(watcher.tree, watcher.cursor, self.published, _REPLAY_PAGE)
            if rows is None:
                await asyncio.sleep(1)
                continue
            watcher.send([(seq, body) for seq, lineage, body in rows if lineage.startswith(watcher.lineage)])
            if len(rows) < _REPLAY_PAGE:
                watcher.cursor, watcher.catching_up = self.published, None
                return
            watcher.cursor = rows[-1][0]
            await asyncio.sleep(0)
