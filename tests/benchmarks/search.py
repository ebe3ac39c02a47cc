"""`grep` through a real daemon, beside bare ripgrep, on the Linux source and on a small repository.

fleetd's time is that of the whole step. ripgrep prints every match, and `grep` stops once its answer is full.
"""

import os
import subprocess
from statistics import median

from tests.benchmarks.rig import bench, table, timed
from tests.benchmarks.whole_step import TimedModel, make_repository

SEARCHES = [
    {"pattern": "kvm_zap"},
    {"pattern": r"\bname\b"},
    {"pattern": r"\w+_name\("},
    {"pattern": r"\w+_absent_name\("},
    {"pattern": r"\bnam\b"},
    {"pattern": r"\b(ame|ize)\b"},
    {"pattern": "kvm_zap|todo:", "-i": True},
    {"pattern": r"[A-Z]{12}\d{5}\s"},
    {"pattern": r"(\w+\s*)+;;;"},
    {"pattern": "日本語"},
    {"pattern": "kvm_zap(?!_all)"},
    {"pattern": "kvm_zap", "type": "c"},
    {"pattern": r"SHIFT\s+0x1f", "output_mode": "count"},
    {"pattern": r"kvm_zap\w+\([^)]*\)\n\{", "multiline": True},
]
FLAGS = {"-i": ["-i"], "type": ["--type=c"], "output_mode": ["--count"], "multiline": ["--multiline"]}


def compare(rig, model, title, tree, rounds):
    rig.work, rows = tree, []
    for search in SEARCHES:
        flags = [flag for key in search for flag in FLAGS.get(key, ())]
        argv = ["rg", "--no-config", "--engine=auto", "--no-messages", "-n", *flags, "-e", search["pattern"], "."]
        ours, bare = [], []
        for _ in range(rounds):
            bare.append(timed(subprocess.run, argv, cwd=tree, stdout=subprocess.DEVNULL))
            model.begin([("grep", search, "")])
            rig.run("Search.", access="read")
            ours += model.times()
        name = " ".join((*flags, search["pattern"])).replace("|", r"\|")
        figures = (f"{1000 * median(times):,.0f}" for times in (ours, bare))
        rows.append([f"`{name}`", *figures, f"{median(ours) / median(bare):.1f}"])
    table(title, ["Search", "fleetd (ms)", "ripgrep (ms)", "Ratio"], rows)


def run(_api):
    model = TimedModel()
    with model.serving() as api, bench(api) as rig:
        files = make_repository(rig.work)
        compare(rig, model, f"`grep` in {len(files):,} files", rig.work, 9)
        compare(rig, model, "`grep` in the Linux source", os.path.abspath(os.environ["LINUX_SOURCE"]), 3)
