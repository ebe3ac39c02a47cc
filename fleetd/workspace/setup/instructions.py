"""Instructions and rules, with the files that they import."""

import os
import re
from collections.abc import Collection, Iterable
from functools import lru_cache

from wcmatch import glob

from fleetd.workspace.paths.confine import Workspace
from fleetd.workspace.paths.gitpaths import REGENERABLE
from fleetd.workspace.paths.names import moved, prefix_of, within
from fleetd.workspace.setup import front_matter
from fleetd.workspace.setup.found import Instruction, Setup
from fleetd.workspace.setup.reader import INSTRUCTION_FILES, Origin, Reader, UnusableError, folders_down

MOST_CHARS = 80_000
MOST_HOPS = 4
_PERSONAL_FOLDERS = (".claude", ".codex", ".agents")
_MENTION = re.compile(r"(?<![^\s(*])@((?:\\ |[^\s\0])+)")
_LOOKS_LIKE_A_FILE = re.compile(r"^(?:\.{0,2}|~)/|\.md$")
_GLOBS = glob.GLOBSTAR | glob.DOTGLOB | glob.FORCEUNIX | glob.BRACE | glob.MATCHBASE


class Collector:
    """Each file and each text counts once, since `CLAUDE.md` is often a link to `AGENTS.md`, a copy or an import."""

    def __init__(self, reader: Reader, known: Collection[str] = ()) -> None:
        self._reader, self._labels = reader, set(known)
        self._found: list[Instruction] = []

    def add_folder(self, folder: str, names: Iterable[str], origin: Origin) -> None:
        present = [path for name in names if os.path.lexists(path := os.path.join(folder, name))]
        for path in present:
            override = path.removesuffix("AGENTS.md") + "AGENTS.override.md"
            if not (override in present and os.path.isfile(override) and os.path.getsize(override)):
                self._add(path, origin, origin)

    def add_rules(self, folder: str, origin: Origin) -> None:
        reader = self._reader
        for path in reader.files_below(f"{folder}/.claude/rules", ".md", origin):
            with reader.skipping(path):
                file = reader.read(path, origin)
                fields, body = front_matter.split(file.text)
                base = glob.escape(prefix_of(folder, reader.top)) if origin is Origin.PROJECT else ""
                paths = tuple(_from(base, each) for each in fields.items("paths"))
                _matcher(paths)
                self._keep(file.real, body, origin, paths, 0)

    def within_limit(self) -> list[Instruction]:
        """The last files are the nearest and most specific, so they get the room first."""
        kept, room = [], MOST_CHARS
        for each in reversed(self._found):
            if each.paths or len(each.text) <= room:
                kept.append(each)
                room -= 0 if each.paths else len(each.text)
            else:
                path = os.path.join(self._reader.top, os.path.expanduser(each.label))
                self._reader.note(path, f"instructions are limited to {MOST_CHARS:,} characters in all")
        return kept[::-1]

    def _add(self, path: str, origin: Origin, owner: Origin, paths: tuple[str, ...] = (), hops: int = 0) -> None:
        with self._reader.skipping(path):
            if self._reader.label(os.path.realpath(path)) in self._labels:
                return
            if hops > MOST_HOPS:
                raise UnusableError(f"it is more than {MOST_HOPS} imports away")
            file = self._reader.read(path, origin)
            self._keep(file.real, file.text, owner, paths, hops)

    def _keep(self, real: str, text: str, owner: Origin, paths: tuple[str, ...], hops: int) -> None:
        label, folder = self._reader.label(real), os.path.dirname(real)
        if not text or label in self._labels:
            return
        self._labels.add(label)
        if not any((each.text, each.paths) == (text, paths) for each in self._found):
            self._found.append(Instruction(label, text, paths))
        for name in mentions(text):
            path = os.path.normpath(os.path.join(folder, os.path.expanduser(name)))
            if os.path.isfile(path):
                self._add(path, self._origin_of(path, folder, owner), owner, paths, hops + 1)
            elif _LOOKS_LIKE_A_FILE.search(name) and not os.path.isdir(path):
                self._reader.note(real, f"it imports @{name}, which does not exist")

    def _origin_of(self, path: str, folder: str, owner: Origin) -> Origin:
        """Personal instructions may be split into several Markdown files. Any other import is an agent's read."""
        home = self._reader.home
        own = [f"{home}/{name}" for name in _PERSONAL_FOLDERS] + [folder] * (not within(home, folder))
        is_part = owner is Origin.PERSONAL and path.endswith(".md") and any(within(path, each) for each in own)
        return Origin.PERSONAL if is_part and not within(path, self._reader.top) else Origin.NAMED


