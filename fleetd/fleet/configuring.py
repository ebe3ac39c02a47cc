"""The owner's changes to an agent's access, model and effort.

A rule here changes only the facts. The agent's loop sees from `made_for` that it needs a new conversation.
"""

from collections.abc import Iterator

from fleetd.fleet import mail, processes, wallet
from fleetd.fleet.records import AgentRecord, CheckRecord, Configuration
from fleetd.fleet.tree import Tree
from fleetd.protocol.agents import Access, ApprovalPolicy, EffortChoice, Kind, WaitingFor
from fleetd.protocol.errors import wrong_state
from fleetd.protocol.params import CHECK_TIMEOUT
from fleetd.protocol.results import Mail, Source

_PROCESSES_ENDED = "Your access has changed, so your jobs and other processes were ended. Start again what you need."


def workers_below(tree: Tree, agent: AgentRecord) -> Iterator[AgentRecord]:
    """Its live workers, and theirs. Branches are the person's, and keep their own access."""
    for worker in tree.workers_of(agent):
        yield worker
        yield from workers_below(tree, worker)


def check_access(tree: Tree, agent: AgentRecord, access: Access, *, planning: bool) -> None:
    """No worker may come to have more access than its parent, and no merge may write for an agent that cannot."""
    if (access, planning) == (agent.access, agent.planning):
        return
    if agent.delivering or agent.is_applying:
        raise wrong_state(f"{agent.id} has given its result, which is being checked or merged: wait, or cancel it")
    if planning and tree.record.grants.approvals is ApprovalPolicy.DENY:
        raise wrong_state("plan: this tree was started with `approvals` set to deny, so nobody could approve a plan")
    parent = tree.parent_of(agent)
    if (planning or access is Access.WRITE) and agent.kind is Kind.WORKER and parent and parent.access is Access.READ:
        raise wrong_state(f"a worker has no more access than its parent: give {parent.id} write access first")
    if access is Access.READ:
        for each in (*([] if planning else [agent]), *workers_below(tree, agent)):
            _check_no_merge(each)


def _check_no_merge(agent: AgentRecord) -> None:
    if agent.merge is not None and agent.merge.is_automatic:
        raise wrong_state(
            f"{agent.id} ({agent.name}) merges its work into the folder, which read-only access forbids. "
            + ("Let it finish, or cancel it" if agent.live else "Start a new worker instead")
        )


def set_access(tree: Tree, agent: AgentRecord, access: Access, *, planning: bool = False) -> None:
    """Read access goes down to its live workers. Write access goes only to those that it starts from now on."""
    before = agent.configuration
    if access is Access.WRITE and tree.trunk.access is Access.READ and tree.record.mcp_tools is not None:
        tree.record.mcp_tools_outdated = tree.changes.tree = True
    agent.access, agent.planning = access, planning
    _note_change(tree, agent, before)
    if access is not before.access:
        tree.changes.access = True
        _stop_what_runs(tree, agent)
        if access is Access.WRITE and not before.planning:
            _give_projects_check(tree, agent)
    for worker in tree.workers_of(agent) if access is Access.READ else ():
        set_access(tree, worker, access)


def _give_projects_check(tree: Tree, agent: AgentRecord) -> None:
    """A run that began read-only was spared the project's check, which every run that can change files has."""
    if agent.parent is None and agent.kind is Kind.WORKER and agent.check is None and tree.record.grants.until:
        agent.check = CheckRecord(tree.record.grants.until, CHECK_TIMEOUT)
        mail.post(tree, agent, Mail(Source.FLEETD, f"You are done only when `{agent.check.command}` passes."))


def narrow_to_parent(tree: Tree, worker: AgentRecord, parent: AgentRecord) -> None:
    """For a worker that is about to be revived, and whose parent may have been made read-only since it ended."""
    if worker.kind is Kind.WORKER and parent.access is Access.READ:
        _check_no_merge(worker)
        set_access(tree, worker, Access.READ)


def set_model(tree: Tree, agent: AgentRecord, model: str) -> None:
    """A request in flight goes on, at its own model's price. One that only waits to be sent is prepared again."""
    if model == agent.model:
        return
    before, agent.model = agent.configuration, model
    agent.failed_attempts = agent.truncated_at = 0
    _note_change(tree, agent, before)
    needs_money = agent.id in tree.asks
    if needs_money or WaitingFor.NETWORK in tree.blocked.get(agent.id, ()):
        _restart_task(tree, agent)
    if needs_money and tree.record.pause is not None:
        wallet.resume(tree)  # What is left may be enough for this model. If it is not, the tree pauses again.


def set_effort(tree: Tree, agent: AgentRecord, effort: EffortChoice) -> None:
    before = tree.effort_of(agent)
    agent.effort, agent.usual_effort = None, effort
    if tree.effort_of(agent) != before:
        tree.changes.configured[agent.id] = agent
    tree.touch(agent)


def note_new_conversation(agent: AgentRecord, *, is_first: bool = False) -> None:
    """Its conversation fits its configuration from here on."""
    agent.made_for, agent.switched_in = None, 0 if is_first else agent.turns


def _note_change(tree: Tree, agent: AgentRecord, before: Configuration) -> None:
    """A change that is taken back before the next request leaves the conversation, and so its cache, as it was."""
    if agent.configuration != before:
        made_for = agent.made_for or before
        agent.made_for = None if made_for == agent.configuration else made_for
        tree.changes.configured[agent.id] = agent
        tree.touch(agent)


def _stop_what_runs(tree: Tree, agent: AgentRecord) -> None:
    """A sandbox keeps the access that it was started with, so its processes must go, and so must a call that runs."""
    if agent.jobs or agent.has_leftovers:
        mail.post(tree, agent, Mail(Source.FLEETD, _PROCESSES_ENDED))
    processes.ask_to_end(tree, agent)
    if agent.reservation is None:
        _restart_task(tree, agent)


def _restart_task(tree: Tree, agent: AgentRecord) -> None:
    """The agent stays busy, so it gets a new task, which goes on from the journal as it would after a crash."""
    if agent.id in tree.working:
        tree.stopping.add(agent.id)
        tree.asks.pop(agent.id, None)
