"""Finding the lines of a text that match a regular expression, quickly whatever the expression is."""

import re
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import chain, compress, count
from typing import TypeVar

from fleetd.workspace.files.patterns import Pattern
from fleetd.workspace.files.ripgrep import Ripgrep, Run
from fleetd.workspace.files.time_limit import OutOfTimeError, TimeLimit

_T = TypeVar("_T")

_FIRST_GROUP_CHARS, _MOST_GROUP_CHARS = 1 << 19, 1 << 22
_FEW_LITERALS = 8


class LineMatcher:
    """Python's engine does the work until `limit` is used up, and then ripgrep's, which never backtracks, takes over.

    Each text is whole lines that end in LF. Lines are counted from 0.
    """

    def __init__(
        self, expression: re.Pattern[str], pattern: Pattern | None, ripgrep: Ripgrep | None, limit: TimeLimit
    ) -> None:
        self._expression, self._ripgrep, self._limit = expression, ripgrep, limit
        self._is_exact = pattern is not None and not pattern.backtracks
        literals = [literal.letters for literal in pattern.literals] if pattern else []
        self._any_case = any(len(letters) > 1 for literal in literals for letters in literal)
        words = {"".join(letters[0] for letters in literal) for literal in literals}
        self._words = [word.lower() for word in words] if self._any_case else list(words)
        self._literals = "|".join("".join(f"[{re.escape(letters)}]" for letters in literal) for literal in literals)

    def search(self, line: str) -> re.Match[str] | None:
        """Python's own verdict on one line."""
        return self._expression.search(line) if self._finder(line)(0) >= 0 else None

    def start_in(self, line: str) -> int:
        """Where the first match starts in a line that has one."""
        try:
            match = self._in_time(self.search, line)
        except OutOfTimeError:
            if self._ripgrep and line.isascii() and (column := self._ripgrep.column(line)):
                return column - 1
            match = self.search(line)
        return match.start() if match else 0

    def line_by_line(self, texts: Iterable[tuple[_T, str]]) -> Iterator[tuple[_T, str, list[int]]]:
        """Each text with its label, and its matching lines. This may read some way ahead."""
        rest = iter(texts)
        for label, text in rest:
            try:
                found = self._in_time(self._by_python, text, find) if (find := self._finder(text))(0) >= 0 else []
            except OutOfTimeError:
                yield from self._by_ripgrep(chain([(label, text)], rest))
            else:
                yield label, text, found

    def across_lines(self, text: str) -> dict[int, int]:
        """Each line that a match touches, and where in it the first such match starts."""
        find, matches = self._finder(text), self._expression.finditer(text)
        found: dict[int, int] = {}
        line = counted = end = 0
        while find(end) >= 0 and (match := next(matches, None)) and (start := match.start()) < len(text):
            line, counted, end = line + text.count("\n", counted, start), start, match.end()
            if line not in found:
                found[line] = start - text.rfind("\n", 0, start) - 1
            found.update(dict.fromkeys(range(line + 1, line + 1 + text.count("\n", start, max(end - 1, start))), 0))
        return found

    def _finder(self, text: str) -> Callable[[int], int]:
        """A function that gives the first place, from a given one on, of a literal that each match needs, or -1."""
        if not self._words:
            return lambda start: start
        if len(self._words) > _FEW_LITERALS or (self._any_case and not self._literals.isascii()):
            search = re.compile(self._literals).search
            return lambda start: match.start() if (match := search(text, start)) else -1
        if self._any_case:
            # Some other characters become two in lower case, which would shift the places.
            text = (text if text.isascii() else text.encode("ascii", "replace").decode()).lower()
        if len(self._words) == 1:
            return lambda start: text.find(self._words[0], start)
        places = {word: place for word in self._words if (place := text.find(word)) >= 0}

        def find(start: int) -> int:
            for word, place in places.items():
                if 0 <= place < start:
                    places[word] = text.find(word, start)
            return min((place for place in places.values() if place >= 0), default=-1)

        return find

    def _by_python(self, text: str, find: Callable[[int], int]) -> list[int]:
        search = self._expression.search
        if not self._words:
            return list(compress(count(), map(search, text.split("\n")[:-1])))
        found, line, counted, end = [], 0, 0, -1
        while (place := find(end + 1)) >= 0:
            start, end = text.rfind("\n", 0, place) + 1, text.index("\n", place)
            if search(text[start:end]):
                line, counted = line + text.count("\n", counted, start), start
                found.append(line)
        return found

    def _by_ripgrep(self, texts: Iterator[tuple[_T, str]]) -> Iterator[tuple[_T, str, list[int]]]:
        """ripgrep gets a group of texts at a time, and works on it while the next group is read."""
        with ExitStack() as stack:
            started: deque[tuple[list[tuple[_T, str, bool]], Run | None]] = deque()
            for group in self._groups(texts):
                joined = "".join(text for _, text, may_match in group if may_match)
                run = self._ripgrep.start_numbering(joined) if self._ripgrep and joined else None
                started.append((group, run and stack.enter_context(closing(run))))
                if len(started) > 1:
                    yield from self._results(*started.popleft())
            for group, run in started:
                yield from self._results(group, run)

    def _groups(self, texts: Iterator[tuple[_T, str]]) -> Iterator[list[tuple[_T, str, bool]]]:
        """The first groups are small, because the answer may be full after them."""
        group, size, most = [], 0, _FIRST_GROUP_CHARS
        for label, text in texts:
            group.append((label, text, self._finder(text)(0) >= 0))
            if (size := size + len(text)) >= most:
                yield group
                group, size, most = [], 0, min(most * 2, _MOST_GROUP_CHARS)
        yield group

    def _results(self, group: list[tuple[_T, str, bool]], run: Run | None) -> Iterator[tuple[_T, str, list[int]]]:
        numbers = None
        if run:
            with closing(run):
                numbers = run.numbers()
            self._ripgrep = None if numbers is None else self._ripgrep
        first, taken = 1, 0
        for label, text, may_match in group:
            found = []
            if may_match and numbers is None:
                found = self._by_python(text, self._finder(text))
            elif may_match and numbers:
                last = first + text.count("\n") - 1
                end = bisect_right(numbers, last)
                found = self._confirmed(text, [number - first for number in numbers[taken:end]])
                first, taken = last + 1, end
            yield label, text, found

    def _confirmed(self, text: str, found: list[int]) -> list[int]:
        """ripgrep's verdict stands for ASCII lines, except that versions of Python differ on `\\B` in an empty one."""
        if not found or (self._is_exact and text.isascii() and r"\B" not in self._expression.pattern):
            return found
        lines = text.split("\n")
        return [at for at in found if (self._is_exact and lines[at].isascii() and lines[at]) or self.search(lines[at])]

    def _in_time(self, function: Callable[..., _T], *arguments: object) -> _T:
        """Without ripgrep to take over, there is no limit."""
        return self._limit.call(function, *arguments) if self._ripgrep else function(*arguments)
