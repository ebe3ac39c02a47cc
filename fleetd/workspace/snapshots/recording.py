"""Recording a turn: each scan adds the changes since the one before, and at the end they become a checkpoint."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct, ValidationError
from msgspec.structs import replace

from fleetd.fleet.tree_records import Activity
from fleetd.protocol.errors import wrong_state
from fleetd.workspace.git.worktrees import BRANCHES, OTHER_BRANCHES
from fleetd.workspace.paths.confine import Workspace
from fleetd.workspace.snapshots import format1
from fleetd.workspace.snapshots.authors import Attribution, net_change
from fleetd.workspace.snapshots.contents import ContentSaver
from fleetd.workspace.snapshots.differences import differences
from fleetd.workspace.snapshots.git_blobs import copy_from_mirror
from fleetd.workspace.snapshots.git_mirror import is_current, make_mirror
from fleetd.workspace.snapshots.git_state import Values, reread, save_dropped_commits, tracked_in
from fleetd.workspace.snapshots.recording_ids import RecordingId, parse_id
from fleetd.workspace.snapshots.records import (
    STASH,
    Author,
    Change,
    Checkpoint,
    Gap,
    Head,
    Node,
    Recording,
    ScanChanges,
    State,
    Zone,
    file_in,
    is_folder,
)
from fleetd.workspace.snapshots.restore_git import is_object
from fleetd.workspace.snapshots.scan import Scan
from fleetd.workspace.snapshots.store import Store, opened
from fleetd.workspace.snapshots.watching import Watches

_MOST_GAPS = 100
_WORKTREE_BRANCHES = tuple(f"refs/heads/{prefix}".encode() for prefix in (BRANCHES, OTHER_BRANCHES))


class ScanContext(Struct):
    """The activities since the last scan (see `Attribution`), and the `file` that a file tool is about to write."""

    ours: list[Activity] = []
    theirs: list[Activity] = []
    file: str | None = None


def observe(
    folder: str, ws: Workspace, id: str | None, watches: Watches, context: ScanContext
) -> tuple[str, dict[str, int | None]]:
    """Scan the workspace, to begin a recording or to add to one. Returns its new id, and the new watches."""
    with opened(folder) as store:
        old, can_wait = parse_id(id) if id else None, False
        if old and old.newest != old.synced and not store.has(old.newest):
            context = replace(context, ours=[old.unsynced_work(ws.root), *context.ours])
            old = RecordingId(old.synced, old.synced)
        recording = _load(store, str(old)) if old else None
        if recording is None:
            recording = _begin(store, ws, watches)
            if id:  # The turn began under format 1, which took all that changed in a turn for the run's.
                _add_step(store, recording, format1.changes_since(store, id, recording))
        else:
            changes = _continue(store, ws, recording, watches, context)
            is_prompt = context.ours and not any(each.is_late or each.is_background for each in context.ours)
            can_wait = bool(is_prompt) and all(change.author is Author.RUN for change in changes)
        if context.file:
            can_wait &= not _pin(store, recording, os.fsencode(context.file))
        for path, state in recording.pinned.items():
            if not is_folder(state):
                watches.add_file(os.fsdecode(path))
        digest = store.save(recording)
        if old and digest == old.newest:
            return str(old), watches.added
        store.commit(latest=[] if can_wait else [(recording.root, digest)], sync=not can_wait)
        new = old.followed_by(digest, context.ours, time.time_ns()) if old and can_wait else digest.hex()
        return str(new), watches.added


def finish(folder: str, id: str) -> tuple[str, bool]:
    """The id of a recording's checkpoint, and whether the run changed anything that is worth keeping it for."""
    with opened(folder) as store:
        recording = _load(store, id)
        if recording is None:
            raise wrong_state("This turn began before an upgrade, and its workspace cannot be read. Put it back.")
        checkpoint = Checkpoint(recording.root, _net_changes(store, recording), recording.heads, recording.gaps)
        if not any(map(_is_worth_a_checkpoint, checkpoint.changes)):
            checkpoint.changes = []
        latest = [(recording.root, parse_id(id).newest)]
        return save(store, checkpoint, latest), bool(checkpoint.changes)


