"""Approvals and top-ups as permission requests. Each has a row of its own, which no other update touches."""

from contextlib import suppress
from typing import Any

from acp import RequestError, schema

from fleetctl.bridges.acp import calls, markdown, questions
from fleetctl.bridges.acp.thread import Options, Thread, new_id
from fleetctl.session.prompt_queue import Decision
from fleetctl.term import cards, sanitise, wording
from fleetd.protocol.agents import Approval, Need
from fleetd.protocol.figures import plural
from fleetd_client.state import Question, TopUp, TreeState

_TITLE_CHARS = 60
_TITLES = {Need.NETWORK: "Run with the network", Need.UNSANDBOXED: "Run outside the sandbox"}
_ANSWERED_IN_WORDS = (Need.QUESTION, Need.PLAN)
_Options = dict[schema.PermissionOptionKind, str]
_CARD_OPTIONS: _Options = {
    "allow_once": "Allow once",
    "allow_always": "Always allow this exact command in this tree",
    "reject_once": "Refuse",
}
_HOST_OPTIONS: _Options = {"allow_always": "Allow these hosts in this tree", "reject_once": "Refuse"}


def card_row(approval: Approval, state: TreeState) -> dict[str, Any]:
    """A title shows a command whole or not at all, because the start of a command says nothing about its end."""
    if approval.need in _ANSWERED_IN_WORDS:
        return questions.card_row(approval, state)
    command = markdown.code(approval.command)
    if len(command) > _TITLE_CHARS:
        command = f"a command of {plural(len(approval.command), 'character')}, shown in full on the card"
    hosts = ", ".join(map(markdown.code, approval.hosts))
    return {
        "tool_call_id": calls.card_id(approval.id),
        "title": f"Let this tree reach {hosts}" if hosts else f"{_TITLES[approval.need]}: {command}",
        "kind": "execute",
        "content": calls.content(markdown.block("\n".join(cards.card(approval, markdown.PANEL)))),
        "raw_input": {"command": approval.command},
    }


class EditorAsker:
    one_at_a_time = False

    def __init__(self, thread: Thread, state: TreeState) -> None:
        self._thread, self._state = thread, state
        self.questions = questions.QuestionAsker(thread, state)

    async def ask(self, question: Question) -> Decision | None:
        if isinstance(question, TopUp):
            return await self._ask_top_up(question)
        if question.need in _ANSWERED_IN_WORDS:
            return await self.questions.ask(question)
        return await self._request(card_row(question, self._state), _HOST_OPTIONS if question.hosts else _CARD_OPTIONS)

    async def left_open(self, question: Question, problem: str | None) -> None:
        if isinstance(question, Approval):
            row = card_row(question, self._state)
            why = markdown.code(problem) if problem else "The editor gave no answer."
            advice = calls.content(f"{why}\n{markdown.block(cards.how_to_answer(question))}")
            update = schema.ToolCallProgress(tool_call_id=row["tool_call_id"], content=row["content"] + advice)
            await self._thread.send(update)
        elif problem:
            await self._thread.note(markdown.code(problem))

    async def _ask_top_up(self, top_up: TopUp) -> Decision | None:
        offer, decision = wording.top_up(top_up.pause), None
        row: dict[str, Any] = {
            "tool_call_id": f"top-up-{new_id()}",
            "title": f"The wallet is empty. {offer}, and go on?",
            "kind": "other",
            "content": calls.content(f"Paused: {sanitise.one_line(top_up.pause.message)}."),
        }
        await self._thread.send(schema.ToolCallStart(status="pending", **row))
        try:
            return (decision := await self._request(row, {"allow_once": offer, "reject_once": "Stay paused"}))
        finally:
            stays = self._state.is_open(top_up) and not (decision and decision.allow)
            ending = calls.ending("Still paused." if stays else "The work goes on.", failed=stays)
            await self._thread.send(schema.ToolCallProgress(tool_call_id=row["tool_call_id"], **ending))

    async def _request(self, row: dict[str, Any], offered: _Options) -> Decision | None:
        """An editor that cannot ask, or that answers with something else, has not said yes."""
        options: Options = {kind: (kind, name) for kind, name in offered.items()}
        with suppress(RequestError, ValueError):
            if chosen := await self._thread.ask(row, options):
                return Decision(chosen != "reject_once", always=chosen == "allow_always")
        return None
