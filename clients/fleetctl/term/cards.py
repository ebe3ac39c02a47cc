"""The approval card. Nothing that an agent writes can pass for a part of it, or push the command out of sight."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from fleetctl.term import sanitise
from fleetctl.term.layout import clip, rows_of, wrap
from fleetctl.term.screen import BOLD, RED, YELLOW, Screen
from fleetd.protocol.figures import plural

if TYPE_CHECKING:
    from fleetd.protocol.agents import Approval

_REASON_CHARS = 300
_LABEL = 10
_NEEDS = {"network": "use the network", "unsandboxed": "run outside the sandbox"}


def card(approval: Approval, screen: Screen) -> list[str]:
    """Return rows that fit the screen.

    The agent's words come first, so that fleetd's warning is next to the question.
    """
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
    return f"Allow with: fleetctl approve {approval.id}\nRefuse with: fleetctl approve {approval.id} --deny"
