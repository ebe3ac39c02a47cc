"""What a server sends, however it is reached: the limits on it, its log, and the repair of broken text."""

import asyncio
import re
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from fleetd.protocol.sizes import LINE_BYTES

FLOOD_LINES = 20_000
FLOOD_BYTES = 4 * LINE_BYTES
TOO_LONG = f"sent a message of more than {LINE_BYTES:,} bytes"
TIME_TO_LEAVE = 0.5
LOG_BYTES = 100_000  # more than is shown, so that a secret which lies across the cut is recognised
_HALF = re.compile(rb"\\ud[89a-f]", re.IGNORECASE)
# An escaped backslash and a whole pair are matched too, so that neither is taken for the start of a lone half.
_ESCAPES = re.compile(rb"(\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})|\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE)


class Traffic:
    """`end` stops the server, and takes the cause."""

    def __init__(self, end: Callable[[str], None]) -> None:
        self.end = end
        self.log = b""
        self.requests = 0  # those that wait for an answer
        self.status = 0  # of the last answer over HTTP
        self.may_repeat = False  # the server had forgotten the session, and so did not act on the only request
        self._lines = self._bytes = 0

    def begin_request(self) -> None:
        self._lines = self._bytes = 0
        self.requests += 1

    def count(self, data: bytes, lines: int) -> None:
        self._lines += lines
        self._bytes += len(data)
        if self._lines > FLOOD_LINES or self._bytes > FLOOD_BYTES:
            self.end(f"sent more than {FLOOD_LINES:,} messages or {FLOOD_BYTES:,} bytes for one request")

    def add_to_log(self, data: bytes) -> None:
        self.log = (self.log + data)[-LOG_BYTES:]
        self.count(data, lines=0)


Pipes = tuple[asyncio.StreamReader, asyncio.WriteTransport]
Launch = Callable[[Traffic], AbstractAsyncContextManager[Pipes]]
"""Runs a stdio server for as long as the context lasts."""


def repaired(data: bytes) -> bytes:
    """JSON with U+FFFD for each lone surrogate and each byte that is not UTF-8, either of which the parser refuses."""
    if _HALF.search(data):
        data = _ESCAPES.sub(lambda match: match[1] or rb"\ufffd", data)
    return data if data.isascii() else data.decode(errors="replace").encode()
