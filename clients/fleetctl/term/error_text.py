"""Breaking an error message into rows, in such a way that its commands and paths can still be copied."""

import os
import re
from collections.abc import Iterator

import wcwidth

# A word with the spaces before it. A command counts as one word, if it is in backticks or ends the line after a colon.
_WORD = re.compile(r"(?<=:) +(?:fleetctl|journalctl|sudo) .*|\s*(?:`[^`]*`|\S)+")
_MOST_WORDS_IN_A_PATH = 8


def wrapped(message: str, width: int) -> str:
    """A word that is wider than a row stays whole. The terminal continues it, and copies it as one line."""
    rows = []
    for line in message.split("\n"):
        row = ""
        for word in _words(line.rstrip()):
            if row and wcwidth.width(row + word, control_codes="ignore") > width:
                rows.append(row)
                row = word.lstrip()
            else:
                row += word
        rows.append(row)
    return "\n".join(rows)


def _words(line: str) -> Iterator[str]:
    words: list[str] = _WORD.findall(line)
    start = 0
    while start < len(words):
        ends = range(min(start + _MOST_WORDS_IN_A_PATH, len(words)), start + 1, -1)
        end = next((end for end in ends if _is_one_path(words[start:end])), start + 1)
        yield "".join(words[start:end])
        start = end


def _is_one_path(words: list[str]) -> bool:
    """Only the disk can tell whether a space is part of a path. A missing file is known by its folder."""
    path = "".join(words).lstrip(" ('\"").rstrip(".,:;)'\"")
    return os.path.isabs(path) and os.path.lexists(os.path.dirname(path) if "/" in words[-1] else path)
