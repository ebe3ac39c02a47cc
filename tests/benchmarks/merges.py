"""The time of a merge, beside the same work done with plain git."""

import subprocess
import time
from statistics import median

from fleetd.protocol.events import StateEvent
from fleetd_client.link import Link
from tests.benchmarks.rig import ROOMY, bench, table
from tests.benchmarks.standin import job
from tests.support.folders import commit, git

TASKS = 9


def with_git(folder, number):
    """The seconds of the merge alone, and of the whole task. The folder has moved on by one task meanwhile."""
    began, worktree, branch = time.perf_counter(), f"{folder}-{number}", f"task-{number}"
    git(folder, "worktree", "add", "--quiet", "-b", branch, worktree, "main~")
    subprocess.run(["bash", "-c", f"echo {number} > plain-{number}"], cwd=worktree, check=True)
    worked = time.perf_counter()
    git(worktree, "add", "--all")
    git(worktree, "commit", "--quiet", "--message=work")
    git(worktree, "rebase", "--quiet", "main")
    subprocess.run(["bash", "-c", "true"], cwd=worktree, check=True)
    git(folder, "merge", "--quiet", "--ff-only", branch)
    merged = time.perf_counter()
    git(folder, "worktree", "remove", worktree)
    git(folder, "branch", "--delete", branch)
    return merged - worked, time.perf_counter() - began


def with_fleetd(rig, commits):
    """The same two figures. A merge lasts from the worker's result, or the end of the merge before it, until `done`."""
    began, queued, merges, last = time.perf_counter(), {}, [], 0
    guest = rig.client.guest(cwd=str(rig.work), limits=ROOMY | {"max_spawns": TASKS, "max_concurrent": 1})
    inside = Link(guest.socket, start=False)
    for number in range(TASKS):
        task = job(2, tool=("bash", {"command": f"echo {number} > fleetd-{commits}-{number}"}))
        inside.call("spawn", prompt=task, until="true", merge=True, commit=commits)
    for event in rig.client.follow(guest.id):
        if isinstance(event, StateEvent) and event.info.stage:
            queued.setdefault(event.agent, time.perf_counter())
        elif isinstance(event, StateEvent) and event.info.outcome:
            assert event.info.merge.merged, event.info
            now = time.perf_counter()
            merges.append(now - max(queued[event.agent], last))
            last = now
            if len(merges) == TASKS:
                break
    rig.client.cancel(guest.id)
    rig.client.wait(guest.id)
    return median(merges), (time.perf_counter() - began) / TASKS


def run(api):
    rows = []
    for files in (200, 3_000):
        with bench(api) as rig:
            commit(rig.work, {f"{number // 100}/{number}.txt": f"{number}\n" * 200 for number in range(files)})
            commit(rig.work, {"second": ""})
            plain = [median(column) for column in zip(*(with_git(rig.work, n) for n in range(TASKS)), strict=True)]
            for commits in (True, False):
                pairs = zip(with_fleetd(rig, commits), plain, strict=True)
                cells = [f"{ours * 1e3:,.0f} / {git * 1e3:,.0f} = {ours / git:.1f}" for ours, git in pairs]
                rows.append([f"{files:,} files, `--{'commit' if commits else 'merge'}`", *cells])
    table("Merges (ms, fleetd / plain git)", ["Repository", "One merge", "A whole task, with its worktree"], rows)
