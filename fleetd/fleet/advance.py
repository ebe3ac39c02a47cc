"""What follows from a change: who wakes, who is done, and who gets money and a slot.

These are conditions, checked after every change, so there is no signal that could be missed.
"""

from fleetd.fleet import attempts, ceiling, finishing, lifecycle, mail, processes, wallet
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.states import obstacle
from fleetd.fleet.tree import Tree
from fleetd.protocol.agents import Kind, WaitingFor


def advance(tree: Tree) -> None:
    """It looks only at the agents that rules have touched, so its cost does not grow with the tree."""
    while True:
        while tree.unexamined:
            _, agent = tree.unexamined.popitem(last=False)
            _wake_or_finish(tree, agent)
            _update_queues(tree, agent)
        if tree.record.attempts is not None and tree.trunk.live:
            attempts.advance(tree, tree.record.attempts)
        lifecycle.end_with_workers(tree)
        if tree.record.pause is None:
            _grant(tree)
        elif not tree.busy:
            wallet.resume(tree)  # whoever could not pay was cancelled, so there is nothing left to pause
        if not tree.unexamined:
            break
    ceiling.keep_time(tree)


def _wake_or_finish(tree: Tree, agent: AgentRecord) -> None:
    if not agent.live or agent.busy or not tree.has_model(agent):
        return
    if mail.wakes(tree, agent):
        agent.busy = True
    elif agent.kind is Kind.WORKER and agent.id not in tree.workers and not agent.wakeups:
        if processes.waits_for_jobs(tree, agent):
            return  # it is looked at again when a job ends
        if not finishing.is_checked(agent) and processes.ask_to_end(tree, agent):
            return  # it is looked at again when its processes are gone
        finishing.finish(tree, agent)


def _update_queues(tree: Tree, agent: AgentRecord) -> None:
    """Put the agent in the tree's groups that fit it now, and in or out of the queue for a slot."""
    waiting_for = obstacle(tree, agent) if agent.busy else None
    needs_owner = waiting_for is WaitingFor.APPROVAL
    on_its_own = (agent.busy and not needs_owner and waiting_for is not WaitingFor.CHILDREN) or (
        not agent.busy and (bool(agent.wakeups) or processes.waits_for_jobs(tree, agent))
    )
    for group, member in ((tree.busy, agent.busy), (tree.asking, needs_owner), (tree.moving, on_its_own)):
        if member:
            group.add(agent.id)
        else:
            group.discard(agent.id)
    if waiting_for is WaitingFor.MERGE:
        tree.working.add(agent.id)  # a merge makes no request, so it needs no slot
    if agent.id in tree.stopping and agent.id in tree.slots.holders:
        return  # its request may still be open
    if agent.busy and waiting_for is None and agent.id not in tree.stopping:
        tree.slots.want(agent)
    else:
        tree.slots.leave(agent)


def _grant(tree: Tree) -> None:
    """Money is granted together with a slot, so that a reservation is never held by an agent that cannot use it."""
    while tree.asks and tree.slots.free:
        id, request = next(iter(tree.asks.items()))
        if (reservation := wallet.offer(tree, request)) is None:
            break
        wallet.reserve(tree, tree.agents[id], reservation)
        tree.slots.take(tree.agents[id])
    while tree.record.pause is None and (agent := tree.slots.next()):
        tree.slots.take(agent)
        tree.working.add(agent.id)
        tree.touch(agent)
        if agent.deadline is None and agent.time_kept is None:
            ceiling.start(tree, agent)
