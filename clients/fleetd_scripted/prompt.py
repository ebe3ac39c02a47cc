"""A request as the API reads it: a list of blocks, each with its size and a digest of all the blocks up to it."""

import hashlib
import re
from itertools import pairwise

import msgspec
from msgspec import Struct

from fleetd_scripted.models import efforts_of
from fleetd_scripted.script import BilledTokens, Json, blocks_of, text_of

_FIXED_TOKENS = 350
_IMAGE_TOKENS = 1_600
_SMALLEST_ENTRY = 1_024
_LOOK_BACK = 20
_BREAKPOINTS = 4
_HOUR = 3_600
_LIFETIMES = {"5m": 300, "1h": _HOUR}
_PARAMETER = re.compile(r"[\w.-]{1,64}", re.ASCII)


Cache = dict[str, tuple[float, int]]
"""For the digest of each entry, when it was last used and its lifetime."""


class Refusal(Exception):
    """A request that the API answers with 400."""


class _Block(Struct):
    digest: str
    tokens: int  # of this block and all before it
    lifetime: int  # the seconds that a breakpoint here asks for, or 0


class Prompt:
    def __init__(self, body: Json, bytes_per_token: int) -> None:
        _check_settings(body)
        _check_turns(body)
        self._blocks: list[_Block] = []
        self.images: list[str] = []  # as base64
        self.digest, self.tokens = "", _FIXED_TOKENS
        running = hashlib.blake2b(body["model"].encode(), digest_size=12)
        parts = [("tools", body.get("tools") or []), ("system", blocks_of(body, "system"))]
        for role, blocks in parts + [(message["role"], blocks_of(message)) for message in body["messages"]]:
            for block in blocks:
                plain = msgspec.json.encode([role, {**block, "cache_control": None}], order="sorted")
                self.tokens += self._size(block, plain, bytes_per_token)
                running.update(plain)
                self.digest = running.hexdigest()
                self._blocks.append(_Block(self.digest, self.tokens, _lifetime(block)))
        if sum(bool(block.lifetime) for block in self._blocks) + bool(body.get("cache_control")) > _BREAKPOINTS:
            raise Refusal(f"a request may have {_BREAKPOINTS} cache breakpoints")
        self._blocks[-1].lifetime = self._blocks[-1].lifetime or _lifetime(body)
        lifetimes = [block.lifetime for block in self._blocks if block.lifetime]
        if lifetimes != sorted(lifetimes, reverse=True):
            raise Refusal("a one-hour cache breakpoint must not follow a five-minute one")

    def _size(self, block: Json, plain: bytes, bytes_per_token: int) -> int:
        match block.get("type"):
            case "thinking":
                bound_to, _, tokens = block["signature"].partition("/")
                if bound_to != self.digest:
                    raise Refusal("what came before a thinking block has changed")
                return int(tokens)
            case "text" if not block["text"].strip():
                raise Refusal("a text block is empty")
            case "text" | "tool_result":
                images = [part["source"]["data"] for part in blocks_of(block) if part["type"] == "image"]
                self.images += images
                return 3 + len(text_of(block).encode()) // bytes_per_token + len(images) * _IMAGE_TOKENS
            case "image":
                self.images.append(block["source"]["data"])
                return _IMAGE_TOKENS
            case "tool_use":
                return call_tokens(block["name"], block["input"], bytes_per_token)
        return len(plain.replace(b'"cache_control":null,', b"")) // bytes_per_token

    def bill(self, cache: Cache, now: float) -> tuple[BilledTokens, Cache]:
        """The input's bill, and the entries that this request writes or renews once its response has begun."""
        read = kept = kept_for_an_hour = 0
        entries: Cache = {}
        for index, block in enumerate(self._blocks):
            if block.lifetime and block.tokens >= _SMALLEST_ENTRY:
                entries[block.digest], kept = (now, block.lifetime), block.tokens
                kept_for_an_hour = kept if block.lifetime == _HOUR else kept_for_an_hour
                for earlier in self._blocks[max(index - _LOOK_BACK, 0) : index + 1]:
                    if earlier.digest in cache and sum(cache[earlier.digest]) > now:
                        entries[earlier.digest], read = (now, cache[earlier.digest][1]), max(read, earlier.tokens)
        return BilledTokens(self.tokens - kept, kept - read, read, for_an_hour=max(kept_for_an_hour - read, 0)), entries


def _lifetime(holder: Json) -> int:
    control = holder.get("cache_control")
    return _LIFETIMES[control.get("ttl", "5m")] if control else 0


def call_tokens(name: str, input: Json, bytes_per_token: int) -> int:
    return 5 + len(name.encode() + msgspec.json.encode(input)) // bytes_per_token


def _check_settings(body: Json) -> None:
    if "temperature" in body or "budget_tokens" in (body.get("thinking") or {}):
        raise Refusal("temperature and budget_tokens are not supported")
    if (body.get("tool_choice") or {}).get("type") in ("any", "tool"):
        raise Refusal("a forced tool_choice is not supported")
    if bool(body.get("stream")) != bool(body.get("max_tokens")) or not 0 <= body.get("max_tokens", 0) <= 128_000:
        raise Refusal("max_tokens must be at most 128000, and a request must stream unless that is 0")
    efforts, effort = efforts_of(body["model"]), (body.get("output_config") or {}).get("effort")
    if effort is not None and effort not in efforts:
        raise Refusal(f"This model does not support the effort parameter with the value {effort}")
    if body.get("thinking") and not efforts:
        raise Refusal("adaptive thinking is not supported on this model")
    for tool in body.get("tools") or []:
        if not all(map(_PARAMETER.fullmatch, tool["input_schema"].get("properties", ()))):
            raise Refusal(f"a parameter of {tool['name']} does not match {_PARAMETER.pattern}")


def _check_turns(body: Json) -> None:
    messages: list[Json] = body["messages"]
    if messages[0]["role"] != "user" or messages[-1]["role"] != "user" or not all(map(blocks_of, messages)):
        raise Refusal("a conversation starts and ends with the user, and has no empty message")
    declared = {tool["name"] for tool in body.get("tools") or []}
    for earlier, later in pairwise([{}, *messages]):
        asked = [block for block in blocks_of(earlier) if block["type"] == "tool_use"]
        answers = [block.get("tool_use_id") for block in blocks_of(later)]
        if {*answers[: len(asked)]} != {call["id"] for call in asked} or any(answers[len(asked) :]):
            raise Refusal("each tool_use needs one tool_result, at the start of the next message")
        if any(call["name"] not in declared and "undeclared" not in call["id"] for call in asked):
            raise Refusal("the history calls a tool that is not declared")
