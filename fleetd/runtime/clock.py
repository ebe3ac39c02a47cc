"""The real clock. Tests put a fake one in its place."""

import asyncio
import time
from collections.abc import Callable
from datetime import date


class SystemClock:
    def monotonic(self) -> float:
        return time.monotonic()

    def wall(self) -> float:
        return time.time()

    def today(self) -> str:
        return date.fromtimestamp(self.wall()).isoformat()

    def call_later(self, seconds: float, callback: Callable[[], object]) -> asyncio.TimerHandle:
        # uvloop counts whole milliseconds and may fire just early, which would cost a second timer.
        return asyncio.get_running_loop().call_later(seconds + 0.002, callback)

    async def sleep(self, seconds: float) -> None:
        rung = asyncio.Event()
        timer = self.call_later(seconds, rung.set)
        try:
            await rung.wait()
        finally:
            timer.cancel()
