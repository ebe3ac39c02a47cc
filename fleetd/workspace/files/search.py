"""The `glob` and `grep` tools. A pattern can take for ever, so run them through the pool, with a timeout."""

import os
import re
import stat
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from wcmatch import glob as wildcards

from fleetd.protocol.errors import invalid, over_limit
from fleetd.protocol.figures import plural
from fleetd.workspace.encoding import BOM, decode, decode_blocks
from fleetd.workspace.files.reading import MOST_CHARS, contents
from fleetd.workspace.paths.atomic import closing_descriptor
from fleetd.workspace.paths.confine import Workspace, locate, open_folder, pin
from fleetd.workspace.paths.gitpaths import in_dot_git
from fleetd.workspace.paths.names import one_line, prefix_of, printable, some
from fleetd.workspace.paths.walk import walk
from fleetd.workspace.secrets.env_files import read_small
from fleetd.workspace.secrets.masking import NO_SECRETS, Secrets
from fleetd.workspace.secrets.values import is_env_file

MOST_RESULTS = 500
LINE_CHARS = 400
MOST_CONTEXT = 50
PATTERN_CHARS = 10_000
FILE_BYTES = 256 << 20
_WHOLE_BYTES = 4 << 20
_FLAGS = wildcards.GLOBSTAR | wildcards.DOTGLOB | wildcards.BRACE | wildcards.FORCEUNIX
# These can match a line on its own and yet fail on the same line within its file.
_SEES_NEIGHBOURS = re.compile(r"\\[AZz]|\(\?(?:<?!|>|-)|[*+?}]\+")
_IGNORED = "Ignored files are left out, unless path names their folder."


class _Results:
    """Lines for an answer, up to its limits."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._chars = 0
        self.cut = False

    def add(self, line: str) -> None:
        self._chars += len(line) + 1
        self.cut = len(self.lines) >= MOST_RESULTS or self._chars > MOST_CHARS
        if not self.cut:
            self.lines.append(line)


def glob(ws: Workspace, pattern: str, path: str | None) -> str:
    """The files and folders that match, from the workspace's root and in order of name."""
    _check(pattern)
    *fixed, rest = pattern.rstrip("/").split("/")
    literal = next((index for index, part in enumerate(fixed) if wildcards.is_magic(part, flags=_FLAGS)), len(fixed))
    rest = "/".join([*fixed[literal:], rest])
    base, is_folder = _start(ws, path)
    if not is_folder:
        raise invalid(f"path {path} is a file. Give the folder to search, or leave path out.")
    start = locate(ws, os.path.join(printable(base), "/".join([*fixed[:literal], ""])))
    matches, depth = _matcher(rest), None if "**" in rest else rest.count("/")
    found: list[str] = []
    skip = len(prefix_of(start, ws.root))
    for folder in () if in_dot_git(start[len(ws.root) :]) else walk(ws, start):
        here = folder.prefix[skip:]
        if not pattern.endswith("/"):
            found += (folder.prefix + file.name for file in folder.files if matches(here + file.name))
        found += (f"{folder.prefix}{name}/" for name in folder.folders if matches(here + name))
        if here.count("/") == depth:
            folder.folders.clear()
    if not found:
        deeper = f" To look in subfolders too, use **/{pattern}." if "/" not in pattern and depth is not None else ""
        return printable(f"Nothing matches {pattern}.{deeper} {_IGNORED}")
    results = _Results()
    for name in sorted(found)[:MOST_RESULTS]:
        results.add(one_line(name))
    if len(results.lines) < len(found):
        results.lines.append(f"[The first {len(results.lines):,} of {len(found):,}. Narrow the pattern or the path.]")
    return "\n".join(results.lines)


