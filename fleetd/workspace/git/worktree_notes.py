"""What fleetd notes about each worktree outside the journal, so that the next daemon can finish what a crash cut short.

A note names the worktree. It ends in `.partial` from before a worktree is made or removed until that is done, and in
`.whole` in between. A partial worktree never holds work.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from fleetd.protocol.agents import Worktree
from fleetd.workspace.paths.atomic import closing_descriptor

PARTIAL, WHOLE, FILTERS, BASELINE = ".partial", ".whole", ".filters", ".baseline"


def note(worktree: Worktree, kind: str) -> Path:
    folder, name = os.path.split(worktree.path)
    return Path(_notes_of(folder), name + kind)


def layers_folder(worktree: str) -> str:
    """The folder for what a worktree changes in the dependencies that it shares with its checkout."""
    folder, name = os.path.split(worktree)
    return os.path.join(_notes_of(folder), f"{name}.layers")


def aside_folder(worktree: str) -> str:
    """The folder that holds a worktree's unmerged files while its check runs."""
    return layers_folder(worktree).removesuffix(".layers") + ".aside"


def noted(folder: str) -> Iterator[Worktree]:
    """The worktrees of this folder that have a note."""
    for file in Path(_notes_of(folder)).glob("*"):
        if file.suffix in (PARTIAL, WHOLE):
            with suppress(OSError, msgspec.DecodeError):
                yield msgspec.json.decode(file.read_bytes(), type=Worktree)


@contextmanager
def changing(worktree: Worktree) -> Iterator[int]:
    """Mark the worktree as partial, and give a lock for git to inherit.

    A git that outlived the last daemon still holds that lock, so this waits until it has stopped writing.
    """
    partial = note(worktree, PARTIAL)
    partial.parent.mkdir(0o700, parents=True, exist_ok=True)
    with suppress(FileNotFoundError):
        note(worktree, WHOLE).rename(partial)
    with partial.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not file.tell():
            file.write(msgspec.json.encode(worktree))
            file.flush()
        for kind in (FILTERS, BASELINE):
            note(worktree, kind).unlink(missing_ok=True)
        yield file.fileno()


def mark_whole(worktree: Worktree) -> None:
    """This must be on the disk before an agent works there, or its work could be taken for a partial checkout."""
    whole = note(worktree, PARTIAL).rename(note(worktree, WHOLE))
    with closing_descriptor(os.open(whole.parent, os.O_RDONLY)) as folder:
        os.fsync(folder)


def _notes_of(folder: str) -> str:
    return f"{os.path.realpath(folder)}-notes"
