"""Editors render Markdown. These functions quote text so that none of it is read as Markdown."""

import re

from fleetctl.term import sanitise
from fleetctl.term.layout import wrap_indented
from fleetctl.term.screen import Screen


def _ticks(text: str, least: int) -> str:
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))


def _fenced(text: str, language: str = "") -> str:
    fence = _ticks(text, 3)
    return "\n".join([fence + language, text.removesuffix("\n"), fence])


def block(text: str, language: str = "") -> str:
    """Return a code block for a person to read, with control characters shown as escapes."""
    return _fenced(sanitise.prose(text), language)


def code(text: str) -> str:
    """Return inline code on one line, in which every character can be seen."""
    ticks, pad = _ticks(text, 1), " " * ("`" in text)
    return f"{ticks}{pad}{sanitise.exact(text)}{pad}{ticks}"


class CodeBlockScreen(Screen):
    """A narrow screen for laying out a code block, because an editor hides the end of a long row until you scroll."""

    has_colour = False
    width = 56


PANEL = CodeBlockScreen(1)


def wrapped(paragraphs: list[str]) -> list[str]:
    lines = sanitise.prose("\n".join(paragraphs)).expandtabs(4).splitlines()
    return [row for line in lines for row in wrap_indented(line, PANEL.width)]
