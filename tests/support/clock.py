"""A clock that moves only when a test moves it."""

import asyncio
from datetime import datetime

from fleetd.runtime.clock import SystemClock


class Alarm:
    def __init__(self, clock, due, callback):
        self.clock, self.due, self.callback = clock, due, callback

    def cancel(self):
        if self in self.clock.alarms:
            self.clock.alarms.remove(self)


class FakeClock(SystemClock):
    """It starts at noon. With `skips_sleeps`, a back-off moves the clock by itself, and is listed in `slept`."""

    def __init__(self):
        self.elapsed = 0.0
        self.start = datetime(2027, 3, 10, 12).timestamp()
        self.alarms = []
        self.skips_sleeps = True
        self.slept = []

    def monotonic(self):
        return self.elapsed

    def wall(self):
        return self.start + self.elapsed

    def call_later(self, seconds, callback):
        alarm = Alarm(self, self.elapsed + seconds + 1e-6, callback)
        self.alarms.append(alarm)
        return alarm

    async def sleep(self, seconds):
        self.slept.append(seconds)
        if not self.skips_sleeps:
            await super().sleep(seconds)
            return
        await asyncio.sleep(0)
        self.advance(seconds)

    def advance(self, seconds):
        end = self.elapsed + seconds
        while self.alarms and (alarm := min(self.alarms, key=lambda alarm: alarm.due)).due <= end:
            self.alarms.remove(alarm)
            self.elapsed = max(self.elapsed, alarm.due)
            alarm.callback()
        self.elapsed = end

    def suspend(self, seconds):
        """The machine sleeps: the date moves on, and timers do not."""
        self.start += seconds
