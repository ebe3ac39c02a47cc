"""When the journal is synced. Changes from many agents share one sync, and nobody is told of a change before it."""

import asyncio
from typing import Protocol

import structlog

from fleetd.runtime.clock import SystemClock
from fleetd.store.journal import Journal, JournalError

LINGER = 0.025
"""Delay a sync this long when nobody is waiting for it, so that several changes share one. Streamed text goes out at
the same pace."""

RETRY = 1.0
log = structlog.get_logger()


class Listener(Protocol):
    def before_sync(self) -> None: ...

    def after_sync(self) -> None: ...

    def on_stall(self) -> None: ...


class Syncer:
    """A sync runs only from the event loop, so all that happens between two awaits is one transaction."""

    def __init__(self, journal: Journal, clock: SystemClock, listener: Listener) -> None:
        self.stall: JournalError | None = None
        self._journal, self._clock, self._listener = journal, clock, listener
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._waiters: list[asyncio.Future[None]] = []
        self._sync_is_queued = False
        journal.on_failure = self._stalled

    def later(self) -> None:
        if self._timer is None and not self._sync_is_queued and self.stall is None:
            self._timer = self._loop.call_later(LINGER, self.sync)

    async def or_fail(self) -> None:
        """Return once everything so far is on disk, or raise why it cannot be."""
        if self.stall is None and self._journal.dirty:
            await self._next_attempt()
        if self.stall is not None:
            raise self.stall.with_traceback(None)

    async def durable(self) -> None:
        """Return once everything so far is on disk, however long a full disk makes that take."""
        if self.stall is not None or self._journal.dirty:
            await self._next_attempt()
        while self.stall is not None:
            await self._next_attempt()

    def _next_attempt(self) -> asyncio.Future[None]:
        if not self._sync_is_queued and self.stall is None:
            self._sync_is_queued = True
            self._loop.call_soon(self.sync)
        self._waiters.append(waiter := self._loop.create_future())
        return waiter

    def sync(self) -> None:
        self.close()
        self._sync_is_queued = False
        self._listener.before_sync()
        try:
            self._journal.commit()
        except JournalError:
            pass  # The journal has already reported this to `_stalled`.
        else:
            if self.stall is not None:
                self.stall = None
                log.info("the journal can be written again, and work goes on")
            self._listener.after_sync()
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)

    def _stalled(self, error: JournalError) -> None:
        first, self.stall = self.stall is None, error
        if first:
            log.critical(error.message)
            self._listener.on_stall()
        self.close()
        if self._journal.damage is None:
            self._timer = self._clock.call_later(RETRY, self.sync)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
