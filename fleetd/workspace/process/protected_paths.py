"""Putting back the protected paths that no mount can guard, such as a link or a file that does not exist yet.

The daemon does this after each sandboxed command, and while processes live on. If the daemon has died, the subreaper
does it, so this module also runs in a bare interpreter and imports nothing of fleetd.
"""

import marshal
import os


def identity(path: bytes) -> bytes:
    """What is at the path: `>` and its target for a link, the inode for anything else, and empty for nothing."""
    try:
        return b">" + os.readlink(path) if os.path.islink(path) else b"%d" % os.lstat(path).st_ino
    except OSError:
        return b""


def restore_protected_paths(watched: bytes, keep_watching: bool = False) -> list[bytes]:
    """Undo what a command did to the paths in this file, each stored with its identity. Returns those it changed.

    What took their place is renamed, and never deleted: the person may have made it.
    """
    try:
        with open(watched, "rb") as file:
            expected: dict[bytes, bytes] = marshal.load(file)
    except (OSError, EOFError, ValueError):
        return []
    changed = []
    for path, was in expected.items():
        try:
            step = _first_link_or_end(path)
            now = identity(step)
            if (step, now) == (path, was) or not (now or was.startswith(b">")):
                continue
            changed.append(step)
            _unlock(os.path.dirname(step), os.W_OK)
            if now:
                os.rename(step, b"%s.refused-%s" % (step, os.urandom(4).hex().encode()))
            if step == path and was.startswith(b">"):
                os.symlink(was[1:], path)
        except OSError:
            continue
    if not keep_watching:
        with open(watched, "r+b") as file:  # This is much quicker than emptying the file.
            marshal.dump({}, file)
    return changed


def _first_link_or_end(path: bytes) -> bytes:
    """The path's folder was real, so a link on the way is new. It may lead out of the workspace."""
    step = b""
    for name in path.split(b"/")[1:]:
        _unlock(step, os.X_OK)
        step += b"/" + name
        if os.path.islink(step):
            break
    return step


def _unlock(folder: bytes, access: int) -> None:
    """A command could shield what it made by taking away the owner's permissions."""
    if not os.access(folder, access) and os.path.isdir(folder):
        os.chmod(folder, os.stat(folder).st_mode | 0o700)
