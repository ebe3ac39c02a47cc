"""Finding the MCP servers that the person has set up for Claude Code and Codex. All of this blocks."""

import glob
import json
import os
import stat
import tomllib
from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from fleetd.fleet import hosts
from fleetd.fleet.tree_records import FoundServer
from fleetd.protocol.errors import FleetError, wrong_state
from fleetd.protocol.params import McpServer
from fleetd.protocol.validation import checked
from fleetd.workspace.mcp.entries import Entry, server_of
from fleetd.workspace.paths.atomic import closing_descriptor
from fleetd.workspace.paths.confine import Workspace, pin, reopen
from fleetd.workspace.paths.names import one_line, printable, within

MOST_SERVERS = 32
_PROJECT_BYTES = 250_000
_PERSONAL_BYTES = 64 << 20  # Claude Code also keeps its history in ~/.claude.json.
_CLAUDE, _CODEX = "mcpServers", "mcp_servers"
_BAD = (OSError, ValueError, RecursionError, FleetError)
_NOT_CHOSEN = "it would act outside the sandbox, unasked: to allow that, name it in the config's `personal_mcp_servers`"


class Skipped(Struct, frozen=True):
    """A server that is not used, or a whole file if it has no `name`. Each field is one printable line."""

    file: str
    name: str | None
    cause: str


class Found(Struct):
    servers: dict[str, FoundServer] = {}
    skipped: list[Skipped] = []
    denied: list[str] = []  # globs of the names of tools that no agent gets


def find_servers(
    ws: Workspace,
    tree_env: Mapping[str, str],
    owner_env: Mapping[str, str],
    allow_hosts: Sequence[str] = (),
    taken: Collection[str] = (),
    ignored: Collection[str] = (),
    personal: Collection[str] = ("*",),
) -> Found:
    """Say which servers a tree in this workspace would get, and which cannot be used and why. Nothing is started.

    A project's files can use only `tree_env` and `allow_hosts`. The person's own also use `owner_env`. `taken` has the
    names of the servers that the owner gave to fleetd itself, and `ignored` has globs of names to pass over. The
    person's own servers act outside the sandbox, so only those are used that a glob in `personal` names.
    """
    found, files = Found(), _Files(ws)
    disabled = _restrictions(files, found)
    for file, keys, folder in files.tables():
        if not (table := files.value(file, keys, dict)):
            continue
        sandboxed = not files.is_personal(file)
        variables = _variables(files.top, tree_env, {} if sandboxed else owner_env)
        for name, given in table.items():
            if name in disabled or any(fnmatchcase(name, pattern) for pattern in ignored):
                continue
            try:
                entry = checked(given, Entry)
                if entry.disabled or not entry.enabled:
                    continue
                _check_name(name, found, taken)
                if not sandboxed and not any(fnmatchcase(name, pattern) for pattern in personal):
                    raise ValueError(_NOT_CHOSEN)
                server = server_of(entry, variables, expands=keys[-1] == _CLAUDE)
                msgspec.json.encode((server, entry))  # JSON can spell a lone surrogate, which the journal cannot hold.
                if sandboxed and server.url:
                    _check_host(server.url, allow_hosts)
            except _BAD as error:
                files.skip(file, name, error)
                continue
            start = os.path.normpath(os.path.join(folder, entry.cwd)) if sandboxed else entry.cwd
            kept = server if sandboxed else None
            found.servers[name] = FoundServer(os.path.realpath(file), keys, kept, start, entry.enabled_tools)
            found.denied += (glob.escape(f"mcp__{name}__{tool}") for tool in entry.disabled_tools)
    found.skipped = files.skipped
    return found


def read_again(
    name: str, found: FoundServer, project: str, tree_env: Mapping[str, str], owner_env: Mapping[str, str]
) -> McpServer:
    """One of the person's own servers, as its file has it now. The journal holds no copy, because of its tokens."""
    try:
        if os.path.realpath(found.file) != found.file:
            raise ValueError("the file has been replaced by a link")
        table = _parsed(_read_personal(found.file), is_toml=found.keys[-1] == _CODEX)
        if (given := _value_at(table, [*found.keys, name])) is None:
            raise ValueError("it is no longer there")
        variables = _variables(project, tree_env, owner_env)
        return server_of(checked(given, Entry), variables, expands=found.keys[-1] == _CLAUDE)
    except _BAD as error:
        raise wrong_state(f"the MCP server {name} in {found.file} cannot be used: {_cause(error)}") from None


