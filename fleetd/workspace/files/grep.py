"""The `grep` tool. A pattern can take for ever, so run it through the pool, with a timeout."""

import os
import re
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from itertools import filterfalse, groupby, islice
from operator import itemgetter
from typing import Literal

from msgspec import Struct

from fleetd.protocol import places
from fleetd.protocol.errors import invalid
from fleetd.protocol.figures import plural
from fleetd.workspace.files.candidates import candidates, text_of
from fleetd.workspace.files.file_types import glob_of
from fleetd.workspace.files.line_matching import LineMatcher
from fleetd.workspace.files.patterns import analyse
from fleetd.workspace.files.ripgrep import Ripgrep
from fleetd.workspace.files.search import IGNORED, MOST_RESULTS, Results, check_pattern, matcher, start_of
from fleetd.workspace.files.time_limit import TimeLimit
from fleetd.workspace.paths.atomic import closing_descriptor
from fleetd.workspace.paths.confine import Workspace, open_folder, prefix_in
from fleetd.workspace.paths.names import one_line, printable, some, within
from fleetd.workspace.paths.walk import Folder, walk
from fleetd.workspace.secrets.env_files import read_small
from fleetd.workspace.secrets.masking import NO_SECRETS, Secrets
from fleetd.workspace.secrets.values import is_env_file

LINE_CHARS = 400
MOST_CONTEXT = 200
PYTHON_SECONDS = 0.005
"""How long Python's engine may take in one search before ripgrep's takes over. Starting ripgrep costs about as much."""

OutputMode = Literal["content", "files_with_matches", "count"]
_Line = tuple[int, str, int | None]
"""A line's number, its text, and where in it a match starts, if one does. That is 0 if the line needs no cutting."""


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


class _File(Struct, eq=False):
    """`secrets` are those that its text may still hold. Once it `is_answered`, the rest of it is not read."""

    path: str
    secrets: Secrets
    is_answered: bool = False


_Part = tuple[_File, str, Mapping[int, int | None]]
"""Some of a file's text, and its matching lines from 0, with the start of the match where that is known already.

A line that holds a secret has to match as the model would see it too, so that trying out patterns does not spell it."""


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
    with closing(_answer(ws, query, expression, secrets, skipped)) as answer:
        for line in islice(answer, query.offset, None):
            results.add(line)
            if results.cut:
                more = query.offset + len(results.lines)
                results.lines.append(f"[There are more matches. Narrow the search, or go on with offset {more}.]")
                # How far the search has read ahead is a matter of timing, so the paths that it skipped are not named.
                return "\n".join(results.lines)
    nothing = "No line matches past that offset." if query.offset else "No line matches."
    lines = results.lines or [f"{nothing} Binary files are left out. {IGNORED}"]
    if skipped:
        lines.append(f"[{plural(len(skipped), 'path')} too large or not readable: {some(sorted(skipped))}.]")
    return "\n".join(lines)


def _answer(
    ws: Workspace, query: Query, expression: re.Pattern[str], secrets: Secrets, skipped: list[str]
) -> Generator[str, None, None]:
    pattern, program = analyse(expression, query.multiline), places.ripgrep()
    is_usable = program and not within(os.path.realpath(program), ws.root)
    ripgrep = Ripgrep(program, pattern, query.multiline) if program and pattern and is_usable else None
    texts = _texts(_files(ws, query, ripgrep, skipped), query.multiline, secrets, skipped)
    with closing(texts), TimeLimit(PYTHON_SECONDS) as limit:
        lines = LineMatcher(expression, pattern, ripgrep, limit)
        found = _across_lines(texts, lines) if query.multiline else _line_by_line(texts, lines)
        is_first = True
        for file, parts in groupby(found, itemgetter(0)):
            if query.mode == "content":
                for line in _shown(file, _near_matches(parts, query, lines), query):
                    if not (is_first and line == "--"):
                        yield line
                    is_first = False
            elif query.mode == "count":
                if count := sum(len(matching) for _, _, matching in parts):
                    yield f"{one_line(file.path)}:{count}"
            elif any(matching for _, _, matching in parts):
                file.is_answered = True
                yield one_line(file.path)


