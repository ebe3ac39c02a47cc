"""Each model's price and limits. The config file wins over the Models API, and that over genai-prices."""

import asyncio
import math
from collections import defaultdict
from typing import Any

from msgspec import Struct

from fleetd.fleet.clock import Clock
from fleetd.model import features, prices
from fleetd.model.features import EFFORTS, Abilities, Feature
from fleetd.model.prices import UNPRICED, ModelSettings, Price, PriceList
from fleetd.model.provider import ModelInfo
from fleetd.model.transport import Transport
from fleetd.protocol.agents import Effort

_DEFAULT_WINDOW = 200_000
_DEFAULT_MAX_OUTPUT = 64_000
_MOST_MODELS = 256
_ASK_AGAIN = 60.0


class Model(Struct, frozen=True):
    name: str
    price: Price
    window: int
    max_output: int
    thinks: bool  # it takes adaptive thinking
    priced_by_owner: bool = False
    on_anthropic: bool = False  # its server is Anthropic's own, whose token counts are nearly exact
    eager_tools: bool = True  # its server takes `eager_input_streaming`
    hour_cache: bool = True  # its server takes cache entries that last an hour
    automatic_cache: bool = True  # its server takes a top-level `cache_control`
    shows_thinking: bool = True  # its server takes `thinking.display`
    efforts: tuple[Effort, ...] = EFFORTS
    server: str = ""  # its provider's address
    sees_images: bool = True

    @property
    def route(self) -> tuple[str, str]:
        return self.server, self.name

    def settings(self, effort: Effort | None) -> dict[str, Any]:
        """The request's params for thinking and effort."""
        settings: dict[str, Any] = {}
        if self.thinks:
            settings["thinking"] = {"type": "adaptive"} | ({"display": "summarized"} if self.shows_thinking else {})
        if effort is not None and (level := features.nearest_effort(effort, self.efforts)):
            settings["output_config"] = {"effort": level}
        return settings


class Catalog:
    """What it learns is kept only until midnight, because prices and models change while a daemon runs for weeks."""

    def __init__(self, transport: Transport, clock: Clock) -> None:
        self._transport, self._clock = transport, clock
        self._day = ""
        self._prices: PriceList
        self._described: dict[tuple[str, str], tuple[ModelInfo, float]] = {}  # by server and name, with expiry
        self._asking: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def price(self, name: str, settings: ModelSettings) -> Price:
        return prices.configured(settings) or (await self._price_list()).find(name).price

    async def newest(self) -> list[str]:
        """The newest Claude model that has a listed price, of each family that any account can use."""
        return (await self._price_list()).newest

    async def model(
        self, name: str, settings: ModelSettings, answers_as: str | None = None, *, ask_server: bool = True
    ) -> Model:
        """`answers_as` is the model that the server has answered with, if `name` has proved to be an alias."""
        price, window = (await self._price_list()).find(answers_as or name)
        endpoint = self._transport.endpoint(name)
        info = self._known(endpoint.base_url, name) or (
            await self._describe(endpoint.base_url, name) if ask_server else ModelInfo()
        )
        window = settings.context_window or info.max_input_tokens or window or _DEFAULT_WINDOW
        max_output = min(settings.max_output or info.max_tokens or _DEFAULT_MAX_OUTPUT, window // 4)
        owners = prices.configured(settings)
        refused = self._transport.refused_features(endpoint.base_url, name)
        is_claude = price is not UNPRICED
        usual = features.of_claude(prices.identity_of((answers_as or name).lower())) if is_claude else Abilities()
        able = features.abilities(info.capabilities, usual, refused)
        return Model(
            name,
            owners or price,
            window,
            max_output,
            able.thinks_adaptively,
            priced_by_owner=owners is not None,
            on_anthropic=endpoint.is_anthropics,
            eager_tools=Feature.EAGER_TOOLS not in refused,
            hour_cache=Feature.HOUR_CACHE not in refused,
            automatic_cache=Feature.AUTOMATIC_CACHE not in refused,
            shows_thinking=Feature.THINKING_DISPLAY not in refused,
            efforts=able.efforts,
            server=endpoint.base_url,
            sees_images=features.sees_images(info.capabilities) if settings.vision is None else settings.vision,
        )

    def dearer_price(self, asked: Model, answered: str) -> Price | None:
        """The price of the model that a response names, if that is more than the price of the one asked for."""
        if answered == asked.name or asked.priced_by_owner:
            return None
        price = self._prices.find(answered).price
        if price is self._prices.dearest and asked.price is not UNPRICED:
            return None  # an unfamiliar spelling is no reason to doubt a known price
        return price if price.tiers[0].output > asked.price.tiers[0].output else None

    async def _price_list(self) -> PriceList:
        if (today := self._clock.today()) != self._day or len(self._described) > _MOST_MODELS:
            async with self._asking[""]:
                if today != self._day:
                    self._prices = await asyncio.to_thread(PriceList)
                self._day, self._described = today, {}
        return self._prices

    def _known(self, server: str, name: str) -> ModelInfo | None:
        info, expiry = self._described.get((server, name), (None, 0.0))
        return info if self._clock.monotonic() < expiry else None

    async def _describe(self, server: str, name: str) -> ModelInfo:
        """Agents share one question. A server that could not be reached is asked again after a minute."""
        async with self._asking[name]:
            if known := self._known(server, name):
                return known
            key, answer = (server, name), await self._transport.describe(name)
            expiry = math.inf if answer else self._clock.monotonic() + _ASK_AGAIN
            self._described[key] = (info := answer or ModelInfo(), expiry)
            return info
