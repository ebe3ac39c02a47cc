"""The start of an edit as a unified diff, for a person who is watching."""

from collections.abc import Iterator
from difflib import SequenceMatcher

from fleetd.protocol.figures import plural
from fleetd.workspace.encoding import BOM

MOST_LINES = 14
_LINE_CHARS = 240
_LEAD_CHARS = 30
_COMPARED_LINES = 500  # the comparison can take quadratic time


def short_diff(old_text: str, new_text: str) -> str:
    """Hunks with one line of context. If there is more, a last line that starts with a backslash says so."""
    old, new = _lines(old_text), _lines(new_text)
    start = max(_in_common(old, new) - 1, 0)
    old, new = old[start:], new[start:]
    if (end := _in_common(old[:0:-1], new[:0:-1]) - 1) > 0:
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


def _lines(text: str) -> list[str]:
    return text.removeprefix(BOM).replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []


def _in_common(one: list[str] | str, other: list[str] | str) -> int:
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def _marked(old: list[str], new: list[str], *, is_same: bool) -> Iterator[str]:
    """One long line that was changed is shown from just before the change."""
    skipped = 0
    if not is_same and len(old) == len(new) == 1 and (same := _in_common(old[0], new[0])) > _LINE_CHARS // 2:
        skipped = same - _LEAD_CHARS
    for mark, lines in [(" ", old)] if is_same else [("-", old), ("+", new)]:
        for line in lines:
            end = skipped + _LINE_CHARS
            yield f"{mark}{'…' * bool(skipped)}{line[skipped:end]}{'…' * (len(line) > end)}"
