"""Paths as text."""

import os
import re
from collections.abc import Iterable, Iterator

_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


def within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def moved(path: str, old: str, new: str) -> str:
    """The place in the folder `new` that `path` has in the folder `old`."""
    rest = path[len(old) :].lstrip("/")
    return f"{new.rstrip('/')}/{rest}" if rest else new


def prefix_of(folder: str, root: str) -> str:
    """What goes before a name in `folder` to make it relative to `root`: "" or "a/b/"."""
    return "" if folder == root else folder[len(root) :].lstrip("/") + "/"


def printable(text: str) -> str:
    """Text that encodes as UTF-8. A file name's undecodable bytes become escapes, so that names stay distinct."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def one_line(name: str) -> str:
    """A file name that cannot pass for several entries of a list."""
    return name if name.isprintable() else _CONTROL.sub(lambda match: repr(match[0])[1:-1], printable(name))


def some(names: list[str], most: int = 10) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(one_line, names[:most])) + rest


def names_in(folder: int) -> list[bytes]:
    """The names in an open folder. To encode them all at once is far quicker than one by one."""
    names = os.listdir(folder)
    return os.fsencode("/".join(names)).split(b"/") if names else []


def folders_above(name: str) -> Iterator[str]:
    """The folders on the way to a relative path, the nearest first."""
    while name := name.rpartition("/")[0]:
        yield name


def folders_holding(names: Iterable[str]) -> set[str]:
    """All the folders on the way to any of these relative paths."""
    nearest = {name.rpartition("/")[0] for name in names} - {""}
    return nearest.union(*map(folders_above, nearest))
