"""Noticing what an agent's own command, such as a formatter, changed in the files that the agent has seen."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import lru_cache

from fleetd.ops.operation import Request
from fleetd.workspace.files.reading import WHOLE_BYTES, contents, stamp_of
from fleetd.workspace.files.writing import BY_OWN_COMMAND
from fleetd.workspace.paths.atomic import closing_descriptor, version
from fleetd.workspace.snapshots.authors import is_only_author

_MOST_FILES = 500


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
    with recorder.company_of(session.agent.id) as (ours, others):
        before = await asyncio.to_thread(_stamps, seen)
        current = {path: stamp for path, stamp in before.items() if seen[path].removeprefix(BY_OWN_COMMAND) == stamp}
        yield changed
        for path, stamp in (await asyncio.to_thread(_stamps, current)).items():
            if stamp != current[path] and (ours is None or is_only_author(ours, others, path)):
                changed[path] = BY_OWN_COMMAND + stamp


def _stamps(paths: Mapping[str, str]) -> dict[str, str]:
    stamps = {}
    for path in paths:
        with suppress(OSError):
            status = os.lstat(path)
            if os.path.isfile(path) and status.st_size <= WHOLE_BYTES:
                stamps[path] = _stamp(path, status.st_size, version(status))
    return stamps


@lru_cache(maxsize=4096)
def _stamp(path: str, size: int, _version: object) -> str:
    with closing_descriptor(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
        return stamp_of(contents(file, size))