def at_start(reader: Reader) -> list[Instruction]:
    """The personal ones, and then each folder's from the top of the project down to the workspace."""
    collector = Collector(reader)
    collector.add_folder(f"{reader.home}/.claude", ["CLAUDE.md"], Origin.PERSONAL)
    collector.add_folder(f"{reader.home}/.codex", INSTRUCTION_FILES[:2], Origin.PERSONAL)
    collector.add_rules(reader.home, Origin.PERSONAL)
    for folder in folders_down(reader.top, reader.ws.root):
        collector.add_folder(folder, INSTRUCTION_FILES, Origin.PROJECT)
        if folder != reader.home:
            collector.add_rules(folder, Origin.PROJECT)
    return collector.within_limit()


def for_files(reader: Reader, setup: Setup, files: Iterable[str], given: Collection[str]) -> list[Instruction]:
    """What an agent that has touched these real paths has not been `given` yet: their folders' files, and rules."""
    ws, top = reader.ws, reader.top
    start = in_own_copy(ws, setup.folder)
    files = [path for path in files if within(path, ws.root)]
    folders = dict.fromkeys(folder for path in files for folder in folders_down(top, os.path.dirname(path)))
    collector = Collector(reader, [*given, *(each.label for each in setup.instructions)])
    for folder in folders:
        # What a dependency says to its own developers is not the person's word.
        if not within(start, folder) and REGENERABLE.isdisjoint(prefix_of(folder, start or top).split("/")):
            collector.add_folder(folder, INSTRUCTION_FILES, Origin.PROJECT)
            collector.add_rules(folder, Origin.PROJECT)
    names = [os.path.relpath(path, top) for path in files if not path.endswith("/")]
    rules = [each for each in setup.instructions if each.paths and each.label not in given]
    found = [*rules, *collector.within_limit()]
    return [each for each in found if not each.paths or any(map(_matcher(each.paths).match, names))]


def in_own_copy(ws: Workspace, path: str) -> str:
    """Where a path of the person's checkout is in the agent's worktree, if it has one."""
    for copy, original in reversed(ws.copies):
        path = moved(path, original, copy) if within(path, original) else path
    return path


@lru_cache(maxsize=256)
def mentions(text: str) -> list[str]:
    """Each `@path` that is not in code, without the punctuation of its sentence."""
    if not _MENTION.search(text):
        return []
    from markdown_it import MarkdownIt  # Many daemons never need it.

    blocks = MarkdownIt("zero").enable(["fence", "backticks", "list", "blockquote", "heading"]).parse(text)
    prose = (part.content for block in blocks for part in block.children or () if part.type == "text")
    names = (name.replace("\\ ", " ").rstrip(".,;:!?)*") for each in prose for name in _MENTION.findall(each))
    return list(dict.fromkeys(filter(None, names)))[:200]


def _from(base: str, pattern: str) -> str:
    pattern = pattern.removeprefix("./").removeprefix("/") + "**" * pattern.endswith("/")
    return base + "**/" * (bool(base) and "/" not in pattern) + pattern


@lru_cache(maxsize=512)
def _matcher(paths: tuple[str, ...]) -> "glob.WcMatcher[str]":
    try:
        return glob.compile(paths, flags=_GLOBS)
    except Exception as error:  # wcmatch has no public class for its errors
        raise UnusableError(f"its `paths` cannot be used: {error}") from None
