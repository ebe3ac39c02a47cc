"""The three scenes. Each returns its trunk, and fails if the daemon does not do what the narration says."""

import json

from fleetctl.demo import survey
from fleetctl.demo.presenter import Presenter
from fleetctl.term.screen import BOLD, DIM
from fleetd.protocol.agents import SPAWN_FUEL, Agent, Outcome, State
from fleetd.protocol.figures import plural
from fleetd_scripted import Reply, ScriptedRequest, calls, says

_PASS_IT_ON = "Have someone else do this"
_STUDY, _READ = "Study this folder in depth", "Keep reading"
_READERS = 3
_THOUGHT_TOKENS = 2_500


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

    state = await presenter.follow(await presenter.start(script, "study", _STUDY, max_tree_tokens=limit))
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


SCENES = (delegation, runaway, wallet)
