"""What comes before a tool call that acts outside fleetd."""

from fleetd.model.entries import Call
from fleetd.ops.operation import Request


async def begin_effects(request: Request, *, writes: bool, file: str | None = None) -> Call:
    """Take the turn's snapshot. Then use up any approval and mark the call as begun, so that it never runs twice."""
    session, call, workplaces = request.session, request.call, request.supervisor.workplaces
    tree, agent = session.tree, session.agent
    assert call is not None
    if writes:
        async with workplaces.locked(tree.id):
            await workplaces.checkpoints.open(tree, agent.root, file)
    agent.card, agent.started_call = None, call.id
    session.in_flight = True
    session.commit()
    await request.runtime.syncer.durable()
    return call
