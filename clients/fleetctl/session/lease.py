"""Tying a guest or an unused chat to this process, so that the daemon cancels it however the process ends."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from fleetd.protocol.errors import FleetError
from fleetd_client.async_client import AsyncClient

_RELEASE_SECONDS = 10.0


@asynccontextmanager
async def leased(id: str) -> AsyncIterator[None]:
    """The lease is taken again whenever the daemon comes back, but it never starts the daemon."""
    async with AsyncClient(start=False, patience=math.inf) as holder:
        await holder.get(id)  # A client waits only for a daemon that has answered it before.
        holding = asyncio.create_task(holder.lease(id))
        try:
            yield
        finally:
            holding.cancel()
            await asyncio.gather(holding, return_exceptions=True)
            # Hanging up would end the lease too, but only after this process has gone.
            with suppress(FleetError, OSError):
                async with asyncio.timeout(_RELEASE_SECONDS), AsyncClient(start=False, patience=0) as fleet:
                    await fleet.release(id)
