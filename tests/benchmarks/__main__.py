"""`make bench`: every figure in docs/performance.md, from one run, as Markdown."""

import argparse
import importlib
import resource

from tests.benchmarks.rig import stand_in

PARTS = [
    "whole_step",
    "steps",
    "profile",
    "bill",
    "day",
    "scale",
    "features",
    "worktrees",
    "merges",
    "snapshots",
    "search",
    "history",
]

parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
wanted = parser.parse_args().parts or PARTS
if unknown := set(wanted) - set(PARTS):
    parser.error(f"there is no part {unknown.pop()}: choose from {', '.join(PARTS)}")
_, most = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65_536), most))
with stand_in() as api:
    for part in wanted:
        importlib.import_module(f"tests.benchmarks.{part}").run(api)
