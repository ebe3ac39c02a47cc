"""Reading from git's index which blob each file had when git last looked at it.

`git ls-files` gives the times and inode that the index holds only in a form meant for debugging, so the file is read
here, as gitformat-index(5) describes it. A file's status is later compared with every field, so an entry that is
misread or out of date matches nothing.
"""

import os
import stat
import struct
from contextlib import suppress

from fleetd.workspace.paths.atomic import closing_descriptor
from fleetd.workspace.paths.confine import open_folder

_HEADER = struct.Struct(">4sII")
_ENTRY = struct.Struct(">4I4xII8xI20sH")
_EXTENDED, _UNRELIABLE = 0x4000, 0xF000  # The flags of "assume unchanged", "skip worktree" and a conflict's stages.
_LOW_BITS = 0xFFFF_FFFF
_SECOND = 10**9

Version = tuple[int, int, int, int]


def as_in_index(version: Version) -> Version:
    """The index holds only the low bits of an inode's number."""
    return version if version[0] <= _LOW_BITS else (version[0] & _LOW_BITS, *version[1:])


def tracked_files(git_folder: str) -> list[tuple[bytes, Version, bytes]]:
    """The path, version and blob of each regular file. It is empty if the index cannot be read."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with (
        suppress(OSError, ValueError, IndexError, struct.error),
        closing_descriptor(open_folder(git_folder)) as folder,
        open(os.open("index", flags, dir_fd=folder), "rb") as file,
    ):
        return _entries(file.read() or b"", os.fstat(file.fileno()).st_mtime_ns)
    return []


def _entries(data: bytes, written: int) -> list[tuple[bytes, Version, bytes]]:
    signature, form, count = _HEADER.unpack_from(data)
    if signature != b"DIRC" or form not in (2, 3, 4):
        raise ValueError("an unknown format")
    entries, place, path, unpack = [], _HEADER.size, b"", _ENTRY.unpack_from
    for _ in range(count):
        changed, changed_ns, modified, modified_ns, inode, mode, size, blob, flags = unpack(data, place)
        start = place + _ENTRY.size + (2 if flags & _EXTENDED else 0)
        if form == 4:  # A path is the one before it, less a number of bytes, and a new ending.
            dropped = data[start] & 0x7F
            while data[start] & 0x80:
                start += 1
                dropped = (dropped + 1) << 7 | data[start] & 0x7F
            end = data.index(0, start + 1)
            path, place = path[: len(path) - dropped] + data[start + 1 : end], end + 1
        else:
            end = data.index(0, start)
            path, place = data[start:end], place + ((end - place + 8) & ~7)
        version = (inode, size, modified * _SECOND + modified_ns, changed * _SECOND + changed_ns)
        # A file that changed as the index was written may have changed again within the same tick of the clock.
        is_reliable = version[3] < written and not flags & _UNRELIABLE
        if stat.S_ISREG(mode) and path:
            entries.append((path, version if is_reliable else (0, size, 0, 0), blob))
    return entries
