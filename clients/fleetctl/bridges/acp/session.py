"""One session: the chat that it is on, and that chat's turns."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec
from acp import RequestError, schema

from fleetctl.bridges.acp import calls, markdown
from fleetctl.bridges.acp.follower import Follower
from fleetctl.bridges.acp.permissions import ask_top_up
from fleetctl.bridges.acp.thread import Thread
from fleetctl.bridges.acp.view import at_rest
from fleetctl.term import sanitise, wording
from fleetctl.term.changes import losses, notes
from fleetd.protocol.agents import REFUSED, TRUNCATED, Access, Agent, Outcome, State
from fleetd.protocol.errors import Code, FleetError
from fleetd_client.async_client import AsyncClient

TOP_UPS_PER_PROMPT = 3
"""An editor can be set to say yes to everything, and must not make the wallet bottomless."""

_STOP_REASONS: dict[Outcome | None, schema.StopReason] = {
    None: "end_turn", Outcome.DONE: "end_turn", Outcome.CANCELLED: "cancelled", Outcome.STEP_LIMIT: "max_turn_requests",
}  # fmt: skip
_FAILURES: dict[str, schema.StopReason] = {REFUSED: "refusal", TRUNCATED: "max_tokens"}
_PAUSED = "**Paused:** {why}. Nothing is lost. Go on with `/resume`, or in a terminal with `{command}`."


class Session:
    def __init__(self, thread: Thread, fleet: AsyncClient, follower: Follower, *, may_top_up: bool) -> None:
        self.thread, self.fleet, self.follower = thread, fleet, follower
        self._may_top_up = may_top_up
        self._asking = asyncio.Lock()
        self._checkpoint: int | None = None
        self._prompts = 0
        self._cancelled = self._closed = False

    @property
    def chat(self) -> Agent:
        return self.follower.chat

    async def move_to(self, chat: Agent) -> None:
        follower = await Follower.of(self.thread, self.fleet, chat)
        await follower.subscribe()
        left, self.follower, self._checkpoint = self.follower, follower, None
        await left.close()
        await follower.show()

    async def close(self) -> None:
        self._closed = True
        await self.follower.close()

    async def attend(self, answer: Awaitable[schema.StopReason]) -> schema.StopReason:
        """One prompt. Another that comes meanwhile steers the same turn, and ends with it."""
        self._prompts += 1
        try:
            return await answer
        except asyncio.CancelledError:
            # Either the editor withdrew the request, or it is gone and the work must go on. Only one takes an update.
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
            self.follower.notify()
        else:
            await self._interrupt()

    async def _interrupt(self) -> None:
        with suppress(FleetError):  # It has ended.
            await self.fleet.interrupt(self.chat.id)

    async def say(self, text: str) -> schema.StopReason:
        async def send() -> Agent:
            view = self.follower.view
            view.echoes += 1
            try:
                return await self.fleet.message(self.chat.id, text)
            except (FleetError, ConnectionError):
                view.echoes -= 1
                raise

        return await self.turn(send)

    async def turn(self, begin: Callable[[], Awaitable[Agent]]) -> schema.StopReason:
        """Stay with the work that `begin` starts or joins, until all of it has been shown."""
        follower, top_ups = self.follower, 0
        await follower.show()
        await self._note_checkpoint()
        rests = follower.view.rests
        follower.view.speech.begin_turn()
        begun = await begin()

        def rested() -> bool:
            return follower.view.rests > rests and at_rest(self.chat) and self.chat.turns >= begun.turns

        def left() -> bool:
            return self._closed or self.follower is not follower

        def stopped() -> bool:
            return self._cancelled or left()

        if at_rest(begun):
            return "end_turn"
        while not (rested() or stopped()):
            await follower.until(lambda: rested() or stopped() or self.chat.state is State.PAUSED)
            if not (rested() or stopped()):
                if not await self._topped_up(stopped, may_ask=top_ups < TOP_UPS_PER_PROMPT):
                    await self.note_pause()
                    return "max_tokens"
                top_ups += 1
        if left():
            return "end_turn"
        if self._cancelled:
            await self._interrupt()
            await follower.until(rested)
        await self._show_changes()
        return "cancelled" if self._cancelled else await self._stop_reason()

    async def _topped_up(self, stopped: Callable[[], bool], *, may_ask: bool) -> bool:
        """False if the tree stays paused."""
        follower, paused = self.follower, self.chat

        def over() -> bool:
            return stopped() or follower.chat.state is not State.PAUSED or follower.chat.limits != paused.limits

        async with self._asking:
            if over() or (pause := paused.pause) is None:
                return True
            if (await self.fleet.wait(paused.id, timeout=0)).state is not State.PAUSED:  # The events are behind.
                await follower.until(lambda: stopped() or follower.chat is not paused)
                return True
            if not (may_ask and self._may_top_up and pause.takes_top_up):
                return False
            if (answer := await ask_top_up(self.thread, pause, follower.until(over))) is False:
                return over()
            if answer and not over():
                await self.fleet.resume(paused.tree, add_tokens=pause.add_tokens, add_usd=pause.add_usd)
                await follower.until(over)
            return True

    async def note_pause(self) -> None:
        if self.chat.state is State.PAUSED and self.chat.pause is not None:
            command = wording.resume_command(msgspec.to_builtins(self.chat))
            await self.thread.note(_PAUSED.format(why=sanitise.one_line(self.chat.pause.message), command=command))

    async def _stop_reason(self) -> schema.StopReason:
        outcome, error = self.chat.outcome or self.chat.turn_outcome, self.chat.error or ""
        by_cause = (reason for start, reason in _FAILURES.items() if error.startswith(start))
        if (reason := _STOP_REASONS.get(outcome) or next(by_cause, None)) is None:
            raise RequestError(Code.INTERNAL, sanitise.prose(error))
        if reason != "end_turn":
            await self.thread.note(f"**Stopped:** {markdown.code(error)}")
        return reason

    async def _note_checkpoint(self) -> None:
        """What earlier turns changed must not be shown as this one's."""
        if self._checkpoint is None:
            self._checkpoint = 0
            if self.chat.turns and self.chat.access is Access.WRITE and at_rest(self.chat):
                with suppress(FleetError):
                    self._checkpoint = (await self.fleet.diff(self.chat.id, patch=False)).checkpoint or 0

    async def _show_changes(self) -> None:
        view = self.follower.view
        if not (view.may_have_written and self.chat.access is Access.WRITE):
            return
        view.may_have_written = False
        try:
            changes = await self.fleet.diff(self.chat.id, patch=False)
        except FleetError as error:
            await self.thread.note(f"The changed files are not known: {markdown.code(error.message)}")
            return
        if changes.checkpoint not in (None, self._checkpoint):
            self._checkpoint, found = changes.checkpoint, msgspec.to_builtins(changes)
            for loss in losses(found):
                await self.thread.note(markdown.code(loss))
            if changes.files:
                await self.thread.send(calls.changed(self.chat, changes))
            for note in notes(found):
                await self.thread.note(markdown.code(note))
