"""Questions and plans. A permission request has only buttons, so words come from a form or from the next prompt."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from acp import RequestError, schema

from fleetctl.bridges.acp import calls, markdown
from fleetctl.bridges.acp.thread import Options, Thread
from fleetctl.session.prompt_queue import Decision
from fleetctl.term import cards, sanitise
from fleetctl.term.layout import clip
from fleetd.protocol.agents import Approval, Need
from fleetd_client.state import TreeState

_TITLE_CHARS = 200
# A client that answers by itself takes the first yes or the first no, so typing comes last.
_PLAN_OPTIONS: Options = {
    "yes": ("allow_once", "Yes, carry it out"),
    "no": ("reject_once", "No"),
    "type": ("reject_once", "Say what to change"),
}
_OTHER_OPTIONS: Options = {
    "no": ("reject_once", "Let the agent decide"),
    "type": ("allow_once", "Type another answer"),
}
_TYPE_ANSWER = "**Your next message answers this question** from {agent}. Send `-` to let it decide.\n\n{question}"
_TYPE_CHANGE = "**Say what to change** in the plan from {agent}. `yes` approves it, and `no` declines it."


def card_row(card: Approval, state: TreeState) -> dict[str, Any]:
    """The chat's own plan is its last message, so the row does not repeat it."""
    is_own, name = card.agent == state.root_id, sanitise.one_line(card.path[-1])
    if card.need is Need.QUESTION:
        title = f"Question{'' if is_own else f' from {name}'}: {sanitise.one_line(card.question or '')}"
    else:
        title = "Carry out the plan above?" if is_own else f"Carry out the plan of {name}?"
    return {
        "tool_call_id": calls.card_id(card.id),
        "title": clip(title, _TITLE_CHARS),
        "kind": "switch_mode" if card.need is Need.PLAN else "other",
        "content": calls.content(markdown.block("\n".join(cards.card(card, markdown.PANEL, with_plan=not is_own)))),
        "raw_input": {"plan": card.plan} if card.plan else {"question": card.question, "options": card.options},
    }


class QuestionAsker:
    """`awaited` is the card that the person's next prompt answers. The session sends that answer."""

    def __init__(self, thread: Thread, state: TreeState) -> None:
        self._thread, self._state = thread, state
        self._typing = asyncio.Lock()
        self._prompts = 0
        self.awaited: Approval | None = None

    @contextmanager
    def during_prompt(self) -> Iterator[None]:
        """A prompt says how to answer as it ends. It may be cancelled first, and then there is nothing to answer."""
        self._prompts += 1
        try:
            yield
        finally:
            self._prompts -= 1

    async def ask(self, card: Approval) -> Decision | None:
        """If the answer is to be typed, this does not return. It is cancelled when the card is settled."""
        with suppress(RequestError, ValueError):  # The editor cannot ask, or has answered with something else.
            has_form = card.need is Need.QUESTION and self._thread.has_forms
            if decision := await (self._ask_in_form(card) if has_form else self._ask_with_buttons(card)):
                return decision
        async with self._typing:
            try:
                self.awaited = card
                if not self._prompts:
                    await self.say_how_to_answer(card)
                self._state.notify()
                await self._state.until(lambda: False)
            finally:
                self.awaited = None
                self._state.notify()
        return None

    async def say_how_to_answer(self, card: Approval) -> None:
        agent = markdown.code(card.path[-1])
        lines = [
            card.question or "",
            *(f"{number}. {option}" for number, option in cards.numbered_options(card).items()),
        ]
        question = markdown.block("\n".join(markdown.wrapped(lines)))
        await self._thread.note((_TYPE_CHANGE if card.plan else _TYPE_ANSWER).format(agent=agent, question=question))

    async def _ask_with_buttons(self, card: Approval) -> Decision | None:
        answers = cards.numbered_options(card)
        if card.need is Need.PLAN:
            offered = _PLAN_OPTIONS
        elif answers:
            offered = {number: ("allow_once", sanitise.one_line(option)) for number, option in answers.items()}
            offered |= _OTHER_OPTIONS
        else:
            return None
        chosen = await self._thread.ask(card_row(card, self._state), offered)
        return None if chosen in (None, "type") else Decision(chosen != "no", text=answers.get(chosen or ""))

    async def _ask_in_form(self, card: Approval) -> Decision | None:
        """Words that come with a chosen option are added to it."""
        answers = cards.numbered_options(card)
        fields = {}
        if answers:
            options = [schema.EnumOption(const=key, title=sanitise.one_line(text)) for key, text in answers.items()]
            fields["option"] = schema.ElicitationStringPropertySchema(type="string", title="Choose", one_of=options)
        title = "Or type your answer" if answers else "Your answer"
        fields["text"] = schema.ElicitationStringPropertySchema(type="string", title=title)
        asker = "" if card.agent == self._state.root_id else f"{sanitise.one_line(card.path[-1])} asks: "
        match await self._thread.ask_in_form(calls.card_id(card.id), asker + (card.question or ""), fields):
            case schema.DeclineElicitationResponse():
                return Decision(False)
            case schema.AcceptElicitationResponse(content=dict(given)):
                parts = (answers.get(str(given.get("option"))), str(given.get("text") or "").strip())
                return Decision(True, text="\n".join(filter(None, parts))) if any(parts) else None
        return None
