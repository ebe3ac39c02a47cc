"""A checkpoint as a client sees it: the files, the patch, what is lost and what is left alone."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from fleetd.protocol.figures import plural
from fleetd.protocol.results import ChangeKind, Changes, FileChange, LeftAlone, LineCount, Reason
from fleetd.workspace.encoding import decode
from fleetd.workspace.paths.names import one_line, printable, some, within
from fleetd.workspace.snapshots.contents import is_kept
from fleetd.workspace.snapshots.records import (
    INDEX,
    STASH,
    Author,
    Change,
    Checkpoint,
    Gap,
    Node,
    Zone,
    file_in,
    is_folder,
)
from fleetd.workspace.snapshots.restore_git import is_object
from fleetd.workspace.snapshots.scan import MOST_DEPTH, MOST_FILES
from fleetd.workspace.snapshots.store import Store, opened
from fleetd.workspace.snapshots.unified_diff import Side, decoded_patch, file_patch, line_counts

PATCH_BYTES = 4 << 20
PATCH_FILE_BYTES = 4 << 20
_MOST_NOTES = 100
_GAPS = {
    Gap.REGENERABLE: "Folders that tools make again are not covered: {}.",
    Gap.OVER_BUDGET: f"Folders past the first {MOST_FILES:,} paths or {MOST_DEPTH} levels are not covered: {{}}.",
    Gap.UNREADABLE: "Folders that could not be read are not covered: {}.",
}


def diff(folder: str, id: str, with_patch: bool, paths: Sequence[str] = ()) -> Changes:
    with opened(folder) as store:
        return show(store, store.load(bytes.fromhex(id), Checkpoint), with_patch, paths)


def show(store: Store, checkpoint: Checkpoint, with_patch: bool, paths: Sequence[str]) -> Changes:
    """The run's changes that have not been undone: all of them, or those in `paths`."""
    if paths:
        places = [os.path.normpath(os.path.join(os.fsdecode(checkpoint.root), path)) for path in paths]
        chosen = [c for c in checkpoint.changes if not c.name and any(within(os.fsdecode(c.path), p) for p in places)]
        checkpoint = replace(checkpoint, changes=chosen)
    shown = [change for change in checkpoint.changes if change.author is Author.RUN and not change.undone]
    left = [(change, Reason.CHANGED_SINCE) for change in shown if change.changed_again]
    changes = describe(store, checkpoint, shown, left)
    if with_patch:
        changes.patch, changes.lines = _patch(store, checkpoint, _files(shown))
    return changes


def describe(
    store: Store,
    checkpoint: Checkpoint,
    shown: list[Change],
    left: list[tuple[Change, Reason]],
    *,
    is_undo: bool = False,
    names_others: bool = True,
) -> Changes:
    """`shown` are the changes that a diff lists, or that an undo made. `left` are those of the run's that stay."""
    for change in checkpoint.changes if names_others else ():
        if change.author is not Author.RUN and not change.undone:
            left = [*left, (change, Reason.OTHERS if change.author is Author.OTHER else Reason.UNCERTAIN)]
        elif change.earliest and change.is_file and not change.changed_again:
            left = [*left, (change, Reason.SHARED)]
    worth_naming = ((c, why) for c, why in left if (c.is_file and not c.is_output) or c.name)
    outputs = [c for c in shown if _is_output(c, is_undo)]
    return Changes(
        root=os.fsdecode(checkpoint.root),
        checkpoint=None,
        files=_file_changes(checkpoint, _files(shown, is_undo)),
        patch=None,
        not_covered=list(_not_covered(checkpoint)),
        undone=checkpoint.undone,
        lost=[label(checkpoint, change) for change in checkpoint.changes if _is_lost(store, change)],
        git=_git_changes(checkpoint, shown),
        ignored=_outermost(checkpoint, outputs),
        removed=[label(checkpoint, c) for c in checkpoint.changes if c.before is Gap.REGENERABLE],
        left_alone=list(dict.fromkeys(LeftAlone(label(checkpoint, change), why) for change, why in worth_naming)),
    )


def label(checkpoint: Checkpoint, change: Change) -> str:
    """A path from the workspace's root, or the name of something in git."""
    path = _relative(checkpoint, change.path)
    if not change.name:
        return path
    name = printable(os.fsdecode(change.name))
    if change.name.startswith(INDEX):
        name = "index"
    elif change.name.startswith(STASH):
        name = f"stash {name[len(STASH) :][:7]}"
    is_main = path == ".git" or path.startswith(("../", ".git/worktrees/"))
    return name if is_main else f"{name} in {path.removesuffix('/.git')}"


def _relative(checkpoint: Checkpoint, path: bytes) -> str:
    inside = path.removeprefix(checkpoint.root + b"/")
    return printable(os.fsdecode(os.path.relpath(path, checkpoint.root) if inside == path else inside))


def _is_output(change: Change, is_undo: bool) -> bool:
    """Whether it is an ignored file that the run made. In what an undo did, such a file appears as removed."""
    is_ignored = change.zone in (Zone.IGNORED, Zone.IN_IGNORED)
    return is_ignored and (change.after if is_undo and not change.undone else change.before) is None


