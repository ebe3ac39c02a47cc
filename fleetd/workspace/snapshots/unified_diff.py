"""One file's change in git's patch format."""

import difflib
import os
import re
import stat
from collections.abc import Iterator

from msgspec import Struct

# difflib can take quadratic time. Past this much work, what is left of a file is shown as removed and added.
_MOST_WORK = 2_000_000
_NEEDS_ESCAPE = re.compile(rb'["\\\x00-\x1f\x7f-\xff]')


class Side(Struct, frozen=True):
    mode: int
    text: str
    encoding: str = "utf-8"

    @property
    def git_mode(self) -> str:
        return "120000" if stat.S_ISLNK(self.mode) else "100755" if self.mode & stat.S_IXUSR else "100644"


def file_patch(path: str, old: Side | None, new: Side | None) -> str:
    """Empty if git has no way to say the change, as when only a group's permissions differ."""
    if old and new and stat.S_ISLNK(old.mode) != stat.S_ISLNK(new.mode):
        return file_patch(path, old, None) + file_patch(path, None, new)
    a, b = _quoted(f"a/{path}"), _quoted(f"b/{path}")
    lines = []
    if old and new:
        if old.git_mode != new.git_mode:
            lines += [f"old mode {old.git_mode}\n", f"new mode {new.git_mode}\n"]
    elif old:
        lines.append(f"deleted file mode {old.git_mode}\n")
    elif new:
        lines.append(f"new file mode {new.git_mode}\n")
    if hunks := list(_hunks(_lines(old), _lines(new))):
        tab = "\t" if " " in path else ""
        lines += [f"--- {a + tab if old else os.devnull}\n", f"+++ {b + tab if new else os.devnull}\n", *hunks]
    return f"diff --git {a} {b}\n{''.join(lines)}" if lines else ""


def decoded_patch(path: str, old: Side | None, new: Side | None) -> str:
    """The change to a file that is not UTF-8, for people to read.

    Its hunks have a header that `git apply` does not know, because applying them would put UTF-8 into the file.
    """
    encodings = " and then ".join(dict.fromkeys(side.encoding for side in (old, new) if side))
    hunks = [line.replace("@@ -", "@@ lines -", line.startswith("@@")) for line in _hunks(_lines(old), _lines(new))]
    heading = f"# {_quoted(path)} is in {encodings}. It is decoded here, and `git apply` skips it.\n"
    return heading + "".join(hunks) if hunks else ""


def merged_lines(base: bytes, one: bytes, other: bytes) -> bytes | None:
    """`base` with the edits of both, or None if they touch the same lines."""
    old, *versions = (_lines(Side(0, data.decode("latin-1"))) for data in (base, one, other))
    edits = sorted(
        (start, end, new[new_start:new_end])
        for new in versions
        for tag, start, end, new_start, new_end in _Matcher(old, new).get_opcodes()
        if tag != "equal"
    )
    lines, position, last = list[str](), 0, None
    for start, end, replacement in edits:
        if start < position or (start, end) == last:
            return None
        lines += [*old[position:start], *replacement]
        position, last = end, (start, end)
    return "".join([*lines, *old[position:]]).encode("latin-1")


def line_counts(patch: str) -> tuple[int, int]:
    """How many lines one file's patch adds and removes."""
    sections = (section.partition("\n@@")[2] for section in patch.split("\ndiff --git "))
    hunks = "".join(sections)
    return hunks.count("\n+"), hunks.count("\n-")


def _quoted(name: str) -> str:
    if name.isprintable() and '"' not in name and "\\" not in name:
        return name
    return '"' + _NEEDS_ESCAPE.sub(lambda match: b"\\%03o" % match[0][0], os.fsencode(name)).decode() + '"'


def _lines(side: Side | None) -> list[str]:
    """Only LF ends a line, unlike in `str.splitlines`."""
    return re.findall(r"[^\n]*\n|[^\n]+", side.text) if side else []


def _hunks(old: list[str], new: list[str]) -> Iterator[str]:
    for group in _Matcher(old, new).get_grouped_opcodes():
        yield f"@@ -{_span(group[0][1], group[-1][2])} +{_span(group[0][3], group[-1][4])} @@\n"
        for tag, old_start, old_end, new_start, new_end in group:
            yield from _marked(" " if tag == "equal" else "-", old[old_start:old_end])
            if tag != "equal":
                yield from _marked("+", new[new_start:new_end])


def _span(start: int, end: int) -> str:
    return f"{start + (end > start)},{end - start}"


def _marked(mark: str, lines: list[str]) -> Iterator[str]:
    return (mark + line + ("" if line.endswith("\n") else "\n\\ No newline at end of file\n") for line in lines)


class _Matcher(difflib.SequenceMatcher[str]):
    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__(None, old, new)
        self._old, self._new = old, new
        self._places: dict[str, list[int]] = vars(self)["b2j"]
        self._work = 0

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> difflib.Match:
        """A common start or end is taken as it is, which settles most edits of a long file at once."""
        assert ahi is not None
        assert bhi is not None
        old, new, most = self._old, self._new, min(ahi - alo, bhi - blo)
        if size := next((n for n in range(most) if old[alo + n] != new[blo + n]), most):
            return difflib.Match(alo, blo, size)
        if size := next((n for n in range(most) if old[ahi - 1 - n] != new[bhi - 1 - n]), most):
            return difflib.Match(ahi - size, bhi - size, size)
        if self._work <= _MOST_WORK:
            self._work += sum(1 + len(self._places.get(line, ())) for line in old[alo:ahi])
        if self._work > _MOST_WORK:
            return difflib.Match(alo, blo, 0)
        return super().find_longest_match(alo, ahi, blo, bhi)
