"""The rules of .gitignore files."""

import os
import re
from functools import cached_property, lru_cache
from itertools import groupby

from wcmatch import glob

from fleetd.workspace.paths.gitconfig import Config, personal_configs, personal_file, small_text
from fleetd.workspace.paths.gitpaths import git_folders

_FLAGS = glob.GLOBSTAR | glob.DOTGLOB | glob.FORCEUNIX
_SPECIAL = re.compile(r"[*?\[\\]")


class _Patterns:
    """Patterns that are tried together. Most are a name or an extension, and need no regular expression."""

    def __init__(self, patterns: list[str]) -> None:
        names, endings, on_name, on_path = set(), [], [], []
        for pattern in patterns:
            if "/" in pattern:
                on_path.append(pattern.removeprefix("/"))
            elif not _SPECIAL.search(pattern):
                names.add(pattern)
            elif pattern.startswith("*") and not _SPECIAL.search(pattern, 1):
                endings.append(pattern[1:])
            else:
                on_name.append(pattern)
        self._names, self._endings = names, tuple(endings)
        self._name_patterns, self._path_patterns = on_name, on_path

    @cached_property
    def _on_name(self) -> re.Pattern[str] | None:
        return _either(self._name_patterns)

    @cached_property
    def _on_path(self) -> re.Pattern[str] | None:
        return _either(self._path_patterns)

    def match(self, folder: str, name: str) -> bool:
        return bool(
            name in self._names
            or name.endswith(self._endings)
            or (self._on_name and self._on_name.match(name))
            or (self._on_path and self._on_path.match(folder + name))
        )


def _either(patterns: list[str]) -> re.Pattern[str] | None:
    expressions = glob.translate(patterns, flags=_FLAGS, limit=0)[0] if patterns else []
    return re.compile("|".join(expressions)) if expressions else None


@lru_cache(maxsize=1024)
def _compiled(text: str) -> list[tuple[bool, _Patterns, _Patterns]]:
    """For each run of lines that all ignore or all keep: whether they keep, and the patterns for files and folders."""
    lines = (re.sub(r"(?<![\\ ]) +$", "", line) for line in text.split("\n") if not line.startswith("#"))
    runs = []
    for keeps, run in groupby(filter(None, lines), lambda line: line.startswith("!")):
        patterns = [line.removeprefix("!") for line in run]
        for_files = _Patterns([pattern for pattern in patterns if not pattern.endswith("/")])
        runs.append((keeps, for_files, _Patterns([pattern.removesuffix("/") for pattern in patterns])))
    return runs


class Rules:
    """The ignore files in force in a folder. The nearest file wins, and in a file the last line that matches."""

    def __init__(self, runs: tuple[tuple[int, bool, _Patterns, _Patterns], ...] = ()) -> None:
        self._runs = runs

    def __eq__(self, other: object) -> bool:
        """The same text gives the same compiled patterns, for as long as they are remembered."""
        return isinstance(other, Rules) and self._runs == other._runs

    def __hash__(self) -> int:
        return hash(self._runs)

    def adding(self, folder: str, text: str) -> "Rules":
        """These rules, overruled by the text of an ignore file in a real folder."""
        runs = [(len(folder.rstrip("/")) + 1, *run) for run in _compiled(text)]
        return Rules((*reversed(runs), *self._runs))

    def ignore(self, folder: str, name: str, is_folder: bool) -> bool:
        """`folder` is a real path with a slash at its end."""
        for base, keeps, for_files, for_folders in self._runs:
            if (for_folders if is_folder else for_files).match(folder[base:], name):
                return not keeps
        return False


def rules_of_repository(top: str) -> Rules:
    """What a working tree ignores before any .gitignore: the person's own list, and the repository's."""
    common = git_folders(top)[1]
    chosen = Config([*personal_configs(), f"{common}/config"]).paths("core.excludesfile", top)
    personal = small_text(chosen[-1] if chosen else personal_file("ignore"))
    return Rules().adding(top, personal).adding(top, small_text(os.path.join(common, "info", "exclude")))


def is_ignored(top: str, path: str, *, is_folder: bool) -> bool:
    """Whether the ignore files of the working tree `top` name this path in it, or a folder above the path."""
    rules, folder = rules_of_repository(top), top
    *folders, last = os.path.relpath(path, top).split("/")
    for name, names_a_folder in (*((name, True) for name in folders), (last, is_folder)):
        rules = rules.adding(folder, small_text(f"{folder}/.gitignore"))
        if rules.ignore(f"{folder}/", name, names_a_folder):
            return True
        folder = f"{folder}/{name}"
    return False