def _files(changes: list[Change], is_undo: bool = False) -> list[Change]:
    """Ignored files come last."""
    listed = (change for change in changes if change.is_file and not _is_output(change, is_undo))
    return sorted(listed, key=lambda change: change.zone is not Zone.SOURCE)


def _file_changes(checkpoint: Checkpoint, files: list[Change]) -> list[FileChange]:
    """In the diff of a whole run, a file can have several changes. It is listed once."""
    nets: dict[bytes, Change] = {}
    for change in files:
        nets[change.path] = replace(nets[change.path], after=change.after) if change.path in nets else change
    return [FileChange(label(checkpoint, change), _kind(change)) for change in nets.values()]


def _kind(change: Change) -> ChangeKind:
    old, new = file_in(change.before), file_in(change.after)
    return ChangeKind.MODIFIED if old and new else ChangeKind.DELETED if old else ChangeKind.ADDED


def _git_changes(checkpoint: Checkpoint, shown: list[Change]) -> list[FileChange]:
    """A git folder is named itself if it was made or deleted whole, or if git cannot say what happened in it."""
    whole = {c.path: c for c in shown if c.path == c.git_folder and not c.name and None in (c.before, c.after)}
    found, explained = {}, {change.git_folder for change in shown if change.name}
    for change in (change for change in shown if change.zone is Zone.GIT):
        name, kind = _relative(checkpoint, change.git_folder), ChangeKind.MODIFIED
        if change.git_folder in whole:
            kind = ChangeKind.DELETED if whole[change.git_folder].before else ChangeKind.ADDED
        elif change.name:
            name, kind = label(checkpoint, change), kind if change.name.startswith(INDEX) else _kind(change)
        elif not change.is_damage or change.git_folder in explained:
            continue
        found[name] = FileChange(name, kind)
    return list(found.values())


def _outermost(checkpoint: Checkpoint, outputs: list[Change]) -> list[str]:
    """Each ignored folder once, however many new files it holds."""
    paths, counts = {change.path for change in outputs}, Counter[bytes]()
    for change in outputs:
        path = change.path
        while os.path.dirname(path) in paths:
            path = os.path.dirname(path)
        is_alone = path == change.path and change.is_file
        if is_alone and change.zone is Zone.IN_IGNORED:
            path, is_alone = os.path.dirname(path), False
        counts[path if is_alone else path + b"/"] += change.is_file
    names = ((_relative(checkpoint, path), count) for path, count in counts.items())
    return [f"{name} ({plural(count, 'file')})" if name.endswith("/") else name for name, count in names if count]


def _is_lost(store: Store, change: Change) -> bool:
    is_ours = change.author is not Author.OTHER and not change.undone and change.before is not Gap.REGENERABLE
    matters = change.zone is not Zone.GIT or is_object(change)
    return is_ours and matters and not is_kept(store, change.before)


def _not_covered(checkpoint: Checkpoint) -> Iterator[str]:
    for gap, text in _GAPS.items():
        if paths := checkpoint.gaps.get(gap):
            yield text.format(some([_relative(checkpoint, path) for path in paths]))


def _patch(store: Store, checkpoint: Checkpoint, files: list[Change]) -> tuple[str, dict[str, LineCount]]:
    """The text files' unified diff and line counts. Lines at its end, which `git apply` skips, tell of the others."""
    parts, decoded, notes, room = list[str](), list[str](), list[str](), PATCH_BYTES
    counts: dict[str, LineCount] = {}
    for change in files:
        path = os.fsdecode(os.path.relpath(change.path, checkpoint.root))
        try:
            if room <= 0:
                raise ValueError("the patch is full")
            if change.zone is Zone.IN_IGNORED:
                raise ValueError("in an ignored folder")
            old, new = (_side(store, state) for state in (change.before, change.after))
            is_utf_8 = all(side is None or side.encoding == "utf-8" for side in (old, new))
            part = file_patch(path, old, new) if is_utf_8 else decoded_patch(path, old, new)
            if not part:
                raise ValueError("only its permissions changed" if is_utf_8 else "its text is the same")
            if (size := len(part.encode())) > room:
                room -= PATCH_BYTES // 16  # Several large files must not each be compared in vain.
                raise ValueError("the change is too large")
        except ValueError as why:
            notes.append(f"# Not shown: {one_line(path)} ({why})\n")
        else:
            (parts if is_utf_8 else decoded).append(part)
            room -= size
            (added, removed), earlier = line_counts(part), counts.get(name := label(checkpoint, change), LineCount())
            counts[name] = LineCount(earlier.added + added, earlier.removed + removed)
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"# Not shown: {len(notes) - _MOST_NOTES:,} more\n"]
    return "".join((*parts, *decoded, *notes)), counts


def content_of(store: Store, file: Node) -> bytes:
    """Raises ValueError if it is too large to compare."""
    if file.stamp or store.is_large(file.digest) or len(data := store.get(file.digest)) > PATCH_FILE_BYTES:
        raise ValueError("the file is too large")
    return data


def _side(store: Store, state: object) -> Side | None:
    if not isinstance(state, Node) or is_folder(state):
        return None
    found = decode(content_of(store, state))
    if found is None:
        raise ValueError("binary")
    return Side(state.mode, found.text, found.encoding + " with stray bytes" * found.has_stray_bytes())
