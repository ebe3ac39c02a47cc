"""How mail is written into a conversation, so that its sender cannot be forged."""

import re

from fleetd.fleet.findings import clip
from fleetd.protocol.agents import Outcome
from fleetd.protocol.results import Mail, Source

RESULT_CHARS = 60_000
_TAG = re.compile(r"<(?=[\W_]{0,20}mail\b)", re.IGNORECASE)


def escape_mail_tags(text: str) -> str:
    """Keep text that is not the owner's from closing its <mail> envelope or opening another."""
    return _TAG.sub("&lt;", text)


def envelope(mail: Mail) -> str:
    sender, body = f'from="{mail.source}"', mail.text
    if mail.source in (Source.AGENT, Source.OUTCOME):
        sender = f'from="agent" id="{mail.sender}" name="{mail.sender_name}"'
    elif mail.source is Source.WAKEUP:
        sender += f' id="{mail.sender}"'
    if mail.outcome is not None:
        sender += f' outcome="{mail.outcome}"'
        body = clip(body, RESULT_CHARS)
        if mail.outcome is not Outcome.DONE:
            found = f"Its findings are partial:\n{body}" if body else "It had found nothing yet."
            body = f"This worker did not finish: {mail.error}. {found}"
    return f"<mail {sender}>\n{body if mail.source is Source.OWNER else escape_mail_tags(body)}\n</mail>"


def opened(envelope: str) -> str:
    return envelope.partition("\n")[2].removesuffix("\n</mail>")
