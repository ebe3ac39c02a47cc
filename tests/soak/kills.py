"""Kill the daemon at random moments, under API faults, and audit every run that it finishes."""

import argparse
import asyncio
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import uvloop

from fleetd_scripted import ScriptedModel
from tests.support.backlog import TASKS, Backlog, despite_kills
from tests.support.forked import Forked
from tests.support.ordeal import LEAVES, MAIL, Ordeal

LONGEST_LIFE = 1.5


class Soak:
    def __init__(self, fleet, seed):
        self.fleet, self.random = fleet, random.Random(seed)
        self.counts = Counter()

    async def kill_again_and_again(self, kills):
        while self.counts["kills"] < kills:
            await asyncio.sleep(self.random.uniform(0, LONGEST_LIFE))
            self.counts["kills with a response streaming"] += self.fleet.model.in_flight > 0
            assert self.fleet.process.is_alive(), self.fleet.log
            self.fleet.kill(with_children=self.counts["kills"] % 2)
            self.counts["kills"] += 1
            self.fleet.start()

    async def run(self, seed):
        (self.fleet.work / "ran").unlink(missing_ok=True)
        ordeal = Ordeal(self.fleet, seed, fault_rate=0.2, pace=0.01)
        await despite_kills(ordeal.finish)
        trunk, interrupted = await despite_kills(ordeal.audit)
        self.counts.update(
            {
                "runs": 1,
                "API faults": ordeal.faults.total(),
                "letters, each read once": sum(map(len, MAIL.values())),
                "commands, none run twice": len(LEAVES),
                "commands reported as interrupted": interrupted,
                "top-ups, each applied once": len(ordeal.world.top_ups),
                "tokens billed by the stand-in": ordeal.world.tokens,
                "tokens charged to wallets": trunk["subtree_spent"]["tokens"],
                "tokens of those assumed": trunk["subtree_spent"]["assumed"],
            }
        )

    async def merge(self):
        number = self.counts["backlogs"]
        backlog = Backlog(self.fleet, f"project-{number}", commits=number % 2 == 0)
        await despite_kills(backlog.finish)
        await despite_kills(backlog.audit)
        self.counts.update({"backlogs": 1, "merges, each whole and applied once": len(TASKS)})


async def main(root, kills, seed):
    model, began = ScriptedModel(), time.monotonic()
    async with model.serving():
        soak = Soak(Forked(root, model), seed)
        soak.fleet.start()
        try:
            async with asyncio.TaskGroup() as group:
                killer = group.create_task(soak.kill_again_and_again(kills))
                while not killer.done():
                    await soak.run(seed * 10_000 + soak.counts["runs"])
                    await soak.merge()
            trunks = await despite_kills(lambda: soak.fleet.call("usage", by="tree"))
            assert len(trunks["rows"]) == soak.counts["runs"] + soak.counts["backlogs"]
        finally:
            soak.fleet.kill(with_children=True)
    assert "Traceback" not in soak.fleet.log, soak.fleet.log
    soak.counts.update(requests=len(model.requests), seconds=round(time.monotonic() - began))
    for name, count in soak.counts.items():
        print(f"{count:>12,}  {name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="fleetd-soak-") as folder:
        uvloop.run(main(Path(folder), args.kills, args.seed))
