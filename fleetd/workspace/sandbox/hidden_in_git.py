"""Keeping git in a sandbox from taking hidden files for changed, deleted or new, with no mark in the person's index.

A tracked file is covered by a stand-in with the size and mode that the index has, so git must compare the contents. For
that it runs a filter, which answers with what the index already holds. Whatever else is hidden is excluded.
"""

import hashlib
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

from fleetd.protocol.errors import FleetError
from fleetd.workspace.git.runner import Git
from fleetd.workspace.paths import lookups
from fleetd.workspace.paths.atomic import closing_descriptor, version
from fleetd.workspace.paths.confine import open_folder
from fleetd.workspace.paths.gitpaths import git_folders, in_dot_git, repositories_above
from fleetd.workspace.paths.hiding import is_among
from fleetd.workspace.paths.names import moved, within
from fleetd.workspace.sandbox.command import Command
from fleetd.workspace.sandbox.mounts import MountKind, Mounts

STAND_IN = "[hidden by `hide`]"
_ATTRIBUTES = "filter=fleetd-hidden -text -ident !working-tree-encoding"
_ENTRY = re.compile(r"(\d+) \w+ \d\t([^\0]*)\0(?:  .*\n)*?  size: (\d+).*\n?")
_FILLED_BYTES = 4096
_INFO_BYTES = 1 << 20

_Tracked = dict[str, tuple[int, int]]
"""The mode and size of files in the index."""


def with_filter(env: dict[str, str]) -> dict[str, str]:
    """The variables, with the filter added to the git settings among them."""
    count = int(env["GIT_CONFIG_COUNT"]) if env.get("GIT_CONFIG_COUNT", "").isdecimal() else 0
    return env | {
        "GIT_CONFIG_COUNT": str(count + 1),
        f"GIT_CONFIG_KEY_{count}": "filter.fleetd-hidden.clean",
        f"GIT_CONFIG_VALUE_{count}": "git cat-file blob :0:%f",
    }


def cover_for_git(mounts: Mounts, command: Command, hidden: list[str]) -> dict[str, str]:
    """Tell each repository about its hidden paths. Returns a stand-in for each that is or holds a tracked file."""
    by_top: dict[str, list[str]] = defaultdict(list)
    for path in hidden:
        if not in_dot_git(path) and (top := next(repositories_above(os.path.dirname(path)), None)):
            by_top[top].append(os.path.relpath(path, top))
    stand_ins = {}
    for top, names in by_top.items():
        own, common = git_folders(top)
        if not (mounts.shows(own) and mounts.shows(common)):
            continue
        tracked: _Tracked = {}
        lookups.depend_on_content(f"{own}/index")
        with suppress(OSError, FleetError):
            tracked = _tracked(own, top, tuple(names), version(os.stat(f"{own}/index")))
        attributes = []
        for name in names:
            if held := {moved(file, name, "."): about for file, about in tracked.items() if within(file, name)}:
                path = os.path.join(top, name)
                stand_ins[path] = _made_once(command, (path, held), partial(_make_stand_in, path, held))
                attributes.append(f"{_quoted(_pattern(name) + '/**' * lookups.isdir(path))} {_ATTRIBUTES}")
        with suppress(OSError):
            _add_to_info(mounts, command, common, {"exclude": list(map(_pattern, names)), "attributes": attributes})
    return stand_ins


@lru_cache(maxsize=64)
def _tracked(own: str, top: str, names: tuple[str, ...], _index_version: object) -> _Tracked:
    listed, wanted = Git(own, top)("ls-files", "--stage", "--debug", "-z", "--", *names), {f"/{n}" for n in names}
    entries = ((int(mode, 8), file, int(size)) for mode, file, size in _ENTRY.findall(listed))
    # An agent can write any name into the index.
    safe = (entry for entry in entries if is_among(f"/{entry[1]}", wanted) and ".." not in entry[1].split("/"))
    return {file: (mode, size) for mode, file, size in safe}


def _made_once(command: Command, about: object, make: Callable[[str], object]) -> str:
    """A file or folder that is named after what it holds, so that a running sandbox's mount of it stays current."""
    folder = os.path.join(command.scratch, "hidden")
    path = os.path.join(folder, hashlib.sha256(ascii(about).encode()).hexdigest()[:24])
    if not lookups.exists(path):
        os.makedirs(folder, exist_ok=True)
        make(draft := os.path.join(tempfile.mkdtemp(dir=folder), "draft"))
        os.rename(draft, path)
    return path


def _make_stand_in(real: str, held: _Tracked, place: str) -> None:
    if not lookups.isdir(real):
        _make_file(place, *held.get(".", (0, 0)))
        return
    os.mkdir(place)
    # Links come last, so that nothing is made through one.
    links = []
    for name, (mode, size) in held.items():
        with suppress(FileExistsError, NotADirectoryError, IsADirectoryError):
            os.makedirs(os.path.dirname(path := os.path.join(place, name)), exist_ok=True)
            if mode == 0o160000:  # a submodule
                os.makedirs(path, exist_ok=True)
            elif mode == 0o120000:
                links.append(name)
            else:
                _make_file(path, mode, size)
    for name in links:
        with suppress(OSError), closing_descriptor(open_folder(os.path.dirname(os.path.normpath(f"{real}/{name}")))):
            os.symlink(os.readlink(f"{real}/{name}"), f"{place}/{name}")


def _make_file(path: str, mode: int, size: int) -> None:
    with open(path, "xb") as file:
        file.write(f"{STAND_IN}\n".encode().ljust(_FILLED_BYTES))
        file.truncate(size)
    os.chmod(path, 0o555 if mode & 0o100 else 0o444)


def _add_to_info(mounts: Mounts, command: Command, common: str, lines: dict[str, list[str]]) -> None:
    """Show these files of `.git/info` with more lines. A repository that is read-only gets a copy of the folder."""
    info = f"{common}/info"
    is_writable = mounts.can_change(info)
    with closing_descriptor(open_folder(info, create=is_writable)) as folder:
        names = [name for name in lines if lines[name]] if is_writable else [*lines, "sparse-checkout"]
        for name in names:
            lookups.depend_on_content(f"{info}/{name}")
        texts = {name: _read(folder, name, create=is_writable) for name in names}
    texts = {name: text + os.fsencode("\n".join(["", *lines.get(name, ()), ""])) for name, text in texts.items()}

    def make(place: str) -> None:
        os.mkdir(place)
        for name, text in texts.items():
            Path(place, name).write_bytes(text)

    copy = _made_once(command, texts, make)
    for name in [f"/{name}" for name in texts] if is_writable else [""]:
        mounts.pin_folders_above(info + name)
        mounts.put(info + name, MountKind.OWN_READ, copy + name)


def _read(folder: int, name: str, *, create: bool) -> bytes:
    """A mount needs a file to lie on. An empty one means to git what none does."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | (os.O_CREAT if create else 0)
    with suppress(FileNotFoundError), closing_descriptor(os.open(name, flags, 0o644, dir_fd=folder)) as file:
        return os.read(file, _INFO_BYTES)
    return b""


def _pattern(name: str) -> str:
    return "/" + re.sub(r"[\r\n]", "?", re.sub(r"[\\*?\[ ]", r"\\\g<0>", name))


def _quoted(pattern: str) -> str:
    return '"' + re.sub(r'[\\"]', r"\\\g<0>", pattern) + '"'
