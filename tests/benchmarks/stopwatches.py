"""The daemon, with a wall-clock stopwatch around each thing that a whole step waits for. SIGUSR1 prints the seconds."""

import json
import signal
import time
from collections import Counter

from fleetd import daemon
from fleetd.ops import files
from fleetd.runtime.recorder import Recorder
from fleetd.runtime.syncer import Syncer
from fleetd.workspace.sandbox.execution import Execution
from fleetd.workspace.sandbox.shell import Shell

PARTS = {
    "`grep` and `glob`, with ripgrep": (files, "_search"),
    "The command itself": (Execution, "wait"),
    "Checking the sandbox, or starting it": (Shell, "start"),
    "Recording for undo, with the turn's first scan": (Recorder, "scan"),
    "Editing a file, and syncing it": (files, "finish_in_thread"),
    "Syncing the journal": (Syncer, "durable"),
}
seconds = Counter()


def watch(part, owner, name):
    wait = getattr(owner, name)

    async def timed(*args, **kwargs):
        start = time.perf_counter()
        try:
            return await wait(*args, **kwargs)
        finally:
            seconds[part] += time.perf_counter() - start

    setattr(owner, name, timed)


for part, place in PARTS.items():
    watch(part, *place)
signal.signal(signal.SIGUSR1, lambda *_: print(json.dumps({part: seconds[part] for part in PARTS}), flush=True))
daemon.main()
