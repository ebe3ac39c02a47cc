"""The time and disk that a ready worktree takes, beside a virtualenv of 30,000 files."""

import os
import statistics
import subprocess
import sys

from tests.benchmarks.rig import bench, table, timed
from tests.benchmarks.standin import job
from tests.support.folders import commit, lay_out

FILES, FILE_BYTES, PER_FOLDER, SOURCES, RUNS = 30_000, 10_000, 10, 300, 5
# The new file is work, so the worktree stays to be measured.
CHECK = ".venv/bin/python -c 'import shop, package7.module0' && echo ready > result"


def megabytes(*folders):
    return int(subprocess.check_output(["du", "-skc", *folders], text=True).split()[-2]) / 1024


def run(api):
    with bench(api) as rig:
        commit(rig.work, {f"src/shop/{n}.py": "" for n in range(SOURCES)} | {".gitignore": ".venv/\n__pycache__/\n"})
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", rig.work / ".venv"], check=True)
        files = {f"package{n // PER_FOLDER}/module{n % PER_FOLDER}.py": "#" * FILE_BYTES for n in range(FILES)}
        lay_out(next(rig.work.glob(".venv/lib/*/site-packages")), files | {"shop.pth": f"{rig.work}/src\n"})
        os.sync()
        size, agents = megabytes(rig.work / ".venv"), []

        def first_command():
            agents.append(rig.client.wait(rig.spawn(job(2, tool=("bash", {"command": CHECK})), worktree=True)))

        def only_ready():
            rig.link.call("guest", cwd=str(rig.work), worktree=True)

        whole = statistics.median(timed(first_command) for _ in range(RUNS))
        assert all(os.path.exists(f"{agent.cwd}/result") for agent in agents)
        disk = megabytes(rig.state / "worktrees", rig.state / "worktrees-notes", rig.work / ".git/worktrees") / RUNS
        ready = statistics.median(timed(only_ready) for _ in range(RUNS))
        header = ["Dependencies (MB)", "Ready (s)", "A run of one command (s)", "Disk (MB)", "Of the dependencies"]
        row = [f"{size:.0f}", f"{ready:.2f}", f"{whole:.2f}", f"{disk:.2f}", f"{disk / size:.2%}"]
        table(f"A worktree with {SOURCES} tracked files and {FILES:,} dependency files", header, [row])
