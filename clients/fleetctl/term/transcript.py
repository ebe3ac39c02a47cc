"""A conversation, as `log` shows it. Whatever a model or a tool wrote is indented, so it cannot pass for a heading."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from fleetctl.term import attachments, sanitise, wording
from fleetctl.term.layout import clip, wrap_indented
from fleetctl.term.screen import BOLD, CYAN, DIM, GREEN, PLAIN, RED, STDOUT
from fleetd.protocol.figures import plural

if TYPE_CHECKING:
    from fleetd.protocol.results import LogLine

_RESULT_LINES = 6
_SENDERS = {"owner": "you", "wakeup": "wakeup", "job": "job", "fleetd": "fleetd"}


class Transcript:
    def __init__(self, *, full: bool) -> None:
        self._full = full
        self._turn: int | None = None
        self._steps = 0
        self._titles: dict[str, str] = {}

    def rows(self, line: LogLine) -> list[str]:
        heading = []
        if line.turn != self._turn:
            self._turn, self._steps = line.turn, 0
            when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(line.at))
            heading = [STDOUT.dim(f"── turn {self._turn}, {when}")]
        return heading + self._body(line)

    def _body(self, line: LogLine) -> list[str]:
        text = line.text or ""
        match line.type:
            case "mail":
                source, sender = line.source or "", sanitise.one_line(line.sender or "")
                who = _SENDERS.get(source) or f"{'outcome of' if source == 'outcome' else 'agent'} {sender}"
                return [
                    STDOUT.paint(GREEN, f"{who}:"),
                    *_indented("\n".join([text, *map(attachments.label, line.attachments or ())])),
                ]
            case "said":
                return [STDOUT.paint(BOLD, "model:"), *_indented(text)]
            case "thinking" if self._full:
                return [STDOUT.dim("thinking:"), *_indented(text, DIM)]
            case "tool_call":
                self._titles[line.call or ""] = called = sanitise.one_line(line.title or line.name or "")
                title = STDOUT.paint(CYAN, f"→ {called}")
                return [title, *_indented(sanitise.as_json(line.input, 2), DIM)] if self._full else [title]
            case "tool_result":
                arrow, colour = ("✗", RED) if line.is_error else ("←", DIM)
                title = clip(f"{arrow} {self._titles.pop(line.call or '', '')}", min(STDOUT.width or 60, 60))
                return [STDOUT.paint(colour, title), *self._result(text, colour)]
            case "step" if line.cost:
                self._steps += 1
                dropped = f" ({sanitise.one_line(text)})" if text else ""
                return [STDOUT.dim(f"· step {self._steps}: {wording.spend(line.cost)}{dropped}")]
            case "compacted":
                return [STDOUT.dim("── the conversation was replaced by a summary"), *_indented(text, DIM)]
        return []

    def _result(self, text: str, colour: str) -> list[str]:
        if self._full:
            return _indented(text, colour)
        lines, room = text.splitlines(), (STDOUT.width or 200) - 2
        shown = [clip(sanitise.prose(line[: room + 1]).expandtabs(4), room) for line in lines[:_RESULT_LINES]]
        if (more := len(lines) - _RESULT_LINES) > 0:
            shown.append(f"… {plural(more, 'more line')} (--full)")
        return _indented("\n".join(shown), colour)


def _indented(text: str, colour: str = PLAIN) -> list[str]:
    rows = sanitise.prose(text).splitlines()
    if width := STDOUT.width:
        rows = [row for line in rows for row in wrap_indented(line.expandtabs(4), max(width - 2, 8))]
    return [f"  {STDOUT.paint(colour, row)}" if row else "" for row in rows]
