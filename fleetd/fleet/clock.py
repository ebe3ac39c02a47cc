"""Time, as the rules are given it."""

from typing import Protocol


class Clock(Protocol):
    def monotonic(self) -> float:
        """Seconds that stand still while the machine sleeps."""

    def wall(self) -> float:
        """Unix time."""

    def today(self) -> str:
        """The local date, in ISO form."""
