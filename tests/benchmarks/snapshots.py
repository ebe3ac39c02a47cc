"""What undo costs on the Linux source, beside other trees' snapshots, and for a large file that keeps changing."""

import os
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from tests.benchmarks.rig import bench, table, timed
from tests.benchmarks.standin import job

TURNS, LARGE_TREES, RUNS, FILE_BYTES = 5, 6, 20, 40_000_000
GIT = "git -c gc.auto=0 -c user.name=bench -c user.email=bench@example.invalid"
UNPACK = f"mv .git/objects/pack ../pack; cat ../pack/*.pack | {GIT} unpack-objects -q; rm -r ../pack"
CHANGES = {
    "A line at the end": "echo a line >> data",
    "A line in the middle": f"(head -c {FILE_BYTES // 2} data; echo a line; tail -c +{FILE_BYTES // 2 + 1} data) > new;"
    "mv new data",
}


def shell(folder, text):
    return subprocess.run(["bash", "-ec", text], cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def added_megabytes(rig, workspace):
    """`du` counts a file with several names once, under the first folder that it is given. Files may go meanwhile."""
    sizes = subprocess.run(["du", "-sk", workspace, rig.state], capture_output=True, text=True).stdout
    return int(sizes.splitlines()[1].split()[0]) / 1000


def one_call(rig, folder, tool, **params):
    return rig.client.spawn(job(2, tool=(tool, params)), cwd=str(folder)).id


def whole_run(rig, folder, command="true"):
    agent = rig.client.wait(one_call(rig, folder, "bash", command=command))
    assert agent.error is None, agent


def large_tree(api, name, tree):
    os.sync()
    shell(tree, "git status --short")
    status = statistics.median(timed(shell, tree, "git status --short") for _ in range(TURNS))
    with bench(api) as rig:
        whole_run(rig, rig.work)
        before, first = added_megabytes(rig, tree), timed(whole_run, rig, tree)
        state = added_megabytes(rig, tree) - before
        later = statistics.median(timed(whole_run, rig, tree, "echo >> README") for _ in range(TURNS))
    return [name, f"{first:.2f}", f"{state:.0f}", f"{later:.2f}", f"{status:.2f}", f"{later / status:.1f}"]


def beside_others(api, tree):
    """The large folders are in no repository, so every file in them is read."""
    shell(tree, f"for n in $(seq {LARGE_TREES}); do cp -al drivers ../large$n; done")
    with bench(api) as rig:
        whole_run(rig, rig.work)
        alone = statistics.median(timed(whole_run, rig, rig.work) for _ in range(TURNS))
        large = [one_call(rig, folder, "write", file_path="new", content="") for folder in tree.parent.glob("large*")]
        time.sleep(2)
        beside = [timed(whole_run, rig, rig.work) for _ in range(TURNS)]
        assert all(rig.client.get(id).outcome is None for id in large), "a snapshot ended too soon to be measured"
    return [f"{alone:.2f}", f"{statistics.median(beside):.2f}", f"{max(beside):.2f}"]


def changing_file(api, name, command):
    with bench(api) as rig:
        (rig.work / "data").write_bytes(random.Random(1).randbytes(FILE_BYTES))
        before = added_megabytes(rig, rig.work)
        seconds = statistics.median(timed(whole_run, rig, rig.work, command) for _ in range(RUNS))
        return [name, f"{added_megabytes(rig, rig.work) - before:.0f}", f"{seconds:.2f}"]


def run(api):
    with tempfile.TemporaryDirectory(prefix="fleetd-bench-", dir="/var/tmp") as root:
        tree = Path(root, "linux")
        subprocess.run(["cp", "-a", f"{os.environ['LINUX_SOURCE']}/.", tree], check=True)
        shell(tree, f"[ -d .git ] || (git init -q; {GIT} add -Af; {GIT} commit -qm source); {GIT} repack -adq")
        rows = [large_tree(api, "Packed", tree)]
        shell(tree, UNPACK)
        rows.append(large_tree(api, "Loose", tree))
        header = ["Git's objects", "First run (s)", "State (MB)", "Later run (s)", "`git status` (s)", "Ratio"]
        table("A run of one command in the Linux source", header, rows)
        header = ["Alone (s)", "Beside them, median (s)", "Slowest (s)"]
        table(f"A small run beside {LARGE_TREES} large snapshots", header, [beside_others(api, tree)])
    rows = [changing_file(api, *change) for change in CHANGES.items()]
    table(f"{RUNS} runs that each change 40 MB of random bytes", ["Change", "State (MB)", "A run (s)"], rows)
