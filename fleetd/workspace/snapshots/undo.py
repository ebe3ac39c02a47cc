"""Undo and redo: deciding what to put back and what to leave alone, and then doing it."""

import os
from collections import defaultdict
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from fleetd.protocol.errors import invalid, wrong_state
from fleetd.protocol.results import Changes, Reason
from fleetd.workspace.paths.confine import check_in_place
from fleetd.workspace.paths.names import some, within
from fleetd.workspace.snapshots.contents import ContentSaver, is_kept
from fleetd.workspace.snapshots.git_state import SYMBOLIC
from fleetd.workspace.snapshots.recording import save
from fleetd.workspace.snapshots.records import Author, Change, Checkpoint, Zone, file_in
from fleetd.workspace.snapshots.report import describe, label
from fleetd.workspace.snapshots.restore_files import Move, blocked, make_moves
from fleetd.workspace.snapshots.restore_git import GitUndo
from fleetd.workspace.snapshots.store import Store, opened


class Choice(Struct, frozen=True):
    """What the owner asked for. With `paths`, exactly those are taken back."""

    paths: list[str] = []
    uncertain: bool = False
    keep_later: bool = False


def save_named(folder: str, id: str, paths: list[str]) -> str:
    """The checkpoint, with the named files as they are now in place of the version that undo will overwrite.

    The owner may name a file that someone else has changed, so this must be on disk before that file is touched.
    """
    with opened(folder) as store:
        checkpoint = store.load(bytes.fromhex(id), Checkpoint)
        named, saver = _named(checkpoint, paths), ContentSaver(store)
        for change in named:
            change.author, change.changed_again, change.was_reverted = Author.RUN, False, False
            if change.name:
                continue
            if change.earliest:
                change.before, change.earliest, change.undone = change.earliest[0], [], False
        for move in map(Move, _in_one_direction(named)):
            if move.name or move.is_as_left or move.is_done:
                continue
            present = saver.keep_path(move.path)
            if not is_kept(store, present):
                shown = label(checkpoint, move.change)
                raise wrong_state(f"Nothing was undone, because {shown} cannot be saved first. Move it aside.")
            move.set_source(present)
        return save(store, checkpoint)


def undo(folder: str, id: str, choice: Choice) -> tuple[str, Changes]:
    """Returns the checkpoint's new id, and what was done."""
    with opened(folder) as store:
        checkpoint = store.load(bytes.fromhex(id), Checkpoint)
        if choice.paths:
            chosen = _in_one_direction(_named(checkpoint, choice.paths))
        else:
            authors = (Author.RUN, Author.UNCERTAIN) if choice.uncertain or checkpoint.undone else (Author.RUN,)
            chosen = [c for c in checkpoint.changes if c.author in authors and c.undone == checkpoint.undone]
        is_redo = any(change.undone for change in chosen)
        # This file marks that an undo has begun. If it exists, an undo broke off, and it made the moves that are done.
        begun = Path(store.files, f"undoing-{id}")
        is_resumed = begun.exists()
        undoing = _Undo(store, checkpoint, [Move(c) for c in chosen if not c.was_reverted], choice)
        files = undoing.plan()
        begun.touch(0o600)
        made, left = undoing.run(files)
        shown = [replace(move.change, before=move.source, after=move.target) for move in made if not move.is_done]
        # Git's own files that needed no move, such as the objects of the run's commit, may be needed by the redo.
        for change in (c for c in chosen if c.was_reverted or (c.zone is Zone.GIT and not c.name)):
            change.undone, change.was_reverted = not is_redo, False
        for move in made:
            if not move.name and move.is_missing and not (move.is_done or is_resumed):
                move.set_source(None)  # It had been moved aside, and that is what the next undo brings back.
            move.change.undone = not is_redo
            move.change.was_reverted = move.is_done and not (is_redo or is_resumed)
        ours = [change for change in checkpoint.changes if change.is_file or change.name]
        if not choice.paths:
            checkpoint.undone = not is_redo and bool(chosen)
        elif all(change.undone != is_redo for change in ours if change.author is Author.RUN):
            checkpoint.undone = not is_redo
        result = describe(store, checkpoint, shown, left, is_undo=True, names_others=not (choice.paths or is_redo))
        new_id = save(store, checkpoint)
        Path(store.files, f"undoing-{new_id}").unlink(missing_ok=True)
        return new_id, replace(result, undone=not is_redo and bool(chosen))


def _named(checkpoint: Checkpoint, paths: list[str]) -> list[Change]:
    """A folder stands for every change in it, and a branch or a tag is named as `diff` shows it."""
    root, found = os.fsdecode(checkpoint.root), {}
    candidates = [(label(checkpoint, c), c) for c in checkpoint.changes if c.zone is not Zone.GIT or c.name]
    by_label = defaultdict(list)
    for name, change in candidates:
        while name:
            by_label[name].append(change)
            name = "" if change.name else os.path.dirname(name)
    for path in paths:
        wanted = os.path.relpath(path, root) if within(path, root) else os.path.normpath(path)
        matches = [change for _, change in candidates if not change.name] if wanted == "." else by_label.get(wanted)
        if not matches:
            raise invalid(f"Nothing was undone, because this turn did not change {path}. `diff` lists what it did.")
        found.update({(change.path, change.name): change for change in matches})
    return [found[key] for key in sorted(found)]