def count_changes(folder: str, id: str) -> int:
    """How often a file that git does not ignore has changed so far."""
    with opened(folder) as store:
        steps = steps_of(store, recording).values() if (recording := _load(store, id)) else ()
        return sum(change.is_file and change.zone is Zone.SOURCE for step in steps for change in step.changes)


def save(store: Store, checkpoint: Checkpoint, latest: Iterable[tuple[bytes, bytes]] = ()) -> str:
    digest = store.save(checkpoint)
    store.commit(latest=latest, needed_links=[entry.digest for entry in files_of(checkpoint.changes) if entry.stamp])
    return digest.hex()


def files_of(changes: Iterable[Change]) -> list[Node]:
    """Every version of a file that these changes refer to."""
    states = (state for c in changes if not c.name for state in (c.before, c.after, *c.earliest))
    return [entry for entry in map(file_in, states) if entry]


def steps_of(store: Store, recording: Recording) -> dict[bytes, ScanChanges]:
    """By digest, the newest first."""
    steps, digest = {}, recording.last_step
    while digest:
        steps[digest] = store.load(digest, ScanChanges)
        digest = steps[digest].previous
    return steps


def _load(store: Store, id: str) -> Recording | None:
    """None if it is a snapshot of format 1."""
    try:
        return store.load(parse_id(id).newest, Recording)
    except ValidationError:
        return None


def _begin(store: Store, ws: Workspace, watches: Watches) -> Recording:
    root = os.fsencode(ws.root)
    latest = store.latest().get(root)
    earlier = store.load(latest, Recording) if latest else Recording(root)
    if earlier.mirror and not (is_current(earlier.mirror) and os.path.isdir(store.link_path(earlier.mirror.name))):
        earlier = Recording(root)
    held = None if earlier.tops else make_mirror(store, ws.root)
    recording = Recording(root, mirror=held.mirror if held else earlier.mirror)
    scan = Scan(store, ws, watches, ContentSaver(store, is_first=True, held=held))
    recording.tops = scan.run(earlier.tops)
    recording.gaps = {gap: sorted(paths, key=len)[:_MOST_GAPS] for gap, paths in scan.gaps.items()}
    for folder, known in earlier.repositories.items():
        was, now = (_state_at(store, tops, known.common) for tops in (earlier.tops, recording.tops))
        # A stash is numbered by its place at the start of the turn, so a repository that has one is read again.
        has_stash = any(name.startswith(STASH) for name in store.load(known.refs, Values))
        if was == now and os.fsdecode(folder) in scan.git_folders and not has_stash:
            recording.repositories[folder] = known
    _read_repositories(store, recording, scan, [])
    return recording


def _continue(
    store: Store, ws: Workspace, recording: Recording, watches: Watches, context: ScanContext
) -> list[Change]:
    attribution = Attribution(ws.root, context.ours, context.theirs)
    # What a file tool writes counts as source whatever the ignore rules say.
    only_tools = bool(context.ours) and all(each.command is None for each in context.ours)
    scan = Scan(store, ws, watches, ContentSaver(store, recopied=recording.recopied), keeps_zones=only_tools)
    old, recording.tops = recording.tops, scan.run(recording.tops)
    changes = [change for top in old for change in differences(store, top, old[top], recording.tops[top])]
    if recording.mirror:
        copy_from_mirror(store, recording.mirror, changes)
    for path, was in list(recording.pinned.items()):
        if isinstance(_state_at(store, old, path), Gap):
            recording.pinned[path] = scan.saver.keep_path(path)
            changes += differences(store, path, was, recording.pinned[path])
        else:
            del recording.pinned[path]
    recording.recopied = scan.saver.recopied
    commits = {folder: repository.commit for folder, repository in recording.repositories.items()}
    changes += _read_repositories(store, recording, scan, changes)
    for change in changes:
        attribution.set_author(change)
    ours = [change for change in changes if change.author is not Author.OTHER]
    if ours:
        for folder, repository in recording.repositories.items():
            left, found = recording.heads.get(folder), commits.get(folder, b"")
            first = left.first_commit if left else found
            others = left.others_commit if left and left.commit == found else found
            recording.heads[folder] = Head(repository.head, repository.commit, first, others)
    _add_step(store, recording, [*changes, *save_dropped_commits(store, ours)])
    return changes


