"""The scenes. Each returns its trunk, and fails if the daemon does not do what the narration says."""

import asyncio
import json
import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fleetctl.demo import survey
from fleetctl.exits import CommandError
from fleetctl.progress.display import LiveTree
from fleetctl.term import layout, sanitise, screen
from fleetctl.term.screen import BOLD, DIM, GREEN, PLAIN, STDOUT
from fleetctl.term.tree_table import tree_table
from fleetd.protocol.agents import SPAWN_FUEL, Agent, Check, Outcome, State
from fleetd.protocol.figures import plural
from fleetd_client.async_client import AsyncClient
from fleetd_client.state import TreeState
from fleetd_scripted import Reply, ScriptedModel, ScriptedRequest, calls, says

_PASS_IT_ON = "Have someone else do this"
_STUDY, _READ = "Study this folder in depth", "Keep reading"
_FIX, _CHECK = "Make the test pass", "sh test.sh"
_TEST = 'sum=$(sh add.sh 2 2); [ "$sum" = 4 ] || { echo "2 + 2 gave $sum"; exit 1; }\n'
_READERS = 3
_THOUGHT_TOKENS = 2_500
_WIDTH = 100
_BEAT_SECONDS = 0.3


class Presenter:
    """What each scene uses to run a tree, show it and explain it."""

    def __init__(self, fleet: AsyncClient, model: ScriptedModel, *, silent: bool) -> None:
        self.fleet, self.model, self._silent = fleet, model, silent
        self._watched = STDOUT.can_redraw and not silent

    async def start(self, script: Callable[[ScriptedRequest], Reply], name: str, task: str, **options: Any) -> Agent:
        async def at_a_pace_to_follow(request: ScriptedRequest) -> Reply:
            await asyncio.sleep(_BEAT_SECONDS * random.uniform(0.5, 1.5) * self._watched)
            return script(request)

        self.model.script = at_a_pace_to_follow
        self.model.requests.clear()
        return await self.fleet.spawn(task, name=name, **{"access": "read", **options})

    async def follow(self, agent: Agent) -> TreeState:
        """Show the tree until it ends or pauses, and return its state."""
        state = TreeState(agent)
        live = LiveTree(STDOUT) if self._watched else None
        try:
            async with self.fleet.follow(agent.id, text=False) as events:
                async for event in state.follow(events):
                    if live:
                        live.show(event, state)
            state.update(await self.fleet.all_agents(agent.id, ended=True))
        finally:
            if live:
                live.close()
        if not live and not self._silent:
            screen.out("\n".join(["", *tree_table(state.agents, state.wallets, STDOUT, _WIDTH, _WIDTH), ""]))
        return state

    def say(self, text: str, colour: str = PLAIN, mark: str = "") -> None:
        if not self._silent:
            narrate(text, colour, mark)

    def confirm(self, holds: object, claim: str, state: TreeState) -> None:
        """Show a claim if it holds, and fail if not, so that the demo never claims something that did not happen."""
        if not holds:
            errors = "".join(f" {agent.name}: {agent.error}." for agent in state.agents.values() if agent.error)
            raise CommandError(f"the demo went wrong. It should have shown this: {claim}{errors}")
        self.say(claim, GREEN, "✓ ")


def narrate(text: str, colour: str = PLAIN, mark: str = "") -> None:
    """`mark` goes before each line, and its rows after the first are indented."""
    width = min(STDOUT.width or _WIDTH, _WIDTH) - len(mark) - 1
    for line in sanitise.prose(text).expandtabs().split("\n"):
        for index, row in enumerate(layout.wrap(line, width)):
            screen.out(STDOUT.paint(colour, (" " * len(mark) if index else mark) + row))


async def delegation(presenter: Presenter) -> Agent:
    presenter.say("\n1. A job is delegated", BOLD)
    presenter.say(f'$ fleetctl spawn --read-only "{survey.TASK}"', DIM)
    script = survey.Survey()
    state = await presenter.follow(await presenter.start(script, "summarise", survey.TASK))
    workers = [agent for agent in state.agents.values() if agent.parent]
    answer = state.root.result or ""
    presenter.say(answer, mark="• ")
    if script.left_out:
        presenter.say(f"There are more, but the demo takes the first {len(script.folders)}.", DIM)
    reported = all(worker.outcome is Outcome.DONE and worker.result in answer for worker in workers)
    presenter.confirm(
        state.root.outcome is Outcome.DONE and len(workers) == len(script.folders) and reported,
        f"{plural(len(workers), 'worker')} looked at the real files, and the trunk got every result.",
        state,
    )
    return state.root


