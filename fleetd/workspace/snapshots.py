"""Snapshots of a workspace, for diff and undo. They block, so run them through the pool."""

import os
from collections import defaultdict

from fleetd.protocol.results import ChangeKind, FileChange
from fleetd.workspace.capture import BUDGET_BYTES, FILE_BYTES, MOST_FILES, Capture, state_now
from fleetd.workspace.confine import Workspace, locate_writable
from fleetd.workspace.ignored_files import worth_covering
from fleetd.workspace.manifest import Difference, Entry, Gap, Snapshot, content_of, differences, parent_of
from fleetd.workspace.names import one_line, printable, some
from fleetd.workspace.reading import is_binary
from fleetd.workspace.snapshot_store import Store, opened
from fleetd.workspace.undo import put_back
from fleetd.workspace.unified_diff import Side, file_patch

PATCH_BYTES = 4 << 20
PATCH_FILE_BYTES = 4 << 20
_MOST_NOTES = 100
_GAPS = {
    Gap.IGNORED: "These ignored paths are not covered, except what git tracks or write or edit changed in them: {}.",
    Gap.TOO_LARGE: f"Files over {FILE_BYTES >> 20} MiB are not covered: {{}}.",
    Gap.OVER_BUDGET: f"Paths past the first {MOST_FILES:,} files or {BUDGET_BYTES >> 30} GiB are not covered: {{}}.",
    Gap.UNREADABLE: "Paths that could not be read are not covered: {}.",
    Gap.SPECIAL: "Pipes, sockets and devices are not covered: {}.",
}
_GIT = "Git's own state is not covered: commits, branches, the index and the stash stay as they are."


def take(store: str, ws: Workspace, like: str | None = None) -> str:
    """The id of the workspace's present state. It also covers all that `like` covers, even if that is ignored now."""
    with opened(store) as objects:
        capture = Capture(objects, ws)
        snapshot = capture.run()
        if not like:
            for name in worth_covering(ws, capture.ignored):
                _pin(objects, ws, snapshot, os.fsencode(name))
        else:
            earlier = Snapshot.load(objects, like, ws)
            for path in sorted(earlier.paths_unlike(snapshot)):
                if snapshot.state(path) is Gap.IGNORED and not isinstance(earlier.state(path), Gap):
                    snapshot.manifest.pinned[path] = state_now(ws, path, objects.put)
                elif path in earlier.manifest.pinned and snapshot.state(path) is None:
                    snapshot.manifest.pinned[path] = None
        return snapshot.save()


def include(store: str, ws: Workspace, snapshot: str, path: str) -> str:
    """The id of that snapshot with one more file covered. Call it before a tool writes to that file."""
    target = os.fsencode(os.path.relpath(locate_writable(ws, path), ws.root))
    with opened(store) as objects:
        extended = Snapshot.load(objects, snapshot, ws)
        return extended.save() if _pin(objects, ws, extended, target) else snapshot


def _pin(objects: Store, ws: Workspace, snapshot: Snapshot, path: bytes) -> bool:
    """Cover a path and the folders on the way, so that undo removes those that are made for it. True if that is new."""
    pins = {}
    while path and not isinstance(state := snapshot.state(path), Entry):
        pins[path] = state_now(ws, path, objects.put) if state is Gap.IGNORED else state
        path = parent_of(path)
    is_new = not pins.items() <= snapshot.manifest.pinned.items()
    snapshot.manifest.pinned.update(pins)
    return is_new


def changes(store: str, ws: Workspace, before: str, after: str) -> list[FileChange]:
    """The files and links that differ, by their path from the root."""
    with opened(store) as objects:
        return _file_changes(_between(objects, ws, before, after))


def patch(store: str, ws: Workspace, before: str, after: str) -> str:
    """A unified diff of the text files. Lines at its end, which `git apply` skips, name what it leaves out."""
    parts, notes, room = [], [], PATCH_BYTES
    with opened(store) as objects:
        for change in _between(objects, ws, before, after):
            entries = content_of(change.before), content_of(change.after)
            if not any(entries):
                continue
            try:
                if room <= 0:
                    raise ValueError("the patch is full")
                part = file_patch(change.path, *(_side(objects, entry) if entry else None for entry in entries))
                if not part:
                    raise ValueError("only its permissions changed")
                if (size := len(part.encode())) > room:
                    room -= PATCH_BYTES // 16  # Several large files must not each be compared in vain.
                    raise ValueError("the change is too large")
            except ValueError as why:
                notes.append(f"# Not shown: {one_line(change.path)} ({why})\n")
            else:
                parts.append(part)
                room -= size
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"# Not shown: {len(notes) - _MOST_NOTES:,} more\n"]
    return "".join((*parts, *notes))


def not_covered(store: str, ws: Workspace, snapshot: str) -> list[str]:
    """Sentences that say what this snapshot cannot show or put back."""
    gaps: dict[Gap, set[str]] = defaultdict(set)
    with opened(store) as objects:
        loaded = Snapshot.load(objects, snapshot, ws)
        for path, state in loaded.everything():
            if isinstance(state, Gap) and not content_of(loaded.state(path)):
                gaps[state].add(os.fsdecode(path))
    git = {path for path in gaps[Gap.IGNORED] if os.path.basename(path) == ".git"}
    gaps[Gap.IGNORED] -= git
    shallow_first = {gap: sorted(paths, key=lambda path: (path.count("/"), path)) for gap, paths in gaps.items()}
    sentences = [text.format(some(shallow_first[gap])) for gap, text in _GAPS.items() if shallow_first.get(gap)]
    return [*sentences, _GIT] if git else sentences


def restore(store: str, ws: Workspace, before: str, after: str) -> list[FileChange]:
    """Put back what differs between two snapshots, or nothing if some of it has changed again. Says what it did."""
    with opened(store) as objects:
        undone = put_back(objects, ws, _between(objects, ws, before, after))
    return _file_changes([Difference(change.path, change.after, change.before) for change in undone])


def collect(store: str, keep: set[str]) -> int:
    """Drop the other snapshots, and say how many bytes that freed. `keep` must hold every id that is still in use."""
    with opened(store, alone=True) as objects:
        live = {digest for digest in objects.taken() if digest.hex() in keep}
        listed = set()
        for digest in list(live):
            snapshot = Snapshot.load(objects, digest.hex(), None)
            states = list(snapshot.manifest.pinned.values())
            for prefix, listing in snapshot.manifest.listings.items():
                if listing not in listed:
                    listed.add(listing)
                    states += snapshot.listing(prefix).values()
            live.update(state.digest for state in states if isinstance(state, Entry))
        return objects.drop_all_but(live | listed)


def _between(objects: Store, ws: Workspace, before: str, after: str) -> list[Difference]:
    return differences(Snapshot.load(objects, before, ws), Snapshot.load(objects, after, ws))


def _file_changes(found: list[Difference]) -> list[FileChange]:
    listed = []
    for change in found:
        old, new = content_of(change.before), content_of(change.after)
        if old or new:
            kind = ChangeKind.MODIFIED if old and new else ChangeKind.DELETED if old else ChangeKind.ADDED
            listed.append(FileChange(printable(change.path), kind))
    return listed


def _side(objects: Store, entry: Entry) -> Side:
    data = objects.get(entry.digest)
    if is_binary(data):
        raise ValueError("binary")
    if len(data) > PATCH_FILE_BYTES:
        raise ValueError("the file is too large")
    try:
        return Side(entry.mode, data.decode())
    except UnicodeDecodeError:
        raise ValueError("not UTF-8") from None
