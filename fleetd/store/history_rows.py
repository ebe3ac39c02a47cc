"""What only grows in the journal: conversations, events, checkpoints and the bill."""

from msgspec import Struct, json

from fleetd.fleet.costs import Cost
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree_records import Activity
from fleetd.protocol.params import UsageBy
from fleetd.store.fleet_rows import decoded
from fleetd.store.journal import Journal


class CheckpointRow(Struct, frozen=True):
    """`before`, `after` and `undone` are those of format 1. The schema explains the others."""

    number: int
    before: str
    after: str
    undone: bool
    record: str | None
    activities: list[Activity] | None
    first_write: int
    last_write: int


class Span(Struct, frozen=True):
    """One conversation's rows: an agent's entries from the id `opening` to the id `last`, up to the end of `turn`."""

    agent: str
    opening: int
    last: int
    turn: int


class Bill(Struct, frozen=True):
    key: str
    name: str
    requests: int
    input: int
    cost: Cost


class HistoryRows:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def add_entry(self, agent: str, turn: int, body: bytes, *, opens: bool) -> None:
        self._journal.write("INSERT INTO entries VALUES (NULL, ?, ?, ?, ?)", agent, turn, opens, body)

    def span(self, agent: str, turn: int) -> Span | None:
        """Where the conversation is that stood at the end of `turn`."""
        [(opening, last)] = self._journal.read(
            "SELECT (SELECT max(id) FROM entries INDEXED BY entries_opening WHERE agent = ?1 AND opens "
            "AND turn <= ?2), (SELECT max(id) FROM entries WHERE agent = ?1)",
            *(agent, turn),
        )
        return None if opening is None else Span(agent, opening, last, turn)

    def conversation(self, span: Span) -> list[tuple[int, bytes]]:
        query = "SELECT id, body FROM entries WHERE agent = ? AND id BETWEEN ? AND ? AND turn <= ? ORDER BY id"
        return self._journal.read(query, span.agent, span.opening, span.last, span.turn)

    def entries(self, agent: str, after: int, most: int) -> list[tuple[int, bytes]]:
        query = "SELECT id, body FROM entries WHERE agent = ? AND id > ? ORDER BY id LIMIT ?"
        return self._journal.read(query, agent, after, most)

    def add_preamble(self, id: str, body: bytes) -> None:
        self._journal.write("INSERT OR IGNORE INTO preambles VALUES (?, ?)", id, body, key=("preamble", id))

    def preamble(self, id: str) -> bytes:
        rows = self._journal.read("SELECT body FROM preambles WHERE id = ?", id)
        return bytes(rows[0][0]) if rows else b""

    def add_setup(self, tree: str, id: str, body: bytes) -> None:
        self._journal.write("INSERT OR IGNORE INTO setups VALUES (?, ?)", id, body)
        self._journal.write("INSERT INTO tree_setups VALUES (?, ?)", tree, id)

    def setup_id(self, tree: str) -> str | None:
        return next((id for (id,) in self._journal.read("SELECT setup FROM tree_setups WHERE tree = ?", tree)), None)

    def setup(self, id: str) -> bytes:
        return b"".join(body for (body,) in self._journal.read("SELECT body FROM setups WHERE id = ?", id))

    def add_event(self, seq: int, tree: str, lineage: str, body: bytes) -> None:
        self._journal.write("INSERT INTO events VALUES (?, ?, ?, ?)", seq, tree, lineage, body)

    def events(self, tree: str | None, after: int, until: int, most: int) -> list[tuple[int, str, bytes]]:
        """Each as its seq, its agent's lineage and its JSON."""
        query = "SELECT seq, lineage, body FROM events WHERE {} seq > ? AND seq <= ? ORDER BY seq LIMIT ?"
        if tree is None:
            return self._journal.read(query.format(""), after, until, most)
        return self._journal.read(query.format("tree = ? AND"), tree, after, until, most)

    def add_checkpoint(
        self, tree: str, root: str, record: str, writes: tuple[int, int], activities: list[Activity] | None = None
    ) -> None:
        self._journal.write(
            "INSERT INTO checkpoints SELECT ?1, ?2, coalesce(max(number), 0) + 1, '', '', 0, ?3, ?4, ?5, ?6 "
            "FROM checkpoints WHERE tree = ?1 AND root = ?2",
            *(tree, root, record, None if activities is None else json.encode(activities), *writes),
        )

    def checkpoints(self, tree: str, root: str) -> list[CheckpointRow]:
        rows = self._journal.read(
            "SELECT number, before, after, undone, record, activities, first_write, last_write FROM checkpoints "
            "WHERE tree = ? AND root = ? ORDER BY number",
            *(tree, root),
        )
        return [
            CheckpointRow(
                number, old, new, bool(undone), record, body and decoded(self._journal, body, list[Activity]), *writes
            )
            for number, old, new, undone, record, body, *writes in rows
        ]

    def replace_checkpoint(self, tree: str, root: str, number: int, record: str) -> None:
        self._journal.write(
            "UPDATE checkpoints SET record = ?, activities = NULL, before = '', after = '' "
            "WHERE tree = ? AND root = ? AND number = ?",
            *(record, tree, root, number),
        )

    def end_turn(self, agent: AgentRecord, moment: int) -> None:
        self._journal.write("REPLACE INTO turn_ends VALUES (?, ?, ?, ?)", agent.tree, agent.id, agent.turns, moment)

    def turn_end(self, agent: AgentRecord, turn: int) -> int | None:
        query = "SELECT moment FROM turn_ends WHERE tree = ? AND agent = ? AND turn = ?"
        return next((moment for (moment,) in self._journal.read(query, agent.tree, agent.id, turn)), None)

    def inherit_turn_ends(self, parent: AgentRecord, branch: AgentRecord) -> None:
        self._journal.write(
            "INSERT INTO turn_ends SELECT tree, ?, turn, moment FROM turn_ends "
            "WHERE tree = ? AND agent = ? AND turn <= ?",
            *(branch.id, parent.tree, parent.id, branch.turns),
        )

    def snapshots_in_use(self) -> set[str]:
        return {id for row in self._journal.read("SELECT before, after, record FROM checkpoints") for id in row if id}

    def has_unfinished_checkpoint(self) -> bool:
        return bool(self._journal.read("SELECT 1 FROM checkpoints WHERE activities IS NOT NULL LIMIT 1"))

    def add_charge(self, day: str, trunk: AgentRecord, model: str, cost: Cost, input: int) -> None:
        self._journal.write(
            "INSERT INTO usage VALUES (?, ?, ?, ?, 1, ?, ?, ?, ?, ?) ON CONFLICT (day, tree, model) DO UPDATE SET "
            "requests = requests + 1, input = input + excluded.input, tokens = tokens + excluded.tokens, "
            "cached = cached + excluded.cached, pico = pico + excluded.pico, assumed = assumed + excluded.assumed",
            *(day, trunk.id, model, trunk.name, input, cost.tokens, cost.cached, cost.pico, cost.assumed),
        )

    def bills(self, by: UsageBy, since: str) -> list[Bill]:
        rows = self._journal.read(
            f"SELECT {by.value}, name, sum(requests), sum(input), sum(tokens), sum(cached), sum(pico), sum(assumed) "
            f"FROM usage WHERE day >= ? GROUP BY 1 ORDER BY {'day' if by is UsageBy.DAY else 'sum(pico) DESC'}",
            since,
        )
        return [Bill(key, name, requests, input, Cost(*cost)) for key, name, requests, input, *cost in rows]
