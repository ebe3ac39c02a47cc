"""What comes before and after a tool call that acts outside fleetd."""

import os

from fleetd.fleet import progress
from fleetd.fleet.tree_records import Activity
from fleetd.model.entries import Call
from fleetd.ops.operation import Request
from fleetd.workspace.process.programs import despite_cancellation

_COMMAND_CHARS = 2_000


async def begin_effects(
    request: Request, *, writes: bool, file: str | None = None, command: str = "", sandboxed: bool = False
) -> Call:
    """Update the turn's recording. Then use up any approval and mark the call as begun, so that it never runs twice.

    A file tool gives its `file`. Anything else that `writes` is taken to be a command.
    """
    session, call, resources = request.session, request.call, request.runtime.resources
    tree, agent = session.tree, session.agent
    assert call is not None
    if writes:
        recorder = resources.checkpoints.recorder
        async with resources.locked(tree.id):
            if file is not None:
                await recorder.begin(tree, Activity(agent.id, agent.root, [os.fsencode(file)], None, 0))
            else:
                await recorder.begin_command(tree, agent, command[:_COMMAND_CHARS], sandboxed=sandboxed)
    progress.begin_call(agent, call.id)
    session.in_flight = True
    session.commit()
    await request.committer.syncer.durable()
    return call


async def end_effects(request: Request) -> None:
    """Record what the call changed, even if it was cancelled. Whatever changes after this is someone else's."""
    session = request.session
    for activity in session.tree.record.activities:
        if activity.agent == session.agent.id and activity.end is None and not activity.is_background:
            await despite_cancellation(request.runtime.resources.end_activity(session.tree, activity))
            return
