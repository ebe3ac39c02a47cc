"""Where a notebook's cells lie in its JSON, and changes to them that leave every other character as it is."""

import json
import re
import uuid
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from fleetd.workspace.encoding import BOM, Replacement, shared_start

_BETWEEN = re.compile(r"[ \t\r\n,:]*")
_SPACE = re.compile(r"[ \t\r\n]*")
_STRING = re.compile(r'"((?:[^"\\]++|\\.)*+)"')
_CHARACTER = re.compile(r"\\ud[89ab]..\\ud[c-f]..|\\u....|\\.|.", re.IGNORECASE)
_LINE = re.compile(r".*\n|.+")


class Value(Struct, frozen=True):
    """A JSON value, and where it is spelled."""

    value: Any
    start: int
    end: int


def is_notebook(path: str) -> bool:
    return path.lower().endswith(".ipynb")


def parsed(text: str) -> dict[str, Any]:
    """A notebook in format 4. For any other text, a ValueError that says what is wrong."""
    try:
        notebook = json.loads(text.removeprefix(BOM))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(notebook, dict) or not isinstance(notebook.get("cells"), list):
        raise ValueError("it has no list of cells, as notebooks have since format 4")
    for number, cell in enumerate(notebook["cells"], 1):
        if not isinstance(cell, dict) or joined(cell.get("source")) is None:
            raise ValueError(f"cell {number} has no source")
    return notebook


def problem_of(text: str) -> str | None:
    try:
        parsed(text)
    except ValueError as error:
        return str(error)
    return None


def joined(value: Any) -> str | None:
    """A notebook stores a text as one string, or as a list of lines."""
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        return "".join(value)
    return value if isinstance(value, str) else None


class Layout:
    """The text of a valid notebook. What is added follows its indentation, line ends and escapes."""

    def __init__(self, text: str) -> None:
        self._text = text
        top = text.index("{")
        members = self._members(top)
        self._list = members["cells"]
        self._cells = list(self._values(self._list.start))
        minor = members["nbformat_minor"].value if "nbformat_minor" in members else 0
        self._has_ids = isinstance(minor, int) and minor >= 5
        space = self._space_at(top + 1)
        self._newline = "\r\n" if "\r\n" in space else "\n" if "\n" in space else ""
        self._indent = space.rpartition("\n")[2] if self._newline else ""
        # A notebook that is saved on one line may or may not have a space after each comma and colon.
        first = next(iter(members.values()))
        self._colon = ": " if text[first.start - 1] == " " else ":"
        self._comma = ", " if text.startswith(", ", first.end) else ","
        self._only_ascii = text.removeprefix(BOM).isascii() and bool(re.search(r"(?<!\\)\\u(?!00[0-7])", text))
        self.sources = [joined(cell.value["source"]) or "" for cell in self._cells]

    def changed(self, index: int, changes: list[Replacement]) -> Replacement:
        """Turn changes to a cell's source, which are in order, into one change to the JSON."""
        source, old = self._members(self._cells[index].start)["source"], self.sources[index]
        is_list = isinstance(source.value, list)
        if not old:
            new = changes[0][2]
            return source.start, source.end, self._dumped(_LINE.findall(new) if is_list else new, 3)
        strings = [match for match in _STRING.finditer(self._text, source.start, source.end) if match[1]]
        line_break = f'"{self._comma}{self._space_at(source.start + 1)}"' if is_list else ""
        # Each character's spelling, and the JSON that follows it if it ends one of the list's strings.
        spellings: list[tuple[str, str]] = []
        for string, following in zip(strings, [*strings[1:], None], strict=True):
            spellings += ((each, "") for each in _CHARACTER.findall(string[1]))
            gap = self._text[string.end(1) : following.start(1)] if following else line_break * old.endswith("\n")
            spellings[-1] = (spellings[-1][0], gap)
        known = {character: spelling for character, (spelling, _) in zip(old, spellings, strict=True)}
        result, done = [], 0
        for start, end, new in changes:
            head = shared_start(old[start:end], new)
            tail = shared_start(old[start + head : end][::-1], new[head:][::-1])
            result += spellings[done : start + head]
            for character in new[head : len(new) - tail]:
                if character not in known:
                    known[character] = self._dumped(character, 0)[1:-1]
                result.append((known[character], line_break * (character == "\n")))
            done = end - tail
        result += spellings[done:]
        if not result:
            return source.start, source.end, "[]" if is_list else '""'
        return strings[0].start(1), strings[-1].end(1), "".join(map("".join, result[:-1])) + result[-1][0]

    def inserted(self, index: int, kind: str, source: str) -> Replacement:
        cell: dict[str, Any] = {"cell_type": kind, "metadata": {}, "source": _LINE.findall(source)}
        cell |= {"execution_count": None, "outputs": []} if kind == "code" else {}
        cell |= {"id": uuid.uuid4().hex[:8]} if self._has_ids else {}
        if not self._cells:
            return self._list.start, self._list.end, self._dumped([cell], 1)
        spelled, comma = self._dumped(cell, 2), self._comma + self._space_at(self._list.start + 1)
        if index == len(self._cells):
            return self._cells[-1].end, self._cells[-1].end, comma + spelled
        return self._cells[index].start, self._cells[index].start, spelled + comma

    def deleted(self, index: int) -> Replacement:
        if len(self._cells) == 1:
            return self._list.start, self._list.end, "[]"
        if index == 0:
            return self._cells[0].start, self._cells[1].start, ""
        return self._cells[index - 1].end, self._cells[index].end, ""

    def _dumped(self, value: Any, depth: int) -> str:
        indent = self._indent if self._newline else None
        separators = self._comma, self._colon
        spelled = json.dumps(value, ensure_ascii=self._only_ascii, indent=indent, separators=separators, sort_keys=True)
        return spelled.replace("\n", self._newline + self._indent * depth)

    def _space_at(self, place: int) -> str:
        return match[0] if (match := _SPACE.match(self._text, place)) else ""

    def _values(self, opening: int) -> Iterator[Value]:
        """What lies between a bracket and its partner: a list's items, or an object's keys and values in turn."""
        decoder, end = json.JSONDecoder(), opening + 1
        while (between := _BETWEEN.match(self._text, end)) and self._text[between.end()] not in "]}":
            value, end = decoder.raw_decode(self._text, between.end())
            yield Value(value, between.end(), end)

    def _members(self, opening: int) -> dict[str, Value]:
        values = list(self._values(opening))
        return {key.value: value for key, value in zip(values[::2], values[1::2], strict=True)}
