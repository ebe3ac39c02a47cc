"""Approvals and top-ups as permission requests. Each has a row of its own, which no other update touches."""

from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import msgspec
from acp import RequestError, schema

from fleetctl.bridges.acp import calls, markdown
from fleetctl.bridges.acp.thread import Thread, new_id
from fleetctl.session.racing import first_of
from fleetctl.term import cards, sanitise, wording
from fleetctl.term.screen import Screen
from fleetd.protocol.agents import Approval, Need, Pause
from fleetd.protocol.errors import FleetError
from fleetd.protocol.figures import plural
from fleetd_client.async_client import AsyncClient

_TITLE_CHARS = 60
_TITLES = {Need.NETWORK: "Run with the network", Need.UNSANDBOXED: "Run outside the sandbox"}
_ANSWERS: dict[schema.PermissionOptionKind, str] = {
    "allow_once": "Allow once",
    "allow_always": "Always allow this exact command in this tree",
    "reject_once": "Refuse",
}


class _Panel(Screen):
    """Narrow, because a code block scrolls sideways and would hide the end of a long row."""

    has_colour = False
    width = 56


async def _ask(thread: Thread, row: dict[str, Any], answers: dict[schema.PermissionOptionKind, str]) -> str | None:
    """The kind of the answer. None if there was none: an editor that cannot ask has not said yes."""
    await thread.send(schema.ToolCallStart(status="pending", **row))
    options = [schema.PermissionOption(option_id=kind, name=name, kind=kind) for kind, name in answers.items()]
    with suppress(RequestError, ValueError):
        if (chosen := await thread.ask(schema.ToolCallUpdate(**row), options)) in answers:
            return chosen
    return None


def _row(approval: Approval) -> dict[str, Any]:
    """A title shows a command whole or not at all, since its start says nothing of its end."""
    command = markdown.code(approval.command)
    if len(command) > _TITLE_CHARS:
        command = f"a command of {plural(len(approval.command), 'character')}, shown in full on the card"
    return {
        "tool_call_id": f"approval-{approval.id}",
        "title": f"{_TITLES[approval.need]}: {command}",
        "kind": "execute",
        "content": calls.content(markdown.block("\n".join(cards.card(msgspec.to_builtins(approval), _Panel(1))))),
        "raw_input": {"command": approval.command},
    }


async def put_approval(
    thread: Thread, fleet: AsyncClient, approval: Approval, closed: Callable[[], Coroutine[Any, Any, bool | None]]
) -> None:
    """`closed` gives the card's fate, whoever decides it. A question that is still open then is withdrawn."""
    row = _row(approval)

    async def answer_here() -> bool | None:
        problem = "The editor gave no answer."
        if chosen := await _ask(thread, row, _ANSWERS):
            try:
                await fleet.approve(approval.id, allow=chosen != "reject_once", always=chosen == "allow_always")
                return chosen != "reject_once"
            except (FleetError, ConnectionError) as error:
                problem = markdown.code(str(error))
        advice = calls.content(f"{problem}\n{markdown.block(cards.how_to_answer(msgspec.to_builtins(approval)))}")
        await thread.send(schema.ToolCallProgress(tool_call_id=row["tool_call_id"], content=row["content"] + advice))
        return await closed()

    allowed = await first_of(closed(), answer_here())
    await thread.send(schema.ToolCallProgress(tool_call_id=row["tool_call_id"], status=calls.ending(not allowed)))


async def ask_top_up(thread: Thread, pause: Pause, over: Coroutine[Any, Any, None]) -> bool | None:
    """None if `over` came first, because the tree was resumed or stopped from elsewhere."""
    offer = wording.top_up(pause.add_tokens, pause.add_usd)
    row: dict[str, Any] = {
        "tool_call_id": f"top-up-{new_id()}",
        "title": f"The wallet is empty. {offer}, and go on?",
        "kind": "other",
        "content": calls.content(f"Paused: {sanitise.one_line(pause.message)}."),
    }

    async def answer_here() -> bool | None:
        return await _ask(thread, row, {"allow_once": offer, "reject_once": "Stay paused"}) == "allow_once"

    answer = await first_of(over, answer_here())
    await thread.send(schema.ToolCallProgress(tool_call_id=row["tool_call_id"], status=calls.ending(answer is False)))
    return answer
