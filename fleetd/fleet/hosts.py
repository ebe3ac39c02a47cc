"""The entries of a tree's allow-list, and which destinations they cover."""

import ipaddress
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

from msgspec import Struct

from fleetd.fleet.tree import Tree
from fleetd.protocol.errors import invalid, over_limit

PACKAGES = "packages"
LOCALHOST = "localhost"
WEB_PORTS = (80, 443)
MOST_HOSTS = 500
_ENTRY = re.compile(r"(\*\.)?(\[[0-9a-fA-F:.]+\]|[^:\[\]]+)(?::([0-9]{1,5}))?")
# A resolver reads a name that ends in a number, such as 0x7f.1, as an address.
_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*(?![0-9]+\Z|0x[0-9a-f]*\Z)[a-z0-9_-]{1,63}")
_FORMS = "Write it like api.example.com, *.example.org, example.com:8443, localhost:5432 or packages"


class Host(Struct, frozen=True):
    """A destination, or an entry that covers some. An entry with no port covers 80 and 443."""

    name: str
    port: int | None = None

    def __str__(self) -> str:
        name = f"[{self.name}]" if ":" in self.name else self.name
        return name if self.port is None else f"{name}:{self.port}"

    def covers(self, other: "Host") -> bool:
        ports = WEB_PORTS if self.port is None else (self.port, self.port)
        named = other.name.endswith(self.name[1:]) if self.name.startswith("*.") else other.name == self.name
        return named and (other.port == self.port or other.port in ports)

    def entry(self) -> str:
        """What to ask for, to reach this destination."""
        return str(Host(self.name) if self.port in WEB_PORTS and self.name != LOCALHOST else self)


def canonical_name(text: str) -> str:
    """The one spelling of a name or an address. It is ASCII, so that no name can pass for another on a card."""
    with suppress(ValueError):
        address = ipaddress.ip_address(text.removeprefix("[").removesuffix("]").replace("%", "!"))
        plain = str(getattr(address, "ipv4_mapped", None) or address)
        return LOCALHOST if plain in ("127.0.0.1", "::1") else plain
    with suppress(UnicodeError):
        name = text.encode("idna").decode().lower().removesuffix(".")
        if len(name) <= 253 and _NAME.fullmatch(name):
            return name
    raise ValueError("is not a host name")


@lru_cache(maxsize=4096)
def parse(text: str) -> Host:
    """An entry, or a destination with its port. A ValueError completes a sentence that begins with the text."""
    if "/" in text:
        raise ValueError("has a scheme or a path, and only a whole host can be allowed")
    if not (match := _ENTRY.fullmatch(text)):
        raise ValueError("is not a host name")
    wildcard, name, port = match[1] or "", canonical_name(match[2]), int(match[3]) if match[3] else None
    if port is not None and not 0 < port < 65536:
        raise ValueError("has a port that is not from 1 to 65535")
    if wildcard and ("." not in name or not _NAME.fullmatch(name)):
        raise ValueError("needs a domain such as example.org after the star")
    if name == LOCALHOST and port is None:
        raise ValueError("needs a port")
    return Host(wildcard + name, port)


def checked(entries: Iterable[str], field: str) -> list[str]:
    """The entries in their canonical spelling, each once."""
    found = {}
    for text in entries:
        try:
            found[str(parse(text.strip()))] = True
        except ValueError as error:
            raise invalid(f"{field}: {text[:100]!r} {error}. {_FORMS}") from None
    if len(found) > MOST_HOSTS:
        raise over_limit(f"{field}: a tree can have {MOST_HOSTS} hosts. Use wildcards, or the whole network")
    return list(found)


def of_tree(tree: Tree) -> list[str]:
    return [*tree.record.grants.allow_hosts, *tree.record.approved_hosts]


def missing(tree: Tree, wanted: Iterable[str]) -> list[str]:
    """Those of the entries that would let the tree reach something more."""
    allowed = list(map(parse, of_tree(tree)))
    return [entry for entry in wanted if not any(host.covers(parse(entry)) for host in allowed)]
