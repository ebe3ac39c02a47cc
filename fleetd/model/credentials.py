"""Finding the API keys, choosing the one that a server may have, and keeping them out of everything else."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from fleetd.model import endpoints
from fleetd.model.endpoints import (
    ANTHROPIC_PREFIX,
    WORKSPACE_HEADER,
    Endpoint,
    Key,
    ProviderKind,
    ProviderSettings,
    Routes,
    same_address,
)
from fleetd.protocol import places

_VARIABLES = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
_HEADERS = "ANTHROPIC_CUSTOM_HEADERS"
_FOLDER = "CREDENTIALS_DIRECTORY"
_BEDROCK_KEY = "AWS_BEARER_TOKEN_BEDROCK"
# The clouds' libraries read these from the environment, so they stay there and are only masked.
_CLOUD_SECRETS = {
    ProviderKind.BEDROCK: ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    ProviderKind.FOUNDRY: ("AZURE_CLIENT_SECRET",),
}
_SECRET_HEADER = re.compile("auth|key|token|secret|passw|cookie", re.IGNORECASE)
_SHORTEST_SECRET = 12  # a local server's placeholder, such as "none", must not be cut out of ordinary text


class _Keyring:
    """One server's keys. A given key comes before the stored one, unless that was stored while the daemon runs."""

    def __init__(self, given: Iterable[Key | None], file: str) -> None:
        self._given, self._file = list(filter(None, given)), file
        self._stamp = self._file_stamp()
        self._keys = [*self._given, *self._stored()]

    def keys(self) -> list[Key]:
        if (stamp := self._file_stamp()) != self._stamp:
            self._stamp, self._keys = stamp, [*self._stored(), *self._given]
        return self._keys

    def _stored(self) -> list[Key]:
        """A named provider's file has the key's address on its second line."""
        secret, _, address = _read(self._file).partition(f"\n{places.KEY_ADDRESS}")
        return [Key(secret.strip(), "fleetctl login", address.strip() or None)] if secret else []

    def _file_stamp(self) -> tuple[int, int] | None:
        try:
            status = os.stat(self._file)
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns


class Credentials:
    """It takes each key out of the process's environment, so that neither a child nor the SDK finds it there."""

    def __init__(self, environ: Mapping[str, str], state_dir: str) -> None:
        self._environ, self._state = dict(environ), state_dir
        self._secrets: frozenset[str] = frozenset()  # immutable, because other threads read it when they log
        for name in (_HEADERS, _FOLDER):
            os.environ.pop(name, None)
        given = [*map(self._take, _VARIABLES), self._credential(places.CREDENTIAL)]
        self._default = _Keyring(given, places.key_file(state_dir))
        self._named: dict[tuple[str, str | None], _Keyring] = {}  # by provider and variable, and replaced whole
        self._of_other_servers: set[Key] = set()
        lines = (line.partition(":") for line in environ.get(_HEADERS, "").split("\n"))
        self._headers = {name.strip(): value.strip() for name, colon, value in lines if colon}
        self._note_headers(self._headers)

    def learn(self, routes: Routes) -> None:
        """Call this with each new config, so that a provider's key is a secret before its first request."""
        for name, provider in routes.providers.items():
            self._keyring(name, provider)
            self._note_headers(provider.headers)
            self.note(self._environ.get(variable, "") for variable in _CLOUD_SECRETS.get(provider.kind, ()))
            if provider.kind is ProviderKind.BEDROCK:
                self._take(_BEDROCK_KEY)

    def keys(self) -> list[Key]:
        """Every key that the default server could get, the preferred one first."""
        return self._noted(self._default)

    def endpoint(self, routes: Routes, name: str | None, instead: Key | None = None) -> Endpoint:
        """A provider's endpoint, or with no name the default one. `instead` is a key to use in place of its own.

        An Anthropic key goes only to Anthropic and to the trusted addresses, and another server's never to Anthropic.
        """
        if name is not None:
            return self._named_endpoint(routes, name, instead)
        url, keys = routes.base_url or endpoints.DEFAULT_BASE_URL, [instead] if instead else self.keys()
        trusted = _is_trusted(routes, url)
        if same_address(url, endpoints.DEFAULT_BASE_URL):
            allowed = [key for key in keys if key not in self._of_other_servers]
        else:
            others = [key for key in keys if ANTHROPIC_PREFIX not in key.secret]
            self._of_other_servers.update(others[:1])
            allowed = keys if trusted else others
        headers = {name: value for name, value in self._headers.items() if trusted or ANTHROPIC_PREFIX not in value}
        if routes.workspace_id:
            headers[WORKSPACE_HEADER] = routes.workspace_id
        withheld = None if allowed or trusted else next(iter(keys), None)
        return Endpoint(url, next(iter(allowed), None), trusted, withheld, tuple(headers.items()))

    def _named_endpoint(self, routes: Routes, name: str, instead: Key | None) -> Endpoint:
        provider = routes.providers[name]
        url, keys = provider.address, [instead] if instead else self._noted(self._keyring(name, provider))
        trusted = provider.kind is ProviderKind.ANTHROPIC and _is_trusted(routes, url)
        if trusted and not provider.api_key_env:
            keys = [*keys, *(key for key in self.keys() if ANTHROPIC_PREFIX in key.secret)]
        here = (key for key in keys if same_address(key.address or url, url))
        key = next((key for key in here if trusted or ANTHROPIC_PREFIX not in key.secret), None)
        return Endpoint(
            url,
            key=key,
            needs_key=provider.api_key_env is not None or same_address(url, endpoints.DEFAULT_BASE_URL),
            withheld=None if key else next(iter(keys), None),
            headers=tuple(provider.headers.items()),
            name=name,
            kind=provider.kind,
            api_key_env=provider.api_key_env,
            region=provider.region,
            project=provider.project,
            profile=provider.profile,
        )

    def secrets(self) -> frozenset[str]:
        """Every key that has been seen."""
        for keyring in (self._default, *self._named.values()):
            self._noted(keyring)  # a key that was stored a moment ago is a secret already
        return self._secrets

    def scrub(self, text: str) -> str:
        for secret in sorted(self.secrets(), key=len, reverse=True):
            text = text.replace(secret, "[API key]")
        return text

    def note(self, secrets: Iterable[str]) -> None:
        if new := {secret for secret in secrets if len(secret) >= _SHORTEST_SECRET} - self._secrets:
            self._secrets |= new

    def _noted(self, keyring: _Keyring) -> list[Key]:
        keys = keyring.keys()
        self.note(key.secret for key in keys)
        return keys

    def _note_headers(self, headers: Mapping[str, str]) -> None:
        secret = (value for name, value in headers.items() if _SECRET_HEADER.search(name))
        self.note(value.rpartition(" ")[2] for value in secret)  # without a scheme such as "Bearer"

    def _keyring(self, name: str, provider: ProviderSettings) -> _Keyring:
        is_plain_bedrock = provider.kind is ProviderKind.BEDROCK and not (provider.base_url or provider.profile)
        variable = provider.api_key_env or (_BEDROCK_KEY if is_plain_bedrock else None)
        if (name, variable) not in self._named:
            file = places.key_file(self._state, name)
            given = [self._take(variable) if variable else None, self._credential(os.path.basename(file))]
            self._named = {**self._named, (name, variable): _Keyring(given, file)}
        return self._named[name, variable]

    def _take(self, variable: str) -> Key | None:
        os.environ.pop(variable, None)
        return self._key(self._environ.get(variable, "").strip(), variable)

    def _credential(self, name: str) -> Key | None:
        folder = self._environ.get(_FOLDER)
        return self._key(_read(os.path.join(folder, name)), "a systemd credential") if folder else None

    def _key(self, secret: str, source: str) -> Key | None:
        self.note([secret])
        return Key(secret, source) if secret else None


def _is_trusted(routes: Routes, url: str) -> bool:
    return any(same_address(url, trusted) for trusted in (*routes.trusted_urls, endpoints.DEFAULT_BASE_URL))


def _read(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError:
        return ""
