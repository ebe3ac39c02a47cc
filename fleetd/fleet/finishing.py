"""How a worker delivers its result. `finish` is the only way in which one becomes `done`."""

from typing import Any

from fleetd.fleet import findings, lifecycle, mail
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree
from fleetd.protocol.agents import Outcome
from fleetd.protocol.errors import wrong_state
from fleetd.protocol.results import Source


def finish(tree: Tree, agent: AgentRecord) -> None:
    """The worker holds its result in `answer`: it has called `reply`, or has stopped with nothing pending."""
    lifecycle.end(tree, agent, Outcome.DONE)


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
    if agent.steps >= tree.record.limits.max_steps:
        lifecycle.out_of_steps(tree, agent)
    else:
        lifecycle.end(tree, agent, Outcome.FAILED, "the agent reported that it could not finish")
