"""A model writes LF whatever a file has. These functions give its text the file's own line ends."""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import accumulate

from fleetd.workspace.encoding import Replacement


def plain(text: str) -> str:
    return text.replace("\r\n", "\n")


def ending_like(old: str, new: str, otherwise: str = "\n") -> str:
    """`new`, where a line that was in `old` ends as it did there, and another ends like the line before it."""
    crlf, lf = old.count("\r\n"), old.count("\n")
    if not crlf and (lf or otherwise == "\n"):
        return new
    if crlf == lf:
        return plain(new).replace("\n", "\r\n")
    before = [(line.removesuffix("\r"), "\r\n" if line.endswith("\r") else "\n") for line in old.split("\n")[:-1]]
    *lines, unended = plain(new).split("\n")
    if len(lines) == len(before):
        return "".join(line + end for line, (_, end) in zip(lines, before, strict=True)) + unended
    tail = [unended]
    while lines and len(before) > 1 and lines[-1] == before[-1][0]:
        tail.append(lines.pop() + before.pop()[1])
    ends: dict[str, deque[str]] = defaultdict(deque)
    for line, end in before:
        ends[line].append(end)
    head, end = [], before[0][1]
    for line in lines:
        end = ends[line].popleft() if ends.get(line) else end
        head.append(line + end)
    return "".join((*head, *reversed(tail)))


def replacements(text: str, old: str, new: str) -> Iterator[Replacement]:
    """Each place of `old`, which is plain and matches either line end, and `new` with the line ends of that place."""
    flat = plain(text)
    # Where in `flat` a CR was dropped, so that a place in it can be found again in `text`.
    dropped = [place - 1 for place in accumulate(len(part) + 1 for part in text.split("\r\n")[:-1])]
    line_end, last_line_end = -1, text.rfind("\n")
    found = flat.find(old)
    while found >= 0:
        start, end, put = found, found + len(old), new
        if dropped:
            start, end = start + bisect_left(dropped, start), end + bisect_left(dropped, end)
            if line_end < min(start, last_line_end):
                line_end = text.find("\n", min(start, last_line_end))
            put = ending_like(text[start:end], new, "\r\n" if text.endswith("\r", 0, line_end) else "\n")
        yield start, end, put
        found = flat.find(old, found + len(old))
