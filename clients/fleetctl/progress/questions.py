"""Cards and top-ups, as questions on the terminal."""

import asyncio
import os
import re
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

from fleetctl.progress.display import Notes
from fleetctl.session import slash
from fleetctl.session.prompt_queue import Decision, typed_decision
from fleetctl.term import cards, sanitise, screen, wording
from fleetctl.term.layout import wrap
from fleetctl.term.screen import STDERR, YELLOW
from fleetd.protocol.agents import Approval, Kind, Need, State
from fleetd_client.state import Question, TopUp, TreeState

_CHOICES = "Allow? [y]es, [n]o, [a]lways in this tree:"
_HOST_CHOICES = "Allow for this tree? [y]es, [n]o:"
_PLAN_CHOICES = "[y]es, [n]o, or say what to change:"
_TOO_TALL = "The card is taller than this window. Scroll up and read all of it.\nAllow? Type {}:"
# Long enough for a person who was typing something else to see the question and stop.
_SETTLE_SECONDS = 0.4
_SPECIAL_KEY = re.compile(r"\x1b(?:\[[0-?]*[@-~]|O[A-DFH])?")  # Esc, an arrow, or a mark around pasted text


class Keyboard:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    @classmethod
    @contextmanager
    def if_present(cls) -> Iterator[Self | None]:
        """The terminal that stderr shows on, if a person can answer there. Stdin may be a pipe."""
        descriptor = _open() if STDERR.is_terminal and STDERR.in_foreground else None
        try:
            yield None if descriptor is None else cls(descriptor)
        finally:
            if descriptor is not None:
                os.close(descriptor)

    async def discard_typing(self) -> None:
        """Keys that were typed before a question could be read must not answer it."""
        await asyncio.sleep(_SETTLE_SECONDS)
        with suppress(termios.error):
            termios.tcflush(self._descriptor, termios.TCIFLUSH)

    async def ask(self, question: str) -> str | None:
        """One line, or None for Ctrl-D."""
        loop, typed = asyncio.get_running_loop(), b""
        readable = asyncio.Event()
        rows = [row for line in question.splitlines() for row in wrap(line, max((STDERR.width or 80) - 1, 8))]
        screen.err(STDERR.bold("\n".join(rows)), end=" ")
        loop.add_reader(self._descriptor, readable.set)
        try:
            while not typed.endswith((b"\n", b"\r")):
                await readable.wait()
                readable.clear()
                with suppress(BlockingIOError):
                    if not (more := os.read(self._descriptor, 4096)):
                        return None
                    typed += more
        except OSError:
            return None
        finally:
            loop.remove_reader(self._descriptor)
            if not typed.endswith(b"\n"):
                screen.err("")
        return _SPECIAL_KEY.sub("", typed.decode(errors="replace")).strip()


def _open() -> int | None:
    try:
        return os.open(os.ttyname(2), os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK)
    except OSError:
        return os.dup(0) if os.isatty(0) else None


class TerminalAsker:
    one_at_a_time = True

    def __init__(self, state: TreeState, display: Notes) -> None:
        self._state, self._display = state, display

    async def ask(self, question: Question) -> Decision | None:
        with Keyboard.if_present() as keyboard:
            if keyboard is None:
                if isinstance(question, Approval):
                    self._display.note("\n".join(cards.card(question, STDERR)))
                return None
            async with self._display.suspended():
                if isinstance(question, TopUp):
                    return await self._ask_top_up(keyboard, question)
                try:
                    if question.need is Need.PLAN:
                        return await _ask_plan(keyboard, question, is_shown=self._has_shown_answer(question))
                    return await (_ask_question if question.need is Need.QUESTION else _ask_approval)(
                        keyboard, question
                    )
                finally:
                    if not self._state.is_open(question):
                        self._display.note("That card needs no answer any more.")

    async def left_open(self, question: Question, problem: str | None) -> None:
        if problem:
            self._display.note(sanitise.prose(problem))
        if isinstance(question, Approval):
            self._display.note(cards.how_to_answer(question))

    def _has_shown_answer(self, card: Approval) -> bool:
        """A chat shows each answer of its own agent as it comes."""
        return card.agent == self._state.root_id and self._state.root.kind is Kind.CHAT

    async def _ask_top_up(self, keyboard: Keyboard, top_up: TopUp) -> Decision:
        paused = [each for each in self._state.agents.values() if each.tree == top_up.id and each.state is State.PAUSED]
        name = min(paused, key=lambda agent: agent.created).name if paused else top_up.id
        news = sanitise.one_line(f"{name} is paused: {top_up.pause.message}.")
        screen.err("\n".join(["", *(STDERR.paint(YELLOW, row) for row in wrap(news, (STDERR.width or 80) - 1))]))
        await keyboard.discard_typing()
        answer = await keyboard.ask(f"{wording.top_up(top_up.pause)}, and go on? [y/N]")
        return Decision((answer or "").lower() in ("y", "yes"))


async def _ask_approval(keyboard: Keyboard, approval: Approval) -> Decision | None:
    """Ctrl-D leaves the card open. Enter alone answers nothing."""
    rows = cards.card(approval, STDERR)
    screen.err("\n".join(["", *rows]))
    fits = (size := STDERR.size) is None or len(rows) + 2 <= size.lines
    await keyboard.discard_typing()
    choices, words = (_HOST_CHOICES, "yes or no") if approval.hosts else (_CHOICES, "yes, no or always")
    while (answer := await keyboard.ask(choices if fits else _TOO_TALL.format(words))) is not None:
        word, _, reason = answer.partition(" ")
        word = word.lower().rstrip(",:.")
        if word in ("n", "no"):
            return Decision(False, text=reason.strip() or await keyboard.ask("Why not? (Enter to skip)") or None)
        if answer.lower() in ("yes", "always") or (fits and answer.lower() in ("y", "a")):
            return Decision(True, always=word.startswith("a"))
    return None


async def _ask_question(keyboard: Keyboard, card: Approval) -> Decision | None:
    screen.err("\n".join(["", *cards.card(card, STDERR)]))
    await keyboard.discard_typing()
    prompt = f"Type {'a number or ' * bool(card.options)}your answer (- lets it decide):"
    return await _typed(keyboard, card, prompt)


async def _ask_plan(keyboard: Keyboard, card: Approval, *, is_shown: bool) -> Decision | None:
    screen.err("\n".join(["", *cards.card(card, STDERR, with_plan=not is_shown)]))
    await keyboard.discard_typing()
    return await _typed(keyboard, card, _PLAN_CHOICES)


async def _typed(keyboard: Keyboard, card: Approval, prompt: str) -> Decision | None:
    """None is for Ctrl-D, which leaves the card open. A command of the chat is not meant for the agent."""
    while (answer := await keyboard.ask(prompt)) is not None:
        if answer and (answer.startswith("!") or answer.split()[0].lower() in slash.COMMANDS):
            screen.err(STDERR.dim("Commands do not work here. Ctrl-D leaves the card open."))
        elif answer:
            return typed_decision(card, answer)
    return None
