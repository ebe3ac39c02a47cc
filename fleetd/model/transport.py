"""Choosing the provider that a model's requests go to."""

import asyncio
import importlib
from typing import Any

from fleetd.model.credentials import Credentials, Endpoint
from fleetd.model.failures import Failure, Remedy
from fleetd.model.provider import ModelInfo, Provider
from fleetd.model.stream import Response
from fleetd.protocol.errors import FleetError


class Transport:
    """It passes each request to the provider for its model, with the key and the address that hold at that moment."""

    def __init__(self, credentials: Credentials, base_url: str | None, stall_timeout: float) -> None:
        self.credentials, self.base_url, self.stall_timeout = credentials, base_url, stall_timeout
        self.trusted_urls: list[str] = []
        self._loading: asyncio.Future[Any] | None = None
        self._providers: dict[tuple[Endpoint, float], Provider] = {}

    def endpoint(self) -> Endpoint:
        return self.credentials.endpoint(self.base_url, self.trusted_urls)

    def load(self) -> asyncio.Future[Any]:
        """Importing the SDK takes seconds, so it happens in a thread while the socket already answers."""
        if self._loading is None:
            self._loading = asyncio.ensure_future(asyncio.to_thread(importlib.import_module, "fleetd.model.sdk"))
        return self._loading

    async def ready(self) -> None:
        if not self.load().done():
            await asyncio.shield(self.load())

    async def _provider(self, model: str) -> Provider:
        """Every model has the same endpoint. This raises if the key, the proxy or the certificates are unusable."""
        await self.ready()
        settings = (self.endpoint(), self.stall_timeout)
        if settings not in self._providers:
            from fleetd.model.sdk import SdkProvider

            settings[0].check()
            self._providers[settings] = SdkProvider(*settings)
        return self._providers[settings]

    async def describe(self, model: str) -> ModelInfo | None:
        try:
            return await (await self._provider(model)).describe(model)
        except FleetError:
            return None

    async def count_tokens(self, model: str, body: bytes) -> int | None:
        try:
            return await (await self._provider(model)).count_tokens(body)
        except FleetError:
            return None

    async def send(self, model: str, body: bytes, response: Response, *, is_renewal: bool = False) -> None:
        try:
            provider = await self._provider(model)
        except FleetError as error:  # a daemon that restarts without its key must not fail the agents that it had
            response.failure = Failure(Remedy.RETRY_TOGETHER, error.message)
        else:
            await (provider.renew_cache if is_renewal else provider.send)(body, response)

    async def close(self) -> None:
        await asyncio.gather(*(provider.close() for provider in self._providers.values()))
