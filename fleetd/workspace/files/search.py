"""The `glob` tool, and what `grep` shares with it. A pattern can take for ever, so run it through the pool."""

import os
import re
import stat
from collections.abc import Callable, Iterable
from functools import lru_cache

from wcmatch import glob as wildcards

from fleetd.protocol.errors import invalid, over_limit
from fleetd.workspace.files.invisible import folded
from fleetd.workspace.files.reading import MOST_CHARS
from fleetd.workspace.paths.confine import Workspace, locate, pin, prefix_in, seen_at
from fleetd.workspace.paths.gitpaths import in_dot_git
from fleetd.workspace.paths.names import one_line, printable
from fleetd.workspace.paths.walk import walk

MOST_RESULTS = 500
PATTERN_CHARS = 10_000
_FLAGS = wildcards.GLOBSTAR | wildcards.DOTGLOB | wildcards.BRACE | wildcards.FORCEUNIX
IGNORED = "Ignored files are left out, unless path names their folder."


class Results:
    """Lines for an answer, up to its limits."""

    def __init__(self, most: int = MOST_RESULTS) -> None:
        self._most = min(most, MOST_RESULTS)
        self.lines: list[str] = []
        self._chars = 0
        self.cut = False

    def add(self, line: str) -> None:
        self._chars += len(line) + 1
        self.cut = len(self.lines) >= self._most or self._chars > MOST_CHARS
        if not self.cut:
            self.lines.append(line)


def glob(ws: Workspace, pattern: str, path: str | None) -> str:
    """The files and folders that match, from the workspace's root and in order of name."""
    check_pattern(pattern)
    *fixed, rest = pattern.rstrip("/").split("/")
    literal = next((index for index, part in enumerate(fixed) if wildcards.is_magic(part, flags=_FLAGS)), len(fixed))
    rest = "/".join([*fixed[literal:], rest])
    base, is_folder = start_of(ws, path)
    if not is_folder:
        raise invalid(f"path {path} is a file. Give the folder to search, or leave path out.")
    start = locate(ws, os.path.join(printable(seen_at(ws, base)), "/".join([*fixed[:literal], ""])))
    exact, depth = matcher(rest), None if "**" in rest else rest.count("/")
    # With `**/*.py`, the usual form, only a file's own name counts.
    by_name = matcher(rest[3:]) if rest.startswith("**/") and not re.search(r"/|\*\*", rest[3:]) else None
    # Taking an accent off its letter would change what `?` and `[...]` mean.
    has_look_alikes = not {"?", "["} & set(rest)

    def matching(here: str, names: list[str]) -> Iterable[str]:
        if has_look_alikes and not "".join((rest, here, *names)).isascii():
            alike = matcher(folded(rest))
            return (name for name in names if exact(here + name) or alike(folded(here + name)))
        return filter(by_name, names) if by_name else (name for name in names if exact(here + name))

    found: list[str] = []
    skip = len(prefix_in(ws, start))
    for folder in () if in_dot_git(prefix_in(ws, start)) else walk(ws, start):
        here = folder.prefix[skip:]
        if not pattern.endswith("/"):
            found += [folder.prefix + name for name in matching(here, folder.files)]
        if folder.folders:
            found += [f"{folder.prefix}{name}/" for name in matching(here, folder.folders)]
        if here.count("/") == depth:
            folder.folders.clear()
    if not found:
        deeper = f" To look in subfolders too, use **/{pattern}." if "/" not in pattern and depth is not None else ""
        return printable(f"Nothing matches {pattern}.{deeper} {IGNORED}")
    results = Results()
    for name in sorted(found)[:MOST_RESULTS]:
        results.add(one_line(name))
    if len(results.lines) < len(found):
        results.lines.append(f"[The first {len(results.lines):,} of {len(found):,}. Narrow the pattern or the path.]")
    return "\n".join(results.lines)


def check_pattern(pattern: str) -> None:
    if not pattern:
        raise invalid("The pattern is empty. Say what to look for.")
    if len(pattern) > PATTERN_CHARS:
        raise over_limit(f"The pattern is longer than {PATTERN_CHARS:,} characters. Search in several steps.")


def start_of(ws: Workspace, path: str | None) -> tuple[str, bool]:
    fd, real, status = pin(ws, path or ".")
    os.close(fd)
    if in_dot_git(prefix_in(ws, real)):
        raise invalid(f"{path} is part of .git, which is never searched. Use git commands.")
    return real, stat.S_ISDIR(status.st_mode)


@lru_cache(maxsize=256)
def matcher(pattern: str) -> Callable[[str], object]:
    try:
        return re.compile("|".join(wildcards.translate(pattern, flags=_FLAGS)[0]) or "(?!)").match
    except Exception:  # wcmatch does not export the error for its limit on braces.
        raise invalid("The glob pattern is too involved. Use fewer braces, or search in several steps.") from None
