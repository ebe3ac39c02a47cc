"""Finding the differences between two scans of a workspace."""

from collections.abc import Iterator

from fleetd.workspace.snapshots.records import Change, Gap, Node, State, is_folder, same
from fleetd.workspace.snapshots.store import Store


def differences(store: Store, path: bytes, old: State, new: State) -> Iterator[Change]:
    """Parents come before what they hold. Of a folder that is not covered, only its removal is a difference."""
    if isinstance(old, Gap) or isinstance(new, Gap):
        if new is None and old is not Gap.SPECIAL and not path.endswith(b"/__pycache__"):
            yield Change(path, old, None)
        if isinstance(old, Gap) and (old is not Gap.SPECIAL or isinstance(new, Gap)):
            return
        old, new = None if isinstance(old, Gap) else old, None if isinstance(new, Gap) else new
    if not same(old, new) and (either := new or old):
        yield Change(path, _without_listing(old), _without_listing(new), zone=either.zone)
    before, after = (folder if folder and is_folder(folder) else Node(0) for folder in (old, new))
    if before.digest != after.digest:
        was, now = store.listing(before), store.listing(after)
        for name in sorted([*(was.keys() - now.keys()), *(name for name in now if was.get(name) != now[name])]):
            yield from differences(store, b"%s/%s" % (path.rstrip(b"/"), name), was.get(name), now.get(name))


def _without_listing(entry: Node | None) -> Node | None:
    return Node(entry.mode) if entry and is_folder(entry) else entry
