"""What tokens cost, in picodollars, from genai-prices or from the owner's config."""

import math
import re
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import astuple

from fleetd.fleet.costs import Cost, Reservation
from fleetd.model.stream import TokenUsage

PerMillion = Annotated[float, Meta(ge=0, le=100_000)]
Tokens = Annotated[int, Meta(ge=1024, le=10**9)]
_MOST_RENEWALS = 50
_PUBLIC_FAMILIES = ("haiku", "sonnet", "opus", "fable")  # The price list also has some that need an invitation.


class ModelSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """What the config file says of a model. Prices are dollars per million tokens."""

    input: PerMillion | None = None
    output: PerMillion | None = None
    cache_read: PerMillion | None = None
    cache_write: PerMillion | None = None
    context_window: Tokens | None = None
    max_output: Tokens | None = None
    vision: bool | None = None
    provider: str | None = None

    def __post_init__(self) -> None:
        prices = (self.input, self.output, self.cache_read, self.cache_write)
        if None in prices[:2] and any(price is not None for price in prices):
            raise ValueError("a price needs both `input` and `output`")


class Rates(Struct, frozen=True):
    """Picodollars per token. They apply to the whole of a request whose input is more than `above` tokens."""

    above: int
    input: int
    output: int
    read: int
    write: int
    write_1h: int


