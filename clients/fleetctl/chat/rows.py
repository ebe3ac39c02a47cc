"""How each part of a conversation looks. What a model or a tool wrote is indented, so it cannot pass for fleetd's."""

from fleetctl.chat import markdown
from fleetctl.chat.input_line import MARK
from fleetctl.term import attachments, sanitise, wording
from fleetctl.term.layout import clip, wrap
from fleetctl.term.screen import BOLD, CYAN, DIM, GREEN, STDERR
from fleetd.protocol import events
from fleetd.protocol.results import SETUP_FAILED, Mail, Source
from fleetd_client.feed import Event

_INDENT = "  "
_MAIL_ROWS = 12


def width() -> int:
    return max((STDERR.width or 80) - 1, 12)


def said(text: str) -> list[str]:
    if not text.strip():
        return []
    return ["", *(row and _INDENT + row for row in markdown.render(text, width() - len(_INDENT), STDERR))]


def _mail(mail: Mail) -> list[str]:
    """Show the owner's message in full, and that of an agent, a wakeup or a job as one line."""
    source, sender, text = mail.source, mail.sender_name, mail.text
    if source in (Source.AGENT, Source.WAKEUP):
        return [line(f"← {sender if source is Source.AGENT else 'wakeup'}: {text}", DIM)]
    if source is Source.JOB:
        return [line(f"← {wording.job_end(text)}", DIM)]
    if source is Source.FLEETD and text.startswith(SETUP_FAILED):
        return [line(one, DIM) for one in (SETUP_FAILED, *text.splitlines()[1:][-_MAIL_ROWS:])]
    if source is not Source.OWNER:
        return []
    return [*typed(text), *(line(attachments.label(each), DIM) for each in mail.attachments)]


def typed(text: str) -> list[str]:
    lines = sanitise.prose(text).expandtabs(4).strip("\n").split("\n")
    room = width() - len(MARK)
    rows = [row for line in lines[:_MAIL_ROWS] for row in wrap(clip(line, room * _MAIL_ROWS), room)]
    shown = [
        STDERR.paint(GREEN, " " * len(MARK) if n else MARK) + STDERR.paint(BOLD, row) for n, row in enumerate(rows)
    ]
    if len(lines) > _MAIL_ROWS:
        shown.append(line("… and more", DIM))
    return ["", *shown]


def of_item(item: Event) -> list[str]:
    """Return the rows for an item that needs no other item to be shown, unlike a piece of streamed text."""
    match item:
        case events.MailEvent():
            return _mail(item.mail)
        case events.SaidEvent():
            return said(item.text)
        case events.ToolCallEvent():
            return [line(f"→ {item.title}", CYAN)]
        case events.CompactedEvent():
            return remark("The conversation was replaced by a summary.")
    return []


def turn(number: int, *details: str) -> list[str]:
    return remark(" · ".join([f"turn {number}", *details]))


def line(text: str, colour: str) -> str:
    return _INDENT + STDERR.paint(colour, clip(sanitise.one_line(text[: 4 * width()]), width() - len(_INDENT)))


def remark(text: str, colour: str = DIM) -> list[str]:
    """Return the rows for a sentence that fleetd itself says. It is sanitised, because it may quote a model."""
    return [STDERR.paint(colour, row) for row in wrap(sanitise.one_line(text), width())]
