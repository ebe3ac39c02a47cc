"""The one way that text from a model, a file name or a command reaches a terminal.

Whatever could move the cursor, start an escape sequence, reorder text or hide in it is written as its escape.
"""

import json
from collections.abc import Callable

# Python calls these printable, but they draw nothing.
_BLANK = (
    range(0x034F, 0x0350), range(0x115F, 0x1161), range(0x17B4, 0x17B6), range(0x180B, 0x1810), range(0x2800, 0x2801),
    range(0x3164, 0x3165), range(0xFE00, 0xFE10), range(0xFFA0, 0xFFA1), range(0xE0100, 0xE01F0),
)  # fmt: skip
# Spaces and joiners that ordinary writing needs.
_IN_PROSE = "\n\t\u00a0\u2009\u202f\u3000\u200c\u200d"


class _Translation(dict[int, str]):
    """A table for `str.translate` that is filled in as it is used. A regular expression would be slow to compile."""

    def __init__(self, keep: Callable[[str], bool], escape: Callable[[str], str]) -> None:
        self._keep, self._escape = keep, escape

    def __missing__(self, code: int) -> str:
        char = chr(code)
        self[code] = char if self._keep(char) else self._escape(char)
        return self[code]


def _escaped(char: str) -> str:
    return char.encode("unicode_escape").decode()


def _harmless(char: str) -> bool:
    return char.isprintable() or char in _IN_PROSE


_PROSE = _Translation(_harmless, _escaped)
_EXACT = _Translation(lambda char: char.isprintable() and not any(ord(char) in blank for blank in _BLANK), _escaped)
_JSON = _Translation(_harmless, lambda char: json.dumps(char)[1:-1])


def prose(text: str) -> str:
    """For text of several lines: line breaks and tabs are kept."""
    return text.replace("\r\n", "\n").translate(_PROSE)


def one_line(text: str) -> str:
    """For a title or a cell: each run of white space becomes one space."""
    return " ".join(text.split()).translate(_PROSE)


def exact(text: str) -> str:
    """For a command or a file name: one line, in which every character can be seen."""
    return text.translate(_EXACT)


def as_json(value: object, indent: int | None = None) -> str:
    """JSON that is harmless to print, and parses back to the same value."""
    return json.dumps(value, ensure_ascii=False, indent=indent, default=_struct_as_json).translate(_JSON)


def _struct_as_json(struct: object) -> object:
    import msgspec  # Whoever has a struct to print has imported this already.

    return msgspec.to_builtins(struct)
