"""What a snapshot knows about each path: its content, that it was absent, or nothing at all."""

import os
import stat
from collections.abc import Iterator
from enum import IntEnum

from msgspec import Struct, msgpack

from fleetd.protocol.errors import wrong_state
from fleetd.workspace.confine import Workspace
from fleetd.workspace.snapshot_store import Store


class Gap(IntEnum):
    """Why a snapshot knows nothing about a path, or about anything below it."""

    IGNORED = 1
    TOO_LARGE = 2
    OVER_BUDGET = 3
    UNREADABLE = 4
    SPECIAL = 5


class Entry(Struct, frozen=True, array_like=True, gc=False):
    """A file, a link or a folder. `mode` is as stat gives it, and a folder has no digest."""

    mode: int
    digest: bytes = b""

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


State = Entry | Gap | None
Listing = dict[bytes, Entry | Gap]
_LISTING = msgpack.Decoder(Listing)


class Manifest(Struct):
    """Paths are relative bytes. `listings` has a digest for each folder that was walked, under b"" or b"a/b/".

    `pinned` overrules the listings, for paths that are covered although they are ignored.
    """

    root: str
    listings: dict[bytes, bytes]
    pinned: dict[bytes, Entry | Gap | None]


class Difference(Struct, frozen=True):
    path: str
    before: Entry | None
    after: Entry | None


def parent_of(path: bytes) -> bytes:
    return path.rpartition(b"/")[0]


def content_of(state: State) -> Entry | None:
    """A file or a link. Folders are only where those are kept."""
    return state if isinstance(state, Entry) and not state.is_folder else None


class Snapshot:
    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store = store
        self.manifest = manifest
        self._listings: dict[bytes, Listing] = {}

    @classmethod
    def load(cls, store: Store, snapshot: str, ws: Workspace | None) -> "Snapshot":
        manifest = msgpack.decode(store.get(bytes.fromhex(snapshot)), type=Manifest)
        if ws and manifest.root != ws.root:
            raise wrong_state(f"That snapshot is of {manifest.root}, not of {ws.root}. Use it there.")
        return cls(store, manifest)

    def save(self) -> str:
        digest = self._store.put(msgpack.encode(self.manifest))
        self._store.commit(digest)
        return digest.hex()

    def listing(self, prefix: bytes) -> Listing:
        if prefix not in self._listings:
            digest = self.manifest.listings.get(prefix)
            self._listings[prefix] = _LISTING.decode(self._store.get(digest)) if digest else {}
        return self._listings[prefix]

    def state(self, path: bytes) -> State:
        """None means that the path is known not to have existed."""
        asked = path
        while path not in self.manifest.pinned:
            name = path.rpartition(b"/")[2]
            if (prefix := path.removesuffix(name)) in self.manifest.listings:
                found = self.listing(prefix).get(name)
                break
            path = parent_of(path)
        else:
            found = self.manifest.pinned[path]
        if path == asked or not isinstance(found, Entry):
            return found
        return Gap.IGNORED if found.is_folder else None

    def everything(self) -> Iterator[tuple[bytes, State]]:
        for prefix in self.manifest.listings:
            yield from ((prefix + name, state) for name, state in self.listing(prefix).items())
        yield from self.manifest.pinned.items()

    def paths_unlike(self, other: "Snapshot") -> set[bytes]:
        """The paths of this snapshot that the other may see differently. Equal folders are never opened."""
        paths = set(self.manifest.pinned)
        for prefix, digest in self.manifest.listings.items():
            if other.manifest.listings.get(prefix) != digest:
                paths.update(prefix + name for name in self.listing(prefix))
        return paths


def differences(before: Snapshot, after: Snapshot) -> list[Difference]:
    """In order of path. A path that either side knows nothing about is no difference, so undo leaves it alone."""
    found = []
    for path in sorted(before.paths_unlike(after) | after.paths_unlike(before)):
        old, new = before.state(path), after.state(path)
        if old != new and not isinstance(old, Gap) and not isinstance(new, Gap):
            found.append(Difference(os.fsdecode(path), old, new))
    return found
