"""The optional parts of a request: which of them a model takes, and which one a server has refused."""

import re
from collections.abc import Iterator, Set
from enum import StrEnum
from typing import Any

import msgspec
from msgspec import Struct

from fleetd.protocol.agents import Effort

EFFORTS = tuple(Effort)  # from the lowest to the highest
_FIRST_ADAPTIVE = (4, 6)


class Feature(StrEnum):
    """Where an error names several of these, the first is left out first."""

    XHIGH = "xhigh"
    MAX = "max"
    EFFORT = "effort"
    THINKING_DISPLAY = "thinking.display"
    THINKING = "thinking"
    EAGER_TOOLS = "eager_input_streaming"
    HOUR_CACHE = "cache_control.ttl"
    AUTOMATIC_CACHE = "cache_control"


_NAMED_BY = {
    Feature.XHIGH: r"\bxhigh\b|(?s:effort.*\bhigh\b)",
    Feature.MAX: r"(?s:effort.*\b(max|high)\b|\bmax\b.*effort)",
    Feature.EFFORT: r"effort|output_config",
    Feature.THINKING_DISPLAY: r"\bdisplay\b",
    # An error about a thinking block is about the history, which leaving out the parameter would not mend.
    Feature.THINKING: r"^(?!.*(thinking\W* block|signature|messages\.\d)).*\b(thinking|adaptive)\b",
    Feature.EAGER_TOOLS: r"eager_input_streaming",
    Feature.HOUR_CACHE: r"\bttl\b",
    Feature.AUTOMATIC_CACHE: r"(?<![.\w])(body\.)?cache_control\b(?!\.\w)",
}


class Abilities(Struct, frozen=True):
    thinks_adaptively: bool = False
    efforts: tuple[Effort, ...] = ()


def of_claude(identity: tuple[str, int, int] | None) -> Abilities:
    """By family and version. A Claude model whose name gives neither is taken to be new."""
    if identity is None or identity[1:] > _FIRST_ADAPTIVE:
        return Abilities(True, EFFORTS)
    if identity[1:] == _FIRST_ADAPTIVE:
        return Abilities(True, tuple(level for level in EFFORTS if level is not Effort.XHIGH))
    return Abilities(False, EFFORTS[:3] if identity == ("opus", 4, 5) else ())


def abilities(capabilities: dict[str, Any] | None, usual: Abilities, refused: Set[Feature]) -> Abilities:
    """What the Models API says, else what is usual for the model, less what its server has refused."""
    thinks, efforts = usual.thinks_adaptively, usual.efforts
    match capabilities:
        case {"thinking": {"types": {"adaptive": adaptive}}}:
            thinks = _is_supported(adaptive)
        case {"thinking": {"supported": False}}:
            thinks = False
    match capabilities:
        case {"effort": {"supported": True} as levels} if any(level in levels for level in EFFORTS):
            efforts = tuple(level for level in EFFORTS if _is_supported(levels.get(level)))
        case {"effort": effort}:
            efforts = (efforts or EFFORTS) if _is_supported(effort) else ()
    efforts = () if Feature.EFFORT in refused else tuple(level for level in efforts if level.value not in refused)
    return Abilities(thinks and Feature.THINKING not in refused, efforts)


def sees_images(capabilities: dict[str, Any] | None) -> bool:
    """A model is taken to see images unless the Models API says that it does not."""
    return not capabilities or "image_input" not in capabilities or _is_supported(capabilities["image_input"])


def _is_supported(capability: object) -> bool:
    return isinstance(capability, dict) and capability.get("supported") is True


def nearest_effort(wanted: Effort, taken: tuple[Effort, ...]) -> Effort | None:
    """Of two levels that are equally near, it is the lower, which costs less."""
    return min(taken, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(wanted)), default=None)


class _Request(Struct):
    thinking: dict[str, str] = {}
    output_config: dict[str, str] = {}
    cache_control: dict[str, str] = {}
    tools: list[dict[str, Any]] = []
    system: list[dict[str, Any]] = []


def refused_by(error: str, model: str, body: bytes) -> Feature | None:
    """The feature that the request used and its error names, if there is one."""
    error = re.sub(rf"(?<![\w.-]){re.escape(model)}(?![\w-])", "", error)  # a model may be called "qwen-thinking"
    named = [feature for feature in Feature if re.search(_NAMED_BY[feature], error[:2000].lower())]
    used = set(_used_in(msgspec.json.decode(body, type=_Request))) if named else set()
    return next((feature for feature in named if feature in used), None)


def _used_in(request: _Request) -> Iterator[Feature]:
    effort = request.output_config.get("effort")
    uses = {
        Feature.XHIGH: effort == "xhigh",
        Feature.MAX: effort == "max",
        Feature.EFFORT: effort,
        Feature.THINKING_DISPLAY: request.thinking.get("display"),
        Feature.THINKING: request.thinking,
        Feature.EAGER_TOOLS: any("eager_input_streaming" in tool for tool in request.tools),
        Feature.HOUR_CACHE: any("ttl" in block.get("cache_control", ()) for block in request.system),
        Feature.AUTOMATIC_CACHE: request.cache_control,
    }
    return (feature for feature, used in uses.items() if used)
