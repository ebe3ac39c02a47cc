"""Kill the daemon at random moments, under API faults, and audit every run that it finishes."""

import argparse
import asyncio
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import uvloop

from fleetd import daemon
from fleetd_scripted import ScriptedModel
from tests.support.daemon import Fleet
from tests.support.ordeal import LEAVES, MAIL, Ordeal

LONGEST_LIFE = 1.5

# Each daemon is forked from a process that has imported the SDK, or most kills would land in that import.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["anthropic", "genai_prices", "genai_prices.data", "fleetd.daemon"])


def serve(env, log):
    os.environ.clear()
    os.environ.update(env)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    sys.argv = ["fleetd"]
    daemon.main()


class Soak:
    def __init__(self, fleet, seed):
        self.fleet, self.random = fleet, random.Random(seed)
        self.counts = Counter()
        self.log = fleet.root / "daemon.log"
        self.process = None

    def start(self):
        self.process = FORKS.Process(target=serve, args=(self.fleet.env, self.log))
        self.process.start()

    def kill(self):
        assert self.process.is_alive(), self.log.read_text()
        self.process.kill()
        self.process.join()

    async def kill_again_and_again(self, kills):
        while self.counts["kills"] < kills:
            await asyncio.sleep(self.random.uniform(0, LONGEST_LIFE))
            self.counts["kills with a response streaming"] += self.fleet.model.in_flight > 0
            self.kill()
            self.counts["kills"] += 1
            self.start()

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


async def despite_kills(work):
    async with asyncio.timeout(300):
        while True:
            with suppress(ConnectionError, FileNotFoundError):
                return await work()
            await asyncio.sleep(0.02)


async def main(root, kills, seed):
    model, began = ScriptedModel(), time.monotonic()
    async with model.serving():
        soak = Soak(Fleet(root, model), seed)
        soak.start()
        try:
            async with asyncio.TaskGroup() as group:
                killer = group.create_task(soak.kill_again_and_again(kills))
                while not killer.done():
                    await soak.run(seed * 10_000 + soak.counts["runs"])
            trunks = await despite_kills(lambda: soak.fleet.call("usage", by="tree"))
            assert len(trunks["rows"]) == soak.counts["runs"]
        finally:
            soak.kill()
    assert "Traceback" not in soak.log.read_text(), soak.log.read_text()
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
