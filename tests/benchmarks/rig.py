"""Starting what is measured, and reading its CPU time and memory."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from fleetd_client import Client
from fleetd_client.errors import NotListening
from fleetd_client.link import Link
from tests.benchmarks.standin import job
from tests.support.daemon import BIN, KEY

REPO = Path(__file__).parents[2]
ROOMY = {"max_tree_tokens": 10**11, "max_tree_usd": 10**8, "max_steps": 5_000, "ceiling": 86_400}
PEERS = {
    "bare aiohttp": (sys.executable, "bare_loop.py", True),
    "agno": (REPO / ".cache/bench/agno/bin/python", "agno_loop.py", False),
    "agno, tuned": (REPO / ".cache/bench/agno/bin/python", "agno_loop.py", True),
    "pydantic-ai, tuned": (REPO / ".cache/bench/pydantic-ai/bin/python", "pydantic_ai_loop.py", True),
}


def until(condition):
    while not condition():
        time.sleep(0.02)


def timed(action, *args, **kwargs):
    start = time.perf_counter()
    action(*args, **kwargs)
    return time.perf_counter() - start


class StandIn:
    def __init__(self, process):
        self._process = process
        self.url = process.stdout.readline().strip()

    def bill(self, first_byte=0):
        """It also sets how long each response takes to begin, from now on."""
        print(first_byte, file=self._process.stdin, flush=True)
        facts = json.loads(self._process.stdout.readline())
        assert not facts["refused"], facts["refused"]
        return facts


@contextmanager
def stand_in():
    command = [sys.executable, "-m", "tests.benchmarks.standin"]
    with subprocess.Popen(command, cwd=REPO, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield StandIn(process)


class Bench:
    """One daemon with its own state and workspace, on a real disk so that a sync is a sync."""

    def __init__(self, root, api):
        self.api, self.work, self.state, self.socket = api, root / "work", root / "state", str(root / "fleetd.sock")
        self.work.mkdir()
        (root / "home").mkdir()
        (self.work / "4k.txt").write_text("a line of text that stands in for some source code, 64 bytes ..\n" * 64)
        (root / "config.toml").write_text(
            "compact_at = 100000000\n[models.claude-sonnet-5-6]\ncontext_window = 1000000000"
        )
        self.env = {
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "HOME": str(root / "home"),
            "FLEETD_SOCKET": self.socket,
            "FLEETD_STATE_DIR": str(self.state),
            "FLEETD_CONFIG": str(root / "config.toml"),
            "ANTHROPIC_BASE_URL": api.url,
            "ANTHROPIC_API_KEY": KEY,
            "AGNO_TELEMETRY": "false",
        }
        self.client = Client(self.socket, start=False)
        self.link = Link(self.socket, start=False)
        self.process = None

    def start(self, command=(BIN / "fleetd",), **options):
        """Returns once `agents` has answered."""
        with (self.work.parent / "daemon.log").open("ab") as log:
            self.process = subprocess.Popen(command, env=self.env, stderr=log, **options)
        while True:
            with suppress(NotListening):
                return self.link.call("agents")
            assert self.process.poll() is None, (self.work.parent / "daemon.log").read_text()
            time.sleep(0.002)

    def kill(self):
        self.process.kill()
        self.process.wait()
        with suppress(FileNotFoundError):
            os.unlink(self.socket)

    def spawn(self, prompt, limits=None, **options):
        return self.client.spawn(prompt, cwd=str(self.work), limits=ROOMY | (limits or {}), **options).id

    def run(self, prompt, **options):
        agent = self.client.wait(self.spawn(prompt, **options))
        assert agent.error is None, agent
        return agent

    def hold(self, count):
        """That many more agents, each with a short conversation and a request open."""
        wanted = self.api.bill()["in_flight"] + count
        ids = [self.spawn(job(3, hold=True)) for _ in range(count)]
        until(lambda: self.api.bill()["in_flight"] >= wanted)
        return ids

    def fleetctl(self, *args):
        quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        done = subprocess.run([BIN / "fleetctl", *map(str, args)], env=self.env, cwd=self.work, **quiet)
        assert done.returncode == 0, done.stderr

    def peer(self, name, **order):
        python, script, tuned = PEERS[name]
        command = [python, Path(__file__).parent / "peers" / script, json.dumps({**order, "tuned": tuned})]
        done = subprocess.run(command, env=self.env, cwd=self.work, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])["cpu"]

    def cpu(self):
        """Seconds of user and system time, over all of the daemon's threads."""
        return time.clock_gettime((~self.process.pid << 3) | 2)  # the id of another process's CPU clock

    def kilobytes(self):
        return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1])

    def wakeups(self):
        statuses = (path.read_text() for path in Path(f"/proc/{self.process.pid}/task").glob("*/status"))
        return sum(int(count) for status in statuses for count in re.findall(r"ctxt_switches:\s*(\d+)", status))


@contextmanager
def bench(api):
    with tempfile.TemporaryDirectory(prefix="fleetd-bench-", dir="/var/tmp") as root:
        rig = Bench(Path(root), api)
        rig.start()
        try:
            rig.run(job(3))
            yield rig
        finally:
            rig.kill()


def table(title, header, rows):
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *rows]
    print(f"\n### {title}\n", *(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n", flush=True)
