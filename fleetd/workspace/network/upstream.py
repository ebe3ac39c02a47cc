"""The person's own proxy, through which an allowed connection goes on."""

import base64
import os
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address, ip_network

from msgspec import Struct
from yarl import URL

from fleetd.fleet.hosts import LOCALHOST, Host


class Upstream(Struct, frozen=True):
    """`url` holds no credentials, so it can be shown. They are in `headers`."""

    url: URL
    headers: dict[str, str]


def upstream_for(host: Host, env: Mapping[str, str], *, secure: bool) -> Upstream | None:
    """The proxy in the tree's variables, else the daemon's. A ValueError says that it cannot be used."""
    scheme = "https" if secure else "http"
    source = env if _proxy_in(env, scheme) else os.environ
    if not (text := _proxy_in(source, scheme)) or host.name == LOCALHOST or _is_exempt(host, source):
        return None
    if (url := _parsed(text)) is None:
        raise ValueError(f"the owner's {scheme}_proxy is not an HTTP proxy such as http://host:3128")
    # A tree's variables have lost their credentials, but the daemon's own may have them for the same proxy.
    own = _parsed(_proxy_in(os.environ, scheme))
    login = own if not url.user and own and own.origin() == url.origin() else url
    token = base64.b64encode(f"{login.user}:{login.password or ''}".encode()).decode()
    return Upstream(url.origin(), {"Proxy-Authorization": f"Basic {token}"} if login.user else {})


def _variable(env: Mapping[str, str], name: str) -> str:
    return env.get(name) or env.get(name.upper(), "")


def _proxy_in(env: Mapping[str, str], scheme: str) -> str:
    return _variable(env, f"{scheme}_proxy") or _variable(env, "all_proxy")


def _parsed(text: str) -> URL | None:
    with suppress(ValueError):
        url = URL(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.host:
            return url
    return None


def _is_exempt(host: Host, env: Mapping[str, str]) -> bool:
    """`no_proxy` lists domains, which may have a port, and ranges of addresses."""
    for entry in _variable(env, "no_proxy").lower().replace(",", " ").split():
        with suppress(ValueError):
            if ip_address(host.name) in ip_network(entry, strict=False):
                return True
        if entry == "*" or any(f".{form}".endswith(f".{entry.lstrip('*.')}") for form in (host.name, host)):
            return True
    return False
