"""Choosing the provider that a model's requests go to."""

import asyncio
import importlib
from collections import defaultdict
from collections.abc import Set
from typing import Any

import structlog

from fleetd.model import features
from fleetd.model.credentials import Credentials
from fleetd.model.endpoints import Endpoint, ProviderKind, Routes
from fleetd.model.failures import Failure, Remedy
from fleetd.model.features import Feature
from fleetd.model.provider import ModelInfo, Provider
from fleetd.model.stream import Response
from fleetd.protocol.errors import FleetError

log = structlog.get_logger()


class Transport:
    """It passes each request to the provider for its model, with the key and the address that hold at that moment."""

    def __init__(self, credentials: Credentials, routes: Routes, stall_timeout: float) -> None:
        self.credentials = credentials
        self.configure(routes, stall_timeout)
        self._loading: asyncio.Future[Any] | None = None
        self._providers: dict[tuple[Endpoint, float], Provider] = {}
        self._refused: defaultdict[tuple[str, str], set[Feature]] = defaultdict(set)  # by address and model

    def configure(self, routes: Routes, stall_timeout: float) -> None:
        self.routes, self._stall_timeout = routes, stall_timeout
        self.credentials.learn(routes)

    def endpoint(self, model: str) -> Endpoint:
        return self.credentials.endpoint(self.routes, self.routes.models.get(model))

    def refused_features(self, base_url: str, model: str) -> Set[Feature]:
        return self._refused.get((base_url, model), frozenset())

    def load(self) -> asyncio.Future[Any]:
        """Importing the SDK takes seconds, so it happens in a thread while the socket already answers."""
        if self._loading is None:
            self._loading = asyncio.ensure_future(asyncio.to_thread(importlib.import_module, "fleetd.model.clouds"))
        return self._loading

    async def ready(self) -> None:
        if not self.load().done():
            await asyncio.shield(self.load())

    async def provider(self, endpoint: Endpoint) -> Provider:
        """This raises if the key, the proxy or the certificates are unusable, or an extra is missing."""
        await self.ready()
        settings = (endpoint, self._stall_timeout)
        if settings not in self._providers:
            from fleetd.model.clouds import CLOUDS
            from fleetd.model.sdk import SdkProvider

            endpoint.check()
            make = SdkProvider if endpoint.kind is ProviderKind.ANTHROPIC else CLOUDS[endpoint.kind]
            self._providers[settings] = make(*settings)
        return self._providers[settings]

    async def describe(self, model: str) -> ModelInfo | None:
        try:
            return await (await self.provider(self.endpoint(model))).describe(model)
        except FleetError:
            return None

    async def count_tokens(self, model: str, body: bytes) -> int | None:
        try:
            return await (await self.provider(self.endpoint(model))).count_tokens(body)
        except FleetError:
            return None

    async def send(self, model: str, body: bytes, response: Response, *, is_renewal: bool = False) -> None:
        endpoint = self.endpoint(model)
        try:
            provider = await self.provider(endpoint)
        except FleetError as error:  # a daemon that restarts without its key must not fail the agents that it had
            response.failure = Failure(Remedy.RETRY_TOGETHER, error.message)
            return
        await (provider.renew_cache if is_renewal else provider.send)(body, response)
        failure = response.failure
        if failure and failure.invalid and (feature := features.refused_by(failure.invalid, model, body)):
            log.info("the server refuses a feature, which is left out from now on", model=model, feature=feature.value)
            self._refused[endpoint.base_url, model].add(feature)
            response.failure = Failure(Remedy.SEND_AGAIN, f"the server does not take {feature}")

    async def close(self) -> None:
        await asyncio.gather(*(provider.close() for provider in self._providers.values()))
