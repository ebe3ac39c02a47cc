"""Numbers that never repeat, even across a crash."""

from collections.abc import Iterator

from fleetd.store.journal import Journal

_BLOCK = 1000


class Counter(Iterator[int]):
    """It claims a block at a time, so that few commits pay for it. A restart skips the rest of a block."""

    def __init__(self, journal: Journal, name: str) -> None:
        self._journal, self._name = journal, name
        self._claimed: int = journal.read("SELECT value FROM meta WHERE name = ?", name)[0][0]
        self.last: int = self._claimed

    def __next__(self) -> int:
        self.last += 1
        if self.last > self._claimed:
            self._claimed += _BLOCK
            self._journal.write("UPDATE meta SET value = ? WHERE name = ?", self._claimed, self._name)
        return self.last
