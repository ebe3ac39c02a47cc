"""What a modelled working day costs: a chat with pauses and interrupts, and a trunk that waits for its workers."""

import asyncio
import math
import random
import sys
import tempfile
from collections import defaultdict
from contextlib import redirect_stdout
from itertools import pairwise
from pathlib import Path

import uvloop

from fleetd_scripted import Reply, ScriptedModel, says
from tests.benchmarks.rig import REPO, ROOMY, table
from tests.support.clock import FakeClock
from tests.support.daemon import InProcess, Process
from tests.support.waiting import eventually

QUESTIONS, INTERRUPTED, WORKERS, WORKER_STEPS, WAIT = 20, (4, 11, 17), 3, 10, 20 * 60
INPUT, READ, WRITE, WRITE_FOR_AN_HOUR, OUTPUT = 2e-6, 0.1e-6, 2.5e-6, 4e-6, 10e-6
LOOK = Reply(calls=[("read", {"file_path": "source.py"})], thinking_tokens=200)
ANSWER = says("A sentence of the answer. " * 40, thinking_tokens=200)


class Day:
    """Time passes only on a fake clock. The release sets no timer for its cache, so it needs only the stand-in's."""

    def __init__(self, fleet, model, clock):
        self.fleet, self.model, self.clock = fleet, model, clock
        self.sent = defaultdict(list)  # by agent, each request with its time
        self.gate = None  # while this is an event that is not set, responses begin and then hold
        model.now, model.script = clock.monotonic, self.script
        (fleet.work / "source.py").write_text("value = function(argument, another_argument)  # a comment\n" * 130)

    def script(self, request):
        self.sent[request.agent].append((self.clock.monotonic(), request))
        if request.name == "chat":
            reply = ANSWER if len(request.results) == 2 else Reply(calls=LOOK.calls * 2, thinking_tokens=200)
        elif request.name == "trunk":
            hires = Reply(calls=[("amnemon", {"prompt": "Work.", "name": f"w{i}"}) for i in range(WORKERS)])
            return [*[LOOK] * 15, hires, says("Waiting."), ANSWER][request.step]
        else:
            reply = LOOK if request.step < WORKER_STEPS - 1 else ANSWER
        return Reply(text=reply.text, calls=reply.calls, thinking_tokens=reply.thinking_tokens, until=self.gate)

    async def pass_time(self, seconds):
        trees = self.fleet.committer.registry.trees if isinstance(self.fleet, InProcess) else {}
        for _ in range(round(seconds / 5)):
            await eventually(lambda: not any(tree.in_background for tree in trees.values()))
            self.clock.advance(5)

    async def chat(self):
        dice, id = random.Random(1), await self.fleet.spawn(None, kind="chat", name="chat", limits=ROOMY)
        for number in range(QUESTIONS):
            if number in INTERRUPTED:
                self.gate = asyncio.Event()
                await self.fleet.call("message", id=id, text="The wrong question.")
                await self.model.until(lambda: self.model.in_flight)
                await asyncio.sleep(0.2)  # so that the daemon has read the start of the response
                await self.fleet.call("interrupt", id=id)
                self.gate.set()
            await self.fleet.call("message", id=id, text="A question about the code.")
            await self.fleet.wait(id)
            await self.pass_time(60 * dice.randint(1, 40))
        return (await self.fleet.wait(id))["subtree_spent"]["usd"]

    async def trunk(self):
        self.gate = asyncio.Event()
        id = await self.fleet.spawn(limits=ROOMY | {"max_concurrent": WORKERS + 1})
        for step in range(1, WORKER_STEPS + 1):
            await eventually(lambda step=step: all(len(self.model.of(f"w{i}")) == step for i in range(WORKERS)))
            await eventually(lambda: len(self.model.of("trunk")) == 17 and self.model.in_flight == WORKERS)
            await self.pass_time(WAIT / WORKER_STEPS)
            gate, self.gate = self.gate, asyncio.Event()
            gate.set()
        return (await self.fleet.wait(id))["subtree_spent"]["usd"]

    def least(self):
        """The cost of the same requests if each token were cached in the way that is cheapest with hindsight."""
        total = 0
        for requests in self.sent.values():
            times, bills = [time for time, _ in requests], [request.bill for _, request in requests]
            sizes = [bills[0].read, *(bill.input + bill.written + bill.read for bill in bills)]
            total += sizes[0] * READ * len(bills) + sum(bill.output for bill in bills) * OUTPUT
            for first, (before, size) in enumerate(pairwise(sizes)):
                total += (size - before) * least_for_a_token([b - a for a, b in pairwise(times[first:])])
        return total


def least_for_a_token(gaps):
    """It is sent once, and again after each gap. An entry can be renewed, at the price of a read, or written again."""

    def cached(write, lifetime):
        return write + sum(min(max(math.ceil(gap / lifetime), 1) * READ, write) for gap in gaps)

    return min(INPUT * (1 + len(gaps)), cached(WRITE, 300), cached(WRITE_FOR_AN_HOUR, 3600))


async def live_through(released):
    """For the chat and then the trunk: what the wallet was charged, what the stand-in billed, and the least."""
    model, clock, figures = ScriptedModel(), FakeClock(), []
    with tempfile.TemporaryDirectory(prefix="fleetd-bench-", dir="/var/tmp") as root:
        async with model.serving():
            fleet = Process(Path(root), model) if released else InProcess(Path(root), model, clock)
            if released:
                fleet.env["PYTHONPATH"] = str(REPO / ".cache/bench/released")
            await (fleet.start(sys.executable, "-m", "fleetd.daemon") if released else fleet.start())
            try:
                day = Day(fleet, model, clock)
                for part in (day.chat, day.trunk):
                    day.sent.clear()
                    before = model.usd
                    figures.append((await part(), model.usd - before, day.least()))
            finally:
                await fleet.stop()
    assert not model.refused, model.refused
    return [*figures, tuple(map(sum, zip(*figures, strict=True)))]


def run(api):
    with tempfile.TemporaryFile("w") as log, redirect_stdout(log):
        now, then = uvloop.run(live_through(False)), uvloop.run(live_through(True))
    rows = [
        [
            name,
            *(f"${usd:.3f}" for usd in (charged, billed, old[0], least)),
            f"{charged / old[0]:.2f}",
            f"{charged / least:.2f}",
        ]
        for name, (charged, billed, least), old in zip(("The chat", "The trunk", "The day"), now, then, strict=True)
    ]
    table(
        "A working day", ["Part", "Charged", "Billed", "Version 0.1.0", "The least", "Of 0.1.0", "Of the least"], rows
    )
