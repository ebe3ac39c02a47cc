"""The `grep` tool. A pattern can take for ever, so run it through the pool, with a timeout."""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Literal

from msgspec import Struct

from fleetd.protocol.errors import invalid
from fleetd.protocol.figures import plural
from fleetd.workspace.encoding import BOM, decode, decode_blocks
from fleetd.workspace.files.file_types import glob_of
from fleetd.workspace.files.reading import contents
from fleetd.workspace.files.search import IGNORED, MOST_RESULTS, Results, check_pattern, matcher, start_of
from fleetd.workspace.paths.atomic import closing_descriptor
from fleetd.workspace.paths.confine import Workspace, open_folder, prefix_in
from fleetd.workspace.paths.names import one_line, printable, some
from fleetd.workspace.paths.walk import walk
from fleetd.workspace.secrets.env_files import read_small
from fleetd.workspace.secrets.masking import NO_SECRETS, Secrets
from fleetd.workspace.secrets.values import is_env_file

LINE_CHARS = 400
MOST_CONTEXT = 200
FILE_BYTES = 256 << 20
_WHOLE_BYTES = 4 << 20
# These can match a line on its own and yet fail on the same line within its file.
_SEES_NEIGHBOURS = re.compile(r"\\[AZz]|\(\?(?:<?!|>|-)|[*+?}]\+")

OutputMode = Literal["content", "files_with_matches", "count"]
_Line = tuple[str, int | None]
"""A line, and where in it a match starts, if one does."""


class Query(Struct, frozen=True):
    pattern: str
    path: str | None = None
    glob: str | None = None
    file_type: str | None = None
    ignore_case: bool = False
    multiline: bool = False
    mode: OutputMode = "content"
    before: int = 0
    after: int = 0
    numbers: bool = True
    offset: int = 0  # lines of the answer to leave out
    limit: int | None = None


def grep(ws: Workspace, query: Query, secrets: Secrets = NO_SECRETS) -> str:
    """The lines that match a regular expression, as `path:number:text`, or their files, or a count for each file."""
    check_pattern(query.pattern)
    secrets.refuse_placeholders(query.pattern.replace("\\", ""), key_mark=False)
    flags = re.MULTILINE | (re.IGNORECASE if query.ignore_case else 0) | (re.DOTALL if query.multiline else 0)
    try:
        expression = re.compile(query.pattern, flags)
    except (re.error, RecursionError, OverflowError) as error:
        raise invalid(
            f"pattern is not a Python regular expression: {printable(str(error))}. "
            "Put a backslash before a character such as ( or [ to match it as it is."
        ) from None
    results, skipped = Results(query.limit or MOST_RESULTS), list[str]()
    answer = _answer(ws, query, expression, secrets, skipped)
    for line in islice(answer, query.offset, None):
        results.add(line)
        if results.cut:
            more = query.offset + len(results.lines)
            results.lines.append(f"[There are more matches. Narrow the search, or go on with offset {more}.]")
            break
    nothing = "No line matches past that offset." if query.offset else "No line matches."
    lines = results.lines or [f"{nothing} Binary files are left out. {IGNORED}"]
    if skipped:
        lines.append(f"[{plural(len(skipped), 'path')} too large or not readable: {some(skipped)}.]")
    return "\n".join(lines)


def _answer(
    ws: Workspace, query: Query, expression: re.Pattern[str], secrets: Secrets, skipped: list[str]
) -> Iterator[str]:
    screen = None if _SEES_NEIGHBOURS.search(query.pattern) else expression
    mark, is_first = _across_lines if query.multiline else _line_by_line, True
    for folder, name, shown in _candidates(ws, query, skipped):
        lines = mark(_lines(folder, name, screen), expression)
        try:
            if query.mode == "content":
                masking = secrets.for_file(name, read_small(name, folder)) if is_env_file(name) else secrets
                for line in _hits(one_line(shown), lines, query, masking):
                    if not (is_first and line == "--"):
                        yield line
                    is_first = False
            elif query.mode == "count":
                if count := sum(start is not None for _, start in lines):
                    yield f"{one_line(shown)}:{count}"
            elif any(start is not None for _, start in lines):
                yield one_line(shown)
        except OSError:
            skipped.append(shown)


