"""What forks add to the journal, and how quickly old runs are listed and searched."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

from tests.benchmarks.rig import bench, table, timed
from tests.benchmarks.standin import job

CHILDREN, READS, RUNS = 80, 100, 100_000


def journal_bytes(rig):
    with closing(sqlite3.connect(rig.state / "journal.db")) as db:
        return db.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").fetchone()[0]


def forks(api, fuel):
    """The parent reads 5 MB in one turn, and forks in the next."""
    with bench(api) as rig:
        (rig.work / "50k.txt").write_text(("some source code " * 6 + "\n") * 480)
        reading = job(READS + 1, tool=("read", {"file_path": "50k.txt"}))
        parent = rig.run(reading, limits={"fuel": fuel, "max_spawns": CHILDREN})
        before, memory, cpu = journal_bytes(rig), rig.kilobytes(), rig.cpu()
        rig.client.message(parent.id, job(1, heirs=CHILDREN, heir_job=job(1)))
        rig.client.wait(parent.id)
        created = [agent.created for agent in rig.client.all_agents(parent.id, ended=True)[1:]]
        assert len(created) == CHILDREN
        sizes = (before, journal_bytes(rig) - before, 1024 * (rig.kilobytes() - memory))
        each = (max(created) - min(created)) / (CHILDREN - 1)
        return [*(f"{size / 1e6:.1f} MB" for size in sizes), f"{each * 1e3:.1f} ms", f"{rig.cpu() - cpu:.1f} s"]


def multiply(rig, id):
    """Copy one finished run's rows, which is far quicker than running it that often."""
    rig.kill()
    copy, body = "printf('z%06d', n)", "CAST(replace(body, ?1, printf('z%06d', n)) AS BLOB)"
    numbers = f"WITH RECURSIVE copies(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < {RUNS - 1})"
    with closing(sqlite3.connect(rig.state / "journal.db")) as db, db:
        for rows in (
            f"trees SELECT {copy}, 0, {body} FROM copies, trees WHERE id = ?1",
            f"agents SELECT -n, {copy}, {copy}, '/' || {copy} || '/', name, ended_at, {body} "
            "FROM copies, agents WHERE id = ?1",
            f"entries SELECT NULL, {copy}, turn, opens, body FROM copies CROSS JOIN entries WHERE agent = ?1",
        ):
            db.execute(f"{numbers} INSERT INTO {rows}", (id,))
    rig.start()


def lists(api):
    with bench(api) as rig:
        multiply(rig, rig.run(job(1)).id)

        def listing(**params):
            """Its time, and the longest that another client's call took meanwhile."""
            with ThreadPoolExecutor(1) as pool:
                call = pool.submit(timed, rig.link.call, "agents", ended=True, trunks=True, page_size=20, **params)
                waits = [timed(rig.link.call, "approvals")]
                while not wait([call], timeout=0.01).done:
                    waits.append(timed(rig.link.call, "approvals"))
            return [f"{seconds * 1e3:,.0f} ms" for seconds in (call.result(), max(waits))]

        return [
            ["The newest 20", *listing()],
            ["A folder that has none", *listing(folder="/nowhere")],
            ["The first search, which builds the index", *listing(search="words")],
            ["A search that finds 20", *listing(search="words")],
            ["A search that finds nothing", *listing(search="quince")],
        ]


def run(api):
    columns = ["Children", "Journal before", "Journal added", "Memory added", "One spawn", "CPU in all"]
    rows = [["Same tools as the parent", *forks(api, 3)], ["Out of fuel", *forks(api, 1)]]
    table(f"{CHILDREN} mnemon children of a 5 MB conversation", columns, rows)
    table(f"Listing {RUNS:,} ended runs", ["Call", "Time", "Longest wait of another client"], lists(api))
