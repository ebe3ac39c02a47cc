"""One response, with its token counts, assembled from server-sent events."""

from collections.abc import Callable
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from fleetd.model import failures
from fleetd.model.failures import ApiError, Failure, Remedy
from fleetd.protocol import sizes

MOST_BYTES = 64 * 1024 * 1024
_TEXT_BLOCKS = ("text", "thinking")
_EVENTS = (b"message_start", b"content_block_start", b"content_block_delta", b"message_delta", b"error")
_DELTAS = ("text_delta", "thinking_delta", "input_json_delta", "signature_delta")

# A count outside this range is a server's fault, which must neither refill a wallet nor overflow the bill.
Count = Annotated[int, Meta(ge=0, le=20_000_000)]


class CacheCreation(Struct):
    ephemeral_1h_input_tokens: Count | None = None


class TokenUsage(Struct):
    """The three input counts are disjoint. A count is None until the API has reported it."""

    input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    cache_read_input_tokens: Count | None = None
    output_tokens: Count | None = None
    cache_creation: CacheCreation | None = None
    inference_geo: str | None = None

    @property
    def input(self) -> int:
        return (self.input_tokens or 0) + (self.cache_creation_input_tokens or 0) + (self.cache_read_input_tokens or 0)

    def update(self, later: "TokenUsage") -> None:
        """Later counts are cumulative, so they replace earlier ones."""
        for field in self.__struct_fields__:
            if (value := getattr(later, field)) is not None:
                setattr(self, field, value)


class _StopDetails(Struct):
    explanation: str | None = None


class _Delta(Struct, gc=False):
    type: str = ""
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    signature: str | None = None
    stop_reason: str | None = None
    stop_details: _StopDetails | None = None


class _Message(Struct):
    model: str | None = None
    usage: TokenUsage | None = None


class _Event(Struct, gc=False):
    """One type holds the fields of every event, so that an event of an unknown type decodes and is ignored."""

    type: str = ""
    index: int = 0
    delta: _Delta | None = None
    content_block: dict[str, Any] | None = None
    message: _Message | None = None
    usage: TokenUsage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Event).decode


class Response:
    """A response is filled in as its bytes arrive, so its usage is known even if the request is cut or cancelled.

    `on_text` gets each piece of text with whether it is thinking, and `on_start` is called when the response begins.
    """

    def __init__(
        self, on_text: Callable[[str, bool], None] = lambda *_: None, on_start: Callable[[], None] = lambda: None
    ) -> None:
        self.billable = False  # the request may have reached the model
        self.started = False
        self.model: str | None = None  # as the server names it
        self.complete = False
        self.failure: Failure | None = None
        self.usage = TokenUsage()
        self.stop_reason: str | None = None
        self.explanation: str | None = None
        self._on_text, self._on_start = on_text, on_start
        self._blocks: dict[int, tuple[dict[str, Any], list[str]]] = {}
        self._partial_line: list[bytes] = []
        self._data = self._name = b""
        self._size = 0

    def stop_reporting(self) -> None:
        """The callbacks refer back to this response, and that cycle would keep their whole conversation in memory."""
        self._on_text, self._on_start = lambda *_: None, lambda: None

    def feed(self, chunk: bytes) -> None:
        if self.complete or self.failure:
            return
        self._size += len(chunk)
        if self._size > MOST_BYTES:
            self.failure = Failure(Remedy.RETRY, f"the response passed {MOST_BYTES // 2**20} MB")
            return
        lines = chunk.split(b"\n")
        rest = lines.pop()
        if lines and self._partial_line:
            lines[0] = b"".join([*self._partial_line, lines[0]])
            self._partial_line.clear()
        if rest:
            self._partial_line.append(rest)
        try:
            for line in lines:
                if line[:5] == b"data:":
                    self._data += line[5:]
                elif self._data and line in (b"", b"\r"):
                    if not self._dispatch():
                        return
                elif line[:6] == b"event:":
                    self._name = line
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, LookupError) as error:
            self.failure = Failure(Remedy.RETRY, f"the response stream was malformed ({error})")

    def feed_whole(self, body: bytes) -> None:
        """Take the usage of a response that did not stream. Its content is not kept."""
        try:
            message = msgspec.json.decode(body, type=_Message)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            self.failure = Failure(Remedy.RETRY, f"the response was malformed ({error})")
        else:
            self.model, self.usage, self.complete = message.model, message.usage or TokenUsage(), True
            self.stop_reason = "max_tokens"

    def _dispatch(self) -> bool:
        """Returns whether more events are expected."""
        name, data, self._name, self._data = self._name, self._data, b"", b""
        try:
            event = _decode(data)
        except msgspec.DecodeError:
            if name and name[6:].strip() not in _EVENTS:
                return True  # an event that is new to us may have any shape
            raise
        kind, delta = event.type, event.delta
        if kind == "content_block_delta" and delta is not None and delta.type in _DELTAS:
            block, pieces = self._blocks[event.index]
            if piece := delta.text or delta.thinking:
                pieces.append(piece)
                self._on_text(piece, not delta.text)
            elif delta.partial_json:
                pieces.append(delta.partial_json)
            elif delta.signature is not None:
                block["signature"] = delta.signature
        elif kind == "content_block_start" and event.content_block is not None:
            texts = (pieces for block, pieces in self._blocks.values() if block.get("type") == "text")
            if event.content_block.get("type") == "text" and any(texts):
                self._on_text("\n\n", False)  # the whole text has a blank line between two blocks too
            self._blocks[event.index] = (event.content_block, [])
        elif kind == "message_start":
            self.started, self.model = True, event.message.model if event.message else None
            if event.message and event.message.usage:
                self.usage = event.message.usage
                self.usage.output_tokens = None  # this count is provisional, and the final one comes at the end
            self._on_start()
        elif kind == "message_delta":
            if event.usage:
                self.usage.update(event.usage)
            if delta and delta.stop_reason:
                self.stop_reason = delta.stop_reason
                self.explanation = delta.stop_details.explanation if delta.stop_details else None
        elif kind == "message_stop":
            self.complete = True
        elif kind == "error" or (not kind and event.error):
            self._fail(failures.error_in(event.error))
        return not (self.complete or self.failure)

    def _fail(self, error: ApiError) -> None:
        self.failure = failures.from_event(error)
        if self._blocks:
            return
        if not self.started:
            self.billable = False  # an error before the response begins is billed like an HTTP error
        elif error.type == "overloaded_error":
            self.usage.output_tokens, self.stop_reason = 0, error.type  # only the input can have been billed

    def content(self) -> list[dict[str, Any]] | None:
        """The content blocks, in the form that later requests must repeat. None if one of them is malformed."""
        content = []
        for start, pieces in self._blocks.values():
            block, kind, joined = dict(start), start.get("type"), "".join(pieces)
            if not isinstance(kind, str):
                return None
            if kind in _TEXT_BLOCKS:
                block[kind] = f"{block.get(kind) or ''}{joined}"
            elif joined:
                try:
                    block["input"] = msgspec.json.decode(joined)
                except (msgspec.DecodeError, RecursionError):
                    return None
            if sizes.too_deep(block.get("input") if kind == "tool_use" else start):
                return None
            if kind == "tool_use" and not _is_call(block):
                return None
            if kind != "text" or block["text"].strip():  # the API refuses an empty text block, even its own
                content.append(block)
        ids = [block["id"] for block in content if block["type"] == "tool_use"]
        return content if len(ids) == len(set(ids)) else None


def _is_call(block: dict[str, Any]) -> bool:
    return all(isinstance(block.get(key), kind) for key, kind in (("id", str), ("name", str), ("input", dict)))
