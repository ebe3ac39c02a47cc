"""Noticing what an agent's own command, such as a formatter, changed in the files that the agent has seen."""

import asyncio
import os
import stat
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress

from fleetd.ops.operation import Request
from fleetd.workspace.files.reading import WHOLE_BYTES, contents, stamp_of
from fleetd.workspace.files.writing import BY_OWN_COMMAND
from fleetd.workspace.paths.atomic import closing_descriptor, version
from fleetd.workspace.snapshots.authors import is_only_author

_MOST_FILES = 500
_QUICK_FILES = 200
_MOST_KNOWN = 4_096
_known: dict[str, tuple[object, str]] = {}  # The version and the stamp of each file when it was last read.


@asynccontextmanager
async def own_changes(request: Request) -> AsyncIterator[dict[str, str]]:
    """Put this around a command, after `begin_effects`. The dict then has new stamps for `Conversation.seen`.

    A file that was stale before the command stays so, and so does one that another agent may have changed during it.
    """
    session, changed = request.session, dict[str, str]()
    seen = dict(list(session.conversation.seen.items())[-_MOST_FILES:])
    if not seen:
        yield changed
        return
    recorder = request.runtime.resources.checkpoints.recorder
    root = session.agent.root
    is_quick = len(seen) <= _QUICK_FILES and recorder.is_local(session.tree, root)
    is_quick = is_quick and all(path.startswith(f"{root}/") for path in seen)
    with recorder.company_of(session.agent.id) as (ours, others):
        before = await _stamps(seen, is_quick)
        current = {path: stamp for path, stamp in before.items() if seen[path].removeprefix(BY_OWN_COMMAND) == stamp}
        yield changed
        for path, stamp in (await _stamps(current, is_quick)).items():
            if stamp != current[path] and (ours is None or is_only_author(ours, others, path)):
                changed[path] = BY_OWN_COMMAND + stamp


async def _stamps(paths: Collection[str], is_quick: bool) -> dict[str, str]:
    """To look at a few local files takes less time than to wake a thread. Files are read only in a thread."""
    stamps, unknown = dict[str, str](), list[str]()
    for path in paths if is_quick else ():
        try:
            known_version, stamp = _known[path]
            if known_version == version(os.lstat(path)):
                stamps[path] = stamp
                continue
        except (KeyError, OSError):
            pass
        unknown.append(path)
    to_read = unknown if is_quick else paths
    return stamps | await asyncio.to_thread(_read_stamps, to_read) if to_read else stamps


def _read_stamps(paths: Collection[str]) -> dict[str, str]:
    stamps = {}
    if len(_known) > _MOST_KNOWN:
        _known.clear()
    for path in paths:
        with suppress(OSError):
            status, known = os.lstat(path), _known.get(path)
            if stat.S_ISREG(status.st_mode) and status.st_size <= WHOLE_BYTES:
                if known is None or known[0] != version(status):
                    with closing_descriptor(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
                        known = _known[path] = version(status), stamp_of(contents(file, status.st_size))
                stamps[path] = known[1]
    return stamps
