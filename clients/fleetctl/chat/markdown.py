"""A model's Markdown as terminal rows. Nothing in it is dropped, and only colour and weight reach the terminal.

rich has no option for some of this, so its element classes are subclassed. That is why pyproject.toml caps its version.
"""

import re
from dataclasses import replace
from functools import cache
from typing import Any, ClassVar

from rich import markdown
from rich.color import ColorSystem
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.syntax import Syntax
from rich.table import Table
from rich.theme import Theme

from fleetctl.term import sanitise
from fleetctl.term.layout import rows_of
from fleetctl.term.screen import Screen

_THEME = Theme({"markdown.code": "cyan", "markdown.code_block": "none", "markdown.h1": "bold underline",
                "markdown.h2": "bold", "markdown.h3": "bold", "markdown.block_quote": "italic"})  # fmt: skip
# Longer text is slow to parse, and deeper nesting leaves no room for the words, so both are shown as plain text.
_MOST_CHARS = 50_000
_MOST_LEVELS = 12
_FENCE = re.compile(r"\s*(?:(?:[-*+]|\d+[.)]) +)?(`{3,}(?!.*`)|~{3,})")
_TAIL_CHARS = 4_000


class _Code(markdown.CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """Code is drawn in the terminal's own colours, which suit a light window too."""
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme="ansi_dark", word_wrap=True, padding=(0, 0, 0, 2))


class _Heading(markdown.Heading):
    LEVEL_ALIGN: ClassVar = {}


class _MarkdownTable(markdown.TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            assert isinstance(table, Table)
            table.show_edge = False
            table.columns = [replace(column, overflow="fold") for column in table.columns]
            yield table


class _Markdown(markdown.Markdown):
    elements: ClassVar = markdown.Markdown.elements | {
        "fence": _Code, "code_block": _Code, "heading_open": _Heading, "table_open": _MarkdownTable,
    }  # fmt: skip


def render(text: str, width: int, on: Screen) -> list[str]:
    text, width = sanitise.prose(text), max(width, 10)
    if len(text) <= _MOST_CHARS:
        document = _Markdown(text, hyperlinks=False)
        if max((token.level for token in document.parsed), default=0) <= _MOST_LEVELS:
            _keep_as_written(document.parsed)
            lines = _console().render_lines(document, _console().options.update(width=width), pad=False)
            if rows := "\n".join(_row(line, on) for line in lines).strip("\n"):
                return rows.split("\n")
    return [row for line in text.strip("\n").expandtabs(4).split("\n") for row in rows_of(line, width)]


def _keep_as_written(tokens: list[Any]) -> None:
    """In text about code, `List<T>` is not HTML, `__init__` is not bold, and a line break is intended."""
    for token in tokens:
        if token.type == "html_block":
            token.type = "code_block"
        elif token.type == "html_inline":
            token.type = "text"
        elif token.type == "softbreak":
            token.type = "hardbreak"
        elif token.markup == "__":
            token.type, token.content = "text", "__"
        elif token.type == "image":
            token.type, token.content, token.children = "text", f"{token.content} ({token.attrs['src']})", None
        _keep_as_written(token.children or [])


def _row(segments: list[Segment], on: Screen) -> str:
    """The text is sanitised again here, because the parser turns an entity such as `&#x202e;` into its character."""
    while segments and not segments[-1].text.strip():
        segments.pop()
    pieces = []
    for segment in segments:
        text = sanitise.prose(segment.text.rstrip() if segment is segments[-1] else segment.text)
        style = segment.style if on.has_colour else None
        pieces.append(style.render(text, color_system=ColorSystem.STANDARD) if style else text)
    return "".join(pieces)


@cache
def _console() -> Console:
    return Console(theme=_THEME, markup=False, emoji=False, highlight=False, width=80, height=24)


class MarkdownBlocks:
    """One response as it streams, cut into the blocks that are finished and the one that is not."""

    def __init__(self) -> None:
        self._finished: list[str] = []
        self._lines: list[str] = []
        self._partial = ""
        self._fence: tuple[str, int] | None = None  # its marker, and its line

    @property
    def partly_shown(self) -> bool:
        return bool(self._finished)

    @property
    def unfinished(self) -> str:
        return "\n".join([*self._lines, self._partial])

    def add(self, text: str) -> list[str]:
        """Add a piece of streamed text, and return the blocks that it completes."""
        known = len(self._finished)
        first, *others = text.split("\n")
        self._partial += first
        self._cut_before(self._partial)
        for line in others:
            self._end_line(self._partial)
            self._partial = line
            self._cut_before(line)
        return self._finished[known:]

    def tail(self, lines: int) -> str:
        """Return only the last lines of the unfinished block, so that drawing it stays quick however long it grows."""
        start = max(len(self._lines) - lines, 0)
        text = "\n".join([*self._lines[start:], self._partial[-_TAIL_CHARS:]])
        if self._fence and self._fence[1] < start:
            return f"{self._lines[self._fence[1]].lstrip()}\n{text[-_TAIL_CHARS:]}"
        return text[-_TAIL_CHARS:]

    def _cut_before(self, line: str) -> None:
        """A block ends at a blank line outside a fence, unless what follows is indented."""
        after_blank = len(self._lines) > 1 and not self._lines[-1].strip()
        if after_blank and self._fence is None and line[:1].strip():
            self._finished.append("\n".join([*self._lines, ""]))
            self._lines = []

    def _end_line(self, line: str) -> None:
        if self._fence is None:
            if opening := _FENCE.match(line[:200]):
                self._fence = opening[1], len(self._lines)
        elif line.strip().startswith(marker := self._fence[0]) and not line.strip().strip(marker[0]):
            self._fence = None
        self._lines.append(line)
