"""Reading a workspace into a snapshot."""

import os
import stat
import time
from collections.abc import Callable

from msgspec import msgpack

from fleetd.protocol.errors import wrong_state
from fleetd.workspace.atomic import version
from fleetd.workspace.confine import Workspace, open_folder
from fleetd.workspace.manifest import Entry, Gap, Listing, Manifest, Snapshot, State
from fleetd.workspace.reading import contents
from fleetd.workspace.snapshot_store import Store
from fleetd.workspace.walk import Folder, walk

FILE_BYTES = 50 << 20
MOST_FILES = 500_000
# Large files have a budget of their own, so that a folder of data cannot crowd out the source.
LARGE_BYTES = 1 << 20
BUDGET_BYTES = 2 << 30
# A file's times are coarse. One that changed this recently could change again without a trace in them.
SETTLED_NANOSECONDS = 2_000_000_000

_Versions = dict[bytes, tuple[tuple[int, int, int, int], Entry]]
_VERSIONS = msgpack.Decoder(_Versions)


class Capture:
    def __init__(self, store: Store, ws: Workspace) -> None:
        self._store = store
        self._ws = ws
        self._settled = time.time_ns() - SETTLED_NANOSECONDS
        self.ignored: list[str] = []
        self._files_left = MOST_FILES
        self._bytes_left = [BUDGET_BYTES, BUDGET_BYTES]

    def run(self) -> Snapshot:
        manifest = Manifest(self._ws.root, {}, {})

        def unreadable(prefix: str) -> None:
            if not prefix:
                raise wrong_state(f"{self._ws.root} is gone or cannot be read, so no snapshot can be taken of it.")
            manifest.pinned[os.fsencode(prefix[:-1])] = Gap.UNREADABLE

        for folder in walk(self._ws, self._ws.root, unreadable):
            manifest.listings[os.fsencode(folder.prefix)] = self._folder(folder)
            self.ignored += (folder.prefix + name for name in folder.ignored)
        return Snapshot(self._store, manifest)

    def _folder(self, folder: Folder) -> bytes:
        real = os.path.join(self._ws.root, folder.prefix)
        noted = self._store.versions(real)
        known = _VERSIONS.decode(noted) if noted else {}
        versions: _Versions = {}
        listing: Listing = dict.fromkeys(map(os.fsencode, folder.ignored), Gap.IGNORED)
        for name in map(os.fsencode, (*folder.folders, *(file.name for file in folder.files))):
            try:
                status = os.lstat(name, dir_fd=folder.fd)
            except FileNotFoundError:
                continue
            except OSError:
                listing[name] = Gap.UNREADABLE
                continue
            now, cached = version(status), known.get(name)
            if not self._affords(status.st_size):
                listing[name] = Gap.OVER_BUDGET
            elif cached and cached[0] == now:
                listing[name], versions[name] = cached[1], cached
            elif state := state_in(folder.fd, name, self._store.put):
                listing[name] = state
                if isinstance(state, Entry) and state.digest and status.st_ctime_ns < self._settled:
                    versions[name] = (now, state)
        if self._files_left < 0:
            listing.update(dict.fromkeys(map(os.fsencode, folder.folders), Gap.OVER_BUDGET))
            folder.folders.clear()
        digest = self._store.put(msgpack.encode(listing))
        if versions != known:
            self._store.note_versions(real, digest, msgpack.encode(versions))
        return digest

    def _affords(self, size: int) -> bool:
        if size > FILE_BYTES:
            return True  # It will not be stored.
        self._files_left -= 1
        self._bytes_left[size > LARGE_BYTES] -= size
        return self._files_left >= 0 and self._bytes_left[size > LARGE_BYTES] >= 0


def state_now(ws: Workspace, path: bytes, keep: Callable[[bytes], bytes]) -> State:
    """What is at a path from the root. Below a link there is nothing: it is never followed."""
    parent, name = os.path.split(os.path.join(os.fsencode(ws.root), path))
    try:
        folder = open_folder(os.fsdecode(parent))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError:
        return Gap.UNREADABLE
    try:
        return state_in(folder, name, keep)
    finally:
        os.close(folder)


def state_in(folder: int, name: bytes, keep: Callable[[bytes], bytes]) -> State:
    """`keep` is given the content, and answers with its digest."""
    try:
        status = os.lstat(name, dir_fd=folder)
        if stat.S_ISDIR(status.st_mode):
            return Entry(status.st_mode)
        if stat.S_ISLNK(status.st_mode):
            data = os.readlink(name, dir_fd=folder)
        elif not stat.S_ISREG(status.st_mode):
            return Gap.SPECIAL
        elif status.st_size > FILE_BYTES:
            return Gap.TOO_LARGE
        else:
            fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
            try:
                # An editor may have replaced the file since, and its size with it.
                status = os.fstat(fd)
                if not stat.S_ISREG(status.st_mode) or status.st_size > FILE_BYTES:
                    return Gap.UNREADABLE
                data = contents(fd, status.st_size)
            finally:
                os.close(fd)
    except FileNotFoundError:
        return None
    except OSError:
        return Gap.UNREADABLE
    return Entry(status.st_mode, keep(data))
