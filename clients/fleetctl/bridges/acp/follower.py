"""Follows one chat for an editor, in a turn or out of one: shows its events, and puts its cards."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Self

from fleetctl.bridges.acp.permissions import put_approval
from fleetctl.bridges.acp.replay import Replay
from fleetctl.bridges.acp.thread import Thread, Update
from fleetctl.bridges.acp.view import View, at_rest
from fleetd.protocol.agents import Agent, Approval
from fleetd.protocol.events import ApprovalClosedEvent, ApprovalEvent
from fleetd.protocol.results import LineType, LogLine
from fleetd_client.async_client import AsyncClient, AsyncEvents


class Follower:
    def __init__(self, thread: Thread, fleet: AsyncClient, view: View) -> None:
        self._thread, self._fleet, self.view = thread, fleet, view
        self._seq: int | None = None
        self._events: AsyncEvents | None = None
        self._pump: asyncio.Task[None] | None = None
        self._cards: dict[str, asyncio.Task[None]] = {}
        self._fates: dict[str, bool | None] = {}
        self._changed = asyncio.Event()

    @classmethod
    async def of(cls, thread: Thread, fleet: AsyncClient, chat: Agent) -> Self:
        trunk = chat if chat.parent is None else await fleet.wait(chat.tree, timeout=0)
        return cls(thread, fleet, View(chat, trunk.subtree_spent))

    @property
    def chat(self) -> Agent:
        return self.view.chat

    async def replay(self) -> None:
        """The log, up to where the events take over. Only its last few lines can come both ways."""
        replay = Replay(self.view)
        cursor, _ = await self._replay_from(None, replay)
        await self.subscribe()
        _, overlap = await self._replay_from(cursor, replay)
        self.view.replayed_text = [line.text for line in overlap if line.type is LineType.SAID]
        self.view.replayed_calls = {line.call for line in overlap if line.call}
        await self._send(replay.unfinished())

    async def _replay_from(self, cursor: str | None, replay: Replay) -> tuple[str, list[LogLine]]:
        while True:
            page = await self._fleet.log(self.chat.id, cursor=cursor)
            await self._send(replay.updates(page.lines))
            if not page.more:
                return page.cursor, page.lines
            cursor = page.cursor

    async def subscribe(self) -> None:
        """Events collect from here on, until `show`."""
        self._events = await self._fleet.watch(self.chat.id, after=self._seq).__aenter__()
        self.view.chat = await self._fleet.wait(self.chat.id, timeout=0)
        if not at_rest(self.chat):
            self.view.speech.join_midway()

    async def show(self) -> None:
        """Start showing events, or start again if the daemon was away for too long."""
        if self._pump is not None and self._pump.done():
            self._pump = None
            self._cards = {id: card for id, card in self._cards.items() if not card.done()}
            await self.subscribe()
        if self._pump is None and self._events is not None:
            self._pump = asyncio.create_task(self._show_events(self._events))
            self._pump.add_done_callback(self._stopped)

    def _stopped(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            task.exception()  # `until` raises it to a turn that waits. Outside a turn, the next prompt starts again.
        self.notify()

    def notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def until(self, condition: Callable[[], object]) -> None:
        """Checked once each event has been shown, and at each `notify`."""
        while not condition():
            if self._pump is not None and self._pump.done():
                self._pump.result()
            await self._changed.wait()

    async def _show_events(self, events: AsyncEvents) -> None:
        try:
            await self._show_present()
            async for event in events:
                await self._send(self.view.updates(event))
                if isinstance(event, ApprovalEvent):
                    self._put(event.approval)
                elif isinstance(event, ApprovalClosedEvent) and event.id in self._cards:
                    self._fates[event.id] = event.allow
                    self.notify()
                    await asyncio.wait([self._cards.pop(event.id)])  # so that its row is closed within the turn
                self._seq = event.seq
                self.notify()
        finally:
            await events.close()

    async def _show_present(self) -> None:
        if not at_rest(self.chat):
            for agent in await self._fleet.all_agents(self.chat.id):
                await self._send(() if self.view.shows(agent.id) else self.view.meet(agent))
            for approval in (await self._fleet.approvals()).approvals:
                self._put(approval)
        await self._thread.send(self.view.usage())

    def _put(self, approval: Approval) -> None:
        async def closed() -> bool | None:
            await self.until(lambda: approval.id in self._fates)
            return self._fates[approval.id]

        if self.view.shows(approval.agent) and approval.id not in self._cards:
            self._cards[approval.id] = asyncio.create_task(put_approval(self._thread, self._fleet, approval, closed))
            self._cards[approval.id].add_done_callback(self._stopped)

    async def _send(self, updates: Iterable[Update]) -> None:
        for update in updates:
            await self._thread.send(update)

    async def close(self) -> None:
        """The chat goes on, and its cards stay open."""
        tasks = [*filter(None, [self._pump]), *self._cards.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._events is not None:
            await self._events.close()
