"""A conversation as the bytes of its next request. Entries are only appended, so each is encoded once."""

import hashlib
from typing import Any

import msgspec
from msgspec import Raw, Struct

from fleetd.model.catalog import Model
from fleetd.model.entries import Call, Entry, Role, encode, most_tokens
from fleetd.protocol.agents import Effort

OVERHEAD = 1_000
"""Tokens that the API adds to a request by itself, such as its instructions for tool use."""

_BLOCK_OVERHEAD = 16
_CACHE = b',"cache_control":{"type":"ephemeral"}'
_CACHE_FOR_AN_HOUR = b',"cache_control":{"type":"ephemeral","ttl":"1h"}'
_PREAMBLE_END = b"}]}"
_EAGER = b',"eager_input_streaming":true'
_OPENERS = {Role.USER: b'{"role":"user","content":[', Role.ASSISTANT: b'{"role":"assistant","content":['}


class ToolSpec(Struct, frozen=True):
    name: str
    description: str
    input_schema: dict[str, Any]
    eager_input_streaming: bool = True  # the API is otherwise silent until the whole input is written


class RequestSettings(Struct, frozen=True):
    """A cache entry is found only by a request with the same settings."""

    model: Model
    effort: Effort | None = None
    for_an_hour: bool = False  # its cache entries last an hour, and not five minutes


class Position(Struct, frozen=True):
    """Where a request ended in its conversation's bytes, and where the request before it ended."""

    end: int
    cache_point: int


