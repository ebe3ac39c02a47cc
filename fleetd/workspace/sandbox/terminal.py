"""Reducing a command's output to what a terminal would have shown: no colours, and only a progress bar's last frame.

A full emulator has a screen of a fixed size, which would wrap and lose lines. This keeps every line, and lets the
cursor go back only over the newest ones. So its time is proportional to the output, and its memory is bounded.
"""

import codecs
import re

_ROWS = 200  # how far up the cursor can go
_COLUMNS = 4096  # how much of a longer line can still be overwritten
_FARTHEST = 250  # how far to the right an escape sequence can move the cursor, past the text
_LONGEST_SEQUENCE = 4096
_PLAIN_CHARS = 1 << 15

_UNSEEN = re.compile(r"\x1b\[[0-9;:]*m|\x1b[\]P^_X][^\a\x1b\n]*(?:\a|\x1b\\)|\x1b[ -/]+[0-~]|\a")
_UNFINISHED = re.compile(r"\x1b(?:\[[0-?]*[ -/]*|[\]P^_X][^\a\x1b\n]*\x1b?|[ -/]*)\Z")
_TOKEN = re.compile(r"([^\r\n\b\x1b]+)|\x1b\[([0-?]*)[ -/]*([@-~])|\x1b[0-~]?|[\r\n\b]")
_SHORT_FORMS = {"\x1b7": "s", "\x1b8": "u", "\x1bM": "A"}


class Terminal:
    """`feed` returns the text that can no longer change. `rest` is what follows that at this moment."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""
        self._rows: list[list[str]] = [[]]
        self._plain = ""  # It follows the rows, and is only split into rows if something moves the cursor.
        self._row = self._column = 0
        self._saved = (0, 0)
        self._final: list[str] = []

    def feed(self, data: bytes) -> str:
        text = self._unfinished + self._decoder.decode(data)
        if _has_controls(text):
            unfinished = _UNFINISHED.search(text, max(len(text) - _LONGEST_SEQUENCE, 0))
            cut = unfinished.start() if unfinished else len(text)
            text, self._unfinished = _UNSEEN.sub("", text[:cut]).replace("\r\n", "\n"), text[cut:]
        text, self._plain = self._plain + text, ""
        if not _has_controls(text) and (self._row, self._column) == (len(self._rows) - 1, len(self._rows[-1])):
            text, self._plain = "", self._pass_over(text)
        for token in _TOKEN.finditer(text):
            if token[1]:
                self._write(token[1])
            elif token[3]:
                self._obey(token[3], token[2])
            else:
                self._control(token[0])
        self._settle(len(self._rows) - _ROWS)
        final, self._final = "".join(self._final), []
        return final

    def rest(self) -> str:
        return "\n".join(map("".join, self._rows)) + self._plain + "\ufffd" * bool(self._decoder.getstate()[0])

    def _pass_over(self, text: str) -> str:
        """Make the plain text final that has scrolled out of reach, and return the rest."""
        near = text[-_PLAIN_CHARS:]
        if len(near) - near.rfind("\n") > 2 * _COLUMNS:
            near = near[-_COLUMNS:]
        if near.count("\n") >= _ROWS:
            near = near[len(near.rsplit("\n", _ROWS)[0]) + 1 :]
        if len(near) < len(text):
            self._settle(self._row)
            self._final += (*self._rows[0], text[: len(text) - len(near)])
            self._rows, self._column = [[]], 0
        return near

    def _write(self, text: str) -> None:
        line = self._rows[self._row]
        line += " " * (self._column - len(line))
        line[self._column : self._column + len(text)] = text
        self._column += len(text)
        if self._column > 2 * _COLUMNS:
            self._settle(self._row)
            self._final.append("".join(line[: self._column - _COLUMNS]))
            del line[: self._column - _COLUMNS]
            self._column = _COLUMNS

    def _control(self, token: str) -> None:
        if token == "\n":
            self._row, self._column = self._row + 1, 0
            if self._row == len(self._rows):
                self._rows.append([])
        elif token == "\r":
            self._column = 0
        elif token == "\b":
            self._column = max(self._column - 1, 0)
        elif token in _SHORT_FORMS:
            self._obey(_SHORT_FORMS[token], "")

    def _obey(self, command: str, argument: str) -> None:
        """Clearing the whole screen is not obeyed: what it would take away is still in a terminal's scrollback."""
        number = int(argument) if argument.isdigit() and len(argument) < 9 else 0
        line, count = self._rows[self._row], number or 1
        if command in "AFBE":
            self._go_to(self._row + (-count if command in "AF" else count), self._column if command in "AB" else 0)
        elif command in "CDG":
            self._go_to(self._row, {"C": self._column + count, "D": self._column - count, "G": count - 1}[command])
        elif command == "K" and number == 1:
            line[: self._column + 1] = " " * min(self._column + 1, len(line))
        elif command == "K" or (command == "J" and not number):
            del line[0 if number else self._column :]
            if command == "J":
                del self._rows[self._row + 1 :]
        elif command == "s" and not argument:
            self._saved = (self._row, self._column)
        elif command == "u" and not argument:
            self._go_to(*self._saved)

    def _go_to(self, row: int, column: int) -> None:
        self._row = max(min(row, len(self._rows) - 1), len(self._rows) - _ROWS, 0)
        self._column = max(min(column, max(len(self._rows[self._row]), _FARTHEST)), 0)

    def _settle(self, rows: int) -> None:
        """Make the oldest rows final."""
        if (rows := min(rows, self._row)) > 0:
            self._final += ("".join(line) + "\n" for line in self._rows[:rows])
            del self._rows[:rows]
            self._row, self._saved = self._row - rows, (self._saved[0] - rows, self._saved[1])


def _has_controls(text: str) -> bool:
    return "\r" in text or "\x1b" in text or "\b" in text or "\a" in text
