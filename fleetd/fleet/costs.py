"""What a request has cost, and the most that it can cost."""

from msgspec import Struct

from fleetd.protocol.agents import (
    Spend,
)

PICO = 10**12
"""Money is counted in whole picodollars, so that sums are exact."""


class Cost(Struct, frozen=True, array_like=True):
    tokens: int = 0
    cached: int = 0
    pico: int = 0
    assumed: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.tokens + other.tokens, self.cached + other.cached, self.pico + other.pico, self.assumed + other.assumed
        )

    def shown(self) -> Spend:
        return Spend(self.tokens, self.cached, self.pico / PICO, self.assumed)


class Reservation(Struct, frozen=True, array_like=True):
    """The most that one request can cost. The rates are picodollars per token."""

    input: int
    max_tokens: int
    input_rate: int
    output_rate: int

    @property
    def tokens(self) -> int:
        return self.input + self.max_tokens

    @property
    def pico(self) -> int:
        return self.input * self.input_rate + self.max_tokens * self.output_rate

    def forfeited(self) -> Cost:
        """The charge for an attempt that reported nothing."""
        return Cost(self.tokens, 0, self.pico, self.tokens)
