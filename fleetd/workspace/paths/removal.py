"""Deleting a folder that commands have written to."""

import os
import shutil
import stat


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