class Preamble(Struct, frozen=True, weakref=True):
    """A system prompt and a tool list. Agents with equal views share one, and so share a cached prefix."""

    id: str
    body: bytes

    @classmethod
    def of(cls, system: str, tools: list[ToolSpec]) -> "Preamble":
        prompt = [{"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}]
        body = encode({"tools": tools, "system": prompt})
        return cls(hashlib.sha256(body).hexdigest()[:32], body)

    def tool_names(self) -> set[str]:
        return {tool["name"] for tool in msgspec.json.decode(self.body)["tools"]}


class Conversation:
    def __init__(self, preamble: Preamble) -> None:
        self.preamble = preamble
        self.unanswered: dict[str, Call] = {}
        self.seen: dict[str, str] = {}  # the stamp of each file as this conversation last saw it
        self.given: set[str] = set()  # the files of instructions that came when they were needed
        self.responses = 0
        self.results_bound = 0  # the most tokens that the results of the last response can take
        self.inherits = False
        self._has_own_response = False
        self._ends_with: Role | None = None
        self._messages = bytearray()  # JSON, without the brackets that close the last message
        self._exact = 0  # the tokens up to the last response, as the API counted them
        self._unmeasured = len(preamble.body)  # the most tokens that everything after that can take
        self._initial_estimate = 0  # the estimated tokens before the first response, which a summary cannot remove
        self._cache_point = 0  # the offset at which the previous request, or the inherited part, ended

    @property
    def bound(self) -> int:
        """The most input tokens that the next request can have, given that no token is shorter than a byte."""
        return self._exact + self._unmeasured + OVERHEAD

    @property
    def estimate(self) -> int:
        return self._exact + self._unmeasured // 3

    @property
    def shrinkable(self) -> int:
        return self.estimate - self._initial_estimate if self.responses else 0

    @property
    def position(self) -> Position:
        return Position(len(self._messages), self._cache_point)

    @property
    def unmeasured(self) -> int:
        """The part of `bound` that the API has not counted yet."""
        return self._unmeasured

    @property
    def bytes_held(self) -> int:
        return len(self._messages)

    @property
    def may_hold_images(self) -> bool:
        """The input of a tool call can look like an image too."""
        return b'"type":"image"' in self._messages

    def append(self, entry: Entry, calls: list[Call] | None = None) -> None:
        """A caller that has a response's tool calls can pass them as `calls`, which saves decoding it again."""
        if not entry.blocks:
            return
        if entry.role is Role.ASSISTANT:
            self._initial_estimate = self._initial_estimate or self.estimate
            self._cache_point = len(self._messages)
            self.responses += 1
            self.results_bound = 0
            self._has_own_response |= not entry.inherited
            self.unanswered = {call.id: call for call in (entry.calls() if calls is None else calls)}
        self._messages += self._separator(entry.role)
        self._messages += b",".join(entry.blocks)
        self._ends_with = entry.role
        self.inherits |= entry.inherited and not entry.carried
        if (entry.inherited and entry.role is Role.USER) or (entry.shared and not self.responses):
            self._cache_point = len(self._messages)
        bound = entry.bound or sum(map(most_tokens, entry.blocks))
        if entry.size:
            self._exact, self._unmeasured = entry.size, 0
        else:
            self._unmeasured += bound + _BLOCK_OVERHEAD * len(entry.blocks)
        if entry.answers is not None:
            self.unanswered.pop(entry.answers, None)
            self.results_bound += bound
        self.given.update(entry.gives)
        if entry.saw is not None:
            self.seen[entry.saw[0]] = entry.saw[1]
        self.seen.update(entry.changed or ())

    def inherited_prefix(self) -> bytes | None:
        """A hash of the history that an agent shares with its siblings. None once it has had a response."""
        if self._has_own_response or not self._cache_point:
            return None
        return hashlib.sha256(self.preamble.body + self._messages[: self._cache_point]).digest()

    def request(self, settings: RequestSettings, max_tokens: int | None, summary_prompt: Raw | None = None) -> bytes:
        """The body of the next request, or with no `max_tokens` the body that asks for its size.

        `summary_prompt` is sent as a last user block, but not added to the history.
        """
        tail = b"" if summary_prompt is None else self._separator(Role.USER) + bytes(summary_prompt)
        return self._body(settings, max_tokens, self.position, tail)

    def renewal(self, settings: RequestSettings, position: Position) -> bytes:
        """An earlier request again, with no output. It renews that request's cache entries."""
        return self._body(settings, 0, position, b"")

    def _body(self, settings: RequestSettings, max_tokens: int | None, position: Position, tail: bytes) -> bytes:
        """There are three cache breakpoints: after the preamble, where the previous request ended, and at the end.

        The second is needed because the API looks only 20 blocks back for a cache entry, and one step can add more. A
        request for a summary has none at the end, because nothing would read that entry.
        """
        model, cache = settings.model, _CACHE_FOR_AN_HOUR if settings.for_an_hour else _CACHE
        head: dict[str, Any] = {"model": model.name, **model.settings(settings.effort)}
        if max_tokens is not None:
            head |= {"max_tokens": max_tokens, "stream": True} if max_tokens else {"max_tokens": 0}
        preamble = self.preamble.body[1:].removesuffix(_CACHE + _PREAMBLE_END)
        preamble = preamble if model.eager_tools else preamble.replace(_EAGER, b"")
        with memoryview(self._messages) as messages:
            cut, end = position.cache_point - 1, position.end
            history: tuple[bytes | memoryview, ...]
            history = (messages[:cut], cache, messages[cut:end]) if position.cache_point else (messages[:end],)
            automatic = cache if model.automatic_cache and not tail else b""
            if not (automatic or tail) and end != position.cache_point:
                history = (*history[:-1], history[-1][:-1], cache, b"}")  # the last block takes the breakpoint
            start = (encode(head)[:-1], automatic, b",", preamble, cache, b'}],"messages":[')
            return b"".join((*start, *history, tail, b"]}]}"))

    def _separator(self, role: Role) -> bytes:
        """The JSON before a new block: a comma within a message, or else the start of a new message."""
        if role is self._ends_with:
            return b","
        return _OPENERS[role] if self._ends_with is None else b"]}," + _OPENERS[role]
