"""Finding out which files a turn changed, for the chat and the editor, which both say so when the turn ends."""

from fleetd.protocol.agents import Access
from fleetd.protocol.events import ToolCallEvent
from fleetd.protocol.results import Changes
from fleetd_client.async_client import AsyncClient
from fleetd_client.feed import Event
from fleetd_client.state import TreeState

_CANNOT_WRITE = ("read", "glob", "grep", "agents", "amnemon", "mnemon", "message", "reply")


class TurnChanges:
    """It asks the daemon for a diff only if a tool that can write has run since the last time it asked."""

    def __init__(self, fleet: AsyncClient, state: TreeState) -> None:
        self._fleet, self._state = fleet, state
        self._may_have_written = state.root.turns > 0
        self._reported: tuple[int | None, list[str]] = None, []

    def note(self, item: Event) -> None:
        """Call this with each item of the stream."""
        if isinstance(item, ToolCallEvent) and item.name not in _CANNOT_WRITE and self._state.includes(item.agent):
            self._may_have_written = True

    async def take(self) -> Changes | None:
        """Return the changes of the last turn that made any, unless an earlier call has returned them."""
        if not (self._may_have_written and self._state.root.access is Access.WRITE):
            return None
        self._may_have_written = False
        changes = await self._fleet.diff(self._state.root_id, patch=False)
        before, self._reported = self._reported, (changes.checkpoint, changes.lost)
        return None if self._reported == before or changes.undone else changes
