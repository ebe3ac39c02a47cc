"""The live tree, as the display of an attached run."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fleetctl.progress.display import Lines
from fleetctl.term.region import Picture, Region
from fleetctl.term.screen import Screen
from fleetctl.term.tree_table import frame
from fleetd.protocol.durations import format_duration
from fleetd_client.feed import Event
from fleetd_client.state import Board, Tally


class Pinned(Lines):
    """A picture that stays below the notes, and makes way for a question."""

    def __init__(self, on: Screen, picture: Picture) -> None:
        super().__init__()
        self.region = Region(on, picture)

    def write(self, text: str) -> None:
        self.region.print(text)

    @asynccontextmanager
    async def aside(self) -> AsyncIterator[None]:
        self.region.hide(True)
        try:
            async with super().aside():
                yield
        finally:
            self.region.hide(False)

    def close(self) -> None:
        self.region.close()


class LiveTree(Pinned):
    def __init__(self, on: Screen) -> None:
        super().__init__(on, self._picture)
        self._on = on
        self._tally = Tally()
        self._began = time.monotonic()
        self._tick()

    def show(self, event: Event, board: Board) -> None:
        self._tally = board
        self.region.refresh()

    def close(self) -> None:
        self._clock.cancel()
        super().close()

    def _tick(self) -> None:
        self.region.refresh()
        self._clock: asyncio.TimerHandle = asyncio.get_running_loop().call_later(1, self._tick)

    def _picture(self, width: int, height: int) -> list[str]:
        tally, elapsed = self._tally, format_duration(int(time.monotonic() - self._began))
        return frame(tally.agents, tally.wallets, self._on, width, height, elapsed=elapsed) if tally.agents else []
