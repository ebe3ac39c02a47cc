"""Timers for what a chat keeps between its turns, until it has been idle for too long."""

from asyncio import TimerHandle
from collections.abc import Callable

from fleetd.runtime.clock import SystemClock


class IdleTimers:
    def __init__(self, clock: SystemClock) -> None:
        self._clock = clock
        self._set: dict[str, TimerHandle] = {}

    def start(self, id: str, seconds: float, expire: Callable[[], None]) -> None:
        """A timer that is already running goes on as it is."""

        def fire() -> None:
            del self._set[id]
            expire()

        if id not in self._set:
            self._set[id] = self._clock.call_later(seconds, fire)

    def cancel(self, id: str) -> None:
        if timer := self._set.pop(id, None):
            timer.cancel()
