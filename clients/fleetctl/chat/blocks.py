"""One response as it streams, cut into Markdown blocks that are finished and the one that is not."""

import re

_FENCE = re.compile(r"\s*(?:(?:[-*+]|\d+[.)]) +)?(`{3,}(?!.*`)|~{3,})")
_TAIL_CHARS = 4_000


class MarkdownBlocks:
    def __init__(self) -> None:
        self._finished: list[str] = []
        self._lines: list[str] = []
        self._partial = ""
        self._fence: tuple[str, int] | None = None  # its marker, and its line

    @property
    def partly_shown(self) -> bool:
        return bool(self._finished)

    @property
    def unfinished(self) -> str:
        return "\n".join([*self._lines, self._partial])

    def add(self, text: str) -> list[str]:
        """Add a piece of streamed text, and return the blocks that it completes."""
        known = len(self._finished)
        first, *others = text.split("\n")
        self._partial += first
        self._cut_before(self._partial)
        for line in others:
            self._end_line(self._partial)
            self._partial = line
            self._cut_before(line)
        return self._finished[known:]

    def tail(self, lines: int) -> str:
        """Return only the last lines of the unfinished block, so that drawing it stays quick however long it grows."""
        start = max(len(self._lines) - lines, 0)
        text = "\n".join([*self._lines[start:], self._partial[-_TAIL_CHARS:]])
        if self._fence and self._fence[1] < start:
            return f"{self._lines[self._fence[1]].lstrip()}\n{text[-_TAIL_CHARS:]}"
        return text[-_TAIL_CHARS:]

    def _cut_before(self, line: str) -> None:
        """A block ends at a blank line outside a fence, unless what follows is indented."""
        after_blank = len(self._lines) > 1 and not self._lines[-1].strip()
        if after_blank and self._fence is None and line[:1].strip():
            self._finished.append("\n".join([*self._lines, ""]))
            self._lines = []

    def _end_line(self, line: str) -> None:
        if self._fence is None:
            if opening := _FENCE.match(line[:200]):
                self._fence = opening[1], len(self._lines)
        elif line.strip().startswith(marker := self._fence[0]) and not line.strip().strip(marker[0]):
            self._fence = None
        self._lines.append(line)
