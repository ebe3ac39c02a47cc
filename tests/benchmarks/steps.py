"""CPU per step, beside the peers."""

import json
import socket
from statistics import median

from tests.benchmarks.rig import PEERS, ROOMY, bench, table
from tests.benchmarks.standin import DELTA, DELTAS, job

RUNS = 3
WORKLOADS = [
    ("1 agent, 100 steps", 1, 100, 0),
    ("200 agents, 5 steps", 200, 5, 0),
    ("Paced: 1 agent, 20 steps", 1, 20, 0.005),
]


def daemon_cpu(rig, agents, steps, pace=0):
    """All that the daemon does, from the spawns to the last event, with a watcher that gets the streamed text."""
    params = {"prompt": job(steps, pace=pace), "cwd": str(rig.work), "limits": ROOMY}
    requests = [{"method": "watch"}, *[{"method": "spawn", "params": params}] * agents]
    with socket.socket(socket.AF_UNIX) as link, link.makefile("rb") as lines:
        link.connect(rig.socket)
        start, ended, streamed = rig.cpu(), 0, 0
        link.sendall("".join(json.dumps({"jsonrpc": "2.0", "id": 1, **each}) + "\n" for each in requests).encode())
        while ended < agents:
            event = json.loads(lines.readline()).get("params", {})
            streamed += len(event["text"]) if event.get("type") == "text" else 0
            if event.get("state") == "ended":
                assert (event["info"]["outcome"], event["info"]["steps"]) == ("done", steps), event
                ended += 1
        spent = rig.cpu() - start
    assert streamed == agents * steps * DELTAS * len(DELTA), "the watcher lost text"
    return spent


def run(api):
    rows = []
    with bench(api) as rig:
        for title, agents, steps, pace in WORKLOADS:
            order = {"prompt": job(steps, pace=pace), "agents": agents, "warm_up": job(3)}
            rounds = [
                [daemon_cpu(rig, agents, steps, pace), *(rig.peer(name, **order) for name in PEERS)]
                for _ in range(RUNS)
            ]
            ours, floor, *frameworks = (1000 * median(times) / (agents * steps) for times in zip(*rounds, strict=True))
            figures = (f"{figure:.2f}" for figure in (ours, floor, *frameworks))
            rows.append([title, *figures, f"1/{min(frameworks) / ours:.1f}", "1/2"])
    table("CPU per step, in ms", ["Workload", "fleetd", *PEERS, "Of the best framework", "Target"], rows)
