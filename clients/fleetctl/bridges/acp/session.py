"""One session: the chat that it is on, and that chat's turns."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from acp import RequestError, schema

from fleetctl.bridges.acp import calls, markdown, saved_sessions
from fleetctl.bridges.acp.permissions import EditorAsker
from fleetctl.bridges.acp.thread import Thread
from fleetctl.bridges.acp.view import EditorView
from fleetctl.session import slash
from fleetctl.session.first_of import first_of
from fleetctl.session.prompt_queue import PromptQueue
from fleetctl.session.turn_changes import TurnChanges
from fleetctl.term import sanitise, wording
from fleetctl.term.changes import losses, notes
from fleetd.protocol.agents import Agent, Approval, Cause, Kind, Outcome, State
from fleetd.protocol.errors import Code, FleetError, invalid
from fleetd_client.async_client import AsyncClient
from fleetd_client.state import Question, TreeState

TOP_UPS_PER_PROMPT = 3
"""An editor can be set to say yes to everything, and must not make the wallet bottomless."""

_PATCH_CHARS = 200_000
_STOP_REASONS: dict[Outcome | Cause | None, schema.StopReason] = {
    None: "end_turn", Outcome.DONE: "end_turn", Outcome.CANCELLED: "cancelled", Outcome.STEP_LIMIT: "max_turn_requests",
    Cause.REFUSED: "refusal", Cause.TRUNCATED: "max_tokens",
}  # fmt: skip
_PAUSED = "**Paused:** {why}. Nothing is lost. Go on with `/resume`, or in a terminal with `{command}`."


class ChatFollower:
    """Follows one chat, during a turn or between two: it shows the chat's items, and asks its cards."""

    def __init__(self, thread: Thread, fleet: AsyncClient, chat: Agent, *, show_history: bool) -> None:
        self._thread, self._fleet = thread, fleet
        self.state = TreeState(chat)
        self.view = EditorView(self.state, show_history=show_history)
        self.prompts = PromptQueue(fleet, self.state, EditorAsker(thread, self.state))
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

    def _stopped(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            task.exception()  # `until` raises it to a prompt that is waiting. Otherwise the next prompt starts again.
        self.state.notify()


class EditorSession:
    def __init__(self, thread: Thread, fleet: AsyncClient, follower: ChatFollower, *, may_top_up: bool) -> None:
        self.thread, self.fleet, self.follower = thread, fleet, follower
        self._may_top_up = may_top_up
        self._asking = asyncio.Lock()
        self._prompts = 0
        self._cancelled = self._closed = False

    @property
    def chat(self) -> Agent:
        return self.follower.state.root

    async def close(self) -> None:
        self._closed = True
        await self.follower.close()

    async def prompt(self, text: str) -> schema.StopReason:
        """A prompt that comes during another steers the same turn, and ends with it."""
        if not text.strip():
            raise invalid("the prompt is empty")
        self._prompts += 1
        try:
            saved = await slash.saved_commands(self.fleet, self.chat.id) if text.lstrip().startswith("/") else {}
            command = slash.parse(text, saved)
            return await (self._run_command(*command) if command else self._say(slash.as_message(text, saved)))
        except asyncio.CancelledError:
            # Either the editor withdrew the request, or it has gone and the work must go on. If it has gone, this
            # update fails, and so the chat is not interrupted.
            with suppress(ConnectionError):
                await self.thread.send(self.follower.view.usage())
                await self._interrupt()
            raise
        finally:
            self._prompts -= 1
            self._cancelled &= self._prompts > 0

    async def cancel(self) -> None:
        """A prompt in progress interrupts the chat itself, once its message is sure to have arrived."""
        if self._prompts:
            self._cancelled = True
            self.follower.state.notify()
        elif not self.chat.between_turns:
            await self._interrupt()

    async def _interrupt(self) -> None:
        with suppress(FleetError):  # The chat has ended.
            await self.fleet.interrupt(self.chat.id)

    async def _run_command(self, name: str, words: str) -> schema.StopReason:
        await self.follower.start()
        panel = markdown.PANEL
        context = slash.SlashContext(self.fleet, self.follower.state, panel, panel.width, patch_chars=_PATCH_CHARS)
        result = await slash.COMMANDS[name].run(context, words)
        if result.rows:
            await self.thread.note(markdown.block("\n".join(result.rows), "diff" if name == "/diff" else ""))
        if result.leave:
            await self.thread.note("To leave, close this thread. The work goes on.")
        if result.move is not None:
            await self._move_to(result.move.agent)
            return await self._say(result.move.message) if result.move.message else "end_turn"
        return await self._follow_turn(result.work) if result.work else "end_turn"

    async def _move_to(self, chat: Agent) -> None:
        if chat.kind is not Kind.CHAT or chat.tree != self.chat.tree:
            raise invalid(f"a thread can move only to a chat of its own tree. Use `fleetctl attach {chat.id}`")
        saved_sessions.remember_branch(self.thread.id, chat)
        left, self.follower = self.follower, ChatFollower(self.thread, self.fleet, chat, show_history=False)
        await left.close()
        await self.follower.start()
        await self.thread.note(f"This thread is now on {markdown.code(wording.who(chat))}.")

    async def _say(self, text: str) -> schema.StopReason:
        async def send() -> Agent:
            view = self.follower.view
            view.own_messages += 1
            try:
                return await self.fleet.message(self.chat.id, text)
            except (FleetError, ConnectionError):
                view.own_messages -= 1
                raise

        return await self._follow_turn(send)

    async def _follow_turn(self, begin: Callable[[], Awaitable[Agent]]) -> schema.StopReason:
        """Call `begin`, which starts or joins a turn, and return once all of that turn has been shown."""
        follower, top_ups = self.follower, 0
        await follower.start()
        if self.chat.between_turns:
            with suppress(FleetError):
                await follower.changes.take()  # What earlier turns changed must not be shown as this one's.
        turns_ended, follower.view.has_spoken = follower.view.turns_ended, False
        if (begun := await begin()).between_turns:
            return "end_turn"

        def is_over() -> bool:
            return (
                follower.view.turns_ended > turns_ended and self.chat.between_turns and self.chat.turns >= begun.turns
            )

        def has_left() -> bool:
            return self._closed or self.follower is not follower

        def must_return() -> bool:
            return is_over() or has_left() or self._cancelled

        while True:
            await follower.until(lambda: must_return() or self.chat.state is State.PAUSED)
            if must_return():
                break
            may_ask = self._may_top_up and top_ups < TOP_UPS_PER_PROMPT
            if await first_of(follower.until(must_return), self._stays_paused(may_ask=may_ask)):
                await self.note_pause()
                return "max_tokens"
            top_ups += 1
        if has_left():
            return "end_turn"
        if self._cancelled:
            await self._interrupt()
            await follower.until(is_over)
        await self._show_changes()
        return "cancelled" if self._cancelled else await self._stop_reason()

    async def _stays_paused(self, *, may_ask: bool) -> bool | None:
        follower, paused = self.follower, self.chat
        if (top_up := follower.state.questions.get(paused.tree)) is None:
            return False
        async with self._asking:
            if (await self.fleet.get(paused.id)).state is not State.PAUSED:  # The stream is behind.
                await follower.until(lambda: self.chat is not paused)
                return False
            return not await follower.prompts.put(top_up) if may_ask else follower.state.is_open(top_up)

    async def note_pause(self) -> None:
        if self.chat.state is State.PAUSED and (pause := self.chat.pause) is not None:
            command = wording.resume_command(self.chat.tree, pause)
            await self.thread.note(_PAUSED.format(why=sanitise.one_line(pause.message), command=command))

    async def _stop_reason(self) -> schema.StopReason:
        chat = self.chat
        if (reason := _STOP_REASONS.get(chat.cause or chat.outcome or chat.turn_outcome)) is None:
            raise RequestError(Code.INTERNAL, sanitise.prose(chat.error or ""))
        if reason != "end_turn":
            await self.thread.note(f"**Stopped:** {markdown.code(chat.error or '')}")
        return reason

    async def _show_changes(self) -> None:
        try:
            changes = await self.follower.changes.take()
        except FleetError as error:
            await self.thread.note(f"The changed files are not known: {markdown.code(error.message)}")
            return
        if changes is not None:
            for loss in losses(changes):
                await self.thread.note(markdown.code(loss))
            if changes.files:
                await self.thread.send(calls.changed(changes))
            for note in notes(changes):
                await self.thread.note(markdown.code(note))