class Price(Struct, frozen=True):
    tiers: tuple[Rates, ...]

    def reserve(self, input: int, max_tokens: int, *, for_an_hour: bool = False) -> Reservation:
        """The most that a request can cost: with a cache miss, in the dearest tier and region that it can reach."""
        reachable = [tier for tier in self.tiers if tier.above < input]
        dearest_input = max(max(tier.input, tier.write, tier.read, tier.write_1h * for_an_hour) for tier in reachable)
        return Reservation(
            input, max_tokens, _regional(dearest_input), _regional(max(tier.output for tier in reachable))
        )

    @property
    def rises_at(self) -> float:
        """The input tokens above which a request costs more for each token. Infinite if there is one price."""
        return min((tier.above for tier in self.tiers if tier.input > self.tiers[0].input), default=math.inf)

    def most_renewals(self, *, for_an_hour: bool = False) -> int:
        """How many renewals of a cache entry together cost less than letting it expire and writing it again."""
        rates = self.tiers[0]
        miss = (rates.write_1h if for_an_hour else rates.write) - rates.read
        return min(max((miss - 1) // max(rates.read, 1), 0), _MOST_RENEWALS)

    def cost(self, usage: TokenUsage, output: int, *, for_an_hour: bool = False) -> Cost:
        """If the server does not say how long the written entries last, they last as long as the request asked."""
        rates = next(tier for tier in reversed(self.tiers) if tier.above < usage.input)
        fresh, read = usage.input_tokens or 0, usage.cache_read_input_tokens or 0
        written = usage.cache_creation_input_tokens or 0
        hourly = (
            (usage.cache_creation.ephemeral_1h_input_tokens or 0) if usage.cache_creation else written * for_an_hour
        )
        pico = fresh * rates.input + read * rates.read + output * rates.output
        pico += (written - hourly) * rates.write + hourly * rates.write_1h
        return Cost(fresh + written + output, read, _regional(pico) if usage.inference_geo == "us" else pico)


UNPRICED = Price((Rates(-1, 0, 0, 0, 0, 0),))


def _regional(pico: int) -> int:
    """Inference in one region costs a tenth more. An Anthropic account can have US-only inference as its default."""
    return -(-pico * 11 // 10)


def _rates(above: int, input: Any, output: Any, read: Any, write: Any, write_1h: Any = None) -> Rates:
    """Convert from dollars per million tokens. A missing cache price is derived from the input price."""

    def pico(price: Any, otherwise: float = 0) -> int:
        return math.ceil(otherwise if price is None else Decimal(str(price)) * 10**6)

    base = pico(input)
    return Rates(above, base, pico(output), pico(read, base), pico(write, base * 1.25), pico(write_1h, base * 2))


def configured(model: ModelSettings) -> Price | None:
    if model.input is None:
        return None
    return Price((_rates(-1, model.input, model.output, model.cache_read, model.cache_write),))


class Listing(NamedTuple):
    price: Price
    window: int | None = None


class PriceList:
    """Today's Claude models in genai-prices. Loading it is slow the first time, so make it in a thread.

    Names are matched here, because the library's own matching takes a new model for an older one with the same prefix.
    """

    def __init__(self) -> None:
        from genai_prices.data_snapshot import get_snapshot

        models = next(provider.models for provider in get_snapshot().providers if provider.id == "anthropic")
        now = datetime.now(UTC)
        self._listings = {
            identity: Listing(price, model.context_window)
            for model in models
            if (identity := identity_of(model.id)) and (price := _published(model.get_prices(now)))
        }
        by_age = sorted((identity, model.id) for model in models if (identity := identity_of(model.id)))
        by_family = {each[0]: name for each, name in by_age if each in self._listings}
        self.newest = [name for family, name in by_family.items() if family in _PUBLIC_FAMILIES]
        every_tier = [astuple(tier)[1:] for listing in self._listings.values() for tier in listing.price.tiers]
        self.dearest = Price((Rates(-1, *map(max, zip(*every_tier, strict=True))),))

    def find(self, name: str) -> Listing:
        """A Claude model that is not listed gets the dearest rates. Any other model is `UNPRICED`."""
        name = name.lower()
        if (identity := identity_of(name)) and (listing := self._listings.get(identity)):
            if _BEDROCK_REGION.search(name) and identity[1:] >= _FIRST_WITH_REGIONAL_PRICE:
                tiers = (Rates(tier.above, *map(_regional, astuple(tier)[1:])) for tier in listing.price.tiers)
                return Listing(Price(tuple(tiers)), listing.window)
            return listing
        return Listing(self.dearest if "claude" in name and not _IMITATION.search(name) else UNPRICED)


_VERSION = r"(?P<major>\d\d?)(?:-(?P<minor>\d\d?))?"
# What providers add after a name without changing its price: a date, a revision, a window or a mode.
_SUFFIXES = r"(?:-(?:\d{8}|\d{4}-\d\d-\d\d|v\d+(?:-\d+)?|\d+[km]|latest|default|beta|thinking))*-?$"
_NAMES = (
    re.compile(rf"(?P<family>[a-z]+)-?{_VERSION}{_SUFFIXES}"),  # claude-sonnet-5-6
    re.compile(rf"claude-?{_VERSION}-(?P<family>[a-z]+){_SUFFIXES}"),  # claude-3-5-haiku
)
_BEDROCK_REGION = re.compile(r"\b(?:us|us-gov|eu|apac|jp|au|ca)\.anthropic\.")  # these cost a tenth more
_FIRST_WITH_REGIONAL_PRICE = (4, 5)
_IMITATION = re.compile("gguf|distill")  # open models are often named after the Claude model that they learned from


@lru_cache(256)
def identity_of(name: str) -> tuple[str, int, int] | None:
    """The family and the version, as in ("sonnet", 5, 6), whatever a provider puts around and between them."""
    dashed = re.sub(r"[^a-z0-9]+", "-", name[-200:])
    found = _NAMES[1].search(dashed) or _NAMES[0].search(dashed)
    return (found["family"], int(found["major"]), int(found["minor"] or 0)) if found else None


def _published(model_price: object) -> Price | None:
    from genai_prices.types import TieredPrices

    names = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok", "cache_write_1h_mtok")
    prices = [getattr(model_price, name, None) for name in names]
    if None in prices[:3]:
        return None  # a model from before prompt caching, which no server runs any more

    def above(start: int, price: Any) -> Any:
        if not isinstance(price, TieredPrices):
            return price
        return next((tier.price for tier in reversed(price.tiers) if tier.start <= start), price.base)

    starts = {-1} | {tier.start for price in prices if isinstance(price, TieredPrices) for tier in price.tiers}
    return Price(tuple(_rates(start, *(above(start, price) for price in prices)) for start in sorted(starts)))
