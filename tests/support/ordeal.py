"""A three-level run with mail, commands, an approval, top-ups and API faults, and the audit that follows it.

The crash test and the soak both kill the daemon under it.
"""

import asyncio
import random
from collections import Counter
from dataclasses import dataclass, field

from msgspec.structs import replace

from fleetd.agent.prompts import INTERRUPTED
from fleetd_scripted import Fault, Reply, calls, says
from tests.support.waiting import SECONDS, deadline

FIRST_LIMIT, TOP_UP = 15_000, 70_000
LEAVES = ("leaf-a", "leaf-b")
MAIL = {
    "trunk": ["note from the owner", "note from leaf-a", "note from leaf-b", "result of mid-a", "result of mid-b"],
    "mid-a": ["result of leaf-a"],
    "mid-b": ["result of leaf-b"],
}
_FAULTS = (
    Reply(status=529),
    Reply(status=500),
    Reply(status=429, headers={"retry-after": "0.1"}),
    says("half of an answer", fault=Fault.CUT),
    says("half of an answer", fault=Fault.ERROR_EVENT),
)


@dataclass
class World:
    """What lies outside the daemon, and so outlives it: what the owner was told, and what the API saw and billed."""

    trunk: str | None = None
    note_was_accepted: bool = False
    top_ups: set = field(default_factory=set)
    answered_cards: set = field(default_factory=set)
    heard: dict = field(default_factory=dict)
    tokens: int = 0
    usd: float = 0.0


class Ordeal:
    def __init__(self, fleet, seed, *, fault_rate, pace=0.0, world=None):
        self.fleet, self.model, self.seed = fleet, fleet.model, seed
        self.fault_rate, self.pace = fault_rate, pace
        self.faults = Counter()
        self._world = world or World()
        self._random = random.Random(seed)
        self._bill_before = (self.model.tokens - self._world.tokens, self.model.usd - self._world.usd)
        self.model.script = self._script

    @property
    def world(self):
        self._world.tokens = self.model.tokens - self._bill_before[0]
        self._world.usd = self.model.usd - self._bill_before[1]
        return self._world

    @property
    def commands_run(self):
        record = self.fleet.work / "ran"
        return Counter(record.read_text().split() if record.exists() else [])

    def _script(self, request):
        name = request.name
        self._world.heard[name] = request.heard
        if self._random.random() < self.fault_rate and self.faults[name, request.step] < 2:
            self.faults[name, request.step] += 1
            # A broken response is billed as much as it can be, so that the wallet has no slack to hide a loss in.
            return replace(self._random.choice(_FAULTS), thinking_tokens=request.body["max_tokens"] - 10)
        if request.step:
            reply = says(f"result of {name}")
        elif name == "trunk":
            reply = calls("amnemon", prompt="a", name="mid-a") + calls("mnemon", prompt="b", name="mid-b")
        elif name.startswith("mid"):
            reply = calls("amnemon", prompt="dig", name=name.replace("mid", "leaf"))
        else:
            command = f"echo {name} >> ran; sleep {self.pace * 10}"
            reply = calls("message", id="trunk", text=f"note from {name}")
            reply += calls("bash", command=command, unsandboxed=name == "leaf-a", reason="to be asked")
        return replace(reply, pace=self.pace, thinking_tokens=1_500)

    async def finish(self):
        """Be the owner until the tree ends. After a crash it repeats only the calls that got no answer."""
        fleet, world = self.fleet, self._world
        if world.trunk is None:
            world.trunk = await fleet.spawn(key=f"run-{self.seed}", limits={"max_tree_tokens": FIRST_LIMIT})
        if not world.note_was_accepted:
            await fleet.call("message", id=world.trunk, text="note from the owner", key="note")
            world.note_was_accepted = True
        async with deadline(f"the tree of {world.trunk} to end", 2 * SECONDS):
            while (trunk := await fleet.agent(world.trunk))["state"] != "ended":
                limit = trunk["limits"]["max_tree_tokens"]
                assert self.world.tokens <= limit
                if trunk["state"] == "paused":
                    world.top_ups.add(limit)
                    await fleet.call("resume", id=world.trunk, add_tokens=TOP_UP, key=f"from-{limit}")
                for card in (await fleet.call("approvals"))["approvals"]:
                    assert card["id"] not in world.answered_cards
                    await fleet.call("approve", id=card["id"], allow=True)
                    world.answered_cards.add(card["id"])
                await asyncio.sleep(0.01)

    async def audit(self):
        """Returns the trunk, and how many commands were reported as interrupted."""
        world = self.world
        agents = await self.fleet.tree(world.trunk)
        assert sorted(agent["name"] for agent in agents) == sorted([*MAIL, *LEAVES])
        for agent in agents:
            assert (agent["outcome"], agent["result"]) == ("done", f"result of {agent['name']}"), agent
        for name, letters in MAIL.items():
            assert [world.heard[name].count(letter) for letter in letters] == [1] * len(letters), world.heard[name]
        interrupted = [leaf for leaf in LEAVES if INTERRUPTED in world.heard[leaf]]
        for leaf in LEAVES:
            assert self.commands_run[leaf] in ((0, 1) if leaf in interrupted else (1,)), world.heard[leaf]
        trunk = agents[0]
        spent, limits = trunk["subtree_spent"], trunk["limits"]
        assert limits["max_tree_tokens"] == FIRST_LIMIT + TOP_UP * len(world.top_ups)
        assert spent["tokens"] - spent["assumed"] <= world.tokens <= spent["tokens"] <= limits["max_tree_tokens"]
        assert world.usd - 1e-9 <= spent["usd"] <= limits["max_tree_usd"]
        assert sum(agent["spent"]["tokens"] for agent in agents) == spent["tokens"]
        bills = (await self.fleet.call("usage", by="tree"))["rows"]
        assert [bill["spent"]["tokens"] for bill in bills if bill["key"] == world.trunk] == [spent["tokens"]]
        assert self.model.refused == []
        return trunk, len(interrupted)
