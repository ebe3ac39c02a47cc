"""Telling a question from a result, in what a model has written."""

import re

from fleetd.protocol.agents import NEEDS_ANSWER

_MOST_CHARS = 600
_SENTENCE_END = re.compile(r"(?<=[.!?])[*_]*\s+|(?<=[\u3002\uff01\uff1f])|\n")
_CHOICE = re.compile(r"^[ \t]*(?:[-*\u2022]|\w[.)])[ \t].*$", re.MULTILINE)
_MARKS = ("?", "\uff1f", "\u061f")


def _sentences(text: str) -> list[str]:
    """The items of a list are left out, because a question may list its choices."""
    return [sentence for part in _SENTENCE_END.split(_CHOICE.sub("", text)) if (sentence := part.strip(" \t\r*_"))]


def is_only_a_question(text: str) -> bool:
    """An answer that also states something, such as "Fixed it. Shall I add a test?", is a result."""
    sentences = _sentences(text) if len(text) <= _MOST_CHARS else []
    return bool(sentences) and not _CHOICE.match(text.lstrip()) and all(each.endswith(_MARKS) for each in sentences)


def questions_in(text: str) -> str:
    """The questions near the end of a text, on one line."""
    return " ".join(each for each in _sentences(text[-_MOST_CHARS:]) if each.endswith(_MARKS))


def as_error(question: str) -> str:
    return f"{NEEDS_ANSWER}: {' '.join(question.split())}"
