"""Where a tree's MCP servers come from: its spawn, the config file, and the files of other agents."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import parse_qsl

from msgspec.structs import replace

from fleetd.fleet.tree_records import Grants
from fleetd.protocol.errors import FleetError, wrong_state
from fleetd.protocol.params import McpServer
from fleetd.runtime.settings import Settings
from fleetd.workspace.mcp.finding import Found, find_servers, read_again
from fleetd.workspace.paths.confine import Workspace
from fleetd.workspace.secrets.values import SHORTEST, Secret, in_urls, in_variables

Scrub = Callable[[str], str]


def found_for(grants: Grants, cwd: str, hidden: tuple[str, ...], settings: Settings, scrub: Scrub) -> Found:
    """The servers in other agents' files that a tree with these grants gets, and those that it cannot. This blocks."""
    ws = Workspace(cwd, hidden, hide=tuple(grants.hide), project=grants.project)
    owner_env, taken = _owner_env(scrub), grants.mcp_servers
    ignored, personal = settings.ignore_mcp_servers, settings.personal_mcp_servers
    return find_servers(ws, grants.env, owner_env, grants.allow_hosts, taken, ignored, personal)


def with_found(grants: Grants, found: Found) -> Grants:
    return replace(grants, found_mcp_servers=found.servers, denied_mcp_tools=found.denied)


def names_of(grants: Grants) -> list[str]:
    return [*grants.mcp_servers, *grants.found_mcp_servers]


def server_named(name: str, grants: Grants, settings: Settings, scrub: Scrub) -> McpServer:
    """The owner's own servers follow their files, so that a new token reaches a live tree. This may block."""
    if found := grants.found_mcp_servers.get(name):
        return found.server or read_again(name, found, grants.project, grants.env, _owner_env(scrub))
    server = grants.mcp_servers[name] or settings.mcp_servers.get(name)
    if server is None:
        raise wrong_state(f"the MCP server {name} is no longer in the config file: do without its tools")
    return server


def personal_servers(grants: Grants, settings: Settings, scrub: Scrub) -> list[McpServer]:
    """Those that have to be read from the files of other agents. This blocks."""
    servers = []
    for name in (name for name, found in grants.found_mcp_servers.items() if found.server is None):
        with suppress(FleetError):
            servers.append(server_named(name, grants, settings, scrub))
    return servers


def secrets_in(server: McpServer) -> list[Secret]:
    """The secrets in a server's variables, headers, address and options, such as `--api-key VALUE`."""
    words = " ".join(server.args)
    options = dict(re.findall(r"--([\w-]+)[= ](?!-)(\S+)", words))
    query = dict(parse_qsl(server.url.partition("?")[2]))
    found = [secret for table in (server.env, server.headers, options, query) for secret in in_variables(table)]
    for name, value in server.headers.items():
        if re.search("(?i)auth|cookie", name) and len(token := value.strip().rpartition(" ")[2]) >= SHORTEST:
            found.append(Secret(name, token))
    return found + in_urls(f"{words} {server.url}")


def _owner_env(scrub: Scrub) -> dict[str, str]:
    """The daemon's variables, without the API key."""
    variables = dict(os.environ)
    if scrub(joined := "\0".join(variables.values())) == joined:
        return variables
    return {name: value for name, value in variables.items() if scrub(value) == value}
