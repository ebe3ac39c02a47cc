"""The queries behind `agents`: a page of agents, and the filters that choose them."""

import sqlite3
from contextlib import closing
from pathlib import PurePosixPath

from msgspec import Struct, json

from fleetd.fleet.records import AgentRecord
from fleetd.protocol.agents import Kind
from fleetd.store import opening
from fleetd.store.fleet_rows import decoded
from fleetd.store.journal import Journal

_PAGE_BYTES = 4_000_000


class Scope(Struct, frozen=True, kw_only=True):
    """What an index can select: agents oldest first, or trunks newest first, that come after the number `after`."""

    top: AgentRecord | None
    ended: bool
    trunks: bool
    after: int | None


class Filter(Struct, frozen=True, kw_only=True):
    """What can take a look at every agent in a scope. `folder` is a real path."""

    folder: str | None = None
    subfolders: bool = True
    kind: Kind | None = None
    said: bytes | None = None  # folded as the index is. For a trunk in a list of trunks, its whole tree counts


def _query(scope: Scope, columns: str, conditions: list[str], values: list[object]) -> tuple[str, list[object]]:
    source = "agents" if scope.ended or scope.top else "open_agents CROSS JOIN agents USING (number)"
    where = ["number < ?" if scope.trunks else "number > ?"]
    own: list[object] = [(2**62 if scope.trunks else 0) if scope.after is None else scope.after]
    if scope.top:
        where.append("tree = ? AND instr(lineage, ?) = 1")
        own += [scope.top.tree, scope.top.lineage]
    where += ["id = tree"] * scope.trunks + ["ended_at IS NULL"] * (not scope.ended) + conditions
    order = "DESC" if scope.trunks else "ASC"
    return f"SELECT {columns} FROM {source} WHERE {' AND '.join(where)} ORDER BY number {order}", own + values


def page(journal: Journal, scope: Scope, most: int, among: list[int] | None = None) -> tuple[list[AgentRecord], bool]:
    """Return the first agents of the scope, or those of them whose numbers are `among`, and whether there are more."""
    conditions = [] if among is None else [f"number IN ({', '.join(map(str, among))})"]
    query, values = _query(scope, "body", conditions, [])
    rows, agents, size = journal.read(f"{query} LIMIT {most + 1}", *values), [], 0
    for (body,) in rows[:most]:
        agents.append(decoded(journal, body, AgentRecord))
        if (size := size + len(body)) > _PAGE_BYTES:
            break
    return agents, len(rows) > len(agents)


def matching(path: str, scope: Scope, wanted: Filter, most: int) -> dict[int, int]:
    """The numbers of the first agents that pass the filter, as of the last commit, each with the entry that matched.

    This can read every row, so it has a connection of its own, and belongs in a thread. SQLite may lack the JSON
    functions, so it only looks for the bytes that a match must hold, and what it finds is decoded here.
    """
    trunk = "(SELECT trunk.body FROM agents AS trunk WHERE trunk.id = agents.tree)" if not scope.trunks else "body"
    conditions, values = list[str](), list[object]()
    if wanted.kind is not None:
        conditions.append("instr(body, ?)")
        values.append(b'"kind":' + json.encode(wanted.kind))
    if wanted.folder is not None:
        # The folder of a run in a worktree is stored in two parts, so its whole path is not among the bytes.
        conditions.append(f"(instr({trunk}, ?) OR instr({trunk}, ?))")
        values += [json.encode(wanted.folder)[:-1], b'"worktree":']
    entry = "0"
    if wanted.said is not None:
        whose = "said.tree = agents.tree" + " AND said.agent = agents.id" * (not scope.trunks)
        entry = f"(SELECT min(entry) FROM said WHERE {whose} AND instr(text, X'{wanted.said.hex()}'))"
        conditions.append(f"{entry} IS NOT NULL")
    found: dict[int, int] = {}
    with closing(opening.read_only(path)) as db:
        rows = db.execute(*_query(scope, f"number, body, {trunk}, {entry}", conditions, values))
        for number, body, trunks_body, matched in rows:
            if _passes(wanted, body, trunks_body):
                found[number] = matched
                if len(found) == most:
                    break
    return found


def _passes(wanted: Filter, body: bytes, trunks_body: bytes) -> bool:
    if wanted.kind is not None and json.decode(body, type=AgentRecord).kind is not wanted.kind:
        return False
    if wanted.folder is None:
        return True
    trunk = json.decode(trunks_body, type=AgentRecord)
    if not wanted.subfolders:
        return wanted.folder in (trunk.folder, trunk.cwd)
    return any(PurePosixPath(place).is_relative_to(wanted.folder) for place in (trunk.folder, trunk.cwd))


def entry(db: sqlite3.Connection, id: int) -> tuple[str, bytes] | None:
    """Its agent and its body."""
    return next(db.execute("SELECT agent, body FROM entries WHERE id = ?", (id,)), None)


def first_instruction(db: sqlite3.Connection, agent: str) -> bytes | None:
    query = "SELECT body FROM entries WHERE agent = ? AND instr(body, ?) AND NOT instr(body, ?) ORDER BY id LIMIT 1"
    return next((body for (body,) in db.execute(query, (agent, b'"keep":true', b'"inherited":true'))), None)
