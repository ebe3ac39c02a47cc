"""The ignored files that a snapshot covers all the same: those that git tracks, and small ones such as `.env`."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from fleetd.protocol.errors import FleetError
from fleetd.workspace.confine import Workspace, is_hidden
from fleetd.workspace.git import Git
from fleetd.workspace.gitpaths import git_folders, in_dot_git, repositories_above
from fleetd.workspace.names import prefix_of, within

SMALL_BYTES = 1 << 20
MOST_SMALL = 2_000
# Tools rewrite these all the time. They would fill the diff, and undo would be refused after the person's next build.
_BY_PRODUCT = re.compile(
    r"(?:\.(?:log|pid|lock|tmp|sw[op]|py[co]|[oad]|so|obj|class|map|tsbuildinfo|coverage|DS_Store|aux)|cache|~"
    r"|-wal|-shm|-journal)$"
)


def worth_covering(ws: Workspace, ignored: list[str]) -> Iterator[str]:
    """`ignored` is what a walk left out. All paths are from the root."""
    paths = sorted((path for path in ignored if _may_cover(ws, path)), key=lambda path: path.count("/"))
    yield from islice((path for path in paths if _is_small(os.path.join(ws.root, path))), MOST_SMALL)
    # Git is asked only where it might know of something.
    folders = {os.path.dirname(os.path.join(ws.root, path)) for path in paths}
    for top in {top for folder in folders for top in islice(repositories_above(folder), 1)}:
        yield from (path for path in _tracked(ws, top) if _may_cover(ws, path))


def _may_cover(ws: Workspace, path: str) -> bool:
    """An agent can write any name into git's index."""
    real = os.path.join(ws.root, path)
    return os.path.normpath(real) == real and not in_dot_git(path) and not is_hidden(ws, real)


def _is_small(real: str) -> bool:
    with suppress(OSError):
        return not _BY_PRODUCT.search(real) and os.path.isfile(real) and os.lstat(real).st_size <= SMALL_BYTES
    return False


def _tracked(ws: Workspace, top: str) -> list[str]:
    try:
        git = Git(git_folders(top)[0], top)
        part = prefix_of(ws.root, top) if within(ws.root, top) else ""
        listed = git("ls-files", "--cached", "--ignored", "--exclude-standard", "-z", "--", part or ".")
    except (FleetError, OSError):
        return []
    reals = (os.path.join(top, name) for name in listed.split("\0") if name)
    return [real.removeprefix(f"{ws.root}/") for real in reals if real.startswith(f"{ws.root}/")]
