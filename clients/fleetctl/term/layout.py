"""Fitting sanitised text into columns."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from fleetctl.term import sanitise
from fleetctl.term.screen import BOLD, PLAIN, STDOUT, Screen

Cell = str | tuple[str, str]
# ASCII and the symbols that fleetctl itself draws. Importing wcwidth for these would slow a quick command down.
_ONE_COLUMN_EACH = re.compile("[ -~├└│─…·→←✗]*")


def cells(text: str) -> int:
    """How many columns the text takes."""
    if text.isascii() or _ONE_COLUMN_EACH.fullmatch(text):
        return len(text)
    import wcwidth

    return wcwidth.width(text, control_codes="ignore")


def rows_of(text: str, width: int) -> Iterator[str]:
    """The text cut into pieces of at most `width` columns, with nothing dropped."""
    if len(text) <= width and cells(text) <= width:
        yield text
        return
    if text.isascii() or _ONE_COLUMN_EACH.fullmatch(text):
        step = max(width, 1)
        yield from (text[start : start + step] for start in range(0, len(text) or 1, step))
        return
    import wcwidth

    row, used = "", 0
    for character in wcwidth.iter_graphemes(text):
        if used + (size := cells(character)) > width and row:
            yield row
            row, used = "", 0
        row, used = row + character, used + size
    yield row


def wrap(text: str, width: int) -> Iterator[str]:
    """Break one line into rows of at most `width` columns, between words where that is possible."""
    row = ""
    for word in text.split(" "):
        if row and cells(row) + 1 + cells(word) > width:
            yield row
            row = ""
        *full, row = rows_of(f"{row} {word}" if row else word, width)
        yield from full
    yield row


def clip(text: str, width: int | None) -> str:
    if width is None or next(rows_of(text, width)) == text:
        return text
    return next(rows_of(text, width - 1)) + "…" if width > 1 else ""


def clip_start(path: str, width: int | None) -> str:
    """A path is cut at its start, because its end says the most."""
    if width is None or cells(path) <= width:
        return path
    return "…" + next(
        path[start:] for start in range(max(len(path) - width, 0), len(path) + 1) if cells(path[start:]) < width
    )


def table(header: Sequence[str], rows: Sequence[Sequence[Cell]], *, right: Collection[str] = (),
          spare: Sequence[str] = (), flexible: str = "",
          on: Screen = STDOUT, room: int | None = None) -> str:  # fmt: skip
    """A cell is text, or text and a colour.

    On a narrow terminal the `spare` columns go, in their order, and then the `flexible` one is cut. The last column
    takes what is left.
    """
    grid = [[(title, BOLD) for title in header]]
    grid += [[(cell, PLAIN) if isinstance(cell, str) else cell for cell in row] for row in rows]
    widths = {title: max(cells(row[index][0]) for row in grid) for index, title in enumerate(header)}
    if (room := room or on.width) is not None:
        _fit(widths, room, spare, flexible)
    lines = []
    for row in grid:
        parts = []
        for title, (text, colour) in zip(header, row, strict=True):
            if title in widths:
                text = clip(text, widths[title])
                padding, painted = " " * (widths[title] - cells(text)), on.paint(colour, text)
                parts.append(padding + painted if title in right else painted + padding)
        lines.append("  ".join(parts).rstrip())
    return "\n".join(lines)


def _fit(widths: dict[str, int], room: int, spare: Sequence[str], flexible: str) -> None:
    def cut(title: str, least: int) -> int:
        """Narrow one column, and return what is still too much."""
        excess = max(sum(widths.values()) + 2 * (len(widths) - 1) - room, 0)
        taken = min(excess, max(widths.get(title, 0) - least, 0))
        if taken:
            widths[title] -= taken
        return excess - taken

    last = next(reversed(widths))
    wanted = dict(widths)
    for dropped in range(len(spare) + 1):
        widths.clear()
        widths.update({title: width for title, width in wanted.items() if title not in spare[:dropped]})
        cut(last, 16)
        if not cut(flexible, 28):
            return
    cut(flexible, 8)


def pairs(rows: Sequence[tuple[str, str]], on: Screen = STDOUT) -> str:
    """Line up labels and their values. The values are sanitised here."""
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"{on.bold(label.ljust(width))}  {sanitise.one_line(value)}" for label, value in rows)


def bar(share: float, length: int, on: Screen, colour: str) -> str:
    """The bar is empty only when the share is 0, and full only when it is 1."""
    filled = min(max(int(share * length), share > 0), length)
    return on.paint(colour, "█" * filled) + on.dim("░" * (length - filled))


def as_tree(parents: Mapping[str, str | None]) -> Iterator[tuple[str, str]]:
    """Yield each id after its parent's, with the lines to draw before its name."""
    children: dict[str | None, list[str]] = {}
    for id, parent in parents.items():
        children.setdefault(parent if parent in parents else None, []).append(id)
    stack = [(id, "", "") for id in reversed(children.get(None, []))]
    while stack:
        id, branches, indent = stack.pop()
        yield id, branches
        for index, child in enumerate(reversed(children.get(id, []))):
            stack.append((child, indent + ("├ " if index else "└ "), indent + ("│ " if index else "  ")))


def wrap_indented(line: str, room: int) -> list[str]:
    """Wrap a long line here. The terminal would continue it at the margin, where it could pass for a heading."""
    if cells(line) <= room:
        return [line]
    words = line.lstrip(" ")
    indent = min(len(line) - len(words), room // 2)
    return [" " * indent + row for row in wrap(words, room - indent)]
