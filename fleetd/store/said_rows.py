"""The index of a search. `store/listing.py` has the query that uses it."""

from fleetd.store.journal import Journal

_BATCH = 200
_BATCH_BYTES = 1_000_000
_TOOL_RESULT = b'{"role":"user","blocks":[{"type":"tool_result"'


class SaidRows:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def newest_entry(self) -> int:
        return int(self._journal.read("SELECT coalesce(max(id), 0) FROM entries")[0][0])

    def take_unindexed(self, newest: int) -> list[tuple[int, str, str, bytes | None]]:
        """The next entries, each as its id, its tree, its agent and its body, which is None for a tool's result.

        They count as indexed from now on, so add them before the next await.
        """
        read = self._journal.read
        first = last = read("SELECT value FROM meta WHERE name = 'said'")[0][0]
        room = _BATCH_BYTES
        for id, size in read(
            "SELECT id, length(body) FROM entries WHERE id > ? AND id <= ? ORDER BY id LIMIT ?", first, newest, _BATCH
        ):
            if room > 0:
                last, room = id, room - size
        if last == first:
            return []
        rows = read(
            "SELECT entries.id, tree, agent, "
            "CASE substr(entries.body, 1, length(?1)) WHEN ?1 THEN NULL ELSE entries.body END "
            "FROM entries CROSS JOIN agents ON agents.id = agent WHERE entries.id > ?2 AND entries.id <= ?3",
            *(_TOOL_RESULT, first, last),
        )
        self._journal.write("UPDATE meta SET value = ? WHERE name = 'said'", last)
        return rows

    def add(self, entry: int, tree: str, agent: str, text: bytes) -> None:
        self._journal.write("INSERT INTO said VALUES (?, ?, ?, ?)", entry, tree, agent, text)
