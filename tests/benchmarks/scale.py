"""Start-up, memory, idleness, and a fleet ten times the size."""

import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from statistics import median

from fleetd_client import Client
from tests.benchmarks.rig import ROOMY, bench, table, timed, until
from tests.benchmarks.standin import job
from tests.benchmarks.steps import daemon_cpu

IDLE_SECONDS = 10
_IDS = "WITH copies(n, copy) AS (SELECT 1, 'c1' UNION ALL SELECT n + 1, 'c' || (n + 1) FROM copies LIMIT :count)"
_COPIES = {
    "trees": "copy, unfinished, {body} FROM trees, copies WHERE id = :id",
    "agents": "1e6 + n, copy, copy, '/' || copy || '/', name, ended_at, {body} FROM agents, copies WHERE id = :id",
    "entries": "NULL, copy, turn, opens, body FROM copies CROSS JOIN entries WHERE agent = :id",
    "events": "-(n * 100 + seq % 100), copy, '/' || copy || '/', {body} FROM copies CROSS JOIN events WHERE tree = :id",
}


def fill_journal(rig, count):
    """Copies of one real finished agent, with its conversation and its events."""
    template = rig.run(job(1)).id
    rig.kill()
    with closing(sqlite3.connect(rig.state / "journal.db")) as journal, journal:
        for name, rows in _COPIES.items():
            select = rows.format(body="CAST(replace(body, :id, copy) AS BLOB)")
            journal.execute(f"INSERT INTO {name} {_IDS} SELECT {select}", {"id": template, "count": count})
        journal.execute("UPDATE meta SET value = value + 2000000 WHERE name = 'number'")
    rig.start()


def grow(rig, live, ended):
    """Returns the memory that each live agent took."""
    fill_journal(rig, ended)
    rig.run(job(3))
    before = rig.kilobytes()
    rig.hold(live)
    return (rig.kilobytes() - before) / live


def restart(rig):
    """It returns once all the requests are open again, so that the next figure is taken on a quiet machine."""
    open_requests = rig.api.bill()["in_flight"]
    rig.kill()
    took = timed(rig.start)
    rig.run(job(1))
    until(lambda: rig.api.bill()["in_flight"] >= open_requests)
    return took


def two_sizes(api):
    """Both daemons run at once and take turns, so that a change in the machine's speed hits both."""

    def in_turns(times, measure):
        pairs = [(measure(small), measure(large)) for _ in range(times)]
        return [median(figures) for figures in zip(*pairs, strict=True)]

    with bench(api) as small, bench(api) as large:
        memory = [grow(small, 200, 10_000), grow(large, 2_000, 100_000)]
        return {
            "CPU per step, ms": in_turns(9, lambda rig: daemon_cpu(rig, 1, 100) * 10),
            "`agents` (one page), ms": in_turns(51, lambda rig: timed(rig.link.call, "agents") * 1000),
            "Start-up after kill -9, ms": in_turns(5, lambda rig: restart(rig) * 1000),
            "Memory per live agent, KB": memory,
        }


def churn(rig, spawns):
    guest = rig.client.guest(cwd=str(rig.work), limits=ROOMY | {"max_spawns": 100, "max_concurrent": 10})
    for id in [Client(guest.socket).spawn(job(1)).id for _ in range(spawns)]:
        rig.client.wait(id)
    rig.client.cancel(guest.id)


def at_rest(api):
    with bench(api) as rig:
        python = [sys.executable, "-c", "import json, socket"]
        pairs = [(timed(rig.fleetctl, "agents"), timed(subprocess.run, python)) for _ in range(41)]
        command, floor = (1000 * median(times) for times in zip(*pairs, strict=True))
        memory = {}
        for spawned in range(100, 10_001, 100):
            churn(rig, 100)
            memory[spawned] = rig.kilobytes() / 1024
        time.sleep(1)
        before = rig.wakeups()
        time.sleep(IDLE_SECONDS)
        return [
            ["`fleetctl agents`, start to exit", f"{command:.0f} ms, {command / floor:.1f} times bare Python"],
            [
                "Memory after 1,000, 5,000 and 10,000 spawns",
                ", ".join(f"{memory[n]:.0f}" for n in (1000, 5000, 10_000)) + " MB",
            ],
            [f"Wake-ups of an idle daemon in {IDLE_SECONDS} s", rig.wakeups() - before],
        ]


def run(api):
    rows = [[name, f"{a:,.1f}", f"{b:,.1f}", f"{b / a:.2f}"] for name, (a, b) in two_sizes(api).items()]
    table("A large fleet", ["Measure", "200 live, 10,000 ended", "2,000 live, 100,000 ended", "Ratio"], rows)
    table("At rest", ["Measure", "Figure"], at_rest(api))
