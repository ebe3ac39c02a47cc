"""The one rule by which a worker finishes: check, then merge, then `done`."""

from typing import Any

from fleetd.fleet import ceiling, findings, lifecycle, mail, proposals, questions
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree
from fleetd.protocol.agents import Outcome, Stage
from fleetd.protocol.errors import wrong_state
from fleetd.protocol.results import Mail, Source

MOST_REJECTIONS = 3
"""A worker fails when its result has been sent back this often in a row, with no file changed in between."""

_REJECTION_CHARS = 3_000
_IN_QUEUE = "in the merge queue"


def finish(tree: Tree, agent: AgentRecord) -> None:
    """The worker holds its result in `answer`: it has called `reply`, or has stopped with nothing pending.

    One with a check or a merge stays busy, and its task then calls `deliver` or `send_back`. While it plans, its
    result is only a plan.
    """
    if agent.planning:
        proposals.propose(tree, agent)
        return
    if not is_checked(agent):
        lifecycle.end(tree, agent, Outcome.DONE)
        return
    lifecycle.stop_workers(tree, agent)
    agent.busy = agent.delivering = True
    agent.wakeups = []
    if merges(agent):
        ceiling.stop(tree, agent)
    tree.actions[agent.id] = agent.check.command if agent.check and not merges(agent) else _IN_QUEUE
    tree.touch(agent)


def is_checked(agent: AgentRecord) -> bool:
    return agent.check is not None or merges(agent)


def merges(agent: AgentRecord) -> bool:
    return agent.merge is not None and agent.merge.is_automatic and agent.worktree is not None


def stage_of(tree: Tree, agent: AgentRecord) -> Stage | None:
    if not agent.delivering:
        return None
    return Stage.MERGING if merges(agent) and agent.id not in tree.checking else Stage.CHECKING


def begin_check(tree: Tree, agent: AgentRecord) -> None:
    assert agent.check is not None
    tree.checking.add(agent.id)
    tree.actions[agent.id] = agent.check.command
    tree.touch(agent)


def end_check(tree: Tree, agent: AgentRecord, *, passed: bool) -> None:
    assert agent.check is not None
    agent.check.passed, agent.check.runs = passed, agent.check.runs + 1
    tree.checking.discard(agent.id)
    tree.actions[agent.id] = "merging" if passed and merges(agent) else "thinking"
    tree.touch(agent)


def has_new_instructions(tree: Tree, agent: AgentRecord) -> bool:
    return any(letter.mail.source is Source.OWNER for letter in mail.inbox(tree, agent))


def deliver(tree: Tree, agent: AgentRecord) -> None:
    """Its check has passed, and its work has arrived. If the owner wrote meanwhile, it reads that first."""
    if not agent.delivering:
        return
    if has_new_instructions(tree, agent):
        back_to_work(tree, agent)
    else:
        lifecycle.end(tree, agent, Outcome.DONE)


def send_back(tree: Tree, agent: AgentRecord, why: str, advice: str, states: tuple[str, str]) -> None:
    """`states` tell what its files were like when it gave its result, and what they are like now."""
    agent.rejections = agent.rejections + 1 if states[0] == agent.rejected_state else 1
    agent.rejected_state, agent.sent_back_because, agent.rejection = states[1], why, advice[-_REJECTION_CHARS:]
    if agent.answer is not None and not agent.notes.endswith(answer := findings.as_text(agent.answer).strip()):
        findings.note(agent, answer)
    if agent.rejections >= MOST_REJECTIONS:
        lifecycle.end(tree, agent, Outcome.FAILED, f"{why}, {MOST_REJECTIONS} times with no file changed in between")
    elif agent.steps >= tree.max_steps(agent):
        lifecycle.end(tree, agent, Outcome.STEP_LIMIT, f"{why}, and it has used all {agent.steps} of its steps")
    else:
        back_to_work(tree, agent)
        mail.post(tree, agent, Mail(Source.FLEETD, f"You are not done, because {why}. {advice}"))


def back_to_work(tree: Tree, agent: AgentRecord) -> None:
    agent.delivering, agent.answer, agent.urgent = False, None, True
    if agent.check is not None and agent.check.passed:
        agent.check.passed = None  # that run says nothing about the work that is still to come
    ceiling.go_on(tree, agent)
    tree.touch(agent)


def has_unread(tree: Tree, agent: AgentRecord) -> bool:
    """Whether it has mail that it must read before it replies."""
    return any(letter.mail.source in (Source.OWNER, Source.OUTCOME) for letter in mail.inbox(tree, agent))


def reply(tree: Tree, agent: AgentRecord, result: Any, *, unfinished: bool) -> None:
    if has_unread(tree, agent):
        findings.note(agent, findings.as_text(result))
        raise wrong_state("new mail has arrived, and follows this result: read it, then reply again")
    if not unfinished:
        agent.answer = result
        finish(tree, agent)
        return
    findings.note(agent, findings.as_text(result))
    if agent.steps >= tree.max_steps(agent):
        lifecycle.out_of_steps(tree, agent)
    elif question := questions.questions_in(findings.as_text(result)):
        lifecycle.end(tree, agent, Outcome.FAILED, questions.as_error(question))
    elif agent.sent_back_because:
        lifecycle.end(tree, agent, Outcome.FAILED, f"{agent.sent_back_because}, and it gave up")
    else:
        lifecycle.end(tree, agent, Outcome.FAILED, "the agent reported that it could not finish")


def stop_for_question(tree: Tree, agent: AgentRecord, question: str) -> None:
    """The worker insists on an answer. Where nobody may be asked, it has failed."""
    if tree.record.grants.allow_questions:
        agent.answer = question
        proposals.propose(tree, agent)
    else:
        lifecycle.end(tree, agent, Outcome.FAILED, questions.as_error(question))
