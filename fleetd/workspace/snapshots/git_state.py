"""A repository's refs, stash and index as git itself reads them, and the changes between two readings.

Git's files are scanned like any others, which keeps its objects. But a branch can move from one file to another, and
the index is rewritten by every `git status`, so changes to those are recorded by their meaning.
"""

import os
import stat
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress

from fleetd.protocol.errors import FleetError
from fleetd.workspace.git.runner import Git
from fleetd.workspace.paths.gitpaths import git_folders, repositories_above
from fleetd.workspace.snapshots.contents import COPY_BYTES
from fleetd.workspace.snapshots.git_blobs import read_objects
from fleetd.workspace.snapshots.records import HEAD, INDEX, STASH, Change, Node, Repository, Zone, same
from fleetd.workspace.snapshots.store import Store

SYMBOLIC = b"ref: "
MOST_SAVED_OBJECTS = 50_000
_SMALL_PART_BYTES = 4096
Values = dict[bytes, Node]
_last_index: dict[object, bytes] = {}


def fields(output: str, separator: bytes = b"\n") -> list[bytes]:
    return list(filter(None, os.fsencode(output).split(separator)))


def read_refs(git: Git) -> Values:
    """HEAD, each ref and each stash. A stash's `version` is its place in the list, counted from the oldest."""
    refs = {}
    for line in fields(git("for-each-ref", "--format=%(refname) %(objectname) %(symref)")):
        name, commit, target = line.split(b" ")
        refs[name] = Node(0, SYMBOLIC + target if target else commit)
    if refs.pop(b"refs/stash", None):
        stashes = fields(git("log", "--walk-reflogs", "--no-show-signature", "--format=%H %gs", "refs/stash", "--"))
        for place, line in enumerate(reversed(stashes)):
            commit, _, message = line.partition(b" ")
            refs[STASH + commit] = Node(0, message, None, (place,))
    branch = os.fsencode(git("branch", "--show-current"))
    refs[HEAD] = Node(0, SYMBOLIC + b"refs/heads/" + branch if branch else os.fsencode(git("rev-parse", "HEAD")))
    return refs


def commit_of_head(refs: Values) -> bytes:
    """Empty on a branch that has no commit yet."""
    head = refs[HEAD].digest
    return refs.get(head.removeprefix(SYMBOLIC), Node(0)).digest if head.startswith(SYMBOLIC) else head


def read_index(git: Git) -> Values:
    return _index_values(_lines(_index_text(git)))


def _index_text(git: Git) -> bytes:
    return os.fsencode(git("ls-files", "--stage", "-v", "-z"))


def _lines(text: bytes) -> list[bytes]:
    return list(filter(None, text.split(b"\0")))


def _index_values(lines: Iterable[bytes]) -> Values:
    """Each value has a line for each stage of the path: git's status letter, the mode, the blob and the stage."""
    stages: dict[bytes, bytes] = {}
    for line in lines:
        about, _, path = line.partition(b"\t")
        stages[path] = stages[path] + b"\n" + about if path in stages else about
    return {INDEX + path: Node(0, about) for path, about in stages.items()}


def _kept_index_text(store: Store, folder: str, index: Node | None) -> bytes:
    """The last one is remembered, because the next change to the index is compared with it."""
    if index is None:
        return b""
    if (key := (folder, index.digest, index.stamp)) in _last_index:
        return _last_index[key]
    with tempfile.NamedTemporaryFile(dir=store.files) as copy:
        if not index.stamp:
            copy.write(store.get(index.digest))
            copy.flush()
        text = _index_text(Git(folder, index=store.link_path(index.digest) if index.stamp else copy.name))
    _last_index.clear()
    _last_index[key] = text
    return text


def _differing_values(old: bytes, new: bytes) -> tuple[Values, Values]:
    """Parsing a large index is slow, so only the lines that differ are parsed, and those of a conflict ("M")."""
    has_conflict = any(b"\0M " in text or b"\0m " in text for text in (old, new))
    parts = [(old, new)] if has_conflict else list(_differing_parts(old, new))
    old_lines, new_lines = ([line for part in parts for line in _lines(part[side])] for side in (0, 1))
    differing = set(old_lines).symmetric_difference(new_lines)
    was, now = (_index_values(x for x in lines if x in differing or x[0] in b"Mm") for lines in (old_lines, new_lines))
    return was, now


