"""Keeping a large repository's files without reading or copying them, because git already holds their content.

A mirror is a bare repository in the store whose objects are hard links to the real one's. So it takes almost no space,
and it outlives `git gc` and the removal of `.git`. A file that git holds is recorded by the name of its blob. When the
file changes, its old content is copied from the mirror into the store, so no checkpoint refers to a blob.
"""

import os
import re
import stat
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from msgspec import Struct

from fleetd.protocol.errors import FleetError
from fleetd.workspace.git.runner import Git
from fleetd.workspace.paths.atomic import closing_descriptor
from fleetd.workspace.paths.confine import open_folder
from fleetd.workspace.paths.gitpaths import belongs, git_folders, project_top
from fleetd.workspace.paths.names import names_in
from fleetd.workspace.paths.undo_links import MIRRORS
from fleetd.workspace.snapshots.git_blobs import git_of
from fleetd.workspace.snapshots.git_index import Version, tracked_files
from fleetd.workspace.snapshots.records import ANY_TIME, Listing, Mirror, Node, Zone, folder_version
from fleetd.workspace.snapshots.store import Store, digest_of

# A copy also outlives a command that overwrites git's own files in place, so a smaller repository is copied.
MOST_COPIED_FILES = 5_000
MOST_COPIED_BYTES = 32 << 20
_BLOB_BYTES = 256 << 20
_FEW_LOOSE = 1_000
_HEADER_BYTES = 512
_FOLDER = re.compile(r"[0-9a-f]{2}|pack")
_OBJECT = re.compile(rb"[0-9a-f]{38}|pack-[0-9a-f]{40}\.(pack|idx)")
_CONVERTING = ("filter", "working-tree-encoding")  # These can change a file's bytes and keep its size.


class HeldByGit(Struct):
    """What a workspace's first scan need not read or store.

    `blobs` has the blob of each version of a file that is known to hold the very same bytes. `names` has every tracked
    blob in the mirror. `folders` has the entries of the folders of objects, by their paths.
    """

    mirror: Mirror
    blobs: dict[Version, bytes]
    names: set[bytes]
    folders: dict[str, Node]


def make_mirror(store: Store, root: str) -> HeldByGit | None:
    """None if the workspace's repository is small, or cannot be linked from the store's file system."""
    top = project_top(root)
    if top is None or not belongs(top, *git_folders(top)):
        return None
    own, common = git_folders(top)
    inside = os.fsencode(root[len(top) + 1 :] + "/").lstrip(b"/")
    files = [file for file in tracked_files(own) if file[0].startswith(inside) and file[1][1] <= _BLOB_BYTES]
    if len(files) <= MOST_COPIED_FILES and sum(version[1] for _, version, _ in files) <= MOST_COPIED_BYTES:
        return None
    with suppress(FleetError, OSError), ThreadPoolExecutor(1) as thread:
        converting = thread.submit(_converted, Git(own, top), [path for path, _, _ in files])
        objects = f"{common}/objects"
        packs = _packs(objects)
        name = f"{MIRRORS}/" + digest_of(repr((objects, sorted(packs.items()))).encode()).hex()
        mirror = Mirror(name.encode(), os.fsencode(objects), packs)
        folders = dict(_link_objects(store, mirror))
        sizes = _sizes(store, mirror, [blob for _, _, blob in files])
        converted = converting.result()
        # Every other conversion, such as that of line ends, changes the size.
        exact = (file for file in files if sizes.get(file[2]) == file[1][1] and file[0] not in converted)
        return HeldByGit(mirror, {version: blob for _, version, blob in exact}, set(sizes), folders)
    return None


def is_current(mirror: Mirror) -> bool:
    """False once git has replaced the objects that it links to, so that it would take space, or they are damaged."""
    with suppress(OSError):
        packs = _packs(os.fsdecode(mirror.objects))
        return mirror.packs.items() <= packs.items() and bool(mirror.packs) == bool(packs)
    return False


def _packs(objects: str) -> dict[bytes, tuple[int, int]]:
    if not os.path.isdir(f"{objects}/pack"):
        return {}
    with closing_descriptor(open_folder(f"{objects}/pack")) as folder:
        names = filter(_OBJECT.fullmatch, names_in(folder))
        return {name: ((status := os.lstat(name, dir_fd=folder)).st_ino, status.st_size) for name in names}