def _add_step(store: Store, recording: Recording, changes: list[Change]) -> None:
    if changes:
        recording.last_step = store.save(ScanChanges(recording.last_step, changes))


def _read_repositories(store: Store, recording: Recording, scan: Scan, changes: list[Change]) -> list[Change]:
    """Ask git about each repository that is new or whose files have changed, and set each change's `git_folder`."""
    known = recording.repositories
    folders = {*known, *map(os.fsencode, scan.git_folders)}
    all_folders = folders | {repository.common for repository in known.values()}
    touched: dict[bytes, set[bytes]] = defaultdict(set)
    for change in changes:
        if change.zone is Zone.GIT:
            folder = change.path
            while folder not in all_folders and not folder.endswith(b"/.git") and folder != b"/":
                folder = os.path.dirname(folder)
            change.git_folder = folder
            if not is_object(change):
                touched[folder].add(change.path.removeprefix(folder))
    found: dict[tuple[bytes, bytes], Change] = {}  # Worktrees share their refs, which must be counted once.
    damaged: set[bytes] = set()
    for folder in sorted(folders):
        old = known.get(folder)
        names = touched[folder] | touched[old.common] if old else set()
        if old is None or names:
            index = file_in(_state_at(store, recording.tops, folder + b"/index"))
            if reading := reread(store, folder, old, index, refs_too=names != {b"/index"}):
                known[folder] = reading[0]
                found.update(((change.path, change.name), change) for change in reading[1])
            elif old:  # It keeps its last reading.
                damaged |= {folder, old.common}
    for change in changes:
        change.is_damage = change.git_folder in damaged or (is_object(change) and change.after is None)
    return list(found.values())


def _state_at(store: Store, tops: dict[bytes, State], path: bytes) -> State:
    top = max((top for top in tops if (path + b"/").startswith(top.rstrip(b"/") + b"/")), key=len, default=None)
    state = tops[top] if top else None
    for name in filter(None, path[len(top or path) :].split(b"/")):
        if isinstance(state, Node):
            state = store.listing(state).get(name) if is_folder(state) else None
    return state


def _pin(store: Store, recording: Recording, path: bytes) -> bool:
    """Cover a file in a folder that is not scanned, and the folders on the way, so that undo removes new ones.

    Returns whether that was needed.
    """
    saver, count = ContentSaver(store), len(recording.pinned)
    while path not in recording.pinned and isinstance(_state_at(store, recording.tops, path), Gap):
        recording.pinned[path] = saver.keep_path(path)
        path = os.path.dirname(path)
    return len(recording.pinned) > count


def _net_changes(store: Store, recording: Recording) -> list[Change]:
    series: dict[tuple[bytes, bytes], list[Change]] = defaultdict(list)
    for step in reversed(steps_of(store, recording).values()):
        for change in step.changes:
            series[change.path, change.name].append(change)
    changes = [net for key in sorted(series) if (net := net_change(series[key]))]
    changes = [c for c in changes if c.author is not Author.OTHER or _is_worth_naming(c)]
    if any(change.zone in (Zone.IGNORED, Zone.IN_IGNORED) for change in changes):
        tracked = tracked_in(os.fsdecode(recording.root))
        changes = [replace(c, zone=Zone.SOURCE) if c.path in tracked else c for c in changes]
    return changes


def _is_worth_naming(change: Change) -> bool:
    """What others did is kept only to be named. Their build outputs and git's own files would be noise."""
    if change.name.startswith(_WORKTREE_BRANCHES):
        return False
    return (change.zone is Zone.SOURCE and change.is_file) or change.name.startswith((b"refs/heads/", b"refs/tags/"))


def _is_worth_a_checkpoint(change: Change) -> bool:
    """A turn that only ran the tests must not hide the last turn that did change something from `undo`."""
    if change.author is Author.OTHER or change.is_output:
        return False
    if change.before is Gap.REGENERABLE:
        return not change.path.endswith(b"_cache")
    if change.zone is Zone.GIT:
        return bool(change.name) or change.is_damage
    return change.is_file or change.before is not None
