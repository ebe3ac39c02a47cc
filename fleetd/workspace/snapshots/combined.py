"""Several checkpoints as one: the diff of a whole run, and taking back all the turns after a given one."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from fleetd.protocol.errors import wrong_state
from fleetd.protocol.results import Changes
from fleetd.workspace.paths.names import some
from fleetd.workspace.snapshots import report, undo
from fleetd.workspace.snapshots.recording import save
from fleetd.workspace.snapshots.records import Author, Change, Checkpoint, Head, Node, Zone, file_in, same
from fleetd.workspace.snapshots.store import Store, opened
from fleetd.workspace.snapshots.unified_diff import merged_lines

Key = tuple[bytes, bytes]


def diff(folder: str, ids: list[str], with_patch: bool, paths: Sequence[str]) -> Changes:
    """What the run's own changes come to, without those that were undone."""
    with opened(folder) as store:
        checkpoints = [store.load(bytes.fromhex(id), Checkpoint) for id in ids]
        ours = [net for series in _stretches(checkpoints).values() for net in _without_others(store, series)]
        return report.show(store, _as_one(checkpoints, ours), with_patch, paths)


def rewind(folder: str, ids: list[str], keep_later: bool) -> tuple[str | None, Changes]:
    """Undo these checkpoints as one. Returns the id of a new checkpoint that records this, if anything was undone.

    The checkpoints themselves stay as they are, and the new one counts as their opposite for as long as it is undone.
    """
    with opened(folder) as store:
        checkpoints = [store.load(bytes.fromhex(id), Checkpoint) for id in ids]
        nets = [net for series in _stretches(checkpoints).values() if (net := _last_stretch(series))]
        whole = _as_one(checkpoints, nets)
        shared = [report.label(whole, c) for c in nets if c.earliest and c.is_file and c.zone is Zone.SOURCE]
        if shared and not keep_later:
            raise wrong_state(
                f"Nothing was undone, because that would lose later changes to: {some(shared, 20)}. "
                "Add --keep-later to keep those changes and undo the rest."
            )
        id = save(store, replace(whole, is_rewind=True))
    id, changes = undo.undo(folder, id, undo.Choice(keep_later=keep_later))
    return id if changes.files or changes.git or changes.ignored else None, changes


def _in_effect(checkpoint: Checkpoint) -> list[Change]:
    """The changes of a checkpoint that the workspace still owes to the run."""
    if checkpoint.is_rewind:
        made = (change for change in checkpoint.changes if change.undone and not change.was_reverted)
        return [replace(c, before=c.after, after=c.before, undone=False, earliest=[]) for c in made]
    return [change for change in checkpoint.changes if change.author is Author.RUN and not change.undone]


def _stretches(checkpoints: list[Checkpoint]) -> dict[Key, list[Change]]:
    """For each path or name, the run's changes, oldest first. Two are joined unless someone else's lies between."""
    found: defaultdict[Key, list[Change]] = defaultdict(list)
    for change in (change for checkpoint in checkpoints for change in _in_effect(checkpoint)):
        series = found[change.path, change.name]
        if series and same(series[-1].after, change.before):
            change = _joined(series.pop(), change)
        if not same(change.before, change.after):
            series.append(change)
    return {key: found[key] for key in sorted(found)}


def _joined(first: Change, last: Change) -> Change:
    zone, is_damage = min(first.zone, last.zone), first.is_damage or last.is_damage
    return replace(last, before=first.before, zone=zone, is_damage=is_damage, earliest=first.earliest or last.earliest)


def _last_stretch(series: list[Change]) -> Change | None:
    """As within one turn, undo goes back no further than to what someone else made of the file."""
    if len(series) > 1:
        return replace(series[-1], earliest=series[0].earliest or [series[0].before])
    return series[0] if series else None


def _without_others(store: Store, series: list[Change]) -> list[Change]:
    """Join a file's stretches by leaving out what others changed between them, unless the same lines are in both."""
    joined = series[:1]
    for change in series[1:]:
        if change.name or not change.is_file:
            joined[-1] = _joined(joined[-1], change)
        elif after := _replayed(store, change, file_in(joined[-1].after)):
            joined[-1] = replace(_joined(joined[-1], change), after=after)
        else:
            joined.append(change)
    return [change for change in joined if not same(change.before, change.after)]


def _replayed(store: Store, change: Change, onto: Node | None) -> Node | None:
    """The file that this change would have made of `onto`. It is only for showing, and is never committed."""
    before, after = file_in(change.before), file_in(change.after)
    if not (before and after and onto):
        return None
    try:
        old, new, other = (report.content_of(store, entry) for entry in (before, after, onto))
    except ValueError:
        return None
    if (data := merged_lines(old, new, other)) is None or len(data) > report.PATCH_FILE_BYTES:
        return None
    return Node(onto.mode if before.mode == after.mode else after.mode, store.put(data), zone=after.zone)


def _as_one(checkpoints: list[Checkpoint], ours: list[Change]) -> Checkpoint:
    """What others changed during these turns is kept to be named, unless the run has changed it too."""
    taken = {(change.path, change.name) for change in ours}
    others = {
        (change.path, change.name): change
        for checkpoint in checkpoints
        for change in checkpoint.changes
        if change.author is not Author.RUN and not change.undone and (change.path, change.name) not in taken
    }
    heads: dict[bytes, Head] = {}
    for checkpoint in (each for each in checkpoints if each.undone == each.is_rewind):
        for folder, head in checkpoint.heads.items():
            earlier = heads.get(folder, head)
            follows = earlier.commit == head.first_commit == head.others_commit
            others_commit = (earlier if follows else head).others_commit
            heads[folder] = Head(head.name, head.commit, earlier.first_commit, others_commit)
    changes = sorted([*ours, *others.values()], key=lambda change: (change.path, change.name))
    return Checkpoint(checkpoints[-1].root, changes, heads, checkpoints[-1].gaps)
