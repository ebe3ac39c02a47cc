"""Putting a repository back: first its missing files, then through git its index, stash, HEAD and refs."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress

from fleetd.protocol.errors import FleetError, wrong_state
from fleetd.workspace.git.runner import Git
from fleetd.workspace.paths.gitconfig import Config
from fleetd.workspace.paths.gitpaths import checkout_of
from fleetd.workspace.snapshots.git_state import (
    SYMBOLIC,
    Values,
    checkouts,
    commit_in,
    commit_of_head,
    common_folder,
    fields,
    read_index,
    read_refs,
)
from fleetd.workspace.snapshots.records import HEAD, INDEX, STASH, Author, Change, Checkpoint, Node, file_in, same
from fleetd.workspace.snapshots.restore_files import Move, everything_in
from fleetd.workspace.snapshots.store import Store

# Kinds of path within a git folder. Git makes temporary files again, and an old copy would mislead it.
_TEMPORARY = re.compile(rb".*\.(lock|pid)$|/gc\.log$|/objects/(info/(commit-graph|packs)|pack/multi-|(.*/)?\.?tmp)")
_OBJECTS = re.compile(rb"/(objects|lfs|annex)(/|$)")
_READ_BY_GIT = re.compile(rb"/(HEAD|index|packed-refs|sharedindex\..*|logs/refs/stash|(refs|reftable)(/.*)?)$")
_LOGS = re.compile(rb"/logs(/|$)")
_SETTINGS = re.compile(rb"/(config|config\.worktree|commondir|gitdir|hooks(/.*)?)$")
_REASON = "fleetd undo"


def is_object(change: Change) -> bool:
    inside = change.path.removeprefix(change.git_folder)
    return bool(_OBJECTS.match(inside)) and not _TEMPORARY.match(inside)


class GitUndo:
    """One undo's work on one git folder. It looks at the repository before anything is changed."""

    def __init__(self, store: Store, folder: bytes, moves: list[Move], checkpoint: Checkpoint) -> None:
        self._store, self._folder, self._moves = store, folder, moves
        self._git = Git(os.fsdecode(folder))
        self._checkpoint, self._head = checkpoint, checkpoint.heads.get(folder)
        self._refs: Values | None = None
        with suppress(FleetError, ValueError):
            refs = read_refs(self._git)
            self._git("ls-files", "--unmerged")
            self._refs = refs
        self.is_removed = any(move.path == folder and not move.name and move.target is None for move in moves)
        self.has_moved = self.has_switched = False
        if self._refs and self._head:
            self.has_moved = commit_of_head(self._refs) != self._head.commit
            self.has_switched = self._refs[HEAD].digest != self._head.name and not self._is_back(self._refs)
            if any(move.name == HEAD for move in moves):
                # To go back to the earlier branch would strand the files that were committed on this one since.
                branch = self._head.name.removeprefix(SYMBOLIC)
                on_it = (change for change in checkpoint.changes if change.name == branch)
                by_others = any(c.author is Author.OTHER or c.changed_again or c.earliest for c in on_it)
                self.has_switched |= by_others or (self.has_moved and not self._is_back(self._refs))
                self.has_switched |= self._commit_after_undo(self._refs) != self._head.others_commit

    def _commit_after_undo(self, refs: Values) -> bytes:
        """Where HEAD would be. The branch that it goes back to may have been moved or deleted since."""
        shared = common_folder(self._folder)
        changes = (c for c in self._checkpoint.changes if c.author is not Author.OTHER and c.path == shared)
        moves = [Move(change) for change in changes if change.name.startswith(b"refs/heads/")]
        moves += (move for move in self._moves if move.name == HEAD)
        values = refs | {move.name: move.target for move in moves if same(refs.get(move.name), move.source)}
        return commit_of_head({name: value for name, value in values.items() if isinstance(value, Node)})

    def _is_back(self, refs: Values) -> bool:
        """Whether HEAD is already where this undo would put it, as after one that broke off."""
        return any(move.name == HEAD and same(move.target, refs[HEAD]) for move in self._moves)

    @property
    def top(self) -> bytes:
        """The working tree of an ordinary repository, a linked worktree or a submodule."""
        folder = os.fsdecode(self._folder)
        if common_folder(self._folder) != self._folder:
            return os.fsencode(checkout_of(folder))
        named = Config([f"{folder}/config"]).paths("core.worktree", folder)
        return os.fsencode(os.path.realpath(named[-1]) if named else os.path.dirname(folder))

    def files_of_other_branch(self) -> set[bytes]:
        """What the run's commits changed, from `top`, once someone has checked out another branch."""
        if self.has_switched and self._head and self._head.commit and self._head.first_commit:
            with suppress(FleetError):
                commits = map(os.fsdecode, (self._head.first_commit, self._head.commit))
                return set(fields(self._git("diff-tree", "-r", "--name-only", "--no-renames", "-z", *commits), b"\0"))
        return set()

    def file_moves(self) -> list[Move] | None:
        """Those of git's own files to put back. None if the run made this repository and it has been used since."""
        moves = [move for move in self._moves if not move.name]
        if not self.is_removed:
            return [move for move in moves if self._should_move(move)]
        known = {move.path for move in moves if move.is_as_left} | {self._folder + b"/index"}
        return moves if all(path in known for path in everything_in(self._folder)) else None

    def _should_move(self, move: Move) -> bool:
        inside = move.path.removeprefix(self._folder)
        is_lacking = move.target is not None and move.is_missing
        if move.is_as_left and isinstance(move.source, Node) and stat.S_ISLNK(move.source.mode):
            return True  # Git must not be led out of its folder when it is run below.
        if move.is_as_left and _differ_only_in_mode(move.source, move.target):
            return True
        if _TEMPORARY.match(inside):
            return move.target is None and move.is_as_left
        if _SETTINGS.match(inside):
            return is_lacking
        if _OBJECTS.match(inside):
            return is_lacking or (move.target is not None and move.is_as_left)
        if _READ_BY_GIT.match(inside):
            return self._refs is None and (is_lacking or move.is_as_left)
        if _LOGS.match(inside):
            return is_lacking or (move.is_as_left and not move.change.undone and self._lost_lines(move))
        return move.is_as_left and not (self.has_moved or self.has_switched)

    def _lost_lines(self, move: Move) -> bool:
        old, new = file_in(move.target), file_in(move.source)
        if not old or not new or old.stamp or new.stamp:
            return False
        return not self._store.get(new.digest).startswith(self._store.get(old.digest))

    def make_named_moves(self, kept_files: set[bytes], our_branches: set[bytes]) -> Iterator[Move]:
        """Put back the index, the stash, HEAD and the refs. Yields each move that is made, or was made already.

        Of the branches that are checked out, only `our_branches` may move. Undo puts their files back too.
        """
        moves = [move for move in self._moves if move.name]
        if self.is_removed or not os.path.isdir(self._folder):
            yield from moves if self.is_removed else ()
            return
        if not moves:
            return
        try:
            self._git = Git(os.fsdecode(self._folder))
            present = read_refs(self._git) | read_index(self._git)
            for move in moves:
                move.is_done = same(present.get(move.name), move.target)
            yield from (move for move in moves if move.is_done)
            todo = [move for move in moves if same(present.get(move.name), move.source)]
            in_use = checkouts(self._git).keys() - our_branches
            todo = self._with_objects([m for m in todo if m.name not in in_use and self._may_move(m, kept_files)])
            self._write_index([move for move in todo if move.name.startswith(INDEX)])
            self._write_stash([move for move in todo if move.name.startswith(STASH)], present)
            self._write_refs([move for move in todo if move.name == HEAD or move.name.startswith(b"refs/")])
        except FleetError as error:
            raise wrong_state(f"Undo stopped. Mend this, and undo again to finish: {error.message}") from None
        yield from todo

    def _may_move(self, move: Move, kept_files: set[bytes]) -> bool:
        if move.name.startswith(INDEX):
            return not self.has_moved and move.name.removeprefix(INDEX) not in kept_files
        return move.name != HEAD or not self.has_switched

    def _with_objects(self, moves: list[Move]) -> list[Move]:
        """Those whose commit or blob git still has."""
        needed = {move.name: _objects_of(move) for move in moves}
        names = b"\n".join({name for names in needed.values() for name in names}).decode()
        listed = fields(self._git("cat-file", "--batch-check", stdin=names)) if names else []
        gone = {line.split()[0] for line in listed if line.endswith(b" missing")}
        return [move for move in moves if gone.isdisjoint(needed[move.name])]

    def _write_index(self, moves: list[Move]) -> None:
        lines, flagged = [], {"--skip-worktree": b"", "--assume-unchanged": b""}
        for move in moves:
            path, stages = move.name.removeprefix(INDEX), _stages(move.target)
            nothing = b"0" * len((stages or _stages(move.source))[0][2])
            lines += [b"0 %s\t%s\0" % (nothing, path), *(b"%s\t%s\0" % (b" ".join(s[1:]), path) for s in stages)]
            for flag, letters in zip(flagged, (b"Ss", b"hs"), strict=True):
                flagged[flag] += (path + b"\0") * any(stage[0] in letters for stage in stages)
        # The working tree is not read, but git wants to be in one.
        git = Git(os.fsdecode(self._folder), "/")
        if lines:
            git("update-index", "-z", "--index-info", stdin=os.fsdecode(b"".join(lines)))
        for flag, paths in flagged.items():
            if paths:
                git("update-index", flag, "-z", "--stdin", stdin=os.fsdecode(paths))

    def _write_stash(self, moves: list[Move], present: Values) -> None:
        """An entry goes back to its old place. Those above it are added again before their old copies are dropped."""
        stack = sorted((name for name in present if name.startswith(STASH)), key=lambda name: present[name].version)
        messages = {name: present[name].digest for name in stack}
        for move in moves:
            if move.name in stack:
                self._drop_stash(stack, stack.index(move.name))
        wanted = list(stack)
        returning = [(move.target, move.name) for move in moves if isinstance(move.target, Node)]
        for entry, name in sorted(returning, key=lambda pair: pair[0].version):
            wanted.insert(entry.version[0], name)
            messages[name] = entry.digest
        if wanted and not stack:  # An expired reflog leaves the ref behind, and git logs no update to the same commit.
            self._git("update-ref", "-d", "refs/stash")
        shared = next((place for place, name in enumerate(stack) if name != wanted[place]), len(stack))
        copies = len(stack) - shared
        for name in wanted[shared:]:
            message, commit = os.fsdecode(messages[name]) or _REASON, name.removeprefix(STASH).decode()
            self._git("update-ref", "--create-reflog", "-m", message, "refs/stash", commit)
            stack.append(name)
        for _ in range(copies):
            self._drop_stash(stack, shared)

    def _drop_stash(self, stack: list[bytes], place: int) -> None:
        if len(stack) == 1:
            self._git("update-ref", "-d", "refs/stash")
        else:
            self._git("reflog", "delete", "--updateref", "--rewrite", f"refs/stash@{{{len(stack) - 1 - place}}}")
        del stack[place]

    def _write_refs(self, moves: list[Move]) -> None:
        """Git will not move HEAD together with its branch, nor make a branch `a/b` while `a` still exists."""
        commands = {HEAD: b"", b"delete": b"", b"update": b""}
        for move in moves:
            old = commit_in(move.name, move.source) or b""
            if not isinstance(move.target, Node):
                commands[b"delete"] += b"delete %s\0%s\0" % (move.name, old)
            elif move.target.digest.startswith(SYMBOLIC):
                target = os.fsdecode(move.target.digest.removeprefix(SYMBOLIC))
                self._git("symbolic-ref", "-m", _REASON, os.fsdecode(move.name), target)
            else:
                commands[HEAD if move.name == HEAD else b"update"] += b"update %s\0%s\0%s\0" % (
                    move.name,
                    move.target.digest,
                    old,
                )
        for script in filter(None, commands.values()):
            self._git("update-ref", "--no-deref", "-m", _REASON, "-z", "--stdin", stdin=os.fsdecode(script))

    def note_head(self) -> None:
        """After an undo, the next one expects HEAD where this one left it."""
        with suppress(FleetError, ValueError):
            if self._head and not (self.has_moved or self.has_switched):
                refs = read_refs(self._git)
                self._head.first_commit = self._head.others_commit = self._head.commit
                self._head.name, self._head.commit = refs[HEAD].digest, commit_of_head(refs)


def _differ_only_in_mode(one: object, other: object) -> bool:
    return isinstance(one, Node) and isinstance(other, Node) and (one.digest, one.stamp) == (other.digest, other.stamp)


def _stages(value: object) -> list[list[bytes]]:
    return [line.split() for line in value.digest.split(b"\n")] if isinstance(value, Node) else []


def _objects_of(move: Move) -> list[bytes]:
    if move.name.startswith(INDEX):
        return [blob for _, mode, blob, _ in _stages(move.target) if mode != b"160000"]
    return [commit] if (commit := commit_in(move.name, move.target)) else []
