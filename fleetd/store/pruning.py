"""Removing old trees from the journal. The bill stays, so that `usage` and the daily limit stay true."""

from fleetd.fleet.records import AgentRecord
from fleetd.protocol.agents import Worktree
from fleetd.store.fleet_rows import decoded
from fleetd.store.journal import Journal

_ALL_OLD = "SELECT min(coalesce(ended_at <= ?, 0)) * count(*) FROM agents AS kin WHERE kin.tree = "


def finished_before(journal: Journal, moment: float, after: int, most: int) -> list[tuple[int, str, bool]]:
    """A page of trunks, each as its number, its id, and whether its whole tree had ended by `moment`."""
    return journal.read(
        f"SELECT number, id, ({_ALL_OLD} trunk.id) FROM agents AS trunk WHERE id = tree AND number > ? "
        "ORDER BY number LIMIT ?",
        *(moment, after, most),
    )


def worktrees_of(journal: Journal, tree: str) -> list[Worktree]:
    rows = journal.read("""SELECT body FROM agents WHERE tree = ? AND instr(body, CAST('"worktree":' AS BLOB))""", tree)
    return [agent.worktree for (body,) in rows if (agent := decoded(journal, body, AgentRecord)).worktree]


def delete_tree(journal: Journal, tree: str, moment: float) -> int:
    """Delete it if all of its agents had ended by `moment`, and return how many it had."""
    agents: int = journal.read(f"{_ALL_OLD} ?", moment, tree)[0][0] or 0
    if agents:
        for table in ("mail", "entries"):
            journal.write(f"DELETE FROM {table} WHERE agent IN (SELECT id FROM agents WHERE tree = ?)", tree)
        for table in ("events", "keys", "checkpoints", "agents"):
            journal.write(f"DELETE FROM {table} WHERE tree = ?", tree)
        journal.write("DELETE FROM trees WHERE id = ?", tree)
    return agents
