"""Finding the API key, and keeping it out of everything else."""

import os
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from fleetd.protocol import places
from fleetd.protocol.errors import wrong_state

VARIABLES = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
NO_KEY = (
    "there is no API key, so no agent can work. Run `fleetctl login` to store one, "
    "or set ANTHROPIC_API_KEY and run `fleetctl restart`"
)
_SHORTEST_SECRET = 12  # a local server's placeholder, such as "none", must not be cut out of ordinary text


class Key(Struct, frozen=True):
    secret: str
    source: str

    def __repr__(self) -> str:
        return f"Key(from {self.source})"


class Credentials:
    """The environment's key, else systemd's, else the stored one. A key stored while the daemon runs beats them all."""

    def __init__(self, environ: Mapping[str, str], state_dir: str) -> None:
        self._file = places.key_file(state_dir)
        self._secrets: frozenset[str] = frozenset()  # replaced and never changed, because threads log too
        given = [self._key(environ.get(name, ""), name) for name in VARIABLES]
        if folder := environ.get("CREDENTIALS_DIRECTORY"):
            given.append(self._read(os.path.join(folder, places.CREDENTIAL), "a systemd credential"))
        self._given = next(filter(None, given), None)
        self._stamp = self._file_stamp()
        stored = self._read(self._file, "fleetctl login")
        self._current = self._given or stored

    def current(self) -> Key | None:
        if (stamp := self._file_stamp()) != self._stamp:
            self._stamp = stamp
            self._current = self._read(self._file, "fleetctl login") or self._given
        return self._current

    def require(self) -> Key:
        if (key := self.current()) is None:
            raise wrong_state(NO_KEY)
        if not (key.secret.isascii() and key.secret.isprintable()):
            raise wrong_state(f"the API key from {key.source} holds characters that no key has: run `fleetctl login`")
        return key

    def scrub(self, text: str) -> str:
        self.current()  # a key that was stored a moment ago is a secret already
        for secret in self._secrets:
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
