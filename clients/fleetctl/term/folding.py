"""Which agents get a row when there are more agents than rows."""

from collections.abc import Mapping

from fleetd.protocol.agents import Agent, Outcome, State, WaitingFor

_NEEDS_YOU, _IN_TROUBLE, _AT_WORK, _MORE_TROUBLE, _WAITING, _QUEUED, _OVER = range(7)


def choose(agents: Mapping[str, Agent], rows: int) -> set[str]:
    """What needs the person comes first, then trouble, then work. A tree's first agent costs a row for its bar too."""
    chosen: set[str] = set()
    trees: set[str] = set()
    for agent in _by_urgency(agents, rows):
        if (left := rows - len(chosen) - len(trees) - (agent.tree not in trees)) <= 0:
            continue
        line, parent = [agent.id], agent.parent
        while parent and parent in agents and parent not in chosen:
            line.append(parent)
            parent = agents[parent].parent
        # Its ancestors say where it belongs, but it matters more than they do.
        chosen.update(line if len(line) <= left else line[:1])
        trees.add(agent.tree)
    return chosen


def _by_urgency(agents: Mapping[str, Agent], rows: int) -> list[Agent]:
    ranks: list[list[Agent]] = [[] for _ in range(_OVER + 1)]
    for agent in agents.values():
        ranks[_rank(agent)].append(agent)
    for rank in (_IN_TROUBLE, _OVER):
        ranks[rank].sort(key=lambda agent: -(agent.ended_at or 0))
    # A heap of failures must not hide the agents that are still spending.
    half = max(rows // 2, 1)
    ranks[_IN_TROUBLE], ranks[_MORE_TROUBLE] = ranks[_IN_TROUBLE][:half], ranks[_IN_TROUBLE][half:]
    return [agent for rank in ranks for agent in rank]


def _rank(agent: Agent) -> int:
    if agent.waiting_for is WaitingFor.APPROVAL or (agent.state is State.PAUSED and agent.parent is None):
        return _NEEDS_YOU
    if agent.waiting_for is WaitingFor.NETWORK or agent.outcome not in (None, Outcome.DONE, Outcome.CANCELLED):
        return _IN_TROUBLE
    return {State.RUNNING: _AT_WORK, State.QUEUED: _QUEUED, State.ENDED: _OVER}.get(agent.state, _WAITING)
