"""Each tree's set-up: read when the tree starts, and then kept in the journal. Equal set-ups are stored once."""

import hashlib
from functools import lru_cache

import msgspec

from fleetd.store.fleet_rows import decoded
from fleetd.store.history_rows import HistoryRows
from fleetd.store.journal import Journal
from fleetd.workspace.setup.found import Setup

_IN_MEMORY = 8


class Setups:
    def __init__(self, journal: Journal, rows: HistoryRows) -> None:
        self._journal, self._rows = journal, rows
        self._by_id = lru_cache(_IN_MEMORY)(self._load)

    def keep(self, tree: str, setup: Setup) -> None:
        body = msgspec.json.encode(setup)
        self._rows.add_setup(tree, hashlib.sha256(body).hexdigest()[:32], body)

    def of(self, tree: str) -> Setup:
        return self._by_id(id) if (id := self._rows.setup_id(tree)) else Setup()

    def _load(self, id: str) -> Setup:
        return decoded(self._journal, self._rows.setup(id), Setup)
