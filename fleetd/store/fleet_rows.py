"""Trees, agents, mail and keys in the journal."""

from functools import partial
from typing import TypeVar

import msgspec

from fleetd.fleet.records import AgentRecord, Letter
from fleetd.fleet.tree import Tree, Uncommitted
from fleetd.fleet.tree_records import McpToolRecord, TreeRecord
from fleetd.protocol.agents import Kind, Worktree
from fleetd.protocol.results import Source
from fleetd.store.journal import Journal

T = TypeVar("T")
_encode = msgspec.json.Encoder().encode
_PAGE_BYTES = 4_000_000
_PAGE_LETTERS = 1_000
_ALL_OLD = "SELECT min(coalesce(ended_at <= ?, 0)) * count(*) FROM agents AS kin WHERE kin.tree = "


def decoded(journal: Journal, body: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise journal.explain(error) from error


def _encode_tree(record: TreeRecord) -> bytes:
    return _encode(msgspec.structs.replace(record, mcp_tools=None) if record.mcp_tools_apart else record)


class FleetRows:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._stored: dict[str, bool] = {}  # for the agents in memory that have a row, whether it is listed as open

    def save(self, tree: Tree, changes: Uncommitted) -> None:
        write = self._journal.write
        if changes.tree:
            record = tree.record
            unfinished = bool(record.snapshots or record.worktrees)
            write(
                "INSERT INTO trees VALUES (?, ?, ?) "
                "ON CONFLICT (id) DO UPDATE SET unfinished = excluded.unfinished, body = excluded.body",
                *(tree.id, unfinished, partial(_encode_tree, record)),
                key=("tree", tree.id),
            )
        if changes.mcp_tools:
            write("REPLACE INTO mcp_tools VALUES (?, ?)", tree.id, _encode(tree.record.mcp_tools))
        for agent in changes.agents.values():
            self._save_agent(agent)
        for letter in changes.posted:
            write("INSERT INTO mail VALUES (?, ?, ?)", letter.id, letter.to, _encode(letter))
        for letter in changes.taken:
            write("DELETE FROM mail WHERE id = ?", letter.id)

    def _save_agent(self, agent: AgentRecord) -> None:
        write, is_open = self._journal.write, agent.is_open
        if agent.id not in self._stored:
            names = (agent.id, agent.tree, agent.lineage, agent.name)
            write("INSERT INTO agents VALUES (?, ?, ?, ?, ?, NULL, '')", agent.number, *names)
        update = "UPDATE agents SET ended_at = ?, body = ? WHERE number = ?"
        write(update, agent.ended_at, partial(_encode, agent), agent.number, key=agent.id)
        if self._stored.get(agent.id) != is_open:
            self._stored[agent.id] = is_open
            listing = "REPLACE INTO open_agents VALUES (?)" if is_open else "DELETE FROM open_agents WHERE number = ?"
            write(listing, agent.number)

    def loaded(self, agent: AgentRecord) -> list[Letter]:
        """Note that a stored agent is in memory now, and return the letters that memory holds for it."""
        self._stored[agent.id] = agent.is_open
        if agent.kind is Kind.GUEST:
            # Before 3.38, SQLite may lack the JSON functions. In a letter's own text, these quotes would be escaped.
            return self._letters(agent, "NOT instr(body, ?)", f'"source":"{Source.OUTCOME.value}"'.encode())
        return self._letters(agent)

    def oldest_mail(self, agent: AgentRecord) -> list[Letter]:
        """A page of its inbox, up to and including the letter that fills the page."""
        query = "SELECT id, length(body) FROM mail WHERE agent = ? ORDER BY id LIMIT ?"
        last, room = 0, _PAGE_BYTES
        for id, size in self._journal.read(query, agent.id, _PAGE_LETTERS):
            if room > 0:
                last, room = id, room - size
        return self._letters(agent, "id <= ?", last)

    def _letters(self, agent: AgentRecord, where: str = "1", *values: object) -> list[Letter]:
        rows = self._journal.read(f"SELECT body FROM mail WHERE agent = ? AND {where} ORDER BY id", agent.id, *values)
        return [decoded(self._journal, body, Letter) for (body,) in rows]

    def unloaded(self, agent: AgentRecord) -> None:
        del self._stored[agent.id]

    def tree(self, id: str) -> TreeRecord:
        rows = self._journal.read("SELECT body FROM trees WHERE id = ?", id)
        record = decoded(self._journal, rows[0][0] if rows else b"", TreeRecord)
        if record.mcp_tools_apart:
            rows = self._journal.read("SELECT body FROM mcp_tools WHERE tree = ?", id)
            tools = decoded(self._journal, rows[0][0] if rows else b"", list[McpToolRecord])
            return msgspec.structs.replace(record, mcp_tools=tools)
        return record

    def agent(self, id: str) -> AgentRecord | None:
        rows = self._journal.read("SELECT body FROM agents WHERE id = ?", id)
        return decoded(self._journal, rows[0][0], AgentRecord) if rows else None

    def to_recover(self) -> list[str]:
        """The open agents, and the trunks of trees whose last turn is not yet wrapped up."""
        rows = self._journal.read(
            "SELECT id FROM open_agents CROSS JOIN agents USING (number) UNION SELECT id FROM trees WHERE unfinished"
        )
        return [id for (id,) in rows]

    def named(self, name: str, tree: str | None) -> list[tuple[str, bool]]:
        """Ids, each with whether it is live: live ones first, then the newest."""
        return self._journal.read(
            "SELECT id, ended_at IS NULL AS live FROM agents WHERE name = ?1 AND (?2 IS NULL OR tree = ?2) "
            "ORDER BY live DESC, number DESC LIMIT 6",
            *(name, tree),
        )

    def starting(self, prefix: str, tree: str | None) -> list[tuple[str, bool]]:
        return self._journal.read(
            "SELECT id, ended_at IS NULL AS live FROM agents WHERE id BETWEEN ?1 AND ?1 || '~' "
            "AND (?2 IS NULL OR +tree = ?2) ORDER BY live DESC, number DESC LIMIT 6",
            *(prefix, tree),
        )

    def keyed(self, key: str) -> str | None:
        rows = self._journal.read("SELECT agent FROM keys WHERE key = ?", key)
        return rows[0][0] if rows else None

    def save_key(self, key: str, tree: str, agent: str) -> None:
        self._journal.write("INSERT INTO keys VALUES (?, ?, ?)", key, tree, agent)

    def finished_before(self, moment: float, after: int, most: int) -> list[tuple[int, str, bool]]:
        """A page of trunks, each as its number, its id, and whether its whole tree had ended by `moment`."""
        return self._journal.read(
            f"SELECT number, id, ({_ALL_OLD} trunk.id) FROM agents AS trunk WHERE id = tree AND number > ? "
            "ORDER BY number LIMIT ?",
            *(moment, after, most),
        )

    def last_end(self, tree: str) -> float:
        """When an agent of the tree last ended, or 0."""
        return float(self._journal.read("SELECT coalesce(max(ended_at), 0) FROM agents WHERE tree = ?", tree)[0][0])

    def worktrees_of(self, tree: str) -> list[Worktree]:
        query = """SELECT body FROM agents WHERE tree = ? AND instr(body, CAST('"worktree":' AS BLOB))"""
        rows = self._journal.read(query, tree)
        return [agent.worktree for (body,) in rows if (agent := decoded(self._journal, body, AgentRecord)).worktree]

    def delete_tree(self, tree: str, moment: float) -> int:
        """Delete it if all of its agents had ended by `moment`, and return how many it had.

        The bill stays, so that `usage` and the daily limit stay true.
        """
        agents: int = self._journal.read(f"{_ALL_OLD} ?", moment, tree)[0][0] or 0
        if agents:
            for table in ("mail", "entries"):
                self._journal.write(f"DELETE FROM {table} WHERE agent IN (SELECT id FROM agents WHERE tree = ?)", tree)
            self._journal.write(
                "DELETE FROM setups WHERE id = (SELECT setup FROM tree_setups WHERE tree = ?1) "
                "AND NOT EXISTS (SELECT 1 FROM tree_setups WHERE setup = setups.id AND tree != ?1)",
                tree,
            )
            for table in ("events", "keys", "checkpoints", "turn_ends", "said", "agents", "tree_setups", "mcp_tools"):
                self._journal.write(f"DELETE FROM {table} WHERE tree = ?", tree)
            self._journal.write("DELETE FROM trees WHERE id = ?", tree)
            # SQLite gives the ids of the newest entries out again, and a search must look at their successors.
            self._journal.write(
                "UPDATE meta SET value = min(value, (SELECT coalesce(max(id), 0) FROM entries)) WHERE name = 'said'"
            )
        return agents
