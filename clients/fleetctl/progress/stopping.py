"""What ends a run early: Ctrl-C, SIGTERM and `--timeout`.

SIGHUP is left alone on purpose. A closed terminal ends this process, and the tree goes on.
"""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any

from fleetctl.exits import Exit
from fleetctl.session.first_of import first_of
from fleetctl.term import screen
from fleetctl.term.screen import STDERR
from fleetd.protocol.agents import Agent
from fleetd_client.async_client import AsyncClient

_SIGNALS = {signal.SIGINT: Exit.INTERRUPTED, signal.SIGTERM: Exit.CANCELLED}


class StopRequest:
    """Make this before the spawn, so that a signal that comes just after the spawn still cancels the tree."""

    def __init__(self, timeout: float | None) -> None:
        self.status: Exit | None = None
        self._asked = asyncio.Event()
        loop = asyncio.get_running_loop()
        for number, status in _SIGNALS.items():
            loop.add_signal_handler(number, self._ask, status)
        if timeout is not None:
            loop.call_later(timeout, self._ask, Exit.TIMED_OUT)

    def _ask(self, status: Exit) -> None:
        if self.status is None:
            self.status = status
            self._asked.set()
        elif status is Exit.INTERRUPTED:
            # A second Ctrl-C stops waiting for the daemon to confirm.
            raise KeyboardInterrupt

    async def asked(self) -> None:
        await self._asked.wait()


async def until_stopped(fleet: AsyncClient, id: str, stop: StopRequest, work: Coroutine[Any, Any, Agent]) -> Agent:
    """Return the result of `work`. If a stop is requested first, cancel the agent and return its final state."""
    if (agent := await first_of(work, stop.asked())) is not None:
        stop.status = None
        return agent
    if stop.status is Exit.INTERRUPTED and STDERR.is_terminal:
        screen.err("")
    await fleet.cancel(id)
    return await fleet.get(id)
