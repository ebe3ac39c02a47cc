"""Getting into, or deleting, a folder whose permissions a command has taken away, as `chmod 644 *` does."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress


@contextmanager
def permitted(folder: str, access: int = os.R_OK | os.X_OK) -> Iterator[None]:
    """Give this access to a real folder of the user's own, and put its mode back afterwards.

    The folders above it are opened as far as is needed. Where that cannot be done, using the folder fails as usual.
    """
    with ExitStack() as stack:
        if folder != "/" and not os.access(folder, access):
            stack.enter_context(permitted(os.path.dirname(folder), os.X_OK))
            with suppress(OSError):
                stack.callback(os.close, fd := os.open(folder, os.O_PATH | os.O_DIRECTORY))
                pinned, mode = f"/proc/self/fd/{fd}", stat.S_IMODE(os.fstat(fd).st_mode)
                if os.readlink(pinned) == folder and (wider := mode | access << 6) != mode:
                    os.chmod(pinned, wider)
                    stack.callback(_change_back, pinned, wider, mode)
        yield


def _change_back(folder: str, wider: int, mode: int) -> None:
    """A mode that someone else has set in the meantime stays."""
    with suppress(OSError):
        if stat.S_IMODE(os.stat(folder).st_mode) == wider:
            os.chmod(folder, mode)


def remove_tree(path: str) -> int:
    """Delete a folder, whatever modes and depth commands have left in it, and return its size. This blocks."""
    if not os.path.isdir(path):
        return 0
    # Folders are moved to the top before they are emptied, so no path grows long and nothing recurses.
    pending, size = [path], 0
    while pending:
        with os.scandir(pending.pop()) as listing:
            entries = list(listing)
        for entry in entries:
            if not entry.is_dir(follow_symlinks=False):
                size += entry.stat(follow_symlinks=False).st_size
                os.unlink(entry)
            else:
                os.chmod(entry, stat.S_IRWXU)
                pending.append(os.path.join(path, f"discarded-{entry.stat(follow_symlinks=False).st_ino}"))
                os.rename(entry, pending[-1])
    shutil.rmtree(path)
    return size