def _in_one_direction(named: list[Change]) -> list[Change]:
    """Naming files undoes them. Naming them again, when all are undone, redoes them."""
    return [change for change in named if not change.undone] or named


class _Undo:
    def __init__(self, store: Store, checkpoint: Checkpoint, moves: list[Move], choice: Choice) -> None:
        self._store, self._checkpoint, self._choice = store, checkpoint, choice
        self._root = checkpoint.root
        self._files = [move for move in moves if move.change.zone is not Zone.GIT]
        self._left: dict[int, tuple[Change, Reason]] = {}
        self._in_the_way: list[bytes] = []
        self._changed_by_others = {c.path for c in checkpoint.changes if c.author is not Author.RUN or c.changed_again}
        by_folder: dict[bytes, list[Move]] = {folder: [] for folder in checkpoint.heads}
        for move in moves:
            if move.change.zone is Zone.GIT:
                by_folder.setdefault(move.change.git_folder, []).append(move)
        self._git_moves = by_folder
        self._repositories = {path: GitUndo(store, path, group, checkpoint) for path, group in by_folder.items()}
        self._kept = {folder: git.files_of_other_branch() for folder, git in self._repositories.items()}

    def plan(self) -> list[Move]:
        """The files and folders to put back. It refuses before anything has changed."""
        if self._files:
            check_in_place(os.fsdecode(self._root))
        return self._choose_files(self._kept)

    def run(self, files: list[Move]) -> tuple[list[Move], list[tuple[Change, Reason]]]:
        """The moves that were made, and the changes that were left alone."""
        made = list(files)
        heads = self._checkpoint.heads
        ours = {heads[f].name.removeprefix(SYMBOLIC) for f in heads if not self._repositories[f].has_switched}
        for folder, git in list(self._repositories.items()):
            if (own := git.file_moves()) is None:
                del self._repositories[folder]
            else:
                own = [move for move in own if is_kept(self._store, move.target)]
                while obstacles := blocked(own):
                    own = [move for move in own if move.path not in obstacles]
                made += own
        made.sort(key=lambda move: move.path)
        make_moves(self._store, made)
        # A worktree's HEAD goes back before the branch that it was on is deleted in the shared folder.
        for folder, git in sorted(self._repositories.items(), reverse=True):
            made += git.make_named_moves(self._kept[folder], ours)
        for git in self._repositories.values():
            git.note_head()
        were_made = set(map(id, made))
        for move in (move for moves in self._git_moves.values() for move in moves):
            if move.name and id(move) not in were_made:
                self._leave(move, Reason.CHANGED_SINCE)
        return made, list(self._left.values())

    def _choose_files(self, kept: dict[bytes, set[bytes]]) -> list[Move]:
        has_switched = any(git.has_switched for git in self._repositories.values()) and not self._choice.paths
        tops = {folder: self._repositories[folder].top for folder in kept if kept[folder]}
        of_other_branch = {os.path.join(top, name) for folder, top in tops.items() for name in kept[folder]}
        moves = []
        for move in self._files:
            if not is_kept(self._store, move.target):
                continue  # It is named as lost, or as a folder that tools make again.
            if has_switched and move.path in of_other_branch:
                self._leave(move, Reason.OTHER_BRANCH)
            elif move.is_done or (move.is_as_left and not file_in(move.source)):
                moves.append(move)
            elif move.is_as_left and not is_kept(self._store, move.source) and not self._choice.paths:
                self._leave(move, Reason.CANNOT_SAVE)
            elif move.is_as_left or (move.is_missing and not (move.change.changed_again or has_switched)):
                moves.append(move)  # Where there is nothing, nothing is lost: it was moved aside, or an undo broke off.
            else:
                self._conflict(move, move.path, has_switched)
        while obstacles := blocked(moves):
            for move in moves:
                if move.path in obstacles:
                    self._conflict(move, obstacles[move.path], has_switched)
            moves = [move for move in moves if move.path not in obstacles]
        if self._in_the_way and not self._choice.keep_later:
            names = [os.fsdecode(os.path.relpath(path, self._root)) for path in sorted(set(self._in_the_way))]
            raise wrong_state(
                f"Nothing was undone, because that would lose later changes to: {some(names, 20)}. "
                "Add --keep-later to leave those as they are and undo the rest, or name a file to take it back too."
            )
        return moves

    def _conflict(self, move: Move, obstacle: bytes, has_switched: bool) -> None:
        """Leave a file alone. A source file that changed after the turn stops the undo, as half may not build."""
        self._leave(move, Reason.CHANGED_SINCE)
        is_known = move.change.changed_again or obstacle in self._changed_by_others
        if move.change.zone is Zone.SOURCE and not (is_known or has_switched):
            self._in_the_way.append(obstacle)

    def _leave(self, move: Move, reason: Reason) -> None:
        self._left[id(move)] = (move.change, reason)
