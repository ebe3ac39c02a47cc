"""Telling the addresses of the internet from those of this machine and its networks."""

import asyncio
import re
import socket
from collections.abc import Collection
from contextlib import suppress
from enum import StrEnum
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from pathlib import Path

Address = IPv4Address | IPv6Address
# These clouds serve a machine's credentials from outside the link-local range.
_METADATA = frozenset(map(ip_address, ("168.63.129.16", "100.100.100.200", "192.0.0.192", "fd00:ec2::254")))
_NAT64 = ip_network("64:ff9b::/96")


class Scope(StrEnum):
    PUBLIC = "a public address"
    LOOPBACK = "a loopback address"
    OWN = "an address of this machine"
    PRIVATE = "a private address"
    LINK_LOCAL = "a link-local or metadata address"


def scope_of(address: Address, own: Collection[Address] = ()) -> Scope:
    """An IPv6 address that only carries an IPv4 one is judged as that one."""
    if isinstance(address, IPv6Address):
        translated = IPv4Address(address.packed[12:]) if address in _NAT64 else None
        if carried := address.ipv4_mapped or address.sixtofour or translated:
            return Scope.OWN if address in own else scope_of(carried, own)
    if address.is_loopback or address.is_unspecified:
        return Scope.LOOPBACK
    if address.is_link_local or address in _METADATA:
        return Scope.LINK_LOCAL
    if address in own:
        return Scope.OWN
    is_site_local = isinstance(address, IPv6Address) and address.is_site_local
    is_special = address.is_multicast or address.is_reserved or is_site_local
    return Scope.PUBLIC if address.is_global and not is_special else Scope.PRIVATE


def own_addresses() -> set[Address]:
    """The addresses of this machine's interfaces, which may be public ones."""
    found: set[Address] = set()
    with suppress(OSError):
        routes = Path("/proc/net/fib_trie").read_text()
        found.update(map(ip_address, re.findall(r"-- ([0-9.]+)\n(?:\s+/.*\n)*?\s+/32 host LOCAL", routes)))
    with suppress(OSError):
        lines = Path("/proc/net/if_inet6").read_text().splitlines()
        found.update(IPv6Address(int(line.split()[0], 16)) for line in lines)
    return found


async def resolve(name: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(each[4][0]).partition("%")[0] for each in found))
