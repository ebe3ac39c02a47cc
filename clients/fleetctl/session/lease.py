"""Ties an agent's life to this process, however the process ends: a guest's, or a chat's until its first turn.

The process holds the lock on a file that names the agent. Whoever gets that lock next cancels the agent: the next
bridge to start or, for a guest, whose workers spend, a small watcher that waits for it in a session of its own.
"""

import fcntl
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fleetd.protocol import places
from fleetd.protocol.errors import Code, FleetError
from fleetd_client.link import Link
from fleetd_client.wire import Json

_RETRY_SECONDS = 0.5


def _folder() -> Path:
    return Path(places.state_dir(), "tethers")


@contextmanager
def tied(agent: Json) -> Iterator[None]:
    path = _folder() / f"{agent['id']}-{agent['created']}"
    mark = {"socket": places.socket_path(), "id": agent["id"], "created": agent["created"]}
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with path.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            print(json.dumps(mark), file=file, flush=True)
            if agent["kind"] == "guest":
                _start_watcher(path)
            yield
    finally:
        with suppress(OSError, FleetError):  # The file stays, for the watcher or the next sweep.
            _cancel(mark)
            path.unlink()


def _start_watcher(path: Path) -> None:
    nowhere, command = subprocess.DEVNULL, [sys.executable, "-P", "-m", __name__, str(path)]
    subprocess.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere, cwd="/", start_new_session=True)


def sweep() -> None:
    """Cancel what was tied to processes that are gone."""
    for path in _folder().glob("*"):
        with suppress(OSError, FleetError):
            _release(path, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _release(path: Path, lock: int) -> None:
    with suppress(FileNotFoundError), path.open() as file:
        fcntl.flock(file, lock)
        if (mark := file.read()).endswith("\n"):  # Otherwise its process has made it, and is about to lock it.
            _cancel(json.loads(mark))
            path.unlink()


def _cancel(mark: Json) -> None:
    """A daemon that the owner stopped is not started for this."""
    link = Link(mark["socket"], start=False, patience=0)
    try:
        agent = link.call("wait", id=mark["id"], timeout=0)
    except FleetError as error:
        if error.code is not Code.NO_SUCH_AGENT:
            raise
        return
    if agent["created"] != mark["created"]:  # It was pruned, and another has its id.
        return
    if agent["kind"] == "guest" or not any(kin["turns"] for kin in link.agents(id=agent["id"])):
        link.call("agent_cancel", id=agent["id"])


def _watch(path: Path) -> None:
    """It outlasts a daemon that is down, whose workers would otherwise go on when it is back."""
    while True:
        with suppress(ConnectionError, FleetError):
            _release(path, fcntl.LOCK_EX)
            return
        time.sleep(_RETRY_SECONDS)


if __name__ == "__main__":
    _watch(Path(sys.argv[1]))
