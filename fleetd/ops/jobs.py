"""Commands that run in the background, and `job_stop`."""

from fleetd.fleet import processes
from fleetd.fleet.gates import Gate
from fleetd.ops.effects import begin_effects
from fleetd.ops.operation import Operation, Request, Via
from fleetd.protocol.params import Params
from fleetd.workspace.results import ToolResult
from fleetd.workspace.sandbox.command import Command


async def start(request: Request, command: Command) -> ToolResult:
    """The job is stored together with the start of its call, so that a crash finds it."""
    runtime, tree, agent = request.runtime, request.session.tree, request.session.agent
    assert request.call is not None
    assert request.sockets is not None
    if command.writable or not command.sandboxed:
        async with runtime.resources.locked(tree.id):
            await runtime.resources.checkpoints.recorder.scan(tree, agent.root)
    runtime.processes.shell(tree, agent, request.sockets)
    job = processes.start_job(tree, agent, command.text, request.call.id)
    try:
        runtime.resources.checkpoints.recorder.follow_processes(tree)
        await begin_effects(request, writes=False)
        log = await runtime.processes.start_job(agent, job, command)
    except BaseException:
        processes.end_job(tree, agent, job, None)
        runtime.processes.note_activity(tree, agent)
        raise
    where = log.path if command.sandboxed else f"{log.path} (outside the sandbox: {log.host_path})"
    return ToolResult(f"Started job {job.id}. Its output goes to {where}. Its end will come as mail, so do not poll.")


class JobStop(Params, kw_only=True):
    id: str


async def job_stop(request: Request, params: JobStop) -> ToolResult:
    agent = request.session.agent
    return await request.runtime.processes.stop_job(agent, processes.find_job(agent, params.id))


OPERATIONS = [Operation("job_stop", Gate.ALWAYS, Via.TOOL, JobStop, job_stop, "End one of your background jobs.")]
