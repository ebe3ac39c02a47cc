"""Reading objects out of git, and copying a changed file's blob from the mirror into the store."""

import hashlib
import os
from collections.abc import Iterator

from fleetd.workspace.git.runner import Git
from fleetd.workspace.snapshots.records import Change, Mirror, Node, State
from fleetd.workspace.snapshots.store import Store

_BATCH_BYTES = 64 << 20


def blob_name(data: bytes) -> bytes:
    name = hashlib.sha1(b"blob %d\0" % len(data), usedforsecurity=False)
    name.update(data)
    return name.digest()


def git_of(store: Store, mirror: Mirror) -> Git:
    return Git(store.link_path(mirror.name), is_private=True)


def copy_from_mirror(store: Store, mirror: Mirror, changes: list[Change]) -> None:
    """Make these changes refer to the store's own copies. A blob that cannot be read counts as not kept."""
    states = (state for change in changes for state in (change.before, change.after))
    sizes = {state.digest: state.version[1] for state in states if isinstance(state, Node) and state.in_git}
    digests: dict[bytes, bytes] = {}
    while sizes:
        batch, room = [], _BATCH_BYTES
        while sizes and room > 0:
            blob, size = sizes.popitem()
            batch.append(blob.hex())
            room -= size
        for _, _, data in read_objects(git_of(store, mirror), "\n".join(batch), most_status=128):
            digests[blob_name(data)] = store.put(data)

    def copied(state: State) -> State:
        if not isinstance(state, Node) or not state.in_git:
            return state
        if state.digest in digests:
            return Node(state.mode, digests[state.digest], zone=state.zone)
        return Node(state.mode, b"", (state.version[1], state.version[2]), (), state.zone)

    for change in changes:
        change.before, change.after = copied(change.before), copied(change.after)


def read_objects(git: Git, names: str, most_status: int = 0) -> Iterator[tuple[bytes, bytes, bytes]]:
    """The name, kind and content of each of these objects that git has."""
    output, place = os.fsencode(git("cat-file", "--batch", stdin=names, most_status=most_status)), 0
    while start := output.find(b"\n", place) + 1:
        name, kind, *size = output[place : start - 1].split()
        place = start + int(size[0]) + 1 if size else start
        if size:
            yield name, kind, output[start : place - 1]
