"""The variables that send a sandbox's programs to the proxy, or keep its package tools offline."""

from collections.abc import Mapping

from fleetd.fleet.hosts import LOCALHOST, Host
from fleetd.workspace.network.routes import AllowList

# So that package tools use their caches, or fail at once, instead of retrying a registry that they cannot reach.
# Their checks for a newer version are off too, because each would be reported as a refused connection.
_OFFLINE = {
    "cargo": {"CARGO_NET_OFFLINE": "true"},
    "uv": {"UV_OFFLINE": "1"},
    "npm": {"npm_config_offline": "true", "npm_config_update_notifier": "false"},
    "pip": {"PIP_RETRIES": "0", "PIP_DISABLE_PIP_VERSION_CHECK": "1"},
}
_OWN_LOOPBACK = "localhost,.localhost,127.0.0.1,127.0.0.0/8,::1,0.0.0.0"
_PROXIES = ("http_proxy", "https_proxy", "all_proxy")


async def online_tools(allowed: AllowList) -> frozenset[str]:
    """The package managers that can reach one of their registries."""
    if not (hosts := await allowed.hosts()):
        return frozenset()
    registries = (await allowed.registries()).items()
    return frozenset(tool for tool, own in registries if any(entry.covers(host) for entry in hosts for host in own))


def offline_mode(online: frozenset[str]) -> dict[str, str]:
    return {name: value for tool, each in _OFFLINE.items() if tool not in online for name, value in each.items()}


def with_proxy(env: Mapping[str, str], hosts: list[Host], port: int) -> dict[str, str]:
    """The person's own proxy variables are replaced, because nothing but this proxy can be reached."""
    address = f"http://127.0.0.1:{port}"
    ours = dict.fromkeys(_PROXIES, address) | {"no_proxy": _OWN_LOOPBACK}
    ours |= {name.upper(): value for name, value in ours.items()}
    # Java and Node print a notice when these are set, so a tree with nowhere to go does without them.
    if any(host.name != LOCALHOST for host in hosts):
        java = [f"-D{scheme}.proxyHost=127.0.0.1 -D{scheme}.proxyPort={port}" for scheme in ("http", "https")]
        java += ("-Daether.connector.http.useSystemProperties=true", "-Dhttp.nonProxyHosts=localhost|127.*|[::1]")
        ours["JAVA_TOOL_OPTIONS"] = " ".join((env.get("JAVA_TOOL_OPTIONS", ""), *java)).strip()
        ours |= {"NODE_USE_ENV_PROXY": "1", "YARN_HTTP_PROXY": address, "YARN_HTTPS_PROXY": address}
    return {**env, **ours}