class _Files:
    """Reads each file once, and notes what is wrong with it."""

    def __init__(self, ws: Workspace) -> None:
        self.top, self.home = ws.project or ws.root, os.path.expanduser("~")
        self.folders = list(dict.fromkeys((ws.root, self.top)))
        self.skipped: list[Skipped] = []
        self.claude = os.path.join(self.home, ".claude.json")
        self._ws = replace(ws, root=self.top, shown=())
        self._contents: dict[str, object] = {}
        self._holds_home = within(os.path.realpath(self.home), self.top)  # Such a workspace is read-only.
        self._own = [self.claude, *(f"{self.home}/{name}" for name in (".codex/config.toml", ".claude/settings.json"))]

    def tables(self) -> Iterator[tuple[str, list[str], str]]:
        """Each file, the keys of its servers, and its folder in the project. Of two with one name, the first counts."""
        for folder in self.folders:
            yield self.claude, ["projects", folder, _CLAUDE], "."
        yield self.claude, [_CLAUDE], "."
        yield self._own[1], [_CODEX], "."
        for folder in self.folders:
            for name, key in ((".mcp.json", _CLAUDE), (".codex/config.toml", _CODEX)):
                if (file := os.path.join(folder, name)) not in self._own:
                    yield file, [key], os.path.relpath(folder, self.top)

    def settings(self) -> list[str]:
        names = ("settings.json", "settings.local.json")
        return [self._own[2], *(f"{folder}/.claude/{name}" for folder in self.folders for name in names)]

    def is_personal(self, file: str) -> bool:
        """A link into the project, as in a repository of dot-files, makes a file the project's: agents can edit it."""
        return file in self._own and (self._holds_home or not within(os.path.realpath(file), self.top))

    def value(self, file: str, keys: list[str], kind: type) -> Any:
        if file not in self._contents:
            self._contents[file] = self._load(file)
        if (value := _value_at(self._contents[file], keys)) is not None and not isinstance(value, kind):
            return self.skip(file, None, ValueError(f"`{keys[-1]}` is not {'a table' if kind is dict else 'a list'}"))
        return value

    def skip(self, file: str, name: str | None, error: BaseException) -> None:
        self.skipped.append(Skipped(one_line(file), name and one_line(name[:100]), one_line(_cause(error))))

    def _load(self, file: str) -> object:
        if not os.path.lexists(file):
            return None
        try:
            data = _read_personal(file) if file in self._own else self._read_in_project(file)
            content = _parsed(data, is_toml=file.endswith(".toml"))
            if file.endswith("/.mcp.json") and content and _CLAUDE not in content:
                raise ValueError(f"it has no `{_CLAUDE}`")
        except _BAD as error:
            if file not in self.settings():  # Whoever reads the other settings in it reports that.
                self.skip(file, None, error)
            return None
        return content

    def _read_in_project(self, file: str) -> bytes:
        pinned, _, _ = pin(self._ws, file)
        with closing_descriptor(pinned):
            return _read(reopen(pinned), _PROJECT_BYTES)


def _restrictions(files: _Files, found: Found) -> set[str]:
    """Note the tools that Claude Code's settings deny, and return the names of the servers that are switched off."""
    lists = [
        files.value(files.claude, ["projects", folder, key], list)
        for folder in files.folders
        for key in ("disabledMcpServers", "disabledMcpjsonServers")
    ]
    for file in files.settings():
        lists.append(files.value(file, ["disabledMcpjsonServers"], list))
        for rule in files.value(file, ["permissions", "deny"], list) or ():
            if isinstance(rule, str) and rule.startswith("mcp__") and printable(rule) == rule:
                found.denied.append(rule if "__" in rule.removeprefix("mcp__") or "*" in rule else f"{rule}__*")
    return {name for names in lists for name in names or () if isinstance(name, str)}


def _variables(project: str, tree_env: Mapping[str, str], owner_env: Mapping[str, str]) -> dict[str, str]:
    return {**owner_env, "HOME": os.path.expanduser("~"), "CLAUDE_PROJECT_DIR": project, **tree_env}


def _check_name(name: str, found: Found, taken: Collection[str]) -> None:
    if not 0 < len(name) <= 100 or not name.isprintable():
        raise ValueError("its name is not a line of up to 100 characters")
    if name in taken:
        raise ValueError("fleetd was given a server of the same name, which is used instead")
    if name in found.servers:
        raise ValueError(f"the server of the same name in {found.servers[name].file} is used instead")
    if len(found.servers) >= MOST_SERVERS:
        raise ValueError(f"a tree takes {MOST_SERVERS} servers from such files")


def _check_host(url: str, allowed: Sequence[str]) -> None:
    """This only gives the cause early. Each request passes the tree's own check."""
    parts = urlsplit(url)
    host = hosts.Host(hosts.canonical_name(parts.hostname or ""), parts.port or (80 if parts.scheme == "http" else 443))
    if not any(hosts.parse(entry).covers(host) for entry in allowed):
        raise ValueError(f"a project's server reaches only the tree's hosts: add --allow-host {host.entry()}")


def _read_personal(file: str) -> bytes:
    return _read(os.open(file, os.O_RDONLY | os.O_NONBLOCK), _PERSONAL_BYTES)


def _read(descriptor: int, most: int) -> bytes:
    with closing_descriptor(descriptor):
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("it is not a regular file")
        if status.st_size > most:
            raise ValueError(f"it is larger than {most:,} bytes")
        return os.read(descriptor, status.st_size)


def _parsed(data: bytes, *, is_toml: bool) -> dict[str, Any]:
    text = data.decode(json.detect_encoding(data))
    content = tomllib.loads(text) if is_toml or not text.strip() else json.loads(text)
    if not isinstance(content, dict):
        raise ValueError("it does not hold an object")
    return content


def _value_at(value: object, keys: list[str]) -> object:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _cause(error: BaseException) -> str:
    match error:
        case UnicodeError():
            return "it holds text that is not valid Unicode"
        case json.JSONDecodeError() | tomllib.TOMLDecodeError():
            return f"it cannot be parsed: {error}"
        case RecursionError():
            return "it is nested too deeply"
        case OSError():
            return f"it cannot be read: {error.strerror}"
    return str(error)[:300]
