"""Replacing an agent's conversation by a summary. `model/compaction.py` decides when, and what is carried over."""

from fleetd.agent.session import Session
from fleetd.fleet import progress
from fleetd.model import compaction
from fleetd.model.catalog import Model
from fleetd.protocol.agents import Kind
from fleetd.protocol.events import CompactedEvent


def is_wanted(session: Session, model: Model) -> bool:
    """An agent never compacts on its last step, which it needs to report its findings."""
    agent, threshold = session.agent, compaction.threshold_of(model, session.uses.settings.now.compact_at)
    due = agent.must_compact or compaction.is_due(session.conversation, threshold)
    return agent.only_compact or (due and not progress.is_last_step(session.tree, agent))


def restart(session: Session, model: Model, summary: str | None = None, *, cut: bool = False) -> None:
    """Begin a new conversation with the same preamble. A shortened transcript stands in for a missing `summary`.

    `cut` also shortens the instructions that are carried over.
    """
    history, agent = session.uses.history, session.agent
    compact_at = int(min(session.uses.settings.now.compact_at, model.price.rises_at))
    entries, room = history.entries(agent), min(model.window, compact_at) // 2
    if summary is None:
        summary = compaction.transcript(entries, min(model.window // 2, session.conversation.estimate, compact_at))
    kept = compaction.instructions(compaction.without_oversized(entries, model.window), room)
    if cut:
        kept = [compaction.shortened(entry, room // 4) for entry in kept]
    inherited = sum(entry.inherited for entry in kept) if agent.kind is Kind.WORKER else 0
    session.conversation = history.begin(agent, session.conversation.preamble, summarised=True)
    for entry in (*kept, compaction.summary_entry(summary, inherited)):
        session.append(entry)
    session.committer.events.emit(agent, CompactedEvent(agent=agent.id, tree=agent.tree))
    progress.set_briefed(agent, False)
    progress.end_compaction(session.tree, agent)
    session.commit()
