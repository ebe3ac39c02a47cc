"""The way to the API: the SDK, loaded in the background, with the key and the address that hold at the moment."""

import asyncio
import importlib
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from fleetd.model.credentials import Credentials, Endpoint
from fleetd.model.failures import Failure, Remedy
from fleetd.model.stream import Response
from fleetd.protocol.errors import FleetError

if TYPE_CHECKING:
    from fleetd.model.carrier import Carrier
    from fleetd.model.sdk import Api


class ModelInfo(Struct, frozen=True):
    max_input_tokens: int | None = None
    max_tokens: int | None = None
    capabilities: dict[str, Any] | None = None

    @property
    def thinks_adaptively(self) -> bool:
        match self.capabilities:
            case {"thinking": {"types": {"adaptive": {"supported": True}}}}:
                return True
        return False


class Transport:
    def __init__(self, credentials: Credentials, base_url: str | None, stall_timeout: float) -> None:
        self.credentials = credentials
        self.base_url = base_url
        self.trusted_urls: list[str] = []
        self.stall_timeout = stall_timeout
        self._loading: asyncio.Future[Any] | None = None
        self._carrier: Carrier | None = None
        self._api: tuple[tuple[Endpoint, float], Api] | None = None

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

    async def _connect(self) -> "Api":
        await self.ready()
        wanted = (self.endpoint(), self.stall_timeout)
        wanted[0].check()
        if self._api is None or self._api[0] != wanted:
            from fleetd.model.carrier import Carrier
            from fleetd.model.sdk import Api

            self._carrier = self._carrier or Carrier()
            self._api = (wanted, Api(self._carrier, *wanted))
        return self._api[1]

    async def describe(self, model: str) -> ModelInfo | None:
        """What the Models API says, which is nothing on a server that has none. None if it could not be asked."""
        try:
            answer = await (await self._connect()).describe(model)
            return None if answer is None else msgspec.json.decode(answer, type=ModelInfo)
        except FleetError:
            return None
        except (msgspec.DecodeError, UnicodeDecodeError):
            return ModelInfo()

    async def send(self, body: bytes, response: Response) -> None:
        """One attempt. Afterwards `response` is complete or has a failure, and the request is closed."""
        try:
            api = await self._connect()
        except FleetError as error:  # a daemon that comes back without its key must not fail the agents it had
            response.failure = Failure(Remedy.RETRY_TOGETHER, error.message)
        else:
            await api.send(body, response)

    async def close(self) -> None:
        if self._carrier is not None:
            await self._carrier.aclose()
