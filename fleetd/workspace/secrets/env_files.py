"""Finding a project's .env files, and remembering the secrets that they have held."""

import os
import stat
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

from fleetd.workspace.encoding import Decoded, decode
from fleetd.workspace.paths.confine import Workspace, is_hidden
from fleetd.workspace.paths.gitpaths import REGENERABLE, git_folders
from fleetd.workspace.secrets.values import ENV_FILE_BYTES, Secret, in_env_file, in_urls, is_env_file, is_example

MOST_FOLDERS = 4000
MOST_FORMER = 1000
SCAN_SECONDS = 2.0
_QUICK_FILES = 20
_CLOCK_TICK_NS = 20_000_000

_Version = tuple[int, int, int] | None


class SecretFiles:
    """The .env files and the git config below one folder. `refresh` blocks, and several threads may call it."""

    def __init__(self, ws: Workspace) -> None:
        self._ws = ws
        self._lock = threading.Lock()
        self._scanned = float("-inf")
        self._device: int | None = None
        self._folders: dict[str, tuple[_Version, list[str], list[str]]] = {}
        self._files: dict[str, tuple[_Version, list[Secret]]] = {}
        self.known: tuple[Secret, ...] = ()

    def is_current(self, device: int) -> bool:
        """Whether `refresh` can be skipped. It looks at only a few files, and only on `device`, so it is quick."""
        files = self._files
        if self._device != device or len(files) > _QUICK_FILES or time.monotonic() > self._scanned + SCAN_SECONDS:
            return False
        return all(_version(path) == version for path, (version, _) in files.items())

    def refresh(self, since: float, files: tuple[str, ...] = (), printed: Iterable[Secret] = ()) -> None:
        """Scan, unless a scan began after `since`. `files` are further .env files, and `printed` further secrets."""
        with self._lock:
            paths = [*self._files, *files]
            if self._scanned < since:
                began = time.monotonic()
                paths += self._scan()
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
        root, listed = self._ws.root, {}
        with suppress(OSError):
            self._device = os.stat(root).st_dev
        yield os.path.join(git_folders(root)[1], "config")
        yield os.path.join(root, ".env")  # It is watched even while it is missing.
        folders = [root]
        for folder in folders:
            version, entry = _version(folder), self._folders.get(folder)
            if entry is None or entry[0] != version:
                entry = (_settled(version), *self._list(folder))
            listed[folder] = entry
            yield from entry[1]
            folders += entry[2][: MOST_FOLDERS - len(folders)]
        self._folders = listed

    def _list(self, folder: str) -> tuple[list[str], list[str]]:
        files, folders = [], []
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if not entry.is_dir(follow_symlinks=False):
                    files += [entry.path] * is_env_file(entry.name)
                elif entry.name != ".git" and entry.name not in REGENERABLE and not is_hidden(self._ws, entry.path):
                    folders.append(entry.path)
        return sorted(files), sorted(folders)

    def _load(self, path: str) -> tuple[_Version, list[Secret]]:
        version, entry = _version(path), self._files.get(path)
        if entry is not None and entry[0] == version:
            return entry
        file = read_small(path)
        found = [] if file is None else in_env_file(file) if is_env_file(path) else in_urls(file.text)
        return _settled(version), found


def read_small(path: str, folder: int | None = None) -> Decoded | None:
    """The start of a text file. Some password managers make .env a pipe, which must not be opened."""
    with suppress(OSError):
        if stat.S_ISREG(os.stat(path, dir_fd=folder).st_mode):
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK, dir_fd=folder), "rb") as file:
                return decode(file.read(ENV_FILE_BYTES) or b"")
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


def _version(path: str) -> _Version:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


def _settled(version: _Version) -> _Version:
    """A file that has just changed can change again with the same time, so it gets a version that never matches."""
    return (0, 0, 0) if version and 0 <= time.time_ns() - version[2] < _CLOCK_TICK_NS else version
