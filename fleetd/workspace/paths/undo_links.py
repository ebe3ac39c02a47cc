"""The hard links that undo keeps to a workspace's files. The sandbox must not take them for someone else's."""

import os
import re
from collections import Counter
from contextlib import suppress

MIRRORS = "mirrors"
"""The folder among the links that has a bare repository, made of links to the objects, for each large repository."""

_OBJECTS = re.compile(r"/objects/([0-9a-f]{2}|pack)$")


def holds_objects(folder: str) -> bool:
    return bool(_OBJECTS.search(folder))


def count_links(folder: str) -> Counter[tuple[int, int]]:
    """How many names each file has in this folder, by its device and inode."""
    with suppress(OSError), os.scandir(folder) as entries:
        device = os.stat(folder).st_dev
        return Counter([(device, entry.inode()) for entry in entries])
    return Counter()


def count_mirrored(links: str, objects: str) -> Counter[tuple[int, int]]:
    """`count_links` for the copies that the mirrors in `links` have of one folder of objects."""
    counts = Counter[tuple[int, int]]()
    with suppress(OSError):
        for name in os.listdir(f"{links}/{MIRRORS}"):
            counts.update(count_links(f"{links}/{MIRRORS}/{name}/objects/{os.path.basename(objects)}"))
    return counts
