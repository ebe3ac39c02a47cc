"""The Python client.

The classes that need msgspec are loaded on first use, so that importing `fleetd_client.link` stays cheap.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from fleetd.protocol.errors import Code, FleetError
from fleetd_client.errors import ConnectionLost, NoDaemon

if TYPE_CHECKING:
    from fleetd_client.async_client import AsyncClient
    from fleetd_client.client import Client
    from fleetd_client.feed import UnknownEvent
    from fleetd_client.state import TreeState

__all__ = ["AsyncClient", "Client", "Code", "ConnectionLost", "FleetError", "NoDaemon", "TreeState", "UnknownEvent"]

_LAZY = {"AsyncClient": "async_client", "Client": "client", "TreeState": "state", "UnknownEvent": "feed"}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
