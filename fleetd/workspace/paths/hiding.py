"""Finding the files that the owner's `hide` means, under every name that they have."""

import os
import time
from array import array
from collections.abc import Collection, Iterable
from functools import lru_cache

from msgspec import Struct

from fleetd.workspace.paths import lookups
from fleetd.workspace.paths.globs import compiled
from fleetd.workspace.paths.names import moved, within

# A folder that changed this recently could change again and keep its time.
_SETTLED_NS = 2_000_000_000


class _Listing(Struct):
    """What one folder held at a `version`. The inodes are kept to find hard links without a `stat` of each file."""

    version: tuple[int, int] | None
    device: int
    folders: list[str]
    matches: list[str]
    inodes: "array[int]"  # of the files that do not match
    hidden_inodes: "array[int]"


class Hiding(Struct, frozen=True):
    """`tops` are the folders below which a glob that begins with `**/` matches. `Workspace` explains `copies`."""

    globs: tuple[str, ...]
    tops: tuple[str, ...]
    copies: tuple[tuple[str, str], ...]

    def matches(self, path: str) -> bool:
        """Whether the path or a folder above it matches, where it is or where a worktree has it from."""
        absolute, relative = compiled(self.globs)
        for copy, original in (("/", "/"), *self.copies):
            if within(path, copy):
                path = moved(path, copy, original)
                inside = (path[len(top) :].lstrip("/") for top in self.tops if within(path, top))
                if absolute.match(path) or any(map(relative.match, inside)):
                    return True
        return False

    def find(self, folders: Collection[str], skipped: Collection[str]) -> frozenset[str]:
        """What matches in these real folders now, what a matching link leads to, and each other name of those files."""
        listings = self._list(folders, skipped)
        found = {path for listing in listings.values() for path in listing.matches}
        for link in [path for path in found if lookups.islink(path)]:
            target = lookups.realpath(link)
            if any(within(target, folder) for folder in folders) and not any(within(f, target) for f in folders):
                found.add(target)
        inodes: dict[int, set[int]] = {}
        for listing in listings.values():
            inodes.setdefault(listing.device, set()).update(listing.hidden_inodes)
        for folder, listing in listings.items():
            if (hidden := inodes[listing.device]) and not hidden.isdisjoint(listing.inodes):
                found.update(entry.path for entry in _entries(folder) if entry.inode() in hidden)
        return frozenset(found)

    def _list(self, folders: Iterable[str], skipped: Collection[str]) -> dict[str, _Listing]:
        """Only a folder that has changed since the last call is read again."""
        known, listings, ahead = _listings_of(self), {}, [*folders]
        while ahead:
            folder = ahead.pop()
            if folder in listings or folder in skipped:
                continue
            lookups.depend_on_names(folder)
            try:
                status = os.lstat(folder)
            except OSError:
                known.pop(folder, None)
                continue
            listing = known.get(folder)
            if listing is None or listing.version != (status.st_ino, status.st_ctime_ns):
                listing = known[folder] = self._read(folder, status)
            listings[folder] = listing
            ahead += listing.folders
        return listings

    def _read(self, folder: str, status: os.stat_result) -> _Listing:
        is_settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
        version = (status.st_ino, status.st_ctime_ns) if is_settled else None
        listing = _Listing(version, status.st_dev, [], [], array("Q"), array("Q"))
        is_hidden = self.matches(folder)
        # A command could open up a folder that cannot be listed now, and find a hidden file in it.
        is_closed = not os.access(folder, os.R_OK | os.X_OK)
        if is_hidden or is_closed:
            listing.matches.append(folder)
        for entry in _entries(folder):
            if entry.is_dir(follow_symlinks=False):
                if entry.name != ".git" or self.matches(entry.path):
                    listing.folders.append(entry.path)
                else:
                    listing.matches += self._named_in(entry.path)
            elif is_hidden or self.matches(entry.path):
                listing.hidden_inodes.append(entry.inode())
                listing.matches += [entry.path] * (not is_hidden)
            else:
                listing.inodes.append(entry.inode())
        return listing

    def _named_in(self, git_folder: str) -> list[str]:
        """A bare name such as `config` or `logs` does not mean git's own file. A whole path does."""
        absolute, _ = compiled(self.globs)
        return [entry.path for entry in _entries(git_folder) if absolute.match(entry.path)]


def is_among(path: str, found: Collection[str]) -> bool:
    """Whether the path or a folder above it is one of these."""
    while found and path not in found and path.strip("/"):
        path = os.path.dirname(path)
    return path in found


@lru_cache(maxsize=32)
def _listings_of(hiding: Hiding) -> dict[str, _Listing]:
    return {}


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError:
        return []
