"""What a script is given, and what it answers with."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from enum import Enum, auto
from typing import Any

from msgspec import Struct

Json = dict[str, Any]
_INTRODUCTION = re.compile(r"^You are (?:worker|agent) (\w+) \((.*)\)[.,] ", re.MULTILINE)
_INSTRUCTION = re.compile(r'<mail from="(?:owner|agent" id="\w+" name="[^"]*)">\n(.*)\n</mail>', re.DOTALL)


class Fault(Enum):
    CUT = auto()  # the stream just ends
    ERROR_EVENT = auto()  # it comes halfway through the content
    ERROR_FIRST = auto()  # it is the very first event, and nothing is billed
    ERROR_BEFORE_CONTENT = auto()  # it follows `message_start`, and the input is billed
    STALL = auto()


class Reply(Struct, kw_only=True):
    text: str = ""
    calls: list[tuple[str, Json]] = []
    notes: str = ""  # the visible part of the thinking
    thinking_tokens: int = 10
    stop: str | None = None
    model: str | None = None  # the model that the response names, if not the one that was asked for
    status: int = 200
    error: Json | None = None
    headers: dict[str, str] = {}
    fault: Fault | None = None
    until: asyncio.Event | None = None  # the response begins, and then holds until this is set
    pace: float = 0.0  # seconds between events
    piece: int = 24  # characters in a delta

    def __add__(self, other: "Reply") -> "Reply":
        """One response with the text and the calls of both."""
        return Reply(text=self.text + other.text, calls=self.calls + other.calls)


def says(text: str, **more: Any) -> Reply:
    return Reply(text=text, **more)


def calls(tool: str, /, **input: Any) -> Reply:
    return Reply(calls=[(tool, input)])


class BilledTokens(Struct):
    input: int = 0
    written: int = 0
    read: int = 0
    output: int = 0
    for_an_hour: int = 0  # of the tokens that were written

    @property
    def usd(self) -> float:
        writes = (self.written - self.for_an_hour) * 2.5 + self.for_an_hour * 4
        return (self.input * 2 + writes + self.read * 0.1 + self.output * 10) / 1e6


class ScriptedRequest:
    """One valid request.

    `agent` and `name` are as fleetd introduced the agent, and `step` counts its responses since then. `prompt` is its
    newest instruction. `attempt` counts the earlier requests of this agent at this step.
    """

    def __init__(self, body: Json, key: str) -> None:
        self.body, self.key = body, key
        self.bill = BilledTokens()
        self.tools = [tool["name"] for tool in body.get("tools", [])]
        self.agent = self.name = self.prompt = ""
        self.step = self.attempt = 0
        for message in body["messages"]:
            self.step += message["role"] == "assistant"
            for text in _texts(message) if message["role"] == "user" else ():
                if text.startswith('<mail from="fleetd">') and (found := _INTRODUCTION.search(text)):
                    self.agent, self.name, self.step = found[1], found[2], 0
                elif found := _INSTRUCTION.fullmatch(text):
                    self.prompt = found[1]

    @property
    def heard(self) -> str:
        """All the mail and tool results of the conversation."""
        blocks = [
            block for message in self.body["messages"] if message["role"] == "user" for block in blocks_of(message)
        ]
        return "\n".join(map(text_of, blocks))

    @property
    def images(self) -> list[Json]:
        """The source of each image that is attached to mail."""
        blocks = (block for message in self.body["messages"] for block in blocks_of(message))
        return [block["source"] for block in blocks if block["type"] == "image"]

    @property
    def news(self) -> list[str]:
        """The mail since the last response."""
        return _texts(self.body["messages"][-1])

    @property
    def results(self) -> list[str]:
        """The results of the last response's calls. One that failed starts with `error: `."""
        newest = [block for block in blocks_of(self.body["messages"][-1]) if block["type"] == "tool_result"]
        return ["error: " * block.get("is_error", False) + text_of(block) for block in newest]

    @property
    def wants_summary(self) -> bool:
        return any("about to be replaced by a summary" in text for text in self.news)


Script = Callable[[ScriptedRequest], Reply | Awaitable[Reply]]


def blocks_of(holder: Json, key: str = "content") -> list[Json]:
    content = holder.get(key) or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def text_of(block: Json) -> str:
    return "".join(map(text_of, blocks_of(block))) if block["type"] == "tool_result" else block.get("text", "")


def _texts(message: Json) -> list[str]:
    return [block["text"] for block in blocks_of(message) if block["type"] == "text"]