def _sizes(store: Store, mirror: Mirror, blobs: list[bytes]) -> dict[bytes, int]:
    """The size of each of these blobs that the mirror has. Git is slow to tell that of a loose one."""
    objects, sizes = f"{store.link_path(mirror.name)}/objects", {}
    loose = {name: set(os.listdir(f"{objects}/{name}")) for name in os.listdir(objects)}
    with closing_descriptor(os.open(objects, os.O_RDONLY)) as folder:
        for blob in blobs if sum(map(len, loose.values())) > _FEW_LOOSE else ():
            if (name := blob.hex())[2:] in loose.get(name[:2], ()):
                sizes[blob] = _loose_size(folder, f"{name[:2]}/{name[2:]}")
    found = {blob: size for blob, size in sizes.items() if size is not None}
    if rest := [blob for blob in blobs if blob not in found]:
        names = "\n".join(map(bytes.hex, rest))
        said = git_of(store, mirror)("cat-file", "--buffer", "--batch-check=%(objectsize)", stdin=names).split("\n")
        found.update((blob, int(size)) for blob, size in zip(rest, said, strict=True) if size.isdecimal())
    return found


def _loose_size(folder: int, path: str) -> int | None:
    try:
        file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOATIME, dir_fd=folder)
        try:
            header = zlib.decompressobj().decompress(os.read(file, _HEADER_BYTES), 32)
        finally:
            os.close(file)
        return int(header[len(b"blob ") : header.index(0)])
    except (OSError, zlib.error, ValueError):
        return None


def _converted(git: Git, paths: list[bytes]) -> set[bytes]:
    said = git("check-attr", "--all", "-z", "--stdin", stdin=os.fsdecode(b"\0".join(paths))).split("\0")
    triples = zip(said[::3], said[1::3], said[2::3], strict=False)
    return {os.fsencode(path) for path, name, value in triples if name in _CONVERTING and value != "unset"}


def _link_objects(store: Store, mirror: Mirror) -> Iterator[tuple[str, Node]]:
    """Worktrees of one repository share a mirror. Packs come last, because git packs an object before it removes it."""
    top, objects = store.link_path(mirror.name), os.fsdecode(mirror.objects)
    for folder in (os.path.dirname(top), top, f"{top}/refs", f"{top}/objects"):
        os.makedirs(folder, 0o700, exist_ok=True)
        store.unsynced.add(os.path.dirname(folder))
    with open(os.open(f"{top}/HEAD", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as head:
        head.write(b"ref: refs/heads/main\n")
        head.flush()
        os.fsync(head)
    store.unsynced.add(f"{top}/objects")
    for name in sorted(filter(_FOLDER.fullmatch, os.listdir(objects))):
        os.makedirs(target := f"{top}/objects/{name}", 0o700, exist_ok=True)
        store.unsynced.add(target)
        with (
            suppress(FileNotFoundError),
            closing_descriptor(open_folder(f"{objects}/{name}")) as source,
            closing_descriptor(os.open(target, os.O_RDONLY)) as links,
        ):
            version = folder_version(status := os.fstat(source))
            listing = _link_folder(source, links, b"%s/objects/%s/" % (mirror.name, name.encode()))
            is_whole = name != "pack" and len(listing) == len(os.listdir(source))
            digest = store.save_listing(listing)
            yield (
                f"{objects}/{name}",
                Node(status.st_mode, digest, None, version if is_whole else version[:1], Zone.GIT),
            )


def _link_folder(source: int, links: int, prefix: bytes) -> Listing:
    listing: Listing = {}
    for name in filter(_OBJECT.fullmatch, sorted(names_in(source))):
        try:
            status = os.lstat(name, dir_fd=source)
            if not stat.S_ISREG(status.st_mode):
                continue
            os.link(name, name, src_dir_fd=source, dst_dir_fd=links, follow_symlinks=False)
        except FileNotFoundError:
            continue
        except FileExistsError:
            if not os.path.samestat(status, os.lstat(name, dir_fd=links)):
                continue  # The scan will copy it.
        listing[name] = Node(status.st_mode, prefix + name, (status.st_size, ANY_TIME), (), Zone.GIT)
    return listing
