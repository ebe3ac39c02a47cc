"""What ends a run early: Ctrl-C, SIGTERM and `--timeout`.

SIGHUP is left alone on purpose. A closed terminal ends this process, and the tree goes on.
"""

import asyncio
import signal

from fleetctl.exits import Exit

_SIGNALS = {signal.SIGINT: Exit.INTERRUPTED, signal.SIGTERM: Exit.CANCELLED}


class Stop:
    """Make it before the spawn, so that no signal can fall between a tree's birth and the means to cancel it."""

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
