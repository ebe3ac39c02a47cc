"""Notes on a command's result that say why a path could not be used, where the kernel only says "No such file"."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from fleetd.workspace.paths.confine import HIDDEN_BY_OWNER, PROTECTED, Workspace, added_folders, is_protected
from fleetd.workspace.paths.hiding import is_among
from fleetd.workspace.paths.names import some, within
from fleetd.workspace.sandbox.policy import SHARED, Policy

_MISSING = re.compile(r"No such file|ENOENT|does not exist|Directory nonexistent|[Cc]an(?:no|')t (?:cd|find|open)")
_READ_ONLY = re.compile(r"Read-only file system|EROFS|resource busy|EBUSY", re.IGNORECASE)
_COMPLAINT = re.compile(f"{_MISSING.pattern}|(?i:{_READ_ONLY.pattern})|Permission denied|EACCES")
_WORD = re.compile(r"""['"‘]([^'"‘’\n]+)['"’]|([^\s'"‘’`:;,|&<>()=]+)""")  # noqa: RUF001
_LINE_CHARS = 1000
_MOST_LINES = 20
_MOST_WORDS = 200
_OUTSIDE = "outside what this sandbox shows. If it is on the owner's machine, they can add its folder with --add-dir"
_ADDED = "in an added folder, which is read-only. Copy it to the workspace or /tmp to change it"


def may_need_notes(policy: Policy, output: str) -> bool:
    return bool(policy.hidden or _COMPLAINT.search(output))


def path_notes(ws: Workspace, policy: Policy, command: str, output: str) -> list[str]:
    """It looks at the lines that complain, and at the command's own words. It never tells what exists outside."""
    named: dict[str, list[str]] = defaultdict(list)
    complaints = islice(filter(_COMPLAINT.search, output.split("\n")), _MOST_LINES)
    for line, is_complaint in [*((line[:_LINE_CHARS], True) for line in complaints), (command, False)]:
        for word in islice(_words(line), _MOST_WORDS):
            if (why := _why(ws, policy, word, line if is_complaint else "")) and word not in named[why]:
                named[why].append(word)
    return [f"{some(words, 3)}: {why}" for why, words in named.items()]


def _words(line: str) -> Iterator[str]:
    """A quoted stretch may be a name with spaces, or a script that holds names."""
    for quoted, bare in _WORD.findall(line):
        yield from (word for word in (quoted or bare, *quoted.split()) if len(word) < _LINE_CHARS and "\0" not in word)


def _why(ws: Workspace, policy: Policy, word: str, complaint: str) -> str | None:
    if word.startswith("//"):  # It is part of a URL.
        return None
    path = os.path.normpath(os.path.join(ws.root, os.path.expanduser(word) if word.startswith("~/") else word))
    real = os.path.realpath(path) if policy.mounts.shows(path) else path
    if is_among(real, policy.hidden) or (complaint and any(each.endswith(f"/{word}") for each in policy.hidden)):
        return HIDDEN_BY_OWNER
    if _READ_ONLY.search(complaint):
        if is_protected(ws, path) or is_protected(ws, real):
            return PROTECTED if os.path.lexists(path) or "/" in word else None
        is_added = not within(real, ws.root) and any(within(real, folder) for folder in added_folders(ws))
        return _ADDED if is_added else None
    if not _MISSING.search(complaint) or policy.mounts.shows(real) or policy.mounts.has_mounts_below(real):
        return None
    top = "/".join(real.split("/")[:2])
    if not os.path.isdir(top):  # It is something like the /api/users of a web server.
        return None
    # The agent's own /tmp is no place of the owner's, unless the workspace lies beside the path.
    is_own = within(real, "/tmp") and not within(ws.root, "/".join(real.split("/")[:3]))
    is_system = any(within(real, folder) for folder in (SHARED, "/proc", "/dev"))
    return None if is_own or is_system or policy.mounts.shows(os.path.realpath(path)) else _OUTSIDE