def _candidates(ws: Workspace, query: Query, skipped: list[str]) -> Iterator[tuple[int, str, str]]:
    """An open folder, the name of a file in it, and that file's path from the root."""
    glob = query.glob
    start, is_folder = start_of(ws, query.path)
    if not is_folder:
        parent, name = os.path.split(start)
        with closing_descriptor(open_folder(parent)) as fd:
            yield fd, name, prefix_in(ws, parent) + name
        return
    chosen = (glob or "*").removeprefix("!").removeprefix("./")
    check_pattern(chosen)
    matches, wanted = matcher(chosen), not (glob or "").startswith("!")
    has_type = matcher(glob_of(query.file_type) if query.file_type else "*")
    skip = len(prefix_in(ws, start))
    for folder in walk(ws, start, lambda prefix: skipped.append(prefix or ".")):
        for file in folder.files:
            shown = folder.prefix + file.name
            fits = not glob or (matches(shown[skip:]) or matches(shown) if "/" in chosen else matches(file.name))
            if bool(fits) == wanted and has_type(file.name) and file.is_file(follow_symlinks=False):
                yield folder.fd, file.name, shown


def _lines(folder: int, name: str, screen: re.Pattern[str] | None) -> Iterator[str]:
    """A text file's lines, or none if `screen` is nowhere in it. Most files end there, at the speed of C."""
    with closing_descriptor(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)) as fd:
        size = os.fstat(fd).st_size
        if size <= _WHOLE_BYTES:
            if size and (decoded := decode(contents(fd, size))):
                text = decoded.text.removeprefix(BOM)
                text = text.replace("\r\n", "\n") if "\r" in text else text
                if screen is None or screen.search(text):
                    yield from text.removesuffix("\n").split("\n")
        else:
            with open(fd, "rb", closefd=False) as file:
                if blocks := decode_blocks(file):
                    if size > FILE_BYTES:
                        raise OSError
                    yield from _split(blocks)


def _split(blocks: Iterator[str]) -> Iterator[str]:
    unended: list[str] = []
    for block in chain([next(blocks, "").removeprefix(BOM)], blocks):
        *lines, rest = block.split("\n")
        if lines:
            lines[0], unended = "".join((*unended, lines[0])), []
            yield from (line.removesuffix("\r") for line in lines)
        unended.append(rest)
    if last := "".join(unended):
        yield last


def _line_by_line(lines: Iterable[str], expression: re.Pattern[str]) -> Iterator[_Line]:
    for line in lines:
        match = expression.search(line)
        yield line, match.start() if match else None


def _across_lines(lines: Iterable[str], expression: re.Pattern[str]) -> Iterator[_Line]:
    """Every line that a match touches counts as matching."""
    lines = list(lines)
    matches = expression.finditer("\n".join(lines) + "\n")
    match, start = next(matches, None), 0
    for line in lines:
        while match and max(match.end() - 1, match.start()) < start:
            match = next(matches, None)
        yield line, max(match.start() - start, 0) if match and match.start() <= start + len(line) else None
        start += len(line) + 1


def _hits(path: str, lines: Iterable[_Line], query: Query, secrets: Secrets) -> Iterator[str]:
    def shown(mark: str, number: int, line: str, start: int = 0) -> str:
        return path + mark + f"{number}{mark}" * query.numbers + _cut(line, start, secrets)

    before: deque[tuple[int, str]] = deque(maxlen=min(query.before, MOST_CONTEXT))
    owed, last = 0, -1
    for number, (line, start) in enumerate(lines, 1):
        if start is not None:
            if (query.before or query.after) and number - len(before) != last + 1:
                yield "--"
            yield from (shown("-", earlier, text) for earlier, text in before)
            yield shown(":", number, line, start)
            before.clear()
            owed, last = min(query.after, MOST_CONTEXT), number
        elif owed:
            yield shown("-", number, line)
            owed, last = owed - 1, number
        elif query.before:
            before.append((number, line))


def _cut(line: str, match: int, secrets: Secrets) -> str:
    if len(line) <= LINE_CHARS:
        return secrets.mask(line)
    start = max(match - LINE_CHARS // 4, 0)
    end = start + LINE_CHARS
    return ("[cut] " if start else "") + secrets.mask(line, start, end) + (" [cut]" if end < len(line) else "")
