"""The cards. Nothing that an agent writes can pass for a part of it, or push the command out of sight."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from fleetctl.term import sanitise
from fleetctl.term.layout import clip, rows_of, wrap, wrap_indented
from fleetctl.term.screen import BOLD, CYAN, RED, YELLOW, Screen
from fleetd.protocol.figures import plural

if TYPE_CHECKING:
    from fleetd.protocol.agents import Approval

_REASON_CHARS = 300
_LABEL = 10
_PROSE_WIDTH = 110
_NEEDS = {"network": "use the network", "unsandboxed": "run outside the sandbox"}


def card(approval: Approval, screen: Screen, *, with_plan: bool = True) -> list[str]:
    """Return rows that fit the screen. A view that has just shown a plan can leave it out.

    The agent's words come first, so that fleetd's warning is next to the question.
    """
    if approval.need in ("question", "plan"):
        return _card_with_text(approval, screen, with_plan=with_plan)
    width = max((screen.width or 100) - _LABEL - 3, 8)
    colour = RED if approval.need == "unsandboxed" else YELLOW
    edge = screen.paint(colour, "┃ ")

    def field(label: str, text: str, paint: str = "") -> list[str]:
        return [
            f"{edge}{('' if index else label):<{_LABEL}}{screen.paint(paint, row)}"
            for index, row in enumerate(wrap(text, width))
        ]

    command = approval.command
    question = "this tree reach these hosts" if approval.hosts else f"this command {_NEEDS.get(approval.need, 'run')}"
    title = f"Approval {approval.id}: may {question}?"
    rows = [edge + screen.bold(row) for row in wrap(title, width + _LABEL)]
    rows += field("Agent", " > ".join(sanitise.exact(name) for name in approval.path))
    rows += field("Reason", clip(sanitise.one_line(approval.reason), _REASON_CHARS))
    rows += field("Folder", sanitise.exact(approval.cwd))
    shown = _command_rows(command, width)
    rows += [f"{edge}{gutter}{screen.paint(BOLD, row)}" for gutter, row in shown]
    if len(shown) > 1:
        size = f"{plural(command.count(chr(10)) + 1, 'line')}, {plural(len(command), 'character')}"
        rows += field("Length", size)
    if approval.hosts:
        rows += field("Hosts", sanitise.exact(", ".join(approval.hosts)), BOLD)
    return rows + field("Warning", sanitise.one_line(approval.warning), colour)


def _card_with_text(approval: Approval, screen: Screen, *, with_plan: bool) -> list[str]:
    """The agent's words stand behind a bar of their own."""
    width, edge = max(min(screen.width or 100, _PROSE_WIDTH) - 3, 12), screen.paint(CYAN, "┃ ")

    def field(label: str, text: str) -> list[str]:
        rows = wrap(text, max(width - len(label), 8))
        return [f"{' ' * len(label) if index else label}{row}" for index, row in enumerate(rows)]

    is_plan = approval.need == "plan"
    title = f"Plan {approval.id}: carry out {'this plan' if with_plan else 'the plan above'}?" if is_plan else None
    rows = [screen.bold(row) for row in wrap(title or f"Question {approval.id}", width)]
    rows += field("Agent   ", " > ".join(sanitise.exact(name) for name in approval.path))
    if is_plan:
        rows += field("Folder  ", sanitise.exact(approval.cwd))
    text = sanitise.prose(approval.question or (with_plan and approval.plan) or "").expandtabs(4).strip("\n")
    rows += [f"{screen.dim('│')} {row}" for line in text.splitlines() for row in wrap_indented(line, width - 2)]
    for number, option in numbered_options(approval).items():
        rows += field(f"  {number}. ", sanitise.one_line(option))
    if approval.warning:
        rows += [screen.paint(YELLOW, row) for row in wrap(sanitise.one_line(approval.warning), width)]
    return [edge + row for row in rows]


def numbered_options(approval: Approval) -> dict[str, str]:
    return {str(number): option for number, option in enumerate(approval.options, 1)}


def chosen_answer(approval: Approval, typed: str) -> str:
    """The number of an option stands for that option, unless it is itself one of the options."""
    return typed if typed in approval.options else numbered_options(approval).get(typed.strip(), typed)


def _command_rows(command: str, width: int) -> list[tuple[str, str]]:
    """Each line begins with its number, and a wrapped row has none. A long run of spaces is shown as a count."""
    lines = [(number, line) for number, line in enumerate(command.split("\n"), 1) if line.strip(" ")]
    rows = []
    for number, line in lines:
        text = re.sub(" {17,}", lambda run: f" [{len(run[0]):,} spaces] ", sanitise.exact(line))
        label = f"{number} │" if "\n" in command else "$"
        for index, row in enumerate(rows_of(text, width)):
            rows.append((f"{'┆' if index else label:>{_LABEL - 1}} ", row))
    return rows


def card_with_advice(approval: Approval, screen: Screen) -> str:
    """The card, for where it cannot be answered in place."""
    return "\n".join([*card(approval, screen), how_to_answer(approval)])


def how_to_answer(approval: Approval) -> str:
    command = f"fleetctl approve {approval.id}"
    if approval.need == "question":
        answer = "NUMBER_OR_TEXT" if approval.options else "TEXT"
        return f"Answer with: {command} -m {answer}\nDecline with: {command} --deny"
    if approval.need == "plan":
        return f"Approve with: {command}\nRevise with: {command} --deny -m TEXT\nDecline with: {command} --deny"
    return f"Allow with: {command}\nRefuse with: {command} --deny"
