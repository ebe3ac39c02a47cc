"""What an agent has found so far, kept so that no stop can lose it."""

from typing import Any

import msgspec

from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree

NOTES_CHARS = 12_000
WORKER_NOTE_CHARS = 2_000


def clip(text: str, most: int) -> str:
    """The head and the tail of a text that is longer than `most`."""
    if len(text) <= most:
        return text
    return f"{text[: most // 2]}\n[... {len(text) - most:,} characters cut ...]\n{text[-(most // 2) :]}"


def as_text(result: Any) -> str:
    return result if isinstance(result, str) else msgspec.json.encode(result).decode()


def note(agent: AgentRecord, text: str) -> None:
    """The newest notes are the ones to keep, and the very newest is kept whole."""
    if text := text.strip():
        joined = f"{agent.notes}\n\n{text}" if agent.notes else text
        most = max(NOTES_CHARS, len(text))
        agent.notes = joined if len(joined) <= most else f"[...] {joined[-most:]}"


def from_worker(worker: AgentRecord, text: str) -> str:
    return f"From {worker.name} ({worker.outcome or 'unfinished'}): {clip(text, WORKER_NOTE_CHARS)}" if text else ""


def gathered(tree: Tree, agent: AgentRecord) -> str:
    """Its own notes, then those of its live workers."""
    parts = [agent.notes, *(from_worker(worker, gathered(tree, worker)) for worker in tree.workers_of(agent))]
    return clip("\n\n".join(filter(None, parts)), 4 * NOTES_CHARS)
