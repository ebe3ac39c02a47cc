"""Where a workspace's repositories are, and which of their files can make git run a program."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache

from fleetd.workspace.paths import lookups
from fleetd.workspace.paths.atomic import settled_version
from fleetd.workspace.paths.gitconfig import Config, personal_configs, small_text
from fleetd.workspace.paths.names import within

# Folders that a tool makes again when they are missing.
REGENERABLE = frozenset((
    "__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis", ".tox", ".nox", ".venv",
    "node_modules", ".gradle",
))  # fmt: skip
_MOST_FOLDERS = 4000


def has_cache_tag(folder: str) -> bool:
    return small_text(f"{folder}/CACHEDIR.TAG").startswith("Signature: 8a477f597d28d172789f06886806bc55")


def in_dot_git(path: str) -> bool:
    """Whether a part of the path is `.git`, in any case, since some file systems ignore case."""
    return ".git" in path.lower().split("/")


def repositories_above(folder: str) -> Iterator[str]:
    """The top of each working tree that holds this real folder, the nearest first."""
    while True:
        if lookups.lexists(os.path.join(folder, ".git")):
            yield folder
        if folder == "/":
            return
        folder = os.path.dirname(folder)


def project_top(root: str) -> str | None:
    """The top of the nearest working tree that holds `root`. A repository of the whole home folder is no project."""
    top = next(repositories_above(root), None)
    return None if top is None or within(lookups.realpath(os.path.expanduser("~")), top) else top


def repositories(root: str) -> list[str]:
    """The working trees that hold `root`, then those below it, the shallowest first."""
    return list(dict.fromkeys((*repositories_above(root), *_last_search(root).get(lambda: list(_below(root))))))


def git_folders(top: str) -> tuple[str, str]:
    """The real paths of a working tree's own git folder, and of the one that it shares with other worktrees."""
    own = os.path.join(top, ".git")
    if (pointer := small_text(own)).startswith("gitdir:"):
        own = os.path.join(top, pointer.removeprefix("gitdir:").strip())
    own = lookups.realpath(own)
    return own, lookups.realpath(os.path.join(own, small_text(os.path.join(own, "commondir")).strip()))


def belongs(top: str, own: str, common: str) -> bool:
    """Whether the git folder points back at `top`. An agent can point a .git file at any repository."""
    if not lookups.isfile(f"{common}/HEAD"):
        return False
    if own == common:
        return within(own, top) or top in map(lookups.realpath, Config([f"{own}/config"]).paths("core.worktree", own))
    return os.path.dirname(own) == f"{common}/worktrees" and checkout_of(own) == top


def checkout_of(own: str) -> str:
    """The working tree that a linked worktree's git folder names."""
    return lookups.realpath(os.path.dirname(os.path.join(own, small_text(f"{own}/gitdir").strip())))


def git_protected(tops: Iterable[str]) -> list[str]:
    """Paths that must stay as they are, because git would later run what they say outside the sandbox.

    They cover these working trees, their submodules and their worktrees. Some do not exist, and must not come to. They
    are as git spells them, so the links on the way to them must stay too.
    """
    personal = Config(personal_configs())
    paths = [file for file in personal.files if lookups.lexists(file)]
    for top in tops:
        own, common = git_folders(top)
        paths.append(dot_git if lookups.isfile(dot_git := os.path.join(top, ".git")) else f"{dot_git}/config")
        if lookups.isdir(own):
            paths += _of_repository(top, own, common, personal)
    return sorted(set(paths) - {os.devnull})


def _of_repository(top: str, own: str, common: str, personal: Config) -> Iterator[str]:
    config = Config([f"{common}/config", f"{own}/config.worktree"])
    yield from config.files
    for folder in {own, common, *(f"{common}/worktrees/{name}" for name in _names(f"{common}/worktrees"))}:
        yield from (f"{folder}/commondir", f"{folder}/config.worktree")
        if folder != common:
            yield f"{folder}/gitdir"
    for hooks in (f"{common}/hooks", *config.paths("core.hookspath", top), *personal.paths("core.hookspath", top)):
        yield hooks
        yield from (hook for name in _names(hooks) if lookups.islink(hook := f"{hooks}/{name}"))
        if os.path.normpath(hooks).endswith("/.husky/_"):  # Husky's hooks only call the scripts one level up.
            yield os.path.dirname(os.path.normpath(hooks))
    for module in submodule_folders(f"{own}/modules"):
        tops = Config([f"{module}/config"]).paths("core.worktree", module)
        yield from (dot_git for tree in tops if lookups.isfile(dot_git := f"{tree}/.git"))
        yield from _of_repository(tops[-1] if tops else module, module, module, personal)


def submodule_folders(modules: str) -> Iterator[str]:
    """A submodule's name may hold slashes, so its folder can be at any depth."""
    if lookups.islink(modules):
        return
    ahead = [modules]
    for folder in ahead:
        entries = lookups.entries(folder, _marks_a_git_folder)
        if any(entry.name in ("HEAD", "config") and not entry.is_dir() for entry in entries):
            yield folder
        else:
            ahead += (entry.path for entry in entries if entry.is_dir(follow_symlinks=False))


def _marks_a_git_folder(name: str, is_folder: bool) -> bool:
    return is_folder or name in ("HEAD", "config")


_last_search = lookups.RememberedByKey[list[str]]()


def _may_lead_to_a_repository(name: str, is_folder: bool) -> bool:
    return name == ".git" or (is_folder and name not in REGENERABLE)


def _below(root: str) -> Iterator[str]:
    """Shallow folders first, and only so many, because a command waits for this."""
    folders = [root]
    for folder in folders:
        lookups.depend_on_names(folder, _may_lead_to_a_repository)
        with suppress(OSError):
            status = os.lstat(folder)
            is_top, names = _survey(folder, settled_version(status))
            if is_top:
                yield folder
            folders += (f"{folder.rstrip('/')}/{name}" for name in names[: _MOST_FOLDERS - len(folders)])


@lru_cache(maxsize=2 * _MOST_FOLDERS)
def _survey(folder: str, _version: object) -> tuple[bool, tuple[str, ...]]:
    with os.scandir(folder) as entries:
        names = {entry.name for entry in entries if entry.name == ".git" or entry.is_dir(follow_symlinks=False)}
    return ".git" in names, tuple(sorted(names - REGENERABLE - {".git"}))


def _names(folder: str) -> list[str]:
    return [entry.name for entry in lookups.entries(folder)]
