"""Keeping an agent's /tmp and home within their bound, and off the room that the journal needs."""

import os
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import suppress

from fleetd.protocol.figures import format_bytes, plural
from fleetd.workspace.paths.atomic import closing_descriptor
from fleetd.workspace.paths.confine import open_folder

LAYERS = "layers"
WRITABLE = ("tmp", "var-tmp", "home", LAYERS)
"""The folders in an agent's scratch folder that its commands can write to."""
SCRATCH_BYTES = 8 << 30
JOURNAL_BYTES = 512 << 20
"""The room on the state folder's disk that commands must leave free."""
ALWAYS_ALLOWED = 32 << 20  # A disk that others have filled must not cost an agent its few small files.
_ENTRY_BYTES = 4096  # Even an empty file uses the disk up.
_MEASURE_SECONDS = 10.0


def free_bytes(folder: str) -> int:
    try:
        return shutil.disk_usage(folder).free
    except OSError:
        return 1 << 62


class ScratchSpace:
    """Measuring is slow, so it waits until the disk has lost enough room for the bound to have been passed."""

    def __init__(self, scratch: str) -> None:
        self.folder = os.path.realpath(scratch)
        self._free, self._room = free_bytes(os.path.dirname(os.path.dirname(self.folder))), ALWAYS_ALLOWED
        self._due = time.monotonic() + _MEASURE_SECONDS
        self.allowed = SCRATCH_BYTES
        self.is_too_large = False  # as last measured

    def may_be_over(self) -> bool:
        free = free_bytes(self.folder)
        self._free = max(self._free, free)
        # What others delete can hide what this agent writes, so it is also measured from time to time.
        return self.is_too_large or self._free - free > self._room or time.monotonic() > self._due

    def is_over(self) -> bool:
        """This blocks."""
        started, self._free = time.monotonic(), free_bytes(self.folder)
        size = sum(size for size, _ in self._entries())
        self.allowed = min(SCRATCH_BYTES, max(size + free_bytes(self.folder) - JOURNAL_BYTES, ALWAYS_ALLOWED))
        self._room = max(self.allowed - size, 0)
        self._due = time.monotonic() + max(_MEASURE_SECONDS, 100 * (time.monotonic() - started))
        self.is_too_large = size > self.allowed
        return self.is_too_large

    def trim(self) -> str:
        """Delete the largest files until half of the bound is free, and return what to tell the model. This blocks."""
        entries = sorted(self._entries())
        excess, deleted = sum(size for size, _ in entries) - self.allowed // 2, 0
        while entries and excess > 0:
            size, path = entries.pop()
            with suppress(OSError), closing_descriptor(open_folder(os.path.dirname(path))) as folder:
                # What is empty may be a mount point, and links hold the tools' settings.
                if stat.S_ISREG((status := os.lstat(os.path.basename(path), dir_fd=folder)).st_mode) and status.st_size:
                    os.unlink(os.path.basename(path), dir_fd=folder)
                    excess, deleted = excess - size, deleted + 1
        bound = format_bytes(self.allowed)
        self.is_over()
        return f"your /tmp and home may hold {bound}, so fleetd deleted the largest {plural(deleted, 'file')} there"

    def _entries(self) -> Iterator[tuple[int, str]]:
        folders = [os.path.join(self.folder, name) for name in WRITABLE]
        while folders:
            folder = folders.pop()
            with suppress(OSError), os.scandir(folder) as entries:
                for entry in entries:
                    with suppress(OSError):
                        status = entry.stat(follow_symlinks=False)
                        if stat.S_ISDIR(status.st_mode):
                            folders.append(entry.path)
                        yield max(status.st_blocks * 512 // _names(status), _ENTRY_BYTES), entry.path


def _names(status: os.stat_result) -> int:
    return 1 if stat.S_ISDIR(status.st_mode) else max(status.st_nlink, 1)
