"""One session: the chat that it is on, and that chat's turns."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from acp import RequestError, schema

from fleetctl.bridges.acp import calls, markdown, saved_sessions
from fleetctl.bridges.acp.follower import ChatFollower
from fleetctl.bridges.acp.prompts import Prompt
from fleetctl.bridges.acp.thread import Thread
from fleetctl.session import slash
from fleetctl.session.first_of import first_of
from fleetctl.session.prompt_queue import typed_decision
from fleetctl.term import sanitise, wording
from fleetctl.term.changes import losses, notes
from fleetd.protocol import sizes
from fleetd.protocol.agents import Agent, Approval, Cause, Kind, Outcome, State
from fleetd.protocol.errors import Code, FleetError, invalid
from fleetd_client.async_client import AsyncClient

TOP_UPS_PER_PROMPT = 3
"""An editor can be set to say yes to everything, and must not make the wallet bottomless."""

_PATCH_CHARS = 200_000
_STOP_REASONS: dict[Outcome | Cause | None, schema.StopReason] = {
    None: "end_turn", Outcome.DONE: "end_turn", Outcome.CANCELLED: "cancelled", Outcome.STEP_LIMIT: "max_turn_requests",
    Cause.REFUSED: "refusal", Cause.TRUNCATED: "max_tokens",
}  # fmt: skip
_PAUSED = "**Paused:** {why}. Nothing is lost. Go on with `/resume`, or in a terminal with `{command}`."


class EditorSession:
    def __init__(self, thread: Thread, fleet: AsyncClient, follower: ChatFollower, *, may_top_up: bool) -> None:
        self.thread, self.fleet, self.follower, self.settings = thread, fleet, follower, follower.settings
        self._may_top_up = may_top_up
        self._asking = asyncio.Lock()
        self._prompts = 0
        self._cancelled = self._closed = False
        self.greeting: asyncio.Task[None] | None = None  # It sends the first updates, and starts the follower.

    @property
    def chat(self) -> Agent:
        return self.follower.state.root

    async def close(self) -> None:
        self._closed = True
        await self._until_greeted()
        await self.follower.close()

    async def _until_greeted(self) -> None:
        if self.greeting is not None and not self.greeting.done():
            await asyncio.wait([self.greeting])

    async def prompt(self, prompt: Prompt) -> schema.StopReason:
        """A prompt that comes during another steers the same turn, and ends with it."""
        if not (text := prompt.text).strip():
            raise invalid("the prompt is empty")
        self._prompts += 1
        try:
            await self._until_greeted()  # Otherwise one of its notes could come in the middle of the answer.
            saved = await slash.saved_commands(self.fleet, self.chat.id) if text.lstrip().startswith("/") else {}
            if command := slash.parse(text, saved):
                return await self._run_command(*command, prompt)
            message = Prompt(slash.as_message(text, saved), prompt.attachments)
            card = self.follower.questions.awaited
            if card and self.follower.state.is_open(card) and not slash.is_saved(text, saved):
                return await self._follow_turn(lambda: self._answer(card, message))
            return await self._follow_turn(lambda: self._send(self.chat.id, message))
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

    async def _run_command(self, name: str, words: str, prompt: Prompt) -> schema.StopReason:
        def send(text: str) -> Awaitable[Agent]:
            return self._send(self.chat.id, Prompt(text, prompt.attachments))

        await self.follower.start()
        panel, state = markdown.PANEL, self.follower.state
        context = slash.SlashContext(self.fleet, state, panel, panel.width, patch_chars=_PATCH_CHARS, send=send)
        result = await slash.COMMANDS[name].run(context, words)
        if result.rows:
            await self.thread.note(markdown.block("\n".join(result.rows), "diff" if name == "/diff" else ""))
        if result.leave:
            await self.thread.note("To leave, close this thread. The work goes on.")
        if (move := result.move) is not None:
            await self._move_to(move.agent)
        await self.settings.current(self.chat.id)  # The stream would bring a change only after this prompt has ended.
        work = (lambda: send(move.message)) if move and move.message else result.work
        return await self._follow_turn(work) if work else "end_turn"

    async def _move_to(self, chat: Agent) -> None:
        if chat.kind is not Kind.CHAT or chat.tree != self.chat.tree:
            raise invalid(f"a thread can move only to a chat of its own tree. Use `fleetctl attach {chat.id}`")
        saved_sessions.remember_branch(self.thread.id, chat)
        left = self.follower
        self.follower = ChatFollower(self.thread, self.fleet, self.settings, chat, show_history=False)
        await left.close()
        await self.follower.start()
        await self.thread.note(f"This thread is now on {markdown.code(wording.who(chat))}.")

    async def _send(self, id: str, message: Prompt) -> Agent:
        with self.follower.view.own_message(is_mail=id == self.chat.id):
            return await self.fleet.message(id, message.text, attachments=message.attachments)

    async def _answer(self, card: Approval, answer: Prompt) -> Agent:
        """Return the chat as it was before, in the turn that the answer continues."""
        chat = await self.fleet.get(self.chat.id)
        if answer.attachments or len(answer.text) > sizes.ANSWER_CHARS:
            await self._send(
                card.agent, answer
            )  # That is more than an answer holds, and a message closes the card too.
            return chat
        decision = typed_decision(card, answer.text.strip())
        with self.follower.view.own_message(is_mail=card.agent == chat.id and not card.call and bool(decision.text)):
            await self.fleet.approve(card.id, allow=decision.allow, text=decision.text)
        return chat

    async def _follow_turn(self, begin: Callable[[], Awaitable[Agent]]) -> schema.StopReason:
        """Call `begin`, which starts or joins a turn, and return once all of that turn has been shown.

        It returns sooner if an answer is to be typed, because Zed cancels a running prompt before it sends another.
        """
        with self.follower.questions.during_prompt():
            return await self._until_turn_ends(begin)

    async def _until_turn_ends(self, begin: Callable[[], Awaitable[Agent]]) -> schema.StopReason:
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
            await follower.until(lambda: must_return() or follower.questions.awaited or self.chat.state is State.PAUSED)
            if must_return():
                break
            if card := follower.questions.awaited:
                if await self._is_open(card) and not self._cancelled:
                    await follower.questions.say_how_to_answer(card)
                    return "end_turn"
                continue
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

    async def _is_open(self, card: Approval) -> bool:
        """The stream may be behind. If the daemon says that the card is settled, this waits for the stream to agree."""
        follower = self.follower
        if any(each.id == card.id for each in (await self.fleet.approvals()).approvals):
            return True
        await follower.until(lambda: follower.questions.awaited is not card)
        return False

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
