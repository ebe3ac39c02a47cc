"""Fetching one agent, waiting for it, and holding a lease on it."""

import asyncio
from contextlib import ExitStack, suppress

from fleetd.fleet import lifecycle
from fleetd.fleet.gates import Gate
from fleetd.fleet.states import state_of
from fleetd.ops.operation import OnStall, Operation, Request, Via
from fleetd.protocol.agents import STOPPED, Agent, Kind, State, WaitingFor
from fleetd.protocol.errors import wrong_state
from fleetd.protocol.params import Target, Wait
from fleetd.runtime.leases import RECONNECT_SECONDS


async def wait(request: Request, params: Wait) -> Agent:
    committer, me, id = request.committer, request.caller.id, (target := request.find(params.id)[1]).id
    if params.timeout == 0:
        return request.describe(id)
    if me is not None and (target.parent != me or target.kind is not Kind.WORKER):
        raise wrong_state(f"{id} is not a worker of yours, and an agent may wait only on its own workers")

    def is_over() -> bool:
        stalled = committer.syncer.stall is not None
        return stalled or state_of(*committer.loader.get(id))[0] in ((State.ENDED,) if me else STOPPED)

    session = request.sessions.get(me or "") if not is_over() else None
    if session is not None and session.agent.started_call is None:
        session = None  # A job is waiting, and the agent goes on with its own work.
    with ExitStack() as hold:
        with ExitStack() as slot_given_back, suppress(TimeoutError):
            if session is not None:
                hold.enter_context(session.on_hold())
                slot_given_back.enter_context(session.blocked(WaitingFor.CHILDREN))
            async with asyncio.timeout(params.timeout):
                while True:
                    await committer.until(id, is_over)
                    await request.stopped(target)
                    if is_over():
                        break
        if session is not None:  # its command goes on only once it has a slot again, or is waiting for another worker
            tree, agent = session.tree, session.agent
            await committer.until(agent.id, lambda: me in tree.slots.holders or me in tree.blocked or not agent.busy)
    return request.describe(id)


async def get(request: Request, params: Target) -> Agent:
    return request.describe(request.find(params.id)[1].id)


async def lease(request: Request, params: Target) -> Agent:
    """When the client hangs up, this call is cancelled, and that ends the lease."""
    committer, (tree, agent) = request.committer, request.find(params.id)
    with request.runtime.leases.held(tree, agent):
        await committer.until(agent.id, lambda: not (agent.live and tree.record.leased))
    return request.describe(agent.id)


async def release(request: Request, params: Target) -> Agent:
    tree, agent = request.find(params.id)
    lifecycle.take_lease(tree, agent)  # the client's `lease` call may still be on its way
    lifecycle.end_lease(tree)
    request.committer.commit(tree)
    request.committer.wake(agent.id)
    await request.stopped(agent)
    return request.describe(agent.id)


_WAIT = (
    "Answers once the agent has ended, is paused or is idle, or at the timeout; a timeout of 0 is the same as `get`. "
    "An agent waits only on its own workers, gives back its slot meanwhile, and sleeps through a pause."
)
_LEASE = (
    "Ties a guest, or a chat that is a trunk, to this call, which stays open until the lease or the agent ends. "
    "If the client hangs up, the lease ends: a guest is cancelled, and so is a chat in whose tree nothing was said. "
    f"After a restart of the daemon, the client has {RECONNECT_SECONDS:g} seconds to call this again."
)
_RELEASE = "Ends a lease now, as hanging up would. It answers once any workers that this cancels have stopped."
OPERATIONS = [
    Operation("get", Gate.ALWAYS, Via.METHOD, Target, get, "One agent, as it is now.", Agent),
    Operation("wait", Gate.ALWAYS, Via.METHOD, Wait, wait, _WAIT, Agent, only_waits=True),
    Operation("lease", Gate.OWNER, Via.METHOD, Target, lease, _LEASE, Agent, only_waits=True, on_stall=OnStall.ACT),
    Operation("release", Gate.OWNER, Via.METHOD, Target, release, _RELEASE, Agent, on_stall=OnStall.ACT),
]
