"""What is shown below a tool call: the diff of an edit, or the end of a command's output."""

import re

from fleetctl.chat import rows
from fleetctl.term import sanitise
from fleetctl.term.layout import cells, clip, rows_of
from fleetctl.term.screen import DIM, GREEN, PLAIN, RED, STDERR
from fleetd.protocol.events import ToolResultEvent

_MARGIN = "  │ "
_TAIL_LINES = 5
_FAILED_TAIL_LINES = 8
_ROWS_PER_LINE = 3
_MOST_OWN_ROWS = 600
_SUCCESS = "[exit status 0]"
_HUNK = re.compile(r"@@ -(\d+),\d+ \+(\d+),\d+ @@")
_COLOURS = {"+": GREEN, "-": RED, " ": DIM}


def of_result(tool: str, result: ToolResultEvent) -> list[str]:
    if result.diff:
        return _diff(result.diff)
    if tool == "bash" and (not result.is_error or result.text.endswith("]") or "\n" in result.text or result.tail):
        return _tail(result)
    return [rows.line(f"✗ {result.text}", RED)] if result.is_error and result.text else []


def row(line: str, colour: str = DIM) -> str:
    room = rows.width() - len(_MARGIN)
    return STDERR.dim(_MARGIN) + STDERR.paint(colour, clip(_plain(line[: 4 * room]), room))


def whole(output: str) -> list[str]:
    """The output of the person's own command. Long lines are wrapped, and only a flood loses its middle."""
    room, lines = rows.width() - len(_MARGIN), output.split("\n") if output else []
    shown = [row(part, PLAIN) for line in lines for part in rows_of(_plain(line), room)]
    half = _MOST_OWN_ROWS // 2
    return shown if len(shown) <= _MOST_OWN_ROWS else [*shown[:half], row("…"), *shown[-half:]]


def _plain(line: str) -> str:
    return sanitise.prose(line).expandtabs(4)


def _tail(result: ToolResultEvent) -> list[str]:
    lines = [line for line in (result.tail or result.text).split("\n") if line.strip() and line != _SUCCESS]
    ending = []
    if result.is_error and lines and lines[-1].startswith("[") and lines[-1].endswith("]"):
        ending = [rows.line(f"✗ {lines.pop()[1:-1]}", RED)]
    most = _FAILED_TAIL_LINES if result.is_error else _TAIL_LINES
    return [*[row("…")] * (len(lines) > most), *map(row, lines[-most:]), *ending]


def _diff(diff: str) -> list[str]:
    """Each line has its number in the new file, or in the old one if it was removed."""
    numbered: list[tuple[int, str, str]] = []
    old = new = 0
    for line in diff.split("\n"):
        if hunk := _HUNK.match(line):
            old, new = int(hunk[1]), int(hunk[2])
            numbered += [(0, "", "")] * bool(numbered)
        elif (mark := line[:1]) in _COLOURS:
            numbered.append((old if mark == "-" else new, mark, _plain(line[1:])))
            old, new = old + (mark != "+"), new + (mark != "-")
        else:
            numbered.append((0, "", sanitise.one_line(line[1:])))
    digits = len(str(max(number for number, _, _ in numbered)))
    room = max(rows.width() - len(_MARGIN) - digits - 3, 4)
    code = [text for _, mark, text in numbered if mark and text.strip()]
    # Indentation that every line has would only push the change off a narrow screen.
    is_wide = any(cells(text) > room for text in code)
    indent = min(len(text) - len(text.lstrip(" ")) for text in code) if is_wide else 0
    shown: list[str] = []
    for number, mark, text in numbered:
        if not mark:
            shown.append(row(f"… {text}".rstrip()))
            continue
        parts = rows_of(clip(text[indent:], room * (1 if mark == " " else _ROWS_PER_LINE)), room)
        for index, part in enumerate(parts):
            label = " " * digits if index else str(number).rjust(digits)
            body = f"{' ' if index else mark} {part}".rstrip()
            shown.append(STDERR.dim(f"{_MARGIN}{label} ") + STDERR.paint(_COLOURS[mark], body))
    return shown
