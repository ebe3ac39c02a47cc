"""The versions of tracked hooks: on the disk, in the index, in a commit, and in the history from before a turn.

A version is git's mode and blob, as in "100755 9daeaf...". A file that is absent has the version "".
"""

import hashlib
import os
import stat
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from fleetd.workspace.git.runner import Git
from fleetd.workspace.paths.locks import lock_for

MOST_BYTES = 4 << 20
UNKNOWN = "?"
_HISTORY_SECONDS = 300


class Past(Struct):
    """What a repository held when a turn began: the tips of its refs, and each "version path" behind them."""

    tips: list[str]
    versions: dict[str, set[str]] = {}  # by the paths that were asked about


_searched: dict[tuple[str, str], tuple[list[str], set[str]]] = {}


def name_for(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def past(git: Git, common: str, turn: str, paths: list[str]) -> Past:
    """The first call of a turn records it, before any of the turn's commands could add a commit or forge an object."""
    file, key = Path(turn, name_for(common)), "\0".join(paths)
    with lock_for("past hooks", str(file)):
        if file.exists():
            known = msgspec.json.decode(file.read_bytes(), type=Past)
        else:
            stashes = git("rev-list", "--walk-reflogs", "--ignore-missing", "refs/stash", "--").split()
            known = Past([*git("rev-list", "--no-walk", "--all").split(), *stashes])
        if key not in known.versions:
            known.versions[key] = _search(git, common, known.tips, paths) if paths else set()
            file.parent.mkdir(0o700, parents=True, exist_ok=True)
            (draft := file.with_suffix(".new")).write_bytes(msgspec.json.encode(known))
            draft.rename(file)
    return known


def _search(git: Git, common: str, tips: list[str], paths: list[str]) -> set[str]:
    """Only the commits since the last search are read, because a long history takes seconds."""
    before, found = _searched.get(key := (common, "\0".join(paths)), ([], set()))
    options = ("--full-history", "--ignore-missing", "--stdin", "--", *paths)
    commits = git("rev-list", *options, stdin=revisions(tips, but=before), timeout=_HISTORY_SECONDS)
    options = ("--stdin", "-r", "-m", "--root", "--no-commit-id", "--no-renames", "-z", "--", *paths)
    fields = git("diff-tree", *options, stdin=f"{commits}\n" if commits else "", timeout=_HISTORY_SECONDS).split("\0")
    changes = ((about.split(), path) for about, path in zip(fields[::2], fields[1::2], strict=False))
    found = found | {f"{about[1]} {about[3]} {path}" for about, path in changes if is_text(path)}
    _searched[key] = tips, found
    return found


def revisions(wanted: list[str], *, but: list[str]) -> str:
    return "".join((*(f"{commit}\n" for commit in wanted), *(f"^{commit}\n" for commit in but)))


def head(git: Git, name: str = "HEAD") -> str:
    return git("rev-list", "--max-count=1", "--ignore-missing", name, "--")


def in_index(git: Git, paths: list[str]) -> dict[str, str]:
    return {
        path: f"{mode} {blob}" if stage == "0" else UNKNOWN
        for (mode, blob, stage), path in _entries(git("ls-files", "--stage", "-z", "--", *paths))
    }


def in_commit(git: Git, commit: str, paths: list[str]) -> dict[str, str]:
    listed = git("ls-tree", "-r", "-z", commit, "--", *paths)
    return {path: f"{mode} {blob}" for (mode, _, blob), path in _entries(listed)}


def _entries(listed: str) -> list[tuple[list[str], str]]:
    lines = (line.split("\t", 1) for line in listed.split("\0") if line)
    return [(about.split(), path) for about, path in lines if is_text(path)]


def is_text(path: str) -> bool:
    return path.encode(errors="replace").decode() == path


def content(git: Git, version: str) -> bytes:
    return os.fsencode(git("cat-file", "--batch", stdin=f"{version.split()[1]}\n").partition("\n")[2])


def on_disk(real: str, name: str, like: str) -> dict[str, str]:
    """The versions of a file, or of the files in a folder, under paths that start with `name`."""
    if os.path.islink(real) or not os.path.isdir(real):
        return {name: version} if (version := read(real, like)[0]) else {}
    found = {}
    for folder, folders, files in os.walk(real):
        for entry in (*files, *(each for each in folders if os.path.islink(f"{folder}/{each}"))):
            if is_text(path := f"{name}{folder.removeprefix(real)}/{entry}"):
                found[path] = read(f"{folder}/{entry}", like)[0]
    return found


def read(real: str, like: str) -> tuple[str, bytes]:
    """A file's version and bytes. `like` is any object id of the repository, whose length tells its hash function."""
    if not os.path.lexists(real):
        return "", b""
    with suppress(OSError):
        status = os.lstat(real)
        if stat.S_ISLNK(status.st_mode):
            return version_of("120000", os.fsencode(os.readlink(real)), like), b""
        if stat.S_ISREG(status.st_mode) and status.st_size <= MOST_BYTES:
            with open(os.open(real, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                data = file.read()
            return version_of("100755" if status.st_mode & stat.S_IXUSR else "100644", data, like), data
    return UNKNOWN, b""


def version_of(mode: str, data: bytes, like: str) -> str:
    digest = hashlib.new("sha1" if len(like) == 40 else "sha256", b"blob %d\0%s" % (len(data), data))
    return f"{mode} {digest.hexdigest()}"
