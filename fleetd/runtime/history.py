"""Conversations in the journal: adding to them, loading them, and sharing them with a fork."""

from collections.abc import Sequence
from weakref import WeakValueDictionary

from msgspec.structs import replace

from fleetd.fleet.clock import Clock
from fleetd.fleet.records import AgentRecord
from fleetd.model import inheritance
from fleetd.model.conversation import Conversation, Preamble
from fleetd.model.entries import Entry, Origin, Role, encode
from fleetd.store.fleet_rows import decoded
from fleetd.store.history_rows import HistoryRows, Span
from fleetd.store.journal import Journal

_PAGE = 200
_PAGE_BYTES = 2_000_000


class History:
    """A conversation that goes on from another stores no copy of it. Its opening has an `Origin` instead.

    Stored entries never change, and a tree's are deleted only all together, so an origin always gives the same entries.
    """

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

    def reopen(self, agent: AgentRecord, preamble: Preamble) -> Conversation:
        """Begin a conversation that holds all of the present one, adapted to another view or model."""
        span = self._find(agent, agent.turns)
        origin = Origin(span.agent, span.opening, span.last, span.turn, agent.turns, False, False) if span else None
        self._rows.add_preamble(preamble.id, preamble.body)
        self.add(agent, Entry(Role.OPENING, text=preamble.id, origin=origin))
        return self._conversation(self.entries(agent))

    def entries(self, agent: AgentRecord, turn: int | None = None) -> list[Entry]:
        """The present conversation, or the one that stood at the end of `turn`. It starts with its opening."""
        span = self._find(agent, agent.turns if turn is None else turn)
        return self._read(span)[0] if span else []

    def page(self, agent: AgentRecord, after: int) -> tuple[list[tuple[int, Entry]], Entry | None]:
        """One page of all that the agent's conversations have held, with ids, and the entry that follows the page."""
        page: list[tuple[int, Entry]] = []
        size = 0
        for row, body in self._rows.entries(agent.id, after, _PAGE + 1):
            stored = decoded(self._journal, body, Entry)
            for id, entry in self._inherited(agent, row) if stored.origin and stored.inherited else [(row, stored)]:
                if len(page) == _PAGE or size > _PAGE_BYTES:
                    return page, entry
                if id > after:
                    page.append((id, entry))
                    size += sum(map(len, entry.blocks))
        return page, None

    def load(self, agent: AgentRecord) -> Conversation | None:
        entries = self.entries(agent)
        return self._conversation(entries) if entries else None

    def _conversation(self, entries: list[Entry]) -> Conversation:
        conversation = Conversation(self._preamble(entries[0].text))
        last_response = next((entry for entry in reversed(entries) if entry.role is Role.ASSISTANT), None)
        for entry in entries:
            conversation.append(entry, None if entry is last_response else [])
        return conversation

    def fork(
        self,
        parent: AgentRecord,
        child: AgentRecord,
        preamble: Preamble,
        *,
        turn: int | None = None,
        without_last_response: bool = False,
        unread: Sequence[Entry] = (),
    ) -> None:
        """Start the child with the parent's conversation up to the end of `turn`, and then with the `unread` mail.

        `preamble` is the one that the child's own view gives.
        """
        self._rows.add_preamble(preamble.id, preamble.body)
        opening = Entry(Role.OPENING, text=preamble.id, inherited=True)
        if span := self._find(parent, parent.turns if turn is None else turn):
            theirs = self._entry(span.agent, span.opening)
            is_current = parent.made_for is None and theirs.turn >= parent.switched_in  # `parent.model` wrote it
            is_same = theirs.text == preamble.id and parent.model == child.model and is_current
            opening.turn = theirs.turn
            opening.origin = Origin(
                span.agent, span.opening, span.last, span.turn, child.turns, without_last_response, is_same
            )
        for entry in [opening, *inheritance.inherit(list(unread), None)]:
            entry.turn = min(entry.turn, child.turns)
            self._rows.add_entry(child.id, entry.turn, encode(entry), opens=entry is opening)

    def _find(self, agent: AgentRecord, turn: int) -> Span | None:
        for id in reversed(agent.lineage_ids):
            if span := self._rows.span(id, turn):
                return span
            # A branch of a compacted conversation starts at the summary. The turns before that are its parent's.
            first = self._rows.entries(id, 0, 1)
            if not first or not decoded(self._journal, first[0][1], Entry).inherited:
                break
        return None

    def _entry(self, agent: str, id: int) -> Entry:
        return decoded(self._journal, self._rows.entries(agent, id - 1, 1)[0][1], Entry)

    def _read(self, span: Span) -> tuple[list[Entry], list[int]]:
        """A conversation with its origins filled in, and the ids of all the rows that it was made from, in order."""
        parts: list[tuple[Span, list[Entry]]] = []
        ids: list[int] = []
        while True:
            if not (rows := self._rows.conversation(span)):
                raise self._journal.explain(LookupError("a conversation has lost the one that it goes on from"))
            parts.append((span, [decoded(self._journal, body, Entry) for _, body in rows]))
            ids += (id for id, _ in rows)
            if (origin := parts[-1][1][0].origin) is None:
                break
            span = Span(origin.agent, origin.opening, origin.last, origin.turn)
        history: list[Entry] = []
        for span, (opening, *own) in reversed(parts):
            shared = self._shared(opening, opening.origin, history) if opening.origin else []
            history = [opening, *(entry for entry in shared if entry.turn <= span.turn), *own]
        return history, sorted(ids)

    def _shared(self, opening: Entry, origin: Origin, history: list[Entry]) -> list[Entry]:
        """The entries that an opening stands for. `history` is the conversation that its origin names."""
        tools = None if origin.is_same_view else self._preamble(opening.text).tool_names()
        if not opening.inherited:  # The agent itself goes on, after a change of its view or its model.
            adapted = inheritance.adapted([entry for entry in history if entry.blocks], tools or set())
            return [replace(entry, carried=True, cost=None, at=opening.at, turn=opening.turn) for entry in adapted]
        part = inheritance.answered_part(history, without_last_response=origin.without_last_response)
        copies = inheritance.inherit(part, tools)
        for entry in copies:
            entry.turn = min(entry.turn, origin.highest_turn)
        return copies

    def _inherited(self, agent: AgentRecord, opening: int) -> list[tuple[int, Entry]]:
        """A fork's first row as the entries that it stands for.

        A cursor needs rising ids, so they borrow those of the rows that they come from. The last has the row's own.
        """
        history, ids = self._read(Span(agent.id, opening, opening, agent.turns))
        entries = history[1:] or history
        return list(zip([*ids[: len(entries) - 1], opening], entries, strict=True))

    def _preamble(self, id: str) -> Preamble:
        preamble = self._preambles.get(id)
        if preamble is None:
            if not (body := self._rows.preamble(id)):
                raise self._journal.explain(LookupError("a conversation has lost its system prompt"))
            preamble = self._preambles[id] = Preamble(id, body)
        return preamble
