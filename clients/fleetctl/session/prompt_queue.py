"""The one flow for cards and top-ups: ask the person, send the answer, and drop what is settled elsewhere."""

import asyncio
from collections.abc import Callable
from contextlib import nullcontext
from typing import NoReturn, Protocol

from msgspec import Struct

from fleetctl.session.first_of import first_of
from fleetctl.term.cards import chosen_answer
from fleetd.protocol.agents import Approval, Need
from fleetd.protocol.errors import FleetError
from fleetd_client.async_client import AsyncClient
from fleetd_client.state import Question, TopUp, TreeState

_YES = ("y", "yes", "ok", "go ahead")


class Decision(Struct):
    """`text` is a note, the answer to a question, or with a no what to change in a plan."""

    allow: bool
    always: bool = False
    text: str | None = None


def typed_decision(card: Approval, typed: str) -> Decision:
    """What a person's words mean as the answer to a question or a plan.

    Only a yes that stands alone gives write access, so "yes, but keep the old API" has the plan revised.
    """
    if card.need is Need.QUESTION:
        return Decision(False) if typed == "-" else Decision(True, text=chosen_answer(card, typed))
    word = typed.lower().rstrip(".!")
    return Decision(word in _YES) if word in (*_YES, "n", "no") else Decision(False, text=typed)


class Asker(Protocol):
    """How one kind of client shows a question."""

    one_at_a_time: bool

    async def ask(self, question: Question) -> Decision | None:
        """None means that there was no answer. This is cancelled if the question is settled elsewhere."""

    async def left_open(self, question: Question, problem: str | None) -> None:
        """Say how to answer later. `problem` is why the daemon did not take the answer, if one was given."""


class PromptQueue:
    def __init__(self, fleet: AsyncClient, state: TreeState, asker: Asker) -> None:
        self._fleet, self._state, self._asker = fleet, state, asker
        self._turn_to_ask = asyncio.Lock() if asker.one_at_a_time else nullcontext()
        self._asked: dict[str, Question] = {}
        self._asking: set[asyncio.Task[bool]] = set()
        self._shown: list[Question] = []  # those that have been on the screen since the last `ask_again`

    async def run(self, wanted: Callable[[Question], bool] = lambda question: True) -> NoReturn:
        """Ask each wanted question once, when it opens."""
        state = self._state

        def due() -> dict[str, Question]:
            return {id: each for id, each in state.questions.items() if wanted(each)} if state.caught_up else {}

        try:
            while True:
                await state.until(lambda: due() != self._asked or any(task.done() for task in self._asking))
                for task in [task for task in self._asking if task.done()]:
                    self._asking.remove(task)
                    task.result()
                asked, self._asked = self._asked, due()
                for question in self._asked.values():
                    if asked.get(question.id) != question:
                        self._asking.add(task := asyncio.create_task(self.put(question)))
                        task.add_done_callback(lambda _: state.notify())
        finally:
            tasks, self._asking, self._asked = self._asking, set(), {}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def ask_again(self) -> None:
        """Make `run` repeat the questions that the person put off."""
        self._asked = {id: question for id, question in self._asked.items() if question not in self._shown}
        self._shown.clear()
        self._state.notify()

    async def put(self, question: Question) -> bool:
        """Ask one question. Returns True once it is settled, here or elsewhere, and False if it stays open."""

        def settled() -> bool:
            return not self._state.is_open(question)

        if isinstance(question, TopUp) and not question.pause.takes_top_up:
            return settled()
        async with self._turn_to_ask:
            decision = None if settled() else await first_of(self._state.until(settled), self._ask(question))
            problem = None
            try:
                if decision is not None and not settled() and await self._send(question, decision):
                    await self._state.until(settled)
            except (FleetError, ConnectionError) as error:
                problem = str(error)
            if not settled():
                await self._asker.left_open(question, problem)
            return settled()

    async def _ask(self, question: Question) -> Decision | None:
        """The person can call for a question again as soon as it leaves the screen, which is before `put` returns."""
        decision = await self._asker.ask(question)
        self._shown.append(question)
        return decision

    async def _send(self, question: Question, decision: Decision) -> bool:
        """Returns False for a top-up that was declined, which the daemon does not need to hear about."""
        if not isinstance(question, TopUp):
            await self._fleet.approve(question.id, allow=decision.allow, text=decision.text, always=decision.always)
        elif decision.allow:
            await self._fleet.resume(question.id, add_tokens=question.pause.add_tokens, add_usd=question.pause.add_usd)
        return decision.allow or not isinstance(question, TopUp)
