"""A daemon that starts in a moment, for tests that kill it again and again."""

import ctypes
import multiprocessing
import os
import signal
import sys
from itertools import repeat

from fleetd import daemon
from fleetd.workspace.process.subreaper import descendants
from tests.support.daemon import Fleet

# Each daemon is forked from a process that has imported the SDK, or most kills would land in that import.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["anthropic", "genai_prices", "genai_prices.data", "fleetd.daemon"])


def _serve(env, log, prepare):
    os.environ.clear()
    os.environ.update(env)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    sys.argv = ["fleetd"]
    if prepare:
        prepare()
    daemon.main()


def kill(pid, *, with_children):
    """systemd kills the children of a service that has crashed, and git among them."""
    pids = (*(descendants(pid) if with_children else ()), pid)
    # This keeps the interpreter's lock, so in a daemon that kills itself no thread can react to a child's death first.
    list(map(ctypes.PyDLL(None).kill, pids, repeat(int(signal.SIGKILL))))


class Forked(Fleet):
    process = None

    @property
    def log(self):
        return (self.root / "daemon.log").read_text()

    def start(self, prepare=None):
        """`prepare` is called in the daemon's process, before the daemon starts."""
        self.process = FORKS.Process(target=_serve, args=(self.env, self.root / "daemon.log", prepare))
        self.process.start()

    def kill(self, *, with_children=False):
        kill(self.process.pid, with_children=with_children)
        self.process.join()
