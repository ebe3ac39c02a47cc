"""Where the CPU of a step goes."""

import json
import signal
import subprocess
import sys

from tests.benchmarks.rig import REPO, bench, table
from tests.benchmarks.steps import WORKLOADS, daemon_cpu


def reading(rig):
    rig.process.send_signal(signal.SIGUSR1)
    return json.loads(rig.process.stdout.readline())


def shares(rig, agents, steps):
    daemon_cpu(rig, agents, steps)
    before = reading(rig)
    for _ in range(5):
        daemon_cpu(rig, agents, steps)
    spent = {part: seconds - before[part] for part, seconds in reading(rig).items()}
    return {part: f"{seconds / sum(spent.values()):.0%}" for part, seconds in spent.items()}


def run(api):
    with bench(api) as rig:
        rig.kill()
        rig.start([sys.executable, "-m", "tests.benchmarks.profiled"], cwd=REPO, stdout=subprocess.PIPE)
        columns = {title: shares(rig, agents, steps) for title, agents, steps, pace in WORKLOADS if not pace}
    one, many = columns.values()
    table("Where a step's CPU goes", ["Part", *columns], [[part, one[part], many[part]] for part in one])
