"""The facts that the agent loop keeps about its own progress, so that it can go on from them after a restart."""

from fleetd.fleet import lifecycle, mail, proposals, questions
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree
from fleetd.protocol.agents import Kind, Outcome

MOST_FAILED_ATTEMPTS = 5
"""An agent fails after this many paid attempts in a row that were of no use."""

WARNING_SHARES = (0.5, 0.25, 0.1)
"""An agent is told what is left when the wallet, or its own time, falls to each of these."""

TIME_TOLD_EVERY = 900.0
"""An agent is told the time of day again before its first request after this many seconds."""


def is_last_step(tree: Tree, agent: AgentRecord) -> bool:
    return agent.steps + 1 >= tree.max_steps(agent)


def announce_last_step(tree: Tree, agent: AgentRecord) -> bool:
    """Returns whether the agent must be told now that this step is its last."""
    is_news = is_last_step(tree, agent) and not agent.announced
    agent.announced |= is_news
    return is_news


def note_shares_left(agent: AgentRecord, money: float, time: float) -> bool:
    """Returns whether the agent must be told now, because one of the shares has fallen past a threshold."""
    before = agent.warnings
    agent.warnings = sum(money <= share for share in WARNING_SHARES), sum(time <= share for share in WARNING_SHARES)
    return agent.warnings[0] > before[0] or agent.warnings[1] > before[1]


def note_time_told(agent: AgentRecord, now: float) -> None:
    agent.told_time = now


def tell_of_question(agent: AgentRecord) -> bool:
    """Returns whether a worker whose answer is only a question must be told now what it can do instead."""
    is_news, agent.told_of_question = not agent.told_of_question, True
    return is_news


def set_action(tree: Tree, agent: AgentRecord, action: str) -> None:
    tree.actions[agent.id] = action


def set_briefed(agent: AgentRecord, briefed: bool) -> None:
    agent.briefed = briefed


def use_skill(agent: AgentRecord, name: str) -> None:
    agent.skills = (*(each for each in agent.skills if each != name), name)


def begin_call(agent: AgentRecord, call: str) -> None:
    """This uses up any approval. Once it is stored, no restart runs the call again."""
    agent.card, agent.started_call = None, call


def end_call(agent: AgentRecord) -> None:
    agent.card, agent.started_call = agent.card if agent.has_open_proposal else None, None


def resume(agent: AgentRecord) -> None:
    """Every call that an earlier stop left open now has a result."""
    agent.abandoned = False


def accept_response(tree: Tree, agent: AgentRecord, answer: str | None) -> None:
    """A response that calls no tool has an `answer`, and the agent then rests."""
    agent.failed_attempts = agent.truncated_at = 0
    agent.active_at = tree.clock.wall()
    if answer is not None:
        agent.answer = answer
        lifecycle.rest(tree, agent)
        is_final = agent.id not in tree.workers and not mail.wakes(tree, agent)
        if agent.kind is Kind.CHAT and agent.planning and is_final and not questions.is_only_a_question(answer):
            proposals.propose(tree, agent)  # A worker does this when it finishes.


def note_truncation(agent: AgentRecord, max_tokens: int) -> None:
    agent.truncated_at, agent.was_truncated = max_tokens, True


def count_failed_attempt(tree: Tree, agent: AgentRecord, why: str) -> bool:
    """Returns whether to try again."""
    agent.failed_attempts += 1
    if agent.failed_attempts >= MOST_FAILED_ATTEMPTS:
        lifecycle.give_up(tree, agent, Outcome.FAILED, f"{why}, after {MOST_FAILED_ATTEMPTS} attempts")
    return agent.busy


def end_compaction(tree: Tree, agent: AgentRecord) -> None:
    if agent.only_compact:
        lifecycle.rest(tree, agent)
    agent.must_compact = agent.only_compact = agent.announced = False
    agent.failed_attempts = agent.truncated_at = 0
