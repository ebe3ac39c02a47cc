"""How a worktree differed from its commit when it was ready. What fleetd or `setup` put there is nobody's work."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from fleetd.protocol.agents import Worktree
from fleetd.workspace.git.leftovers import is_leftover
from fleetd.workspace.git.runner import Git
from fleetd.workspace.git.worktree_notes import BASELINE, note


def differences(git: Git, top: str) -> Iterator[str]:
    """The lines of `git status` for a working tree, ignored files too, but for those of tools' leftovers."""
    # To look inside a submodule, git would obey that submodule's configuration.
    options = ("--untracked-files=all", "--ignored=matching", "--ignore-submodules=dirty", "--no-renames")
    for line in filter(None, git("status", "--porcelain", "-z", *options).split("\0")):
        if line[:2] not in ("!!", "??") or not is_leftover(top, line[3:], ignored=line[:2] == "!!"):
            yield line


def mark(top: str, line: str) -> str:
    """A digest of a line of `git status` and of the files that it names, which changes when one of them is written."""
    digest, ahead = hashlib.sha256(os.fsencode(f"{top}\0{line}")), [line[3:].rstrip("/")]
    while ahead:
        name = ahead.pop()
        if os.path.isdir(path := f"{top}/{name}") and not os.path.islink(path):
            if not is_leftover(top, f"{name}/", ignored=True):
                ahead += (f"{name}/{inner}" for inner in sorted(os.listdir(path)))
        elif os.path.lexists(path) and not is_leftover(top, name, ignored=False):
            status = os.lstat(path)
            digest.update(os.fsencode(f"{name}\0{status.st_mode} {status.st_size} {status.st_mtime_ns}\0"))
    return digest.hexdigest()


def record(worktree: Worktree, marks: set[str]) -> None:
    note(worktree, BASELINE).write_bytes(msgspec.json.encode(marks))


def recorded_at(worktree: Worktree) -> int:
    """When the worktree was ready, in nanoseconds by the clock of its files."""
    try:
        return note(worktree, BASELINE).stat().st_mtime_ns
    except OSError:
        return 0


def recorded(worktree: Worktree) -> set[str]:
    try:
        return msgspec.json.decode(Path(note(worktree, BASELINE)).read_bytes(), type=set[str])
    except (OSError, msgspec.DecodeError):
        return set()
