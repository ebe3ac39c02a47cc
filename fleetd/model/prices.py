"""What tokens cost, in picodollars, from genai-prices or from the owner's config."""

import math
from decimal import Decimal
from typing import Annotated, Any

from msgspec import Meta, Struct

from fleetd.fleet.records import Cost, Reservation
from fleetd.model.usage import Usage

PerMillion = Annotated[float, Meta(ge=0, le=100_000)]
Tokens = Annotated[int, Meta(ge=1024, le=10**9)]


class ModelSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """What the config file says of a model. Prices are dollars per million tokens."""

    input: PerMillion | None = None
    output: PerMillion | None = None
    cache_read: PerMillion | None = None
    cache_write: PerMillion | None = None
    context_window: Tokens | None = None
    max_output: Tokens | None = None

    def __post_init__(self) -> None:
        prices = (self.input, self.output, self.cache_read, self.cache_write)
        if None in prices[:2] and any(price is not None for price in prices):
            raise ValueError("a price needs both `input` and `output`")


class Rates(Struct, frozen=True):
    """They apply to a whole request whose input is more than `above` tokens."""

    above: int
    input: int
    output: int
    read: int
    write: int
    write_1h: int


class Price(Struct, frozen=True):
    tiers: tuple[Rates, ...]

    def reserve(self, input: int, max_tokens: int) -> Reservation:
        """At the dearest rates that the request allows: a cache miss, in the dearest tier and region."""
        reachable = [tier for tier in self.tiers if tier.above < input]
        dearest_input = max(max(tier.input, tier.write, tier.read) for tier in reachable)
        return Reservation(input, max_tokens, _in_us(dearest_input), _in_us(max(tier.output for tier in reachable)))

    def cost(self, usage: Usage, output: int) -> Cost:
        rates = next(tier for tier in reversed(self.tiers) if tier.above < usage.input)
        fresh, read = usage.input_tokens or 0, usage.cache_read_input_tokens or 0
        written = usage.cache_creation_input_tokens or 0
        hourly = (usage.cache_creation.ephemeral_1h_input_tokens or 0) if usage.cache_creation else 0
        pico = fresh * rates.input + read * rates.read + output * rates.output
        pico += (written - hourly) * rates.write + hourly * rates.write_1h
        return Cost(fresh + written + output, read, _in_us(pico) if usage.inference_geo == "us" else pico)


UNPRICED = Price((Rates(-1, 0, 0, 0, 0, 0),))


def _in_us(pico: int) -> int:
    """US-only inference costs a tenth more, and an account can have it as its default."""
    return -(-pico * 11 // 10)


def _rates(above: int, input: Any, output: Any, read: Any, write: Any, write_1h: Any = None) -> Rates:
    """From dollars per million. A cache price that is not given is the dearest usual one."""

    def pico(price: Any, otherwise: float = 0) -> int:
        return math.ceil(otherwise if price is None else Decimal(str(price)) * 10**6)

    base = pico(input)
    return Rates(above, base, pico(output), pico(read, base), pico(write, base * 1.25), pico(write_1h, base * 2))


def configured(model: ModelSettings) -> Price | None:
    if model.input is None:
        return None
    return Price((_rates(-1, model.input, model.output, model.cache_read, model.cache_write),))


def published(model: str) -> tuple[Price, int | None]:
    """The price and the context window that genai-prices knows. It is slow the first time, so call it in a thread."""
    from genai_prices import Usage as PricedUsage
    from genai_prices import calc_price
    from genai_prices.types import TieredPrices

    try:
        found = calc_price(PricedUsage(), model, provider_id="anthropic")
    except LookupError:
        return UNPRICED, None
    names = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok", "cache_write_1h_mtok")
    prices = [getattr(found.model_price, name, None) for name in names]
    if None in prices[:2]:
        return UNPRICED, found.model.context_window

    def above(start: int, price: Any) -> Any:
        if not isinstance(price, TieredPrices):
            return price
        return next((tier.price for tier in reversed(price.tiers) if tier.start <= start), price.base)

    starts = {-1} | {tier.start for price in prices if isinstance(price, TieredPrices) for tier in price.tiers}
    tiers = tuple(_rates(start, *(above(start, price) for price in prices)) for start in sorted(starts))
    return Price(tiers), found.model.context_window
