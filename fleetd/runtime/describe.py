"""An agent as a client sees it."""

from typing import Any

from fleetd.fleet import findings
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.states import between_turns, state_of
from fleetd.fleet.tree import Tree
from fleetd.protocol.agents import REFUSED, TRUNCATED, Agent, Cause, Kind, Outcome, State
from fleetd.runtime.places import Places

_CAUSES = ((REFUSED, Cause.REFUSED), (TRUNCATED, Cause.TRUNCATED))


def describe(places: Places, tree: Tree, agent: AgentRecord) -> Agent:
    state, waiting_for = state_of(tree, agent)
    return Agent(
        id=agent.id,
        name=agent.name,
        kind=agent.kind,
        parent=agent.parent,
        tree=agent.tree,
        fuel=agent.fuel,
        state=state,
        waiting_for=waiting_for,
        between_turns=between_turns(tree, agent),
        outcome=agent.outcome,
        turn_outcome=agent.turn_outcome,
        result=_result(tree, agent, state),
        error=agent.error,
        cause=next((cause for start, cause in _CAUSES if (agent.error or "").startswith(start)), None),
        action=tree.actions.get(agent.id) if agent.busy else None,
        steps=agent.steps,
        turns=agent.turns,
        spent=agent.spent.shown(),
        subtree_spent=agent.subtree_spent.shown(),
        limits=tree.record.limits,
        pause=tree.record.pause,
        model=agent.model,
        cwd=agent.cwd,
        access=agent.access,
        worktree=agent.worktree,
        socket=places.socket_of(agent.id) if agent.kind is Kind.GUEST and agent.live else None,
        created=agent.created,
        ended_at=agent.ended_at,
    )


def _result(tree: Tree, agent: AgentRecord, state: State) -> Any:
    has_answered = agent.kind is Kind.CHAT and not agent.busy and agent.answer is not None
    if state is State.PAUSED:
        return findings.gathered(tree, agent) or None
    return agent.answer if agent.outcome is Outcome.DONE or has_answered else agent.notes or None
