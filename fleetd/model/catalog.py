"""What is known of each model: the config file first, then the Models API, then genai-prices."""

import asyncio
from collections import defaultdict

from msgspec import Struct

from fleetd.model import prices
from fleetd.model.prices import ModelSettings, Price
from fleetd.model.transport import ModelInfo, Transport

_SMALLEST_WINDOW = 200_000
_SMALLEST_OUTPUT = 64_000
_MOST_MODELS = 256


class Model(Struct, frozen=True):
    name: str
    price: Price
    window: int
    max_output: int
    shows_thinking: bool


class Catalog:
    """Answers are kept for the day, because prices and models change while a daemon runs for weeks."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._day = ""
        self._published: dict[str, tuple[Price, int | None]] = {}
        self._described: dict[str, ModelInfo] = {}
        self._asking: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def price(self, name: str, settings: ModelSettings, day: str) -> Price:
        return prices.configured(settings) or (await self._look_up(name, day))[0]

    async def model(self, name: str, settings: ModelSettings, day: str) -> Model:
        price, window = await self._look_up(name, day)
        info = self._described.get(name) or await self._describe(name)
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

    async def _describe(self, name: str) -> ModelInfo:
        async with self._asking[name]:
            if name not in self._described:
                self._described[name] = await self._transport.describe(name)
            return self._described[name]
