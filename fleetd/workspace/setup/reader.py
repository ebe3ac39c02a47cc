"""Reading the files of a set-up: only what is allowed, only so much, and with a note of each that cannot be used."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import cache, cached_property
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from fleetd.protocol.errors import FleetError
from fleetd.protocol.results import Unused
from fleetd.workspace.encoding import BOM, decode, plain
from fleetd.workspace.files import reach
from fleetd.workspace.paths.atomic import closing_descriptor
from fleetd.workspace.paths.confine import Workspace, hidden_by_owner, hiding_of, locate, reopen
from fleetd.workspace.paths.gitpaths import project_top
from fleetd.workspace.paths.hiding import is_among
from fleetd.workspace.paths.names import one_line, printable, within
from fleetd.workspace.secrets.masking import NO_SECRETS, Secrets

FILE_CHARS = 40_000
MOST_FILES = 2_000
MOST_BYTES = 16_000_000
MOST_NAMES = 1_000  # in one folder of rules, skills, commands or roles, with all that is below it
INSTRUCTION_FILES = ("AGENTS.override.md", "AGENTS.md", "CLAUDE.md", ".claude/CLAUDE.md", "CLAUDE.local.md")
_WHOLE_BYTES = 1_000_000
_MOST_NOTES = 200
_CUT = f"\n\n[The rest of this file is left out: it is longer than {FILE_CHARS:,} characters.]"


class UnusableError(Exception):
    """Its text says why a file, or a part of one, cannot be used."""


class Origin(Enum):
    PERSONAL = auto()  # under the home folder, where no agent writes
    PROJECT = auto()  # at one of the usual places in the project
    NAMED = auto()  # named by another file, so it must be one that the file tools can read


class File(Struct, frozen=True):
    real: str
    text: str


class Reader:
    """`secrets` is called at most once, and only if there is a text to mask. Every method blocks."""

    def __init__(self, ws: Workspace, secrets: Callable[[], Secrets] = lambda: NO_SECRETS) -> None:
        self.ws, self.top = ws, project_top(ws.root) or ws.root
        self.home = os.path.realpath(os.path.expanduser("~"))
        self.unused: list[Unused] = []
        self._secrets = cache(secrets)
        self._files = self._bytes = 0

    def folders(self) -> list[tuple[str, Origin]]:
        """The folders that may hold a `.claude` and the like: the workspace, up to the top, and then the home."""
        project = [folder for folder in reversed(folders_down(self.top, self.ws.root)) if folder != self.home]
        return [*((folder, Origin.PROJECT) for folder in project), (self.home, Origin.PERSONAL)]

    def label(self, path: str) -> str:
        if within(path, self.top) and self.top != self.home:
            return one_line(os.path.relpath(path, self.top))
        return one_line(f"~/{os.path.relpath(path, self.home)}" if within(path, self.home) else path)

    def note(self, path: str, why: str) -> None:
        if len(self.unused) < _MOST_NOTES:
            unused = Unused(self.label(path), one_line(self._secrets().mask(why, 0, 500)))
            self.unused += [unused] * (unused not in self.unused)

    @contextmanager
    def skipping(self, path: str) -> Iterator[None]:
        """A file that cannot be used is noted with the cause, and the scan goes on."""
        try:
            yield
        except (UnusableError, FleetError) as error:
            self.note(path, str(error))
        except FileNotFoundError:
            self.note(path, "it is a link to nothing" if os.path.islink(path) else "it is missing")
        except OSError as error:
            self.note(path, f"it cannot be read: {error.strerror}")
        except RecursionError:
            self.note(path, "it is nested too deeply")

    def read(self, path: str, origin: Origin) -> File:
        """A text for the model: masked, and cut if it is long."""
        real, text = self._text(path, origin, 8 * FILE_CHARS)
        if is_long := len(text) > FILE_CHARS:
            self.note(path, f"only its first {FILE_CHARS:,} characters are used")
        return File(real, printable(self._secrets().mask(text, 0, FILE_CHARS)) + _CUT * is_long)

    def read_settings(self, path: str, origin: Origin) -> str:
        """A text that only fleetd sees."""
        return printable(self._text(path, origin, _WHOLE_BYTES)[1])

    def names_in(self, folder: str) -> list[str]:
        """The paths in a folder, in order. Those whose names start with a dot are left out."""
        if os.path.lexists(folder):
            with self.skipping(folder), os.scandir(folder) as listing:
                names = [entry.name for entry in islice(listing, MOST_NAMES + 1)]
                if len(names) > MOST_NAMES:
                    self.note(folder, f"only {MOST_NAMES:,} of the names in it are looked at")
                return [f"{folder}/{name}" for name in sorted(names[:MOST_NAMES]) if not name.startswith(".")]
        return []

    def files_below(self, folder: str, suffix: str, origin: Origin) -> list[str]:
        """The shallowest come first. A project's link is not followed out of the project, and none is twice."""
        paths, entered = [folder], set()
        for path in paths:
            if not os.path.isdir(path) or (real := os.path.realpath(path)) in entered:
                continue
            entered.add(real)
            if origin is not Origin.PERSONAL and not within(real, self.top):
                self.note(path, "it is a link that leads out of the project")
            elif len(paths) > MOST_NAMES:
                self.note(folder, f"only {MOST_NAMES:,} of the names in it are looked at")
                break
            else:
                paths += self.names_in(path)
        return [path for path in paths if path.endswith(suffix)]

    def _text(self, path: str, origin: Origin, most_bytes: int) -> tuple[str, str]:
        if self._files >= MOST_FILES or self._bytes >= MOST_BYTES:
            raise UnusableError(f"a set-up is limited to {MOST_FILES:,} files and {MOST_BYTES:,} bytes")
        self._files += 1
        # The file is opened before it is checked, because a command may swap a name for a link at any moment.
        with closing_descriptor(os.open(path, os.O_PATH)) as pinned:
            real = os.readlink(f"/proc/self/fd/{pinned}")
            self._check(path, real, origin)
            if not stat.S_ISREG(os.fstat(pinned).st_mode):
                raise UnusableError("it is not a regular file")
            with open(reopen(pinned), "rb") as file:
                data = file.read(most_bytes)
        self._bytes += len(data)
        if (decoded := decode(data)) is None:
            raise UnusableError("it is not text")
        return real, plain(decoded.text.removeprefix(BOM)).replace("\r", "\n").strip()

    def _check(self, path: str, real: str, origin: Origin) -> None:
        ws = self.ws
        if ws.hide and (hiding_of(ws).matches(real) or is_among(real, self._hidden)):
            raise UnusableError("`hide` or a deny rule covers it")
        if any(within(real, own) and not within(ws.root, own) for own in ws.hidden):
            raise UnusableError("it is one of fleetd's own files")
        if origin is Origin.PERSONAL and os.path.splitext(real)[1] == os.path.splitext(path)[1]:
            return
        is_alias = within(real, self.top) and {os.path.basename(real), os.path.basename(path)} <= {*INSTRUCTION_FILES}
        if origin is Origin.PROJECT and (real == path or is_alias):
            return
        try:
            locate(reach.opened_for(replace(ws, hide=()), real), real)
        except FleetError:
            raise UnusableError("it leads to a file that agents may not read. --add-dir adds a folder") from None

    @cached_property
    def _hidden(self) -> frozenset[str]:
        return hidden_by_owner(self.ws)


def folders_down(top: str, folder: str) -> list[str]:
    """From `top` down to a folder within it, with both."""
    folders = [folder]
    while folders[-1] not in (top, "/"):
        folders.append(os.path.dirname(folders[-1]))
    return folders[::-1]