async def runaway(presenter: Presenter) -> Agent:
    presenter.say("\n2. A runaway chain is stopped by fuel", BOLD)
    presenter.say("Every agent hands its job to a new one. Each child has one less fuel than its parent.", DIM)
    links = iter(range(1, 100))

    def script(request: ScriptedRequest) -> Reply:
        if "amnemon" not in request.tools:
            return says("I cannot spawn, so I did it.")
        if request.step == 0:
            return calls("amnemon", name=f"again-{next(links)}", prompt=_PASS_IT_ON)
        return says("I passed it on.")

    state = await presenter.follow(await presenter.start(script, "runaway", _PASS_IT_ON))
    chain = list(state.agents.values())
    presenter.confirm(
        [agent.fuel for agent in chain] == list(range(SPAWN_FUEL, -1, -1))
        and all(agent.outcome is Outcome.DONE for agent in chain)
        and not any("amnemon" in request.tools for request in presenter.model.of(chain[-1].id)),
        f"The chain ended after {SPAWN_FUEL + 1} generations. At fuel 0 the spawn tools do not exist.",
        state,
    )
    return state.root


async def wallet(presenter: Presenter) -> Agent:
    # Every request carries the folder's AGENTS.md, if it has one, and the wallet must have room for the first.
    limit = 10_000 * (3 + len(json.dumps(presenter.model.requests[0].body)) // 10_000)
    presenter.say("\n3. The wallet pauses, and resumes", BOLD)
    presenter.say(f"{_READERS} workers read on and on, from one wallet of {limit:,} tokens.", DIM)
    billed_before, topped_up = presenter.model.tokens, False

    def script(request: ScriptedRequest) -> Reply:
        if request.prompt == _STUDY and request.step == 0:
            return sum((calls("amnemon", name=f"reader-{n + 1}", prompt=_READ) for n in range(_READERS)), Reply())
        if request.prompt == _STUDY or topped_up:
            return says("Finished." if topped_up else "The readers have begun.")
        thought = min(_THOUGHT_TOKENS, request.body["max_tokens"] - 100)
        return Reply(calls=[("glob", {"pattern": "README*"})], thinking_tokens=thought)

    state = await presenter.follow(await presenter.start(script, "study", _STUDY, limits={"max_tree_tokens": limit}))
    billed = presenter.model.tokens - billed_before
    presenter.confirm(
        state.root.state is State.PAUSED and billed == state.wallet.spent.tokens <= limit,
        f"It paused with {billed:,} tokens billed, because the next step could have passed {limit:,}.",
        state,
    )
    presenter.say(f"$ fleetctl resume study --add-tokens {limit}", DIM)
    topped_up = True
    state = await presenter.follow(await presenter.fleet.resume(state.root_id, add_tokens=limit))
    presenter.confirm(
        state.root.outcome is Outcome.DONE and not any(request.attempt for request in presenter.model.requests),
        "It went on from where it stopped, and repeated no step.",
        state,
    )
    return state.root


async def check(presenter: Presenter) -> Agent | None:
    presenter.say('\n4. A false "done" is sent back', BOLD)
    if problem := (await presenter.fleet.status()).sandbox_problem:
        presenter.say(f"This scene needs the sandbox, in which checks run. {problem}", DIM)
        return None
    presenter.say(f'$ fleetctl spawn --until "{_CHECK}" --protect test.sh "{_FIX}"', DIM)
    presenter.say("In a temporary folder, a worker claims success, and then tries to change the test.", DIM)
    replies = (
        says("All tests pass."),
        calls("bash", command="echo true > test.sh"),
        calls("edit", file_path="add.sh", old_string="$1 - $2", new_string="$1 + $2"),
        says("add.sh subtracted. It now adds."),
    )
    with tempfile.TemporaryDirectory(prefix="fleetd-demo-") as folder:
        Path(folder, "add.sh").write_text("echo $(($1 - $2))\n")
        Path(folder, "test.sh").write_text(_TEST)
        options = {"cwd": folder, "access": "write", "until": _CHECK, "protect": ["test.sh"]}
        state = await presenter.follow(
            await presenter.start(lambda request: replies[request.step], "fix", _FIX, **options)
        )
        is_intact = Path(folder, "test.sh").read_text() == _TEST
    presenter.confirm(
        "2 + 2 gave 0" in presenter.model.requests[1].heard,
        "fleetd ran the check itself, and sent the failure back.",
        state,
    )
    presenter.confirm(
        is_intact and state.root.outcome is Outcome.DONE and state.root.check == Check(_CHECK, passed=True, runs=2),
        "The test could not be changed, and the worker was done only once it really passed.",
        state,
    )
    return state.root


SCENES = (delegation, runaway, wallet, check)
