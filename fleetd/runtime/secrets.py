"""The secrets that are kept from one agent: those of its project, its tree's variables and the API key."""

import asyncio
import time
from collections.abc import Collection, Iterable
from functools import cache, lru_cache

from fleetd.fleet.tree_records import Grants
from fleetd.model.credentials import Credentials
from fleetd.protocol.params import McpServer
from fleetd.runtime.mcp_sources import personal_servers, secrets_in
from fleetd.runtime.places import Places
from fleetd.runtime.settings import LiveSettings
from fleetd.workspace.paths.gitpaths import project_top
from fleetd.workspace.secrets.env_files import SCAN_SECONDS, SecretFiles, load_salt
from fleetd.workspace.secrets.masking import Secrets
from fleetd.workspace.secrets.values import Secret, in_variables, is_env_file

# Agents that work in one folder share its scans, and the values that its files once held.
_files_of = lru_cache(maxsize=256)(SecretFiles)
_salt_at = cache(load_salt)


class AgentSecrets:
    """`now` holds the secrets that the last `refresh` found."""

    def __init__(
        self, places: Places, settings: LiveSettings, credentials: Credentials, grants: Grants, workspaces: list[str]
    ) -> None:
        self._places, self._settings, self._credentials = places, settings, credentials
        self._grants, self._workspaces = grants, workspaces
        self._folders: list[SecretFiles] = []
        self._servers: list[McpServer] = []  # the personal ones, which the tree's record only names
        self._sources: object = None
        self._salt = _salt_at(places.state_path("secrets-salt"))
        self.now = Secrets((), self._salt)

    @property
    def has_local_folders(self) -> bool:
        """Whether the kernel watches the agent's folders. They are then on a local disk, where a look is quick."""
        return bool(self._folders) and all(folder.is_watched for folder in self._folders)

    async def refresh(self, *, scan: bool = False, printed: Collection[Secret] = ()) -> Secrets:
        """Where changes cannot be watched, new files are looked for every few seconds, and when `scan` is set."""
        if printed or not self._folders or not all(folder.is_current() for folder in self._folders):
            since = time.monotonic() - (0 if scan or not self._folders else SCAN_SECONDS)
            await asyncio.to_thread(self._read_files, since, printed)
        return self._update()

    def read(self, since: float | None = None) -> Secrets:
        """`refresh` for a caller that is in a thread already. It scans, unless a scan began after `since`."""
        self._read_files(time.monotonic() if since is None else since, ())
        return self._update()

    def _update(self) -> Secrets:
        sources = (
            self._credentials.secrets(),
            self._settings.now,
            len(self._servers),
            [f.known for f in self._folders],
        )
        if sources != self._sources:
            in_files = (secret for folder in self._folders for secret in folder.known)
            keys = (Secret("API_KEY", key) for key in sorted(sources[0]))
            self._sources, self.now = sources, Secrets((*in_files, *self._passed(), *keys), self._salt)
        return self.now

    async def note(self, path: str) -> None:
        """A tool has read this file or is about to write it, so its secrets count even if no scan reaches it."""
        if is_env_file(path):
            await asyncio.to_thread(self._folders[0].refresh, float("-inf"), (path,))

    def note_server(self, server: McpServer) -> None:
        """A server is about to be called, and its file may have got a new token since it was last read."""
        if server not in self._servers:
            self._servers.append(server)

    def _read_files(self, since: float, printed: Iterable[Secret]) -> None:
        if not self._folders:
            self._servers += personal_servers(self._grants, self._settings.now, self._credentials.scrub)
        roots = dict.fromkeys(root for folder in self._workspaces for root in (project_top(folder), folder) if root)
        roots |= dict.fromkeys((*self._grants.add_dirs, *self._grants.skill_dirs))
        folders = self._folders or [_files_of(self._places.workspace(root)) for root in roots]
        for folder in folders:
            folder.refresh(since, printed=printed)
        self._folders = folders

    def _passed(self) -> list[Secret]:
        grants = self._grants
        found = in_variables(grants.env)
        servers = [given or self._settings.now.mcp_servers.get(name) for name, given in grants.mcp_servers.items()]
        servers += (each.server for each in grants.found_mcp_servers.values())
        return found + [secret for server in (*servers, *self._servers) if server for secret in secrets_in(server)]