def _differing_parts(old: bytes, new: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Cut both texts at a line that they share, again and again, and leave out the parts that are equal."""
    if old == new:
        return
    start = old.find(b"\0", len(old) // 2)
    end = old.find(b"\0", start + 1)
    if len(old) < _SMALL_PART_BYTES or end < 0 or (found := new.find(old[start : end + 1])) < 0:
        yield old, new
    else:
        yield from _differing_parts(old[:start], new[:found])
        yield from _differing_parts(old[end:], new[found + end - start :])


def reread(
    store: Store, folder: bytes, old: Repository | None, index: Node | None, *, refs_too: bool
) -> tuple[Repository, list[Change]] | None:
    """A repository as it is now, and its changes. None if git cannot read it."""
    name, changes = os.fsdecode(folder), list[Change]()
    try:
        new = old
        if new is None or refs_too:
            refs, common = read_refs(Git(name)), common_folder(folder)
            if old:
                was = store.load(old.refs, Values)
                # A stash keeps the place that it had when the turn began, whatever has been dropped below it.
                refs |= {name: value for name, value in was.items() if same(value, refs.get(name))}
                changes += _changes(was, refs, folder, common)
            new = Repository(common, store.save(refs), index, refs[HEAD].digest, commit_of_head(refs))
        if old and not same(old.index, index):
            was, now = _differing_values(*(_kept_index_text(store, name, entry) for entry in (old.index, index)))
            changes += _changes(was, now, folder, new.common)
    except (FleetError, OSError, ValueError):
        return None
    return Repository(new.common, new.refs, index, new.head, new.commit), changes


def common_folder(folder: bytes) -> bytes:
    """The git folder that a linked worktree shares with the others, or else the folder itself."""
    is_linked = os.path.basename(os.path.dirname(folder)) == b"worktrees" and os.path.exists(folder + b"/commondir")
    return os.path.dirname(os.path.dirname(folder)) if is_linked else folder


def _changes(old: Values, new: Values, own: bytes, common: bytes) -> Iterator[Change]:
    for name in sorted(name for name in old.keys() | new.keys() if not same(old.get(name), new.get(name))):
        folder = own if name == HEAD or name.startswith(INDEX) else common
        yield Change(folder, old.get(name), new.get(name), name, folder, zone=Zone.GIT)


def commit_in(name: bytes, value: object) -> bytes | None:
    """The object that a ref or a stash points at."""
    if not isinstance(value, Node) or name.startswith(INDEX) or value.digest.startswith(SYMBOLIC):
        return None
    return name.removeprefix(STASH) if name.startswith(STASH) else value.digest


def save_dropped_commits(store: Store, changes: Iterable[Change]) -> Iterator[Change]:
    """Keep what these changes left unreachable, which a later `git gc` would delete.

    Each object is recorded as a loose object file that was removed, so undo brings it back like any other.
    """
    dropped: dict[bytes, set[bytes]] = {}
    for change in changes:
        if change.name and (commit := commit_in(change.name, change.before)):
            dropped.setdefault(change.path, set()).add(commit)
    for folder, commits in dropped.items():
        with suppress(FleetError, ValueError):
            for name, data in _unreachable(Git(os.fsdecode(folder)), commits):
                kept = Node(stat.S_IFREG | 0o444, store.put(zlib.compress(data, 1)))
                path = b"%s/objects/%s/%s" % (folder, name[:2], name[2:])
                yield Change(path, kept, None, git_folder=folder, zone=Zone.GIT)


def _unreachable(git: Git, commits: set[bytes]) -> Iterator[tuple[bytes, bytes]]:
    options = ("--objects", "--no-object-names", "--ignore-missing", "--missing=allow-any", "--stdin", "--not", "--all")
    names = git("rev-list", *options, stdin=b"\n".join(commits).decode())
    if not names or names.count("\n") > MOST_SAVED_OBJECTS:
        return
    if sum(map(int, git("cat-file", "--batch-check=%(objectsize)", stdin=names).split())) > COPY_BYTES:
        return
    for name, kind, data in read_objects(git, names):
        yield name, b"%s %d\0%s" % (kind, len(data), data)


def checkouts(git: Git) -> dict[bytes, str]:
    """The working tree in which each branch is checked out, for those that are."""
    lines = fields(git("for-each-ref", "--format=%(refname) %(worktreepath)", "refs/heads"))
    return {name: os.fsdecode(tree) for name, _, tree in (line.partition(b" ") for line in lines) if tree}


def tracked_in(folder: str) -> set[bytes]:
    """The files in a folder that git tracks although it is told to ignore them."""
    with suppress(FleetError, OSError):
        if top := next(repositories_above(folder), None):
            git = Git(git_folders(top)[0], top)
            listed = git("ls-files", "--cached", "--ignored", "--exclude-standard", "-z", "--", folder)
            return {os.path.join(os.fsencode(top), name) for name in fields(listed, b"\0")}
    return set()
