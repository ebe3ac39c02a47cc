"""The two things that a run asks in place: an approval, and a top-up."""

import msgspec

from fleetctl.term import sanitise, screen, wording
from fleetctl.term.cards import card
from fleetctl.term.keyboard import Terminal
from fleetctl.term.layout import wrap
from fleetctl.term.screen import STDERR, YELLOW
from fleetd.protocol.agents import Approval, Pause

_CHOICES = "Allow? [y]es, [n]o, [a]lways in this tree:"
_TOO_TALL = "The card is taller than this window. Scroll up and read all of it.\nAllow? Type yes, no or always:"


class Verdict(msgspec.Struct):
    allow: bool
    always: bool = False
    text: str | None = None


async def ask_approval(terminal: Terminal, approval: Approval) -> Verdict | None:
    """None leaves the card open. Enter alone answers nothing."""
    rows = card(msgspec.to_builtins(approval), STDERR)
    screen.err("\n".join(["", *rows]))
    fits = (size := STDERR.size) is None or len(rows) + 2 <= size.lines
    await terminal.discard_typing()
    while (answer := await terminal.ask(_CHOICES if fits else _TOO_TALL)) is not None:
        word, _, reason = answer.partition(" ")
        word = word.lower().rstrip(",:.")
        if word in ("n", "no"):
            return Verdict(False, text=reason.strip() or await terminal.ask("Why not? (Enter to skip)") or None)
        if answer.lower() in ("yes", "always") or (fits and answer.lower() in ("y", "a")):
            return Verdict(True, always=word.startswith("a"))
    return None


async def ask_top_up(terminal: Terminal, name: str, pause: Pause) -> bool:
    news = sanitise.one_line(f"{name} is paused: {pause.message}.")
    screen.err("\n".join(["", *(STDERR.paint(YELLOW, row) for row in wrap(news, (STDERR.width or 80) - 1))]))
    await terminal.discard_typing()
    answer = await terminal.ask(f"{wording.top_up(pause.add_tokens, pause.add_usd)}, and go on? [y/N]")
    return (answer or "").lower() in ("y", "yes")
