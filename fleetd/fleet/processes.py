"""What the rules know of an agent's jobs and other processes. A worker is `done` only when they are gone."""

from fleetd.fleet import mail
from fleetd.fleet.records import AgentRecord, JobRecord
from fleetd.fleet.tree import Tree
from fleetd.protocol import sizes
from fleetd.protocol.agents import Kind
from fleetd.protocol.errors import invalid, over_limit
from fleetd.protocol.results import Mail, Source

_COMMAND_CHARS = 200
_INTERRUPTED = "It was interrupted, because fleetd stopped. It may have had some of its effects, and is not run again."
_RESTARTED = "fleetd was restarted, so the processes that your commands had left running are gone."
_IDLE = "You were idle for as long as the ceiling, so your jobs and other processes were ended."


def check_room(agent: AgentRecord) -> None:
    if len(agent.jobs) >= sizes.JOBS:
        raise over_limit(f"you have {sizes.JOBS} jobs running, which is the most: end one with `job_stop` first")


def start_job(tree: Tree, agent: AgentRecord, command: str, call: str) -> JobRecord:
    line = " ".join(command[: 2 * _COMMAND_CHARS].split())[:_COMMAND_CHARS]
    agent.jobs.append(job := JobRecord(f"j{next(tree.numbers)}", line, call))
    agent.told_of_jobs = False
    tree.touch(agent)
    return job


def find_job(agent: AgentRecord, id: str) -> JobRecord:
    if job := next((job for job in agent.jobs if job.id == id), None):
        return job
    running = ", ".join(job.id for job in agent.jobs) or "none"
    raise invalid(f"you have no running job {id[:40]!r}. One that has ended reports by mail. Running now: {running}")


def end_job(tree: Tree, agent: AgentRecord, job: JobRecord, report: str | None) -> None:
    """There is no `report` if the agent learns of the end from a tool's result."""
    if job in agent.jobs:
        agent.jobs.remove(job)
        tree.touch(agent)
        if report is not None and agent.live:
            mail.post(tree, agent, Mail(Source.JOB, f"Job {job.id} has ended: {job.command}\n{report}", job.id))


def waits_for_jobs(tree: Tree, agent: AgentRecord) -> bool:
    """A worker with no step left could not read a job's end."""
    return bool(agent.jobs) and agent.kind is Kind.WORKER and agent.steps < tree.max_steps(agent)


def tell_of_jobs(tree: Tree, agent: AgentRecord) -> bool:
    """Returns whether a worker that has stopped calling tools must be told now that its jobs still run."""
    is_news = waits_for_jobs(tree, agent) and not agent.told_of_jobs
    agent.told_of_jobs |= is_news
    return is_news


def set_left(tree: Tree, agent: AgentRecord, has_leftovers: bool) -> None:
    """Note whether commands that are over have left processes."""
    if agent.has_leftovers != has_leftovers:
        agent.has_leftovers = has_leftovers
        tree.touch(agent)


def ask_to_end(tree: Tree, agent: AgentRecord) -> bool:
    """Have the agent's processes ended. Returns whether there are any to wait for."""
    agent.jobs, agent.has_leftovers = [], False
    if agent.id in tree.with_shell:
        tree.ending_processes.add(agent.id)
        tree.changes.agents[agent.id] = agent
    return agent.id in tree.with_shell


def end_for_idleness(tree: Tree, agent: AgentRecord) -> None:
    if agent.jobs or agent.has_leftovers:
        mail.post(tree, agent, Mail(Source.FLEETD, _IDLE))
    ask_to_end(tree, agent)


def all_gone(tree: Tree, agent: AgentRecord) -> None:
    tree.with_shell.discard(agent.id)
    tree.ending_processes.discard(agent.id)
    tree.touch(agent)


def recover(tree: Tree, agent: AgentRecord) -> None:
    """No process survives the daemon. A job whose call had no result yet is reported by that result."""
    for job in list(agent.jobs):
        end_job(tree, agent, job, None if job.call == agent.started_call else _INTERRUPTED)
    if agent.has_leftovers:
        set_left(tree, agent, False)
        mail.post(tree, agent, Mail(Source.FLEETD, _RESTARTED))