def grep(
    ws: Workspace,
    pattern: str,
    path: str | None,
    glob: str | None,
    ignore_case: bool,
    context: int,
    files_only: bool,
    secrets: Secrets = NO_SECRETS,
) -> str:
    """The lines that match a regular expression, as `path:number:text`, or only their files."""
    _check(pattern)
    secrets.refuse_placeholders(pattern.replace("\\", ""), key_mark=False)
    try:
        expression = re.compile(pattern, re.MULTILINE | (re.IGNORECASE if ignore_case else 0))
    except (re.error, RecursionError, OverflowError) as error:
        raise invalid(
            f"pattern is not a Python regular expression: {printable(str(error))}. "
            "Put a backslash before a character such as ( or [ to match it as it is."
        ) from None
    screen = None if _SEES_NEIGHBOURS.search(pattern) else expression
    context = min(max(context, 0), MOST_CONTEXT)
    results = _Results()
    skipped: list[str] = []
    for folder, name, shown in _candidates(ws, path, glob, skipped):
        masking = secrets.for_file(name, read_small(name, folder)) if is_env_file(name) else secrets
        try:
            for line in _hits(shown, _lines(folder, name, screen), expression, context, masking):
                results.add(one_line(shown) if files_only else line)
                if files_only or results.cut:
                    break
        except OSError:
            skipped.append(shown)
        if results.cut:
            results.lines.append("[There are more matches. Narrow the pattern, path or glob, or ask for files only.]")
            break
    lines = results.lines[results.lines[:1] == ["--"] :] or [f"No line matches. Binary files are left out. {_IGNORED}"]
    if skipped:
        lines.append(f"[{plural(len(skipped), 'path')} too large or not readable: {some(skipped)}.]")
    return "\n".join(lines)


def _check(pattern: str) -> None:
    if not pattern:
        raise invalid("The pattern is empty. Say what to look for.")
    if len(pattern) > PATTERN_CHARS:
        raise over_limit(f"The pattern is longer than {PATTERN_CHARS:,} characters. Search in several steps.")


def _start(ws: Workspace, path: str | None) -> tuple[str, bool]:
    fd, real, status = pin(ws, path or ".")
    os.close(fd)
    if in_dot_git(real[len(ws.root) :]):
        raise invalid(f"{path} is part of .git, which is never searched. Use git commands.")
    return real, stat.S_ISDIR(status.st_mode)


def _matcher(pattern: str) -> Callable[[str], object]:
    try:
        return re.compile("|".join(wildcards.translate(pattern, flags=_FLAGS)[0]) or "(?!)").match
    except Exception:  # wcmatch does not export the error for its limit on braces.
        raise invalid("The glob pattern is too involved. Use fewer braces, or search in several steps.") from None


def _candidates(
    ws: Workspace, path: str | None, glob: str | None, skipped: list[str]
) -> Iterator[tuple[int, str, str]]:
    """An open folder, the name of a file in it, and that file's path from the root."""
    start, is_folder = _start(ws, path)
    if not is_folder:
        parent, name = os.path.split(start)
        with closing_descriptor(open_folder(parent)) as fd:
            yield fd, name, prefix_of(parent, ws.root) + name
        return
    chosen = (glob or "*").removeprefix("!").removeprefix("./")
    _check(chosen)
    matches, wanted = _matcher(chosen), not (glob or "").startswith("!")
    skip = len(prefix_of(start, ws.root))
    for folder in walk(ws, start, lambda prefix: skipped.append(prefix or ".")):
        for file in folder.files:
            shown = folder.prefix + file.name
            fits = not glob or (matches(shown[skip:]) or matches(shown) if "/" in chosen else matches(file.name))
            if bool(fits) == wanted and file.is_file(follow_symlinks=False):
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


def _hits(
    path: str, lines: Iterable[str], expression: re.Pattern[str], context: int, secrets: Secrets
) -> Iterator[str]:
    before: deque[tuple[int, str]] = deque(maxlen=context)
    owed, last = 0, -1
    for number, line in enumerate(lines, 1):
        if match := expression.search(line):
            if context and number - len(before) != last + 1:
                yield "--"
            yield from (f"{one_line(path)}-{earlier}-{_cut(text, 0, secrets)}" for earlier, text in before)
            yield f"{one_line(path)}:{number}:{_cut(line, match.start(), secrets)}"
            before.clear()
            owed, last = context, number
        elif owed:
            yield f"{one_line(path)}-{number}-{_cut(line, 0, secrets)}"
            owed, last = owed - 1, number
        elif context:
            before.append((number, line))


def _cut(line: str, match: int, secrets: Secrets) -> str:
    if len(line) <= LINE_CHARS:
        return secrets.mask(line)
    start = max(match - LINE_CHARS // 4, 0)
    end = start + LINE_CHARS
    return ("[cut] " if start else "") + secrets.mask(line, start, end) + (" [cut]" if end < len(line) else "")
