"""`state` is never stored: it follows from an agent's facts."""

from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree
from fleetd.protocol.agents import Kind, State, WaitingFor


def obstacle(tree: Tree, agent: AgentRecord) -> WaitingFor | None:
    """What keeps a busy agent from using a slot."""
    if agent.open_card is not None:
        return WaitingFor.APPROVAL
    if agent.delivering and agent.merge is not None and agent.merge.is_automatic:
        return WaitingFor.MERGE
    if agent.id in tree.asks:
        return WaitingFor.MONEY
    blocks = tree.blocked.get(agent.id)
    return blocks[-1] if blocks else None


def shows_outcome(tree: Tree, agent: AgentRecord) -> bool:
    """An agent's processes are gone before its outcome shows."""
    return not agent.live and agent.id not in tree.ending_processes


def state_of(tree: Tree, agent: AgentRecord) -> tuple[State, WaitingFor | None]:
    if not agent.live:
        return State.ENDED if shows_outcome(tree, agent) else State.RUNNING, None
    if agent.busy:
        waiting_for = obstacle(tree, agent)
    elif agent.id in tree.workers or (agent.parent is None and tree.record.attempts is not None):
        waiting_for = WaitingFor.CHILDREN
    elif agent.jobs and agent.kind is Kind.WORKER:
        waiting_for = WaitingFor.JOB
    elif agent.wakeups:
        waiting_for = WaitingFor.WAKEUP
    elif agent.kind is Kind.CHAT:
        return State.IDLE, None
    else:
        waiting_for = None
    if tree.record.pause is not None:
        return State.PAUSED, None
    if waiting_for is not None:
        return State.WAITING, waiting_for
    is_running = agent.id in tree.slots.holders or agent.id in tree.ending_processes
    return State.RUNNING if is_running or agent.kind is Kind.GUEST else State.QUEUED, None


def between_turns(tree: Tree, agent: AgentRecord) -> bool:
    """Whether the agent has no work under way. A worker's whole life is one turn, and a pending wakeup is not work."""
    if not agent.live:
        return shows_outcome(tree, agent)
    if agent.kind is Kind.WORKER:
        return not agent.turns
    return not agent.busy and agent.id not in tree.workers


def block(tree: Tree, agent: AgentRecord, reason: WaitingFor) -> None:
    """Give the slot back until `unblock`."""
    tree.blocked.setdefault(agent.id, []).append(reason)
    tree.touch(agent)


def unblock(tree: Tree, agent: AgentRecord, reason: WaitingFor) -> bool:
    """False if the block went with the agent's task."""
    blocks = tree.blocked.get(agent.id, [])
    if reason not in blocks:
        return False
    blocks.remove(reason)
    if not blocks:
        del tree.blocked[agent.id]
    tree.touch(agent)
    return True
