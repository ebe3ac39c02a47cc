"""Time as the rules are given it, and the daily limit, which starts again at midnight."""

from typing import Protocol

from fleetd.fleet.costs import PICO


class Clock(Protocol):
    def monotonic(self) -> float:
        """Seconds that stand still while the machine sleeps."""

    def wall(self) -> float:
        """Unix time."""

    def today(self) -> str:
        """The local date, in ISO form."""


class Day:
    """The machine's daily limit: a second wallet, which every tree draws on.

    A request counts on the day that it settles, so what is held at midnight is held against the new day.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._date = clock.today()
        self._spent = 0
        self.limit: float | None = None
        self.held = 0
        self.waiting: dict[str, None] = {}  # in order, the trees that wait for others to settle

    @property
    def spent(self) -> int:
        if (today := self._clock.today()) != self._date:
            self._date, self._spent = today, 0
        return self._spent

    def charge(self, pico: int) -> None:
        self._spent = self.spent + pico

    @property
    def overcommitted(self) -> bool:
        """Whether more is spent and reserved than the limit allows, as after the owner has lowered it."""
        return self.limit is not None and self.spent + self.held > int(self.limit * PICO)

    def affords(self, pico: int) -> bool:
        return self.limit is None or self.spent + pico <= int(self.limit * PICO)