def _files(ws: Workspace, query: Query, ripgrep: Ripgrep | None, skipped: list[str]) -> Iterator[tuple[int, str, str]]:
    """An open folder, the name of a file in it, and that file's path from the root."""
    start, is_folder = start_of(ws, query.path)
    if is_folder:
        choose = _chooser(query, len(prefix_in(ws, start)))
        yield from candidates(walk(ws, start, lambda prefix: skipped.append(prefix or ".")), choose, ripgrep)
    else:
        parent, name = os.path.split(start)
        with closing_descriptor(open_folder(parent)) as fd:
            yield fd, name, prefix_in(ws, parent) + name


def _chooser(query: Query, skip: int) -> Callable[[Folder], list[str]]:
    """`skip` is the length of the searched folder's own prefix."""
    glob = (query.glob or "*").removeprefix("!").removeprefix("./")
    check_pattern(glob)
    matches, is_wanted = matcher(glob), not (query.glob or "").startswith("!")
    has_type = matcher(glob_of(query.file_type)) if query.file_type else None

    def fits(path: str) -> bool:
        return bool(matches(path[skip:]) or matches(path))

    def choose(folder: Folder) -> list[str]:
        names = list(filter(has_type, folder.files)) if has_type else folder.files
        if "/" in glob:
            names = [name for name in names if fits(folder.prefix + name) == is_wanted]
        elif query.glob:
            names = list((filter if is_wanted else filterfalse)(matches, names))
        return list(filterfalse(set(folder.irregular).__contains__, names)) if folder.irregular else names

    return choose


def _texts(
    files: Iterator[tuple[int, str, str]], whole: bool, secrets: Secrets, skipped: list[str]
) -> Generator[tuple[_File, str], None, None]:
    for folder, name, path in files:
        file = _File(path, secrets)
        try:
            parts: Iterable[str] = text_of(folder, name)
            if is_env_file(name):
                file.secrets, parts = NO_SECRETS, map(secrets.for_file(name, read_small(name, folder)).mask, parts)
            for text in filter(None, ["".join(parts)]) if whole else parts:
                yield file, text
                if file.is_answered:
                    break
        except OSError:
            skipped.append(path)


def _line_by_line(texts: Iterable[tuple[_File, str]], matcher: LineMatcher) -> Iterator[_Part]:
    for file, text, found in matcher.line_by_line(texts):
        if found:
            lines = text.split("\n", found[-1] + 1)
            if file.secrets.find("\n".join(map(lines.__getitem__, found))):
                masked = ((at, file.secrets.mask(lines[at])) for at in found)
                found = [at for at, line in masked if line == lines[at] or matcher.search(line)]
        yield file, text, dict.fromkeys(found)


def _across_lines(texts: Iterable[tuple[_File, str]], matcher: LineMatcher) -> Iterator[_Part]:
    for file, text in texts:
        found = matcher.across_lines(text)
        if found and (masked := file.secrets.mask(text)) != text:
            in_masked = matcher.across_lines(masked)
            found = {at: start for at, start in found.items() if at in in_masked}
        yield file, text, found


def _near_matches(parts: Iterable[_Part], query: Query, matcher: LineMatcher) -> Iterator[_Line]:
    """The lines that match, and those that may be their context. A match in the next part may need the last lines."""
    before, after = min(query.before, MOST_CONTEXT), min(query.after, MOST_CONTEXT)
    first, former = 1, ""
    for _, text, found in parts:
        first, former, done = first + former.count("\n"), text, 0
        if not (found or before or after):
            continue
        lines = text.split("\n")
        for match in (-1, *found, len(lines) - 1):
            end = min(match + after + 1, len(lines) - 1)
            for at in range(max(match - before, done), end):
                start = found.get(at)
                if at in found and start is None:
                    start = matcher.start_in(lines[at]) if len(lines[at]) > LINE_CHARS else 0
                yield first + at, lines[at], start
            done = end


def _shown(file: _File, lines: Iterable[_Line], query: Query) -> Iterator[str]:
    def shown(mark: str, number: int, line: str, start: int = 0) -> str:
        return one_line(file.path) + mark + f"{number}{mark}" * query.numbers + _cut(line, start, file.secrets)

    before: deque[tuple[int, str]] = deque(maxlen=min(query.before, MOST_CONTEXT))
    owed, last = 0, -1
    for number, line, start in lines:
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
