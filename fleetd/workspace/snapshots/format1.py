"""Reading the snapshots of format 1, in which a checkpoint was a pair of flat manifests with relative paths."""

import os
from collections.abc import Iterator

from msgspec import Struct

from fleetd.workspace.snapshots.contents import ContentSaver, Present
from fleetd.workspace.snapshots.differences import differences
from fleetd.workspace.snapshots.records import (
    Change,
    Checkpoint,
    Gap,
    Listing,
    Node,
    Recording,
    State,
    is_folder,
    same,
)
from fleetd.workspace.snapshots.store import Store, opened

_IGNORED = Gap.REGENERABLE  # The same number, which then stood for every ignored path.


class _Manifest(Struct):
    """`listings` has a digest for each folder that was walked, under b"" or b"a/b/". `pinned` overrules them."""

    listings: dict[bytes, bytes]
    pinned: dict[bytes, State]


class Snapshot:
    def __init__(self, store: Store, id: str) -> None:
        self.manifest = store.load(bytes.fromhex(id), _Manifest)
        self._listings = {prefix: store.load(digest, Listing) for prefix, digest in self.manifest.listings.items()}

    def state(self, path: bytes) -> State:
        asked = path
        while path not in self.manifest.pinned:
            name = path.rpartition(b"/")[2]
            if (prefix := path.removesuffix(name)) in self._listings:
                found = self._listings[prefix].get(name)
                break
            path = path.rpartition(b"/")[0]
        else:
            found = self.manifest.pinned[path]
        if path == asked or not isinstance(found, Node):
            return found
        return _IGNORED if is_folder(found) else None

    def paths(self) -> set[bytes]:
        listed = {prefix + name for prefix, listing in self._listings.items() for name in listing}
        return listed | self.manifest.pinned.keys()

    def objects(self) -> Iterator[bytes]:
        yield from self.manifest.listings.values()
        yield from (state.digest for state in map(self.state, self.paths()) if isinstance(state, Node))


def convert(folder: str, root: str, before: str, after: str, undone: bool) -> str:
    """The id of a checkpoint that holds the differences between two snapshots."""
    with opened(folder) as store:
        old, new, top = Snapshot(store, before), Snapshot(store, after), os.fsencode(root)
        changes = []
        for path in sorted(old.paths() | new.paths()):
            was, now = old.state(path), new.state(path)
            if not same(was, now) and not isinstance(was, Gap) and not isinstance(now, Gap):
                changes.append(Change(os.path.join(top, path), was, now, undone=undone))
        digest = store.save(Checkpoint(top, changes, undone=undone))
        store.commit()
        return digest.hex()


def changes_since(store: Store, id: str, recording: Recording) -> list[Change]:
    """The differences between a turn's opening snapshot and the workspace as a new recording has found it."""
    old, root, saver = Snapshot(store, id), recording.root, ContentSaver(store)
    found = (change for change in differences(store, root, None, recording.tops[root]) if not change.zone)
    changes = []
    for name in sorted(old.paths() | {os.path.relpath(change.path, root) for change in found if change.path != root}):
        was, path = old.state(name), os.path.join(root, name)
        if not isinstance(was, Gap) and not Present(path).matches(was):
            changes.append(Change(path, was, saver.keep_path(path)))
    return changes
