"""The chat's own text. An editor cannot take a chunk back, so what turns out to be void or incomplete is marked."""

import re
from collections.abc import Iterator
from itertools import islice

from acp import schema

from fleetctl.bridges.acp.thread import Update, new_id, note, text_block

_VOID = "*The response above was cut off, and does not count.*"
_GAP = "*Part of the response above was lost on the way. Here it is whole.*"


class Speech:
    def __init__(self) -> None:
        self._streamed: list[str] = []
        self._message = new_id()
        self._settled = self._muted = self._spoke = False

    def join_midway(self) -> None:
        """The start of the response in flight is lost, so it is shown only once it is whole."""
        self._muted = True

    def begin_turn(self) -> None:
        self._spoke = False

    def text(self, piece: str) -> Iterator[Update]:
        if self._settled:
            yield from self.void()
        if not self._muted:
            yield self._chunk(piece)

    def thought(self, piece: str) -> Iterator[Update]:
        if self._settled:
            yield from self.void()
        yield schema.AgentThoughtChunk(content=text_block(piece), message_id=f"{self._message}-thought")

    def settled(self) -> None:
        """The request is over. Text that comes before its `said` is another attempt's, as it is after a crash."""
        self._settled, self._muted = True, False

    def said(self, whole: str) -> Iterator[Update]:
        if (rest := _rest(whole, "".join(self._streamed))) is None:
            yield note(_GAP)
            self._next_message()
            rest = whole
        if rest:
            yield self._chunk(rest)
        self._next_message()

    def void(self) -> Iterator[Update]:
        if "".join(self._streamed).strip():
            yield note(_VOID)
        self._next_message()

    def _chunk(self, piece: str) -> Update:
        gap = "\n\n" * (self._spoke and not self._streamed)  # for clients that run messages together
        self._streamed.append(piece)
        self._spoke = True
        return schema.AgentMessageChunk(content=text_block(gap + piece), message_id=self._message)

    def _next_message(self) -> None:
        self._streamed, self._message, self._settled = [], new_id(), False


def _rest(whole: str, streamed: str) -> str | None:
    """What is still to show, or None if the stream was not its start. The two may differ in white space."""
    if whole.startswith(streamed):
        return whole[len(streamed) :]
    shown = "".join(streamed.split())
    if not "".join(whole.split()).startswith(shown):
        return None
    return whole[next(islice(re.finditer(r"\S", whole), len(shown) - 1, None)).end() :] if shown else whole
