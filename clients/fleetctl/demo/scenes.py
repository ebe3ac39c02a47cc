"""The three scenes. Each returns its trunk, and fails if the daemon does not do what the narration says."""

import json

from fleetctl.demo import survey
from fleetctl.demo.presenter import Stage
from fleetctl.term.screen import BOLD, DIM
from fleetd.protocol.agents import SPAWN_FUEL, Agent, Outcome, State
from fleetd.protocol.figures import plural
from fleetd_scripted import Reply, Request, calls, says

_PASS_IT_ON = "Have someone else do this"
_STUDY, _READ = "Study this folder in depth", "Keep reading"
_READERS = 3
_THOUGHT_TOKENS = 2_500


async def delegation(stage: Stage) -> Agent:
    stage.say("\n1. A job is delegated", BOLD)
    stage.say(f'$ fleetctl spawn --read-only "{survey.TASK}"', DIM)
    script = survey.Survey()
    board = await stage.follow(await stage.start(script, "summarise", survey.TASK))
    workers = [agent for agent in board.agents.values() if agent.parent]
    answer = board.root.result or ""
    stage.say(answer, mark="• ")
    if script.left_out:
        stage.say(f"There are more, but the demo takes the first {len(script.folders)}.", DIM)
    reported = all(worker.outcome is Outcome.DONE and worker.result in answer for worker in workers)
    stage.confirm(
        board.root.outcome is Outcome.DONE and len(workers) == len(script.folders) and reported,
        f"{plural(len(workers), 'worker')} looked at the real files, and the trunk got every result.",
        board,
    )
    return board.root


async def runaway(stage: Stage) -> Agent:
    stage.say("\n2. A runaway chain is stopped by fuel", BOLD)
    stage.say("Every agent hands its job to a new one. Each child has one less fuel than its parent.", DIM)
    links = iter(range(1, 100))

    def script(request: Request) -> Reply:
        if "amnemon" not in request.tools:
            return says("I cannot spawn, so I did it.")
        if request.step == 0:
            return calls("amnemon", name=f"again-{next(links)}", prompt=_PASS_IT_ON)
        return says("I passed it on.")

    board = await stage.follow(await stage.start(script, "runaway", _PASS_IT_ON))
    chain = list(board.agents.values())
    stage.confirm(
        [agent.fuel for agent in chain] == list(range(SPAWN_FUEL, -1, -1))
        and all(agent.outcome is Outcome.DONE for agent in chain)
        and not any("amnemon" in request.tools for request in stage.model.of(chain[-1].id)),
        f"The chain ended after {SPAWN_FUEL + 1} generations. At fuel 0 the spawn tools do not exist.",
        board,
    )
    return board.root


async def wallet(stage: Stage) -> Agent:
    # Every request carries the folder's AGENTS.md, if it has one, and the wallet must have room for the first.
    limit = 10_000 * (3 + len(json.dumps(stage.model.requests[0].body)) // 10_000)
    stage.say("\n3. The wallet pauses, and resumes", BOLD)
    stage.say(f"{_READERS} workers read on and on, from one wallet of {limit:,} tokens.", DIM)
    billed_before, topped_up = stage.model.tokens, False

    def script(request: Request) -> Reply:
        if request.prompt == _STUDY and request.step == 0:
            return sum((calls("amnemon", name=f"reader-{n + 1}", prompt=_READ) for n in range(_READERS)), Reply())
        if request.prompt == _STUDY or topped_up:
            return says("Finished." if topped_up else "The readers have begun.")
        thought = min(_THOUGHT_TOKENS, request.body["max_tokens"] - 100)
        return Reply(calls=[("glob", {"pattern": "README*"})], thinking_tokens=thought)

    board = await stage.follow(await stage.start(script, "study", _STUDY, max_tree_tokens=limit))
    billed = stage.model.tokens - billed_before
    stage.confirm(
        board.root.state is State.PAUSED and billed == board.tree_spent.tokens <= limit,
        f"It paused with {billed:,} tokens billed, because the next step could have passed {limit:,}.",
        board,
    )
    stage.say(f"$ fleetctl resume study --add-tokens {limit}", DIM)
    topped_up = True
    board = await stage.follow(await stage.fleet.resume(board.root_id, add_tokens=limit))
    stage.confirm(
        board.root.outcome is Outcome.DONE and not any(request.attempt for request in stage.model.requests),
        "It went on from where it stopped, and repeated no step.",
        board,
    )
    return board.root


SCENES = (delegation, runaway, wallet)
