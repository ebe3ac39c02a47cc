"""How each part of a conversation looks. What a model or a tool wrote is indented, so it cannot pass for fleetd's."""

from fleetctl.chat import markdown
from fleetctl.chat.prompt import MARK
from fleetctl.term import sanitise
from fleetctl.term.layout import clip, wrap
from fleetctl.term.screen import BOLD, CYAN, DIM, GREEN, RED, STDERR
from fleetd.protocol.figures import dollars, plural
from fleetd.protocol.results import Source

_INDENT = "  "
_MAIL_ROWS = 12


def width() -> int:
    return max((STDERR.width or 80) - 1, 12)


def said(text: str) -> list[str]:
    if not text.strip():
        return []
    return ["", *(row and _INDENT + row for row in markdown.render(text, width() - len(_INDENT), STDERR))]


def mail(source: Source | None, sender: str | None, text: str) -> list[str]:
    """The owner's words, or a line for a message from elsewhere. A worker's end is told by its state instead."""
    if source in (Source.AGENT, Source.WAKEUP):
        return [line(f"← {sender if source is Source.AGENT else 'wakeup'}: {text}", DIM)]
    if source is not Source.OWNER:
        return []
    lines = sanitise.prose(text).expandtabs(4).strip("\n").split("\n")
    room = width() - len(MARK)
    rows = [row for line in lines[:_MAIL_ROWS] for row in wrap(clip(line, room * _MAIL_ROWS), room)]
    shown = [
        STDERR.paint(GREEN, " " * len(MARK) if n else MARK) + STDERR.paint(BOLD, row) for n, row in enumerate(rows)
    ]
    if len(lines) > _MAIL_ROWS:
        shown.append(line("… and more", DIM))
    return ["", *shown]


def tool_call(title: str) -> list[str]:
    return [line(f"→ {title}", CYAN)]


def tool_error(text: str) -> list[str]:
    return [line(f"✗ {text}", RED)]


def compacted() -> list[str]:
    return remark("The conversation was replaced by a summary.")


def turn(number: int, *details: str) -> list[str]:
    return remark(" · ".join([f"turn {number}", *details]))


def line(text: str, colour: str) -> str:
    return _INDENT + STDERR.paint(colour, clip(sanitise.one_line(text[: 4 * width()]), width() - len(_INDENT)))


def remark(text: str, colour: str = DIM) -> list[str]:
    """fleetd's own words, which may quote others."""
    return [STDERR.paint(colour, row) for row in wrap(sanitise.one_line(text), width())]


def amount(usd: float, tokens: int) -> str:
    """A model with no known price has no dollars to show."""
    return dollars(usd) if usd else plural(tokens, "token")
