"""Following a chat's stream for an editor."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from fleetctl.bridges.acp.permissions import EditorAsker
from fleetctl.bridges.acp.settings import SessionSettings
from fleetctl.bridges.acp.thread import Thread
from fleetctl.bridges.acp.view import EditorView
from fleetctl.session.first_of import first_of
from fleetctl.session.prompt_queue import PromptQueue
from fleetctl.session.turn_changes import TurnChanges
from fleetd.protocol import events
from fleetd.protocol.agents import Agent, Approval
from fleetd.protocol.errors import FleetError
from fleetd_client.async_client import AsyncClient
from fleetd_client.feed import Event
from fleetd_client.state import Question, TreeState


class ChatFollower:
    """Follows one chat, during a turn or between two: it shows the chat's items, and asks its cards."""

    def __init__(
        self, thread: Thread, fleet: AsyncClient, settings: SessionSettings, chat: Agent, *, show_history: bool
    ) -> None:
        self._thread, self._fleet, self.settings = thread, fleet, settings
        self.state = TreeState(chat)
        self.view = EditorView(self.state, show_history=show_history)
        asker = EditorAsker(thread, self.state)
        self.prompts, self.questions = PromptQueue(fleet, self.state, asker), asker.questions
        self.changes = TurnChanges(fleet, self.state)
        self._cursor: str | None = None
        self._task: asyncio.Task[None] | None = None
        self._may_ask = False

    async def start(self, *, may_ask: bool = True) -> None:
        """Returns once the replay has been shown. It also starts again after the daemon was away for too long."""
        self._may_ask = may_ask
        self.state.notify()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(first_of(self._show(), self.prompts.run(self._is_to_be_asked)))
            self._task.add_done_callback(self._stopped)
        await self.until(lambda: self.state.caught_up)

    async def until(self, condition: Callable[[], object]) -> None:
        """Raises the error that stopped the stream, if that comes first."""
        assert self._task is not None
        task = self._task
        await self.state.until(lambda: condition() or task.done())
        if not condition():
            task.result()

    async def close(self) -> None:
        """The chat goes on, and its cards stay open."""
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])

    def _is_to_be_asked(self, question: Question) -> bool:
        """A top-up is left to the session, which offers one only during a prompt."""
        return self._may_ask and isinstance(question, Approval) and self.state.includes(question.agent)

    async def _show(self) -> None:
        chat = self.state.root
        async with self._fleet.stream(chat.tree, conversation=chat.id, ended=True, cursor=self._cursor) as stream:
            async for item in self.state.follow(stream):
                self.changes.note(item)
                for update in self.view.updates(item):
                    await self._thread.send(update)
                self._cursor = stream.cursor
                if self._may_change_settings(item):
                    with suppress(FleetError):  # The tree was pruned.
                        await self.settings.current(chat.id)

    def _may_change_settings(self, item: Event) -> bool:
        """Until the editor has been told of the session, it gets its settings in the answer to its request."""
        is_change = isinstance(item, events.ConfiguredEvent) and item.agent == self.state.root_id
        return self._may_ask and self.state.caught_up and (is_change or isinstance(item, events.CaughtUpEvent))

    def _stopped(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            task.exception()  # `until` raises it to a prompt that is waiting. Otherwise the next prompt starts again.
        self.state.notify()
