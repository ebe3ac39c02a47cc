"""The end of a replayed conversation, for a person who comes back to it."""

from collections import deque

from fleetctl.chat import rows
from fleetd.protocol import events
from fleetd.protocol.agents import Agent
from fleetd_client.feed import Event

_MOST_ITEMS = 30


class Recap:
    def __init__(self) -> None:
        self._ended_turns: list[int] = []
        self._items: deque[tuple[int, Event]] = deque(maxlen=_MOST_ITEMS)  # each with the number of earlier turns
        self._count = 0

    def add(self, item: Event) -> None:
        if isinstance(item, events.TurnEndedEvent):
            self._ended_turns.append(item.turn)
        elif isinstance(item, events.SaidEvent) or rows.of_item(item):  # Markdown is slow, so it is rendered last.
            self._items.append((len(self._ended_turns), item))
            self._count += 1

    def last_turns(self, agent: Agent, turns: int) -> list[str]:
        shown = [(ended, item) for ended, item in self._items if ended > self._items[-1][0] - turns]
        found = rows.remark(f"The earlier part is in `fleetctl log {agent.id}`.") if len(shown) < self._count else []
        for index, (ended, item) in enumerate(shown):
            if index and ended != shown[index - 1][0]:
                found += ["", *rows.turn(self._ended_turns[shown[index - 1][0]])]
            found += rows.of_item(item)
        return found
