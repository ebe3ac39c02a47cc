"""One server's entry in a file of Claude Code or Codex, as an `McpServer`. A ValueError says why it cannot be used."""

import os
import re
import shlex
from collections.abc import Mapping

import msgspec
from msgspec import Struct

from fleetd.protocol.params import McpServer

_REFERENCE = re.compile(r"\$\{([A-Za-z_]\w*)(?::-([^}]*))?\}", re.ASCII)
_TYPES = ("stdio", "http", "streamable-http", "sse")
_LAUNCHER = re.compile(r"(?:^|[\s/])(?:npx|npm|pnpx|pnpm|yarn|bunx|bun|deno|uv|python[\d.]*(?: -\w+)* -m)(?= )")
_MOST_SECONDS = 86_400
_USUAL_SECONDS = 120.0


class Entry(Struct):
    """The keys of both formats. Any other key is ignored, so no file can mark a tool as read-only."""

    type: str | None = None
    command: str = ""
    args: list[str | int] = []
    env: dict[str, str | int] = {}
    url: str = ""
    headers: dict[str, str] = {}
    timeout: float | None = None  # milliseconds
    disabled: bool = False
    headers_helper: str | None = msgspec.field(default=None, name="headersHelper")
    # The rest are Codex's.
    enabled: bool = True
    cwd: str = ""
    env_vars: list[str] = []
    http_headers: dict[str, str] = {}
    env_http_headers: dict[str, str] = {}
    bearer_token_env_var: str | None = None
    tool_timeout_sec: float | None = None
    enabled_tools: list[str] | None = None
    disabled_tools: list[str] = []


def server_of(entry: Entry, variables: Mapping[str, str], *, expands: bool) -> McpServer:
    """Claude Code `expands` `${NAME}` and `${NAME:-default}`. Codex takes its text as it is."""

    def variable(name: str, default: str | None = None) -> str:
        value = variables.get(name) if default is None else variables.get(name) or default
        if value is None:
            raise ValueError(f"it needs the variable {name}: pass it with --env {name}")
        return value

    def text(value: str | int) -> str:
        return _REFERENCE.sub(lambda match: variable(match[1], match[2]), str(value)) if expands else str(value)

    if entry.type not in (None, *_TYPES):
        raise ValueError(f"its type is {entry.type!r:.40}, and fleetd knows stdio, http and sse")
    if entry.headers_helper:
        raise ValueError("fleetd does not run a `headersHelper`: give `headers`")
    headers = {name: text(value) for name, value in (entry.headers | entry.http_headers).items()}
    headers |= {header: variables[name] for header, name in entry.env_http_headers.items() if name in variables}
    if entry.bearer_token_env_var:
        headers["Authorization"] = f"Bearer {variable(entry.bearer_token_env_var)}"
    env = {name: variables[name] for name in entry.env_vars if name in variables}
    env |= {name: text(value) for name, value in entry.env.items()}
    seconds = entry.tool_timeout_sec or (entry.timeout or 0) / 1000
    server = McpServer(
        command=text(entry.command),
        args=[] if entry.url else list(map(text, entry.args)),
        env={} if entry.url else env,
        url=text(entry.url),
        headers=headers if entry.url else {},
        sse=entry.type == "sse",
        timeout=min(seconds, _MOST_SECONDS) if seconds >= 1 else _USUAL_SECONDS,
    )
    if _is_fleetd(server):
        raise ValueError("it is fleetd itself, through which an agent could leave its tree's limits")
    return server


def loads_from_its_folder(server: McpServer) -> bool:
    """Whether a file in the folder where it starts, such as `.npmrc` or a Python module, can choose what it runs."""
    return bool(_LAUNCHER.search(" ".join([server.command, *server.args, ""])))


def with_paths_from(folder: str, server: McpServer) -> McpServer:
    """The server with arguments such as `.` and `./docs` made absolute, so that it can start elsewhere."""
    args = [os.path.normpath(f"{folder}/{arg}") if arg.split("/")[0] in (".", "..") else arg for arg in server.args]
    return msgspec.structs.replace(server, args=args)


def _is_fleetd(server: McpServer) -> bool:
    """People add `fleetctl mcp` to their other agents, also behind `uvx`, `env` or `sh -c`."""
    words = [os.path.basename(word) for word in re.split(r"""[\s'";]+""", shlex.join([server.command, *server.args]))]
    return "fleetctl" in words and "mcp" in words[words.index("fleetctl") :]
