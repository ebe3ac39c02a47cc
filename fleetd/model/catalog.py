"""What is known of each model: the config file first, then the Models API, then genai-prices."""

import asyncio
import math
from collections import defaultdict

from msgspec import Struct

from fleetd.fleet.clock import Clock
from fleetd.model import prices
from fleetd.model.prices import ModelSettings, Price
from fleetd.model.transport import ModelInfo, Transport

_SMALLEST_WINDOW = 200_000
_SMALLEST_OUTPUT = 64_000
_MOST_MODELS = 256
_ASK_AGAIN = 60.0


class Model(Struct, frozen=True):
    name: str
    price: Price
    window: int
    max_output: int
    shows_thinking: bool


class Catalog:
    """Answers are kept for the day, because prices and models change while a daemon runs for weeks."""

    def __init__(self, transport: Transport, clock: Clock) -> None:
        self._transport, self._clock = transport, clock
        self._day = ""
        self._published: dict[str, tuple[Price, int | None]] = {}
        self._described: dict[tuple[str, str], tuple[ModelInfo, float]] = {}  # by server and name, with its expiry
        self._asking: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def price(self, name: str, settings: ModelSettings, day: str) -> Price:
        return prices.configured(settings) or (await self._look_up(name, day))[0]

    async def model(self, name: str, settings: ModelSettings, day: str) -> Model:
        price, window = await self._look_up(name, day)
        info = self._known(name) or await self._describe(name)
        window = settings.context_window or info.max_input_tokens or window or _SMALLEST_WINDOW
        max_output = min(settings.max_output or info.max_tokens or _SMALLEST_OUTPUT, window // 4)
        return Model(name, prices.configured(settings) or price, window, max_output, info.thinks_adaptively)

    async def _look_up(self, name: str, day: str) -> tuple[Price, int | None]:
        if day != self._day or len(self._published) > _MOST_MODELS:
            self._day, self._published, self._described = day, {}, {}
        if name not in self._published:
            async with self._asking[""]:
                found = self._published.get(name) or await asyncio.to_thread(prices.published, name)
                self._published[name] = found
        return self._published[name]

    def _known(self, name: str) -> ModelInfo | None:
        info, expiry = self._described.get((self._transport.base_url, name), (None, 0.0))
        return info if self._clock.monotonic() < expiry else None

    async def _describe(self, name: str) -> ModelInfo:
        """A server that could not be asked is soon asked again, but not by every step of every agent."""
        async with self._asking[name]:
            if known := self._known(name):
                return known
            key, answer = (self._transport.base_url, name), await self._transport.describe(name)
            expiry = math.inf if answer else self._clock.monotonic() + _ASK_AGAIN
            self._described[key] = (info := answer or ModelInfo(), expiry)
            return info
