"""The start of an edit as a unified diff, for a person who is watching."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher

from fleetd.protocol.figures import plural
from fleetd.workspace.encoding import BOM, plain, shared_end, shared_start

MOST_LINES = 14
_LINE_CHARS = 240
_LEAD_CHARS = 30
_COMPARED_LINES = 500  # the comparison can take quadratic time


def short_diff(old_text: str, new_text: str) -> str:
    """Hunks with one line of context. If there is more, a last line that starts with a backslash says so."""
    skipped, old, new = _near_the_change(plain(old_text), plain(new_text))
    start = max(shared_start(old, new) - 1, 0)
    old, new, start = old[start:], new[start:], skipped + start
    if (end := shared_end(old[1:], new[1:]) - 1) > 0:
        old, new = old[:-end], new[:-end]
    groups = list(SequenceMatcher(None, old[:_COMPARED_LINES], new[:_COMPARED_LINES]).get_grouped_opcodes(1))
    if is_cut := max(len(old), len(new)) > _COMPARED_LINES:
        groups = groups[:-1] or groups  # the last may only show where the comparison stopped
    lines = []
    for group in groups:
        (_, a, _, b, _), (_, _, a_end, _, b_end) = group[0], group[-1]
        lines.append(f"@@ -{start + a + (a_end > a)},{a_end - a} +{start + b + (b_end > b)},{b_end - b} @@")
        for kind, a, a_end, b, b_end in group:
            lines += _marked(old[a:a_end], new[b:b_end], is_same=kind == "equal")
    shown = lines[:MOST_LINES]
    if shown and shown[-1].startswith("@@"):
        shown.pop()
    if (rest := sum(line[0] in "+-" for line in lines[len(shown) :])) or is_cut:
        shown.append("\\ more changes" if is_cut else f"\\ {plural(rest, 'more changed line')}")
    return "\n".join(shown)


def _near_the_change(old: str, new: str) -> tuple[int, list[str], list[str]]:
    """How many lines are left out at the start, and the lines of each text, without those far from any change."""
    head = shared_start(old, new)
    tail = min(shared_end(old, new), len(old) - head, len(new) - head)
    start = old.rfind("\n", 0, max(old.rfind("\n", 0, head), 0)) + 1
    kept = re.compile(r"(?:.*\n){3}").match(old, len(old) - tail)
    cut = len(old) - kept.end() if kept else 0
    return old.count("\n", 0, start), _lines(old[start : len(old) - cut]), _lines(new[start : len(new) - cut])


def _lines(text: str) -> list[str]:
    return text.removeprefix(BOM).removesuffix("\n").split("\n") if text else []


def _marked(old: list[str], new: list[str], *, is_same: bool) -> Iterator[str]:
    """One long line that was changed is shown from just before the change."""
    skipped = 0
    if not is_same and len(old) == len(new) == 1 and (same := shared_start(old[0], new[0])) > _LINE_CHARS // 2:
        skipped = same - _LEAD_CHARS
    for mark, lines in [(" ", old)] if is_same else [("-", old), ("+", new)]:
        for line in lines:
            end = skipped + _LINE_CHARS
            yield f"{mark}{'…' * bool(skipped)}{line[skipped:end]}{'…' * (len(line) > end)}"
