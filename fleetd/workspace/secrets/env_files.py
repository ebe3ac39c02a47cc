"""Finding a project's .env files, and remembering the secrets that they have held."""

import os
import stat
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

from fleetd.workspace.encoding import Decoded, decode
from fleetd.workspace.paths import lookups
from fleetd.workspace.paths.atomic import settled_version
from fleetd.workspace.paths.confine import Workspace, hidden_within
from fleetd.workspace.paths.gitpaths import REGENERABLE, git_folders
from fleetd.workspace.secrets.values import ENV_FILE_BYTES, Secret, in_env_file, in_urls, is_env_file, is_example

MOST_FOLDERS = 4000
MOST_FORMER = 1000
SCAN_SECONDS = 2.0
"""How long a scan counts as recent, where changes cannot be watched."""


class SecretFiles:
    """The .env files and the git config below one folder. `refresh` blocks, and several threads may call it."""

    def __init__(self, ws: Workspace) -> None:
        self._ws = ws
        self._lock = threading.Lock()
        self._scanned = float("-inf")
        self._folders: dict[str, tuple[object, list[str], list[str]]] = {}
        self._files: dict[str, tuple[object, list[Secret]]] = {}
        self._last_scan, self._last_reading = lookups.Remembered[list[str]](), lookups.Remembered[None]()
        self.known: tuple[Secret, ...] = ()

    @property
    def is_watched(self) -> bool:
        return not self._last_scan.is_unwatched

    def is_current(self) -> bool:
        """Whether `refresh` would find nothing new. This does not block."""
        return self._last_reading.is_current()

    def refresh(self, since: float, files: tuple[str, ...] = (), printed: Iterable[Secret] = ()) -> None:
        """`files` are further .env files, and `printed` further secrets.

        Where changes cannot be watched, a scan that began after `since` is not repeated.
        """
        with self._lock:
            self._last_reading.get(lambda: self._read(since, files, printed), key=object())

    def _read(self, since: float, files: tuple[str, ...], printed: Iterable[Secret]) -> None:
        paths = [*self._files, *files]
        if self._last_scan.is_unwatched and self._scanned >= since:
            lookups.depend_on_unknown()
        else:
            began = time.monotonic()
            paths += self._last_scan.get(lambda: list(self._scan()))
            self._scanned = began
        loaded = {path: self._load(path) for path in dict.fromkeys(paths)}
        current = dict.fromkeys(s for path, (_, found) in loaded.items() if not is_example(path) for s in found)
        dummies = {s.value for path, (_, found) in loaded.items() if is_example(path) for s in found}
        # A value that has left its file can still be in a log, a backup or the output of a command.
        former = dict.fromkeys((*(s for s in printed if s.value not in dummies), *self.known))
        known = (*current, *[secret for secret in former if secret not in current][:MOST_FORMER])
        if known != self.known:
            self.known = known
        expected = (*files, os.path.join(self._ws.root, ".env"))
        self._files = {path: entry for path, entry in loaded.items() if entry[0] is not None or path in expected}

    def _scan(self) -> Iterator[str]:
        """Shallow folders come first. One that has not changed since the last scan is not listed again."""
        root, listed, hidden = self._ws.root, {}, set(hidden_within(self._ws))
        yield os.path.join(git_folders(root)[1], "config")
        yield os.path.join(root, ".env")  # It is watched even while it is missing.
        folders = [root]
        for folder in folders:
            lookups.depend_on_names(folder, _may_lead_to_secrets)
            version, entry = _version(folder), self._folders.get(folder)
            if entry is None or entry[0] != version:
                entry = _list(folder, version)
            listed[folder] = entry
            yield from entry[1]
            folders += [each for each in entry[2] if each not in hidden][: MOST_FOLDERS - len(folders)]
        self._folders = listed

    def _load(self, path: str) -> tuple[object, list[Secret]]:
        lookups.depend_on_content(path)
        version, entry = _version(path), self._files.get(path)
        if entry is not None and entry[0] == version:
            return entry
        if (file := read_small(path)) is None and version is not None:
            version = object()  # The file is there, so it may be readable next time.
        return version, [] if file is None else in_env_file(file) if is_env_file(path) else in_urls(file.text)


def _may_lead_to_secrets(name: str, is_folder: bool) -> bool:
    return name != ".git" and name not in REGENERABLE if is_folder else is_env_file(name)


def _list(folder: str, version: object) -> tuple[object, list[str], list[str]]:
    """A folder that cannot be listed gets a version that equals no other, so that the next scan tries it again."""
    files, folders = list[str](), list[str]()
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if _may_lead_to_secrets(entry.name, is_folder := entry.is_dir(follow_symlinks=False)):
                    (folders if is_folder else files).append(entry.path)
    except OSError as error:
        lookups.note_failure(error)
        version = object()
    return version, sorted(files), sorted(folders)


def read_small(path: str, folder: int | None = None) -> Decoded | None:
    """The start of a text file. Some password managers make .env a pipe, which must not be opened."""
    try:
        if stat.S_ISREG(os.stat(path, dir_fd=folder).st_mode):
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK, dir_fd=folder), "rb") as file:
                return decode(file.read(ENV_FILE_BYTES) or b"")
    except OSError as error:
        lookups.note_failure(error)
    return None


def load_salt(path: str) -> bytes:
    """The key of the placeholders' hashes. If it cannot be stored, placeholders last until the daemon stops."""
    with suppress(OSError), open(path, "rb") as file:
        if salt := file.read():
            return salt
    salt = os.urandom(32)
    with suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb", buffering=0) as new:
        new.write(salt)
        os.fsync(new.fileno())
    return salt


def _version(path: str) -> object:
    try:
        return settled_version(os.stat(path))
    except OSError:
        return None
