"""A person at a prompt, with one agent at a time."""

import asyncio
import math
import signal
from contextlib import suppress
from typing import NoReturn

import msgspec

from fleetctl.chat import rows
from fleetctl.chat.completion import SlashCompleter
from fleetctl.chat.prompt import Key, Prompt
from fleetctl.chat.recap import Recap
from fleetctl.chat.view import AT_REST, View
from fleetctl.exits import Exit, Failure
from fleetctl.progress.run import client_for
from fleetctl.session import slash
from fleetctl.session.prompt_queue import Desk
from fleetctl.session.racing import first_of
from fleetctl.session.slash import Context, Move
from fleetctl.term import screen, wording
from fleetctl.term.screen import BOLD, RED, STDERR, YELLOW
from fleetd.protocol.agents import Agent, Kind, State
from fleetd.protocol.errors import FleetError
from fleetd_client.async_client import AsyncEvents
from fleetd_client.state import Board, state_of
from fleetd_client.wire import Json

_TURNS_ON_RETURN = 3
_PARTING_SECONDS = 3.0


def converse(agent: Json, message: str, *, is_new: bool, as_json: bool) -> Exit:
    """Until the person leaves. A new chat in which nothing was said is not kept."""
    left = asyncio.run(_run(Move(msgspec.convert(agent, Agent), _TURNS_ON_RETURN, message), is_new))
    if left.state is State.ENDED and not left.turns:
        screen.err(STDERR.dim("Nothing was said, so this chat is not kept."))
    else:
        goes_on = "" if left.state in (*AT_REST, State.PAUSED) else " and goes on without you"
        name = wording.who(msgspec.to_builtins(left))
        screen.err(f"\n{name}: {state_of(left)[0]}{goes_on}.\nReturn with: fleetctl attach {left.id}")
    if as_json:
        screen.out_json(msgspec.to_builtins(left))
    return Exit.DONE


async def _run(move: Move, is_new: bool) -> Agent:
    return await _Session(move, is_new=is_new).run()


class _Session:
    def __init__(self, move: Move, *, is_new: bool) -> None:
        assert move.agent is not None
        self._move, self._agent, self._is_new = move, move.agent, is_new
        self._view: View | None = None
        self._prompt = Prompt(self._foot, SlashCompleter(lambda: self._view), self._is_busy)
        self._fleet = client_for(self._prompt, patience=math.inf)
        self._unsent: str | None = None

    async def run(self) -> Agent:
        terminated = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
        async with self._fleet:
            try:
                await first_of(self._type(), self._visit_all(), terminated.wait())
            finally:
                if self._unsent is not None:
                    self._remark("The daemon did not confirm your last message. Up brings it back next time.", YELLOW)
                self._prompt.flush()
            agent = self._view.board.root if self._view else self._agent
            with suppress(TimeoutError, FleetError):
                async with asyncio.timeout(_PARTING_SECONDS if self._unsent is None else 0):
                    return await self._part(agent.id)
            return agent

    async def _part(self, id: str) -> Agent:
        agent = await self._fleet.wait(id, timeout=0)
        if self._is_new and not agent.turns and len(await self._fleet.all_agents(agent.tree, ended=True)) == 1:
            await self._fleet.cancel(id)
            return await self._fleet.wait(id, timeout=0)
        return agent

    async def _type(self) -> object:
        await self._prompt.run()
        # Lines that were typed just before Ctrl-D still go out.
        with suppress(TimeoutError):
            async with asyncio.timeout(_PARTING_SECONDS):
                await self._prompt.typed.join()
        return None

    async def _visit_all(self) -> object:
        while self._move.agent is not None:
            self._is_new &= self._move.agent.id == self._agent.id
            self._agent = self._move.agent
            self._move = await self._visit(self._agent, self._move)
        return None

    async def _visit(self, agent: Agent, move: Move) -> Move:
        """The whole tree is watched, because its cards and its wallet concern every agent in it."""
        fleet, board, recap = self._fleet, Board(agent), Recap()
        async with fleet.watch(agent.tree) as events:
            board.agents.clear()  # so that parents come first
            await board.survey(fleet, agent.tree, ended=True)
            await recap.read(fleet, board.root)
            desk = Desk(fleet, board, self._prompt)
            await desk.survey()
            self._view = view = View(board, recap)
            if not self._is_new:
                kind = "" if agent.kind is Kind.CHAT else f", a {agent.kind}"
                self._print(["", *rows.remark(f"── {agent.name} ({agent.id}){kind}", BOLD)])
            if move.turns:
                self._print(recap.shown(board.root, move.turns) + view.ending())
            obey = self._obey(Context(fleet, view, self._prompt.note), desk, move.message)
            return await first_of(obey, self._show(events, view, desk), desk.put_cards(), desk.put_pauses())

    async def _show(self, events: AsyncEvents, view: View, desk: Desk) -> NoReturn:
        while True:
            view.board.apply(event := await anext(events))
            desk.take(event)
            self._print(view.take(event))

    async def _obey(self, context: Context, desk: Desk, first: str) -> Move:
        if first:
            await self._handle(context, desk, f" {first}")
        while True:
            typed = await self._prompt.typed.get()
            try:
                if move := await self._handle(context, desk, typed):
                    return move
            finally:
                self._prompt.typed.task_done()

    async def _handle(self, context: Context, desk: Desk, typed: str | Key) -> Move | None:
        try:
            if typed is Key.INTERRUPT:
                await self._interrupt(context.board.root_id)
            elif not typed.strip():
                desk.ask_again()
            elif command := slash.parse(typed):
                return await command[0].run(context, command[1])
            else:
                await self._send(context.board.root_id, typed)
        except (Failure, FleetError, ConnectionError) as error:
            self._remark(str(error), RED)
            if isinstance(typed, str) and not typed.startswith("/"):
                self._prompt.give_back(typed)
        return None

    async def _send(self, id: str, text: str) -> None:
        """One leading space only says that the line is no command."""
        self._unsent = text
        try:
            await self._fleet.message(id, text[1:] if text[0] == " " and text[1] != " " else text)
        except Exception:
            self._unsent = None
            raise
        self._unsent = None

    async def _interrupt(self, id: str) -> None:
        agent = await self._fleet.wait(id, timeout=0)
        if agent.state in AT_REST:
            self._remark("Nothing is running. Ctrl-D leaves.")
        elif agent.kind is Kind.CHAT:
            await self._fleet.interrupt(id)
        else:
            self._remark(f"A {agent.kind} has no turn to interrupt. /cancel ends it, and Ctrl-D leaves it running.")

    def _is_busy(self) -> bool:
        root = self._view.board.root if self._view else self._agent
        return root.kind is Kind.CHAT and (self._unsent is not None or root.state not in AT_REST)

    def _foot(self, width: int, height: int) -> list[str]:
        return self._view.foot(width, height) if self._view else []

    def _remark(self, text: str, colour: str = screen.DIM) -> None:
        self._print(["", *rows.remark(text, colour)])

    def _print(self, lines: list[str]) -> None:
        if lines:
            self._prompt.note("\n".join(lines))
        self._prompt.refresh()
