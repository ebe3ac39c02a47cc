"""The one check that every connection passes, from a command or from `web_fetch`."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from ipaddress import ip_address

from msgspec import Struct

from fleetd.fleet.hosts import LOCALHOST, PACKAGES, Host, canonical_name, parse
from fleetd.workspace.network import addresses
from fleetd.workspace.network.addresses import Scope, scope_of
from fleetd.workspace.network.registries import registries
from fleetd.workspace.network.upstream import Upstream, upstream_for

_RESOLVE_SECONDS = 15.0
_RESOLVE_SECONDS_BEHIND_PROXY = 2.0


class Refused(Exception):
    """The allow-list does not cover a destination. It would with `entry`."""

    def __init__(self, entry: str, why: str) -> None:
        super().__init__(why)
        self.entry = entry


class Unreachable(Exception):
    """An allowed destination could not be reached."""


class Route(Struct, frozen=True):
    """The addresses that were checked, and are the only ones to dial. An upstream proxy is given the name instead."""

    host: Host
    addresses: list[str]
    upstream: Upstream | None = None


class AllowList:
    """`entries` is asked each time, so a yes reaches the commands that are already running."""

    def __init__(
        self,
        entries: Callable[[], Sequence[str]],
        env: Mapping[str, str],
        workspaces: Sequence[str],
        resolve: Callable[[str], Awaitable[list[str]]] | None = None,
    ) -> None:
        self.entries, self.env, self._workspaces = entries, env, workspaces
        self._resolve = resolve or addresses.resolve
        self._registries: dict[str, list[Host]] | None = None

    async def registries(self) -> dict[str, list[Host]]:
        if self._registries is None:
            self._registries = await asyncio.to_thread(registries, self.env, self._workspaces)
        return self._registries

    async def hosts(self) -> list[Host]:
        """The entries, with `packages` spelled out."""
        return [*(parse(entry) for entry in self.entries() if entry != PACKAGES), *await self._packages()]

    async def _packages(self) -> list[Host]:
        return await self._all_registries() if PACKAGES in self.entries() else []

    async def _all_registries(self) -> list[Host]:
        return [host for hosts in (await self.registries()).values() for host in hosts]

    async def route(self, host: Host, *, secure: bool = True) -> Route:
        """A name that is not allowed is never looked up, because a look-up can carry data out too."""
        allowed, is_registry = await self.hosts(), host in await self._all_registries()
        if not any(entry.covers(host) for entry in allowed):
            raise Refused(PACKAGES if is_registry else host.entry(), f"{host} is not an allowed host")
        if host.name == LOCALHOST:
            return Route(host, ["127.0.0.1", "::1"])
        try:
            upstream = upstream_for(host, self.env, secure=secure)
        except ValueError as error:
            raise Unreachable(f"cannot reach {host}: {error}") from None
        found = await self._addresses(host, behind_proxy=upstream is not None)
        own = await asyncio.to_thread(addresses.own_addresses)
        usable, refusals = [], []
        for address in found:
            scope, literal = scope_of(ip_address(address), own), Host(canonical_name(address), host.port)
            # The person chose their registries, and a mirror is often on their own network.
            is_usual = scope is Scope.PUBLIC or (is_registry and scope is not Scope.LINK_LOCAL)
            if is_usual or any(entry.covers(literal) for entry in allowed):
                usable.append(address)
            else:
                refusals.append(Refused(str(literal), f"{host} leads to {address}, which is {scope}"))
        if refusals and (upstream or not usable):
            raise refusals[0]
        return Route(host, usable, upstream)

    async def _addresses(self, host: Host, *, behind_proxy: bool) -> list[str]:
        """Behind a proxy, this machine may be unable to look up names."""
        with suppress(ValueError):
            return [str(ip_address(host.name))]
        with suppress(OSError):
            async with asyncio.timeout(_RESOLVE_SECONDS_BEHIND_PROXY if behind_proxy else _RESOLVE_SECONDS):
                if found := await self._resolve(host.name):
                    return found
        if behind_proxy:
            return []
        raise Unreachable(f"cannot reach {host}: no address was found for that name")
