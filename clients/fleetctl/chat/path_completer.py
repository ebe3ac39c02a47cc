"""Completing `@path`: first from the folder that was typed, and then from all the files of the project."""

import os
import re
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice

from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document

from fleetctl.term import sanitise
from fleetctl.term.mentions import as_mention

_TYPED = re.compile(r"(?<![^\s(\[])@((?:\\.|[^\s\\])*)\Z")
_MOST_CHOICES = 50
_MOST_MATCHES = 5_000
_FRESH_SECONDS = 10.0
_LISTING_SECONDS = 3.0
_GIT = ("git", "-c", "core.fsmonitor=false", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
_NOT_WALKED = ("node_modules", "__pycache__", "venv", "target")


def mention_at(document: Document) -> str | None:
    """What has been typed after the `@` of the word at the cursor, if that word has one."""
    found = None if document.text.startswith("!") else _TYPED.search(document.current_line_before_cursor)
    return found[1] if found else None


class FileList:
    """A project's files as one string, which is far quicker to search than a list. It is read in a thread."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._names = "\n"
        self._read_at = float("-inf")
        self._is_read = threading.Event()

    def matching(self, typed: str) -> Iterator[str]:
        """The paths that hold the text, in any case. Those whose name starts with it come first, and short ones."""
        if time.monotonic() - self._read_at > _FRESH_SECONDS:
            self._read_at = time.monotonic()
            threading.Thread(target=self._read, daemon=True).start()
        self._is_read.wait(2 * _LISTING_SECONDS)
        names, text = self._names, re.escape(typed)
        for pattern in (rf"/{text}[^/\n]*\n", rf"{text}[^/\n]*\n", rf"{text}.*\n"):
            ends = (match.end() - 1 for match in islice(re.finditer(pattern, names, re.IGNORECASE), _MOST_MATCHES))
            paths = (names[names.rfind("\n", 0, end) + 1 : end] for end in ends)
            yield from (path for path in sorted(paths, key=len) if os.path.exists(os.path.join(self.folder, path)))

    def _read(self) -> None:
        names = _known_to_git(self.folder) or _walked(self.folder)
        self._names = "".join(f"{name}\n" for name in names if name and name.isprintable())
        self._is_read.set()


def _known_to_git(folder: str) -> list[str]:
    """Looking for new files is the slow part, so it is given up in a repository where it takes too long."""
    for command in (_GIT, _GIT[:-2]):
        with suppress(OSError, subprocess.TimeoutExpired):
            done = subprocess.run(
                command,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_LISTING_SECONDS,
                check=False,
            )
            return os.fsdecode(done.stdout).split("\0")[:-1]
    return []


def _walked(folder: str) -> Iterator[str]:
    end = time.monotonic() + _LISTING_SECONDS
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".") and name not in _NOT_WALKED]
        prefix = os.path.join(os.path.relpath(parent, folder), "").removeprefix("./")
        yield from (prefix + name for name in files)
        if time.monotonic() > end:
            return


class PathCompleter(Completer):
    """It blocks, so run it in a thread."""

    def __init__(self, folder: Callable[[], str]) -> None:
        self._folder = folder
        self._files = FileList("")

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        if (word := mention_at(document)) is None:
            return
        if (folder := self._folder()) != self._files.folder:
            self._files = FileList(folder)
        typed, seen = re.sub(r"\\(.)", r"\1", word), set[str]()
        is_in_project = typed and not typed.startswith(("/", "~", "./", "..")) and not typed.endswith("/")
        for path in chain(_in_folder(folder, typed), self._files.matching(typed) if is_in_project else ()):
            if path not in seen:
                seen.add(path)
                parent, name = os.path.split(path.rstrip("/"))
                label = sanitise.exact(name + "/" * path.endswith("/"))
                yield Completion(as_mention(path)[1:], -len(word), label, sanitise.exact(parent))
            if len(seen) == _MOST_CHOICES:
                return


def _in_folder(folder: str, typed: str) -> Iterator[str]:
    parent, start = os.path.split(typed)
    with suppress(OSError, ValueError), os.scandir(os.path.join(folder, os.path.expanduser(parent))) as entries:
        fitting = (entry for entry in entries if entry.name.lower().startswith(start.lower()))
        shown = (entry for entry in fitting if entry.name.isprintable() and (start or entry.name[0] != "."))
        yield from sorted(os.path.join(parent, entry.name) + "/" * entry.is_dir() for entry in shown)
