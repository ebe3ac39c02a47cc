"""`wait` and `watch`."""

import asyncio
from contextlib import ExitStack, suppress

from fleetd.fleet.gates import Gate
from fleetd.fleet.states import state_of
from fleetd.ops.operation import Operation, Request, Via
from fleetd.protocol.agents import Agent, Kind, State, WaitingFor
from fleetd.protocol.errors import wrong_state
from fleetd.protocol.params import Wait, Watch
from fleetd.protocol.results import Watching

_FOR_OWNER = (State.ENDED, State.PAUSED, State.IDLE)
_FOR_AGENTS = (State.ENDED,)


async def wait(request: Request, params: Wait) -> Agent:
    runtime, me, id = request.runtime, request.caller.id, (target := request.find(params.id)[1]).id
    if params.timeout == 0:
        return request.describe(id)
    if me is not None and (target.parent != me or target.kind is not Kind.WORKER):
        raise wrong_state(f"{id} is not a worker of yours, and an agent may wait only on its own workers")

    def is_over() -> bool:
        stalled = runtime.syncer.stall is not None
        return stalled or state_of(*runtime.roster.get(id))[0] in (_FOR_AGENTS if me else _FOR_OWNER)

    session = request.supervisor.sessions.get(me or "") if not is_over() else None
    with ExitStack() as hold:
        with ExitStack() as slot_given_back, suppress(TimeoutError):
            if session is not None:
                hold.enter_context(session.on_hold())
                slot_given_back.enter_context(session.blocked(WaitingFor.CHILDREN))
            async with asyncio.timeout(params.timeout):
                while True:
                    await runtime.until(id, is_over)
                    await request.stopped(target)
                    if is_over():
                        break
        if session is not None:  # its command goes on only once it has a slot again, or is waiting for another worker
            tree, agent = session.tree, session.agent
            await runtime.until(agent.id, lambda: me in tree.slots.holders or me in tree.blocked or not agent.busy)
    return request.describe(id)


async def watch(request: Request, params: Watch) -> Watching:
    wanted, last = params.id or request.caller.tree, request.runtime.events.last
    after = last if params.after is None else min(params.after, last)
    assert request.peer is not None
    request.peer.watch(request.find(wanted)[1] if wanted else None, after, text=params.text)
    return Watching(after)


_WAIT = (
    "Answers once the agent has ended, is paused or is idle, or at the timeout; a timeout of 0 just fetches it. "
    "An agent waits only on its own workers, gives back its slot meanwhile, and sleeps through a pause."
)
_WATCH = "Sends `event` notifications until the connection closes. A second `watch` on it replaces the first."
OPERATIONS = [
    Operation("wait", Gate.ALWAYS, Via.METHOD, Wait, wait, _WAIT, Agent, only_waits=True),
    Operation("watch", Gate.ALWAYS, Via.METHOD, Watch, watch, _WATCH, Watching, only_waits=True),
]
