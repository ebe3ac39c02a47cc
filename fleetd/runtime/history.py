"""Conversations in the journal: adding to them, loading them, and copying them for a fork."""

from weakref import WeakValueDictionary

from fleetd.fleet.clock import Clock
from fleetd.fleet.records import AgentRecord
from fleetd.model import inheritance
from fleetd.model.conversation import Conversation, Preamble
from fleetd.model.entries import Entry, Role, encode
from fleetd.store.fleet_rows import decoded
from fleetd.store.history_rows import HistoryRows
from fleetd.store.journal import Journal

_PAGE = 200
_PAGE_BYTES = 2_000_000


class History:
    def __init__(self, journal: Journal, rows: HistoryRows, clock: Clock) -> None:
        self._journal, self._rows, self._clock = journal, rows, clock
        self._preambles: WeakValueDictionary[str, Preamble] = WeakValueDictionary()

    def add(self, agent: AgentRecord, entry: Entry) -> None:
        if entry.carried or not entry.inherited:
            entry.at, entry.turn = self._clock.wall(), agent.turns
        self._rows.add_entry(agent.id, entry.turn, encode(entry), opens=entry.role is Role.OPENING)

    def begin(self, agent: AgentRecord, preamble: Preamble, *, summarised: bool = False) -> Conversation:
        self._rows.add_preamble(preamble.id, preamble.body)
        self.add(agent, Entry(Role.OPENING, text=preamble.id, carried=summarised))
        return Conversation(self._preambles.setdefault(preamble.id, preamble))

    def entries(self, agent: AgentRecord, turn: int | None = None) -> list[Entry]:
        """The present conversation, or the one that stood at the end of `turn`. It starts with its opening."""
        turn = agent.turns if turn is None else turn
        for id in reversed(agent.lineage_ids):
            if bodies := self._rows.conversation(id, turn):
                return [decoded(self._journal, body, Entry) for body in bodies]
            # A branch of a compacted conversation starts at the summary. The turns before that are its parent's.
            first = self._rows.entries(id, 0, 1)
            if not first or not decoded(self._journal, first[0][1], Entry).inherited:
                break
        return []

    def page(self, agent: AgentRecord, after: int) -> tuple[list[tuple[int, Entry]], Entry | None]:
        """One page of all that the agent's conversations have held, with ids, and the entry that follows the page."""
        page: list[tuple[int, Entry]] = []
        size = 0
        for id, body in self._rows.entries(agent.id, after, _PAGE + 1):
            entry = decoded(self._journal, body, Entry)
            if len(page) == _PAGE or size > _PAGE_BYTES:
                return page, entry
            page.append((id, entry))
            size += len(body)
        return page, None

    def load(self, agent: AgentRecord) -> Conversation | None:
        entries = self.entries(agent)
        if not entries:
            return None
        conversation = Conversation(self._preamble(entries[0].text))
        last_response = next((entry for entry in reversed(entries) if entry.role is Role.ASSISTANT), None)
        for entry in entries:
            conversation.append(entry, None if entry is last_response else [])
        return conversation

    def fork(self, parent: AgentRecord, child: AgentRecord, preamble: Preamble, history: list[Entry]) -> None:
        """`history` is the parent's, from its opening. `preamble` is the one that the child's own view gives."""
        is_current = parent.made_for is None and history[0].turn >= parent.switched_in  # `parent.model` wrote it
        same = history[0].text == preamble.id and parent.model == child.model and is_current
        self._rows.add_preamble(preamble.id, preamble.body)
        inherited = inheritance.inherit(history[1:], None if same else preamble.tool_names())
        for entry in [Entry(Role.OPENING, text=preamble.id, turn=history[0].turn, inherited=True), *inherited]:
            entry.turn = min(entry.turn, child.turns)
            self._rows.add_entry(child.id, entry.turn, encode(entry), opens=entry.role is Role.OPENING)

    def _preamble(self, id: str) -> Preamble:
        preamble = self._preambles.get(id)
        if preamble is None:
            if not (body := self._rows.preamble(id)):
                raise self._journal.explain(LookupError("a conversation has lost its system prompt"))
            preamble = self._preambles[id] = Preamble(id, body)
        return preamble
