"""Searching what was said: prompts, messages and answers, but not tool calls, their results or fleetd's own notes."""

import asyncio
import unicodedata
from bisect import bisect_left, bisect_right

from fleetd.fleet.findings import as_text
from fleetd.model.entries import Entry, Role, opened, text_in
from fleetd.protocol.agents import Match
from fleetd.protocol.results import Source
from fleetd.runtime.committer import Committer
from fleetd.store.fleet_rows import decoded
from fleetd.store.said_rows import SaidRows

_CONTEXT_CHARS = 120


def folded(text: str) -> str:
    """The form in which texts are compared. It ignores case, runs of white space and Unicode's variants."""
    plain = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    return " ".join(plain.replace("i\N{COMBINING DOT ABOVE}", "i").split())  # the Turkish İ folds to those two


def said_in(entry: Entry) -> str:
    """A copy says nothing new, and a worker's outcome repeats its answer."""
    if entry.inherited or entry.carried or not entry.blocks:
        return ""
    if entry.role is Role.ASSISTANT:
        replies = (as_text(call.input.get("result", "")) for call in entry.calls() if call.name == "reply")
        return "\n\n".join(filter(None, [text_in(entry.decoded()), *replies]))
    return opened(entry.decoded()[0]["text"]) if entry.source in (Source.OWNER, Source.AGENT) else ""


async def update_index(committer: Committer) -> None:
    """Index the entries that are new since the last search, a few at a time. So a step pays nothing for the index."""
    rows = SaidRows(committer.journal)
    newest = rows.newest_entry()
    while batch := rows.take_unindexed(newest):
        for id, tree, agent, body in batch:
            if body and (text := folded(said_in(decoded(committer.journal, body, Entry)))):
                rows.add(id, tree, agent, text.encode(errors="replace"))
        committer.syncer.later()
        await asyncio.sleep(0)


def find(text: str, query: str, agent: str) -> Match | None:
    """The first place in the text that matches, as it was written."""
    text, wanted = " ".join(text.split()), folded(query)
    if (place := folded(text).find(wanted)) < 0:
        return None
    start, end = place, place + len(wanted)
    if not text.isascii():  # Folding can change the length, so the place is looked for again in the text itself.

        def length(count: int) -> int:
            return len(folded(f"{text[:count]}|")) - 1

        counts = range(len(text) + 1)
        start, end = bisect_right(counts, start, key=length) - 1, bisect_left(counts, end, key=length)
        while end < len(text) and unicodedata.combining(text[end]):
            end += 1
    before, after = text[max(start - _CONTEXT_CHARS, 0) : start], text[end : end + _CONTEXT_CHARS]
    return Match(
        agent, "…" * (start > len(before)) + before, text[start:end], after + "…" * (end + len(after) < len(text))
    )
