"""Editors render Markdown. These functions quote text so that none of it is read as Markdown."""

import re

from fleetctl.term import sanitise
from fleetctl.term.screen import Screen


def _ticks(text: str, least: int) -> str:
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))


def fenced(text: str, language: str = "") -> str:
    fence = _ticks(text, 3)
    return "\n".join([fence + language, text.removesuffix("\n"), fence])


def block(text: str, language: str = "") -> str:
    """`fenced`, for a person to read."""
    return fenced(sanitise.prose(text), language)


def code(text: str) -> str:
    """One line, in which every character can be seen."""
    ticks, pad = _ticks(text, 1), " " * ("`" in text)
    return f"{ticks}{pad}{sanitise.exact(text)}{pad}{ticks}"


class CodeBlockScreen(Screen):
    """What rows for a code block are laid out on. It is narrow, since a block scrolls sideways and hides a long row."""

    has_colour = False
    width = 56


PANEL = CodeBlockScreen(1)
