"""The variables that send a sandbox's programs to the proxy, or keep its package tools offline."""

from collections.abc import Mapping

from fleetd.fleet.hosts import LOCALHOST
from fleetd.workspace.network.routes import AllowList

# So that package tools use their caches, or fail at once, instead of retrying a registry that they cannot reach.
OFFLINE = {
    "cargo": {"CARGO_NET_OFFLINE": "true"},
    "uv": {"UV_OFFLINE": "1"},
    "npm": {"npm_config_offline": "true"},
    "pip": {"PIP_RETRIES": "0"},
}
_PROXIES = ("http_proxy", "https_proxy", "all_proxy")


async def online_tools(allowed: AllowList) -> set[str]:
    """The package managers that can reach one of their registries."""
    if not (hosts := await allowed.hosts()):
        return set()
    registries = (await allowed.registries()).items()
    return {tool for tool, own in registries if any(entry.covers(host) for entry in hosts for host in own)}


async def with_proxy(env: Mapping[str, str], allowed: AllowList, port: int) -> dict[str, str]:
    """The person's own proxy variables are replaced, because nothing but this proxy can be reached."""
    address, online = f"http://127.0.0.1:{port}", await online_tools(allowed)
    ours = dict.fromkeys(_PROXIES, address) | {"no_proxy": "localhost,127.0.0.1,::1,0.0.0.0"}
    ours |= {name.upper(): value for name, value in ours.items()}
    # Java and Node print a notice when these are set, so a tree with nowhere to go does without them.
    if any(host.name != LOCALHOST for host in await allowed.hosts()):
        java = [f"-D{scheme}.proxyHost=127.0.0.1 -D{scheme}.proxyPort={port}" for scheme in ("http", "https")]
        java += ("-Daether.connector.http.useSystemProperties=true", "-Dhttp.nonProxyHosts=localhost|127.*|[::1]")
        ours["JAVA_TOOL_OPTIONS"] = " ".join((env.get("JAVA_TOOL_OPTIONS", ""), *java)).strip()
        ours |= {"NODE_USE_ENV_PROXY": "1", "YARN_HTTP_PROXY": address, "YARN_HTTPS_PROXY": address}
    offline = {name: value for tool in OFFLINE.keys() - online for name, value in OFFLINE[tool].items()}
    return {**offline, **env, **ours}
