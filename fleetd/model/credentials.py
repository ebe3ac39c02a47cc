"""Finding the API keys, choosing the one that a server may have, and keeping them out of everything else."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from msgspec import Struct

from fleetd.protocol import places
from fleetd.protocol.errors import wrong_state

DEFAULT_BASE_URL = "https://api.anthropic.com"
ANTHROPIC_PREFIX = "sk-ant-"
VARIABLES = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
NO_KEY = (
    "there is no API key, so no agent can work. Run `fleetctl login` to store one, "
    "or set ANTHROPIC_API_KEY and run `fleetctl restart`. "
    "For a server that needs no key, set base_url in the config file, and not ANTHROPIC_BASE_URL"
)
_SHORTEST_SECRET = 12  # a local server's placeholder, such as "none", must not be cut out of ordinary text


class Key(Struct, frozen=True):
    secret: str
    source: str

    def __repr__(self) -> str:
        return f"Key(from {self.source})"


class Endpoint(Struct, frozen=True):
    """A server's address, and the key that is sent to it."""

    base_url: str
    key: Key | None
    trusted: bool  # it is Anthropic's, or the owner named it for an Anthropic key
    withheld: Key | None = None  # an Anthropic key that it may not have

    def check(self) -> None:
        """Raises if no request could succeed. Only a server that is not trusted may do without a key."""
        if self.key is None and self.trusted:
            raise wrong_state(NO_KEY)
        if self.key and not (self.key.secret.isascii() and self.key.secret.isprintable()):
            source = self.key.source
            raise wrong_state(f"the API key from {source} holds characters that no key has: run `fleetctl login`")

    @property
    def note(self) -> str | None:
        """Why requests go out with no key, if they do."""
        if self.key or self.trusted:
            return None
        if self.withheld:
            return f"none is sent: the Anthropic key from {self.withheld.source} is not for this server"
        return "none is sent, and this server may need none"

    @property
    def remedy(self) -> str:
        """What to do when the server wants a key and got none."""
        own = "Store the server's own key with `fleetctl login`"
        if not self.withheld:
            return own
        return (
            f"Your Anthropic key is not sent to other servers. {own}, or, if it is a gateway that needs your Anthropic "
            f'key, put send_anthropic_key_to = ["{self.base_url}"] at the top of the config file'
        )


class Credentials:
    """The environment's key, else systemd's, else the stored one. A key stored while the daemon runs beats them all."""

    def __init__(self, environ: Mapping[str, str], state_dir: str) -> None:
        self._file = places.key_file(state_dir)
        self._secrets: frozenset[str] = frozenset()  # immutable, because other threads read it when they log
        self._given = [self._key(environ.get(name, ""), name) for name in VARIABLES]
        if folder := environ.get("CREDENTIALS_DIRECTORY"):
            self._given.append(self._read(os.path.join(folder, places.CREDENTIAL), "a systemd credential"))
        self._stamp = self._file_stamp()
        self._keys = list(filter(None, [*self._given, self._read(self._file, "fleetctl login")]))
        self._of_other_servers: set[Key] = set()

    def keys(self) -> list[Key]:
        """Every key that the daemon has now, the preferred one first."""
        if (stamp := self._file_stamp()) != self._stamp:
            self._stamp = stamp
            self._keys = list(filter(None, [self._read(self._file, "fleetctl login"), *self._given]))
        return self._keys

    def endpoint(self, base_url: str | None, trusted_urls: Sequence[str] = ()) -> Endpoint:
        """An Anthropic key goes only to Anthropic and to `trusted_urls`, and another server's never to Anthropic."""
        url, keys = base_url or DEFAULT_BASE_URL, self.keys()
        if _same_address(url, DEFAULT_BASE_URL):
            return Endpoint(url, next((key for key in keys if key not in self._of_other_servers), None), trusted=True)
        others = [key for key in keys if ANTHROPIC_PREFIX not in key.secret]
        self._of_other_servers.update(others[:1])
        first = next(iter(keys), None)
        if any(_same_address(url, trusted) for trusted in trusted_urls):
            return Endpoint(url, first, trusted=True)
        return Endpoint(url, others[0], trusted=False) if others else Endpoint(url, None, trusted=False, withheld=first)

    def secrets(self) -> frozenset[str]:
        """Every key that has been seen."""
        self.keys()  # a key that was stored a moment ago is a secret already
        return self._secrets

    def scrub(self, text: str) -> str:
        for secret in self.secrets():
            text = text.replace(secret, "[API key]")
        return text

    def _file_stamp(self) -> tuple[int, int] | None:
        try:
            status = os.stat(self._file)
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns

    def _read(self, path: str, source: str) -> Key | None:
        try:
            return self._key(Path(path).read_text(encoding="utf-8-sig", errors="replace"), source)
        except OSError:
            return None

    def _key(self, text: str, source: str) -> Key | None:
        secret = text.strip()
        if len(secret) >= _SHORTEST_SECRET:
            self._secrets |= {secret}
        return Key(secret, source) if secret else None


def _same_address(one: str, other: str) -> bool:
    def parts(url: str) -> tuple[object, ...]:
        split = urlsplit(url)
        return split.scheme, split.hostname, split.port or {"https": 443}.get(split.scheme, 80), split.path.rstrip("/")

    return one == other or parts(one) == parts(other)
