"""Versions of a checkout: git trees that hold its files byte for byte, whether they are committed or not.

They are kept in a private repository in fleetd's state folder, which borrows the objects that the person's repository
already has. That repository has no config and converts nothing, so a workspace cannot make its git run a program, and a
file that git-crypt decrypts never reaches the person's objects as plain text. Every call blocks.
"""

import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from fleetd.protocol.errors import FleetError
from fleetd.workspace.git.filters import filtered_files
from fleetd.workspace.git.runner import CHECKOUT_SECONDS, Git, nul_terminated
from fleetd.workspace.paths.atomic import STAGED_PREFIX
from fleetd.workspace.paths.gitconfig import small_text
from fleetd.workspace.paths.gitpaths import REGENERABLE, belongs, git_folders
from fleetd.workspace.paths.names import folders_above, folders_holding

SUBMODULE, LINK = "160000", "120000"
_SKIP = "--ignore-submodules=all"  # To look inside one, git would obey its config.
_CONFIG = "[core]\nrepositoryFormatVersion = 1\nfsync = loose-object\n[extensions]\nobjectFormat = {hash}\n"
_NO_CONVERSIONS = "* -text -filter -ident -working-tree-encoding\n"
_NEVER_RECORDED = [f"--exclude={pattern}" for pattern in (f"{STAGED_PREFIX}*", "*.egg-info/", *sorted(REGENERABLE))]


class Blob(NamedTuple):
    mode: str
    id: str


class FileEdit(NamedTuple):
    """None stands for a file that does not exist."""

    path: str
    old: Blob | None
    new: Blob | None


class Checkout:
    """One working tree, with an index of its own in `store`. Checkouts with the same `store` share their versions."""

    def __init__(self, store: str, top: str, name: str = "") -> None:
        self.top, self.objects = top, f"{store}/objects"
        self.folder = f"{store}/{name}{hashlib.sha256(os.fsencode(top)).hexdigest()[:16]}"
        self._own, self.common = git_folders(top)
        self.real_git = Git(self._own, top)
        self.git = Git(self.folder, top, is_private=True)

    def record(self, *, ignored_too: bool = False, also: Iterable[str] = ()) -> str:
        """The version that it holds now: what git tracks, and the other files that git does not ignore."""
        latest = Path(self.folder, "latest")
        version = small_text(str(latest))
        latest.unlink(missing_ok=True)  # So after a crash, the index is not trusted.
        names = [*also, *(() if version else self._start_index())]
        added = Path(self.folder, "added")
        names += _split(os.fsdecode(added.read_bytes())) if added.exists() else []
        options = [] if ignored_too else ["--exclude-standard"]
        names += _split(self._slow("ls-files", "-z", "--others", *_NEVER_RECORDED, *options))
        names += _split(self._slow("diff-files", "-z", "--name-only", _SKIP))
        paths = dict.fromkeys(path for name in names for path in self._files_at(name))
        if gone := [name for name in names if name not in paths and not name.endswith("/")]:
            self._slow("update-index", "--force-remove", "-z", "--stdin", stdin=nul_terminated(gone))
        if paths:
            self._slow("update-index", "--add", "--remove", "--replace", "-z", "--stdin", stdin=nul_terminated(paths))
        if names or not version:
            version = self._slow("write-tree", "--missing-ok")
        added.unlink(missing_ok=True)
        if not ignored_too:  # Otherwise the index now lists ignored files, and must be started again.
            latest.write_text(version)
        return version

    def note_written(self, edits: list[FileEdit]) -> None:
        """A file that fleetd adds is part of every later version, even if git ignores it here."""
        if added := [edit.path for edit in edits if edit.old is None]:
            with open(f"{self.folder}/added", "ab") as file:
                file.write(os.fsencode(nul_terminated(added)))

    def open(self) -> "Checkout":
        """Make it ready for work on versions that are already recorded."""
        if not os.path.exists(f"{self.folder}/HEAD"):
            self._make_repository()
        return self

    def forget(self) -> None:
        """Its versions stay."""
        shutil.rmtree(self.folder, ignore_errors=True)

    def edits(self, old: str, new: str) -> list[FileEdit]:
        fields = _split(
            _about_versions(self.folder, "diff-tree", "-r", "-z", "--no-renames", old, new) if old != new else ""
        )
        edits = []
        for about, path in zip(fields[::2], fields[1::2], strict=True):
            old_mode, new_mode, old_id, new_id, _ = about[1:].split()
            edits.append(FileEdit(path, _blob(old_mode, old_id), _blob(new_mode, new_id)))
        return [edit for edit in edits if edit.old or edit.new]

    def files(self, version: str) -> set[str]:
        return set(_split(_about_versions(self.folder, "ls-tree", "-r", "-z", "--name-only", version)))

    def edited(self, version: str, edits: list[FileEdit]) -> str:
        """The version with those of the edits that fit: it has the file in its old state, and nothing in the way."""
        if not edits:
            return version
        draft = Git(self.folder, index=f"{self.folder}/draft", is_private=True)
        Path(self.folder, "draft.lock").unlink(missing_ok=True)
        draft("read-tree", version)
        files, lines = _entries(draft), []
        folders = folders_holding(files)
        for path, old, new in edits:
            if files.get(path) == old and path not in folders and files.keys().isdisjoint(folders_above(path)):
                lines.append(f"{' '.join(new or ('0', '0' * len(version)))}\t{path}")
        draft("update-index", "-z", "--index-info", stdin=nul_terminated(lines))
        return draft("write-tree", "--missing-ok")

    def version_of_commit(self, commit: str) -> str:
        """A commit as a version. A file that git converts is taken from this checkout, if it is unchanged there."""
        self.record()
        stored, modified = _entries(self.real_git), set(_split(self.real_git("diff-files", "--name-only", "-z", _SKIP)))
        present, draft = _entries(self.git), Git(self.folder, index=f"{self.folder}/draft", is_private=True)
        draft("read-tree", commit)
        lines = [
            f"{' '.join(present[path])}\t{path}"
            for path, blob in _entries(draft).items()
            if stored.get(path) == blob != present.get(path, blob) and path not in modified
        ]
        draft("update-index", "-z", "--index-info", stdin=nul_terminated(lines))
        return draft("write-tree", "--missing-ok")

    def _slow(self, *arguments: str, stdin: str = "") -> str:
        return self.git(*arguments, stdin=stdin, timeout=CHECKOUT_SECONDS)

    def _start_index(self) -> list[str]:
        """Start from a copy of the real index, so that unchanged files are not read.

        Returns the paths to read anyway.
        """
        self._make_repository()
        entries = _entries(self.real_git)
        try:
            shutil.copy2(f"{self._own}/index", f"{self.folder}/index")
            flagged = [line[2:] for line in _split(self.git("ls-files", "-v", "-z")) if line[0] != "H"]
            doubtful = {*flagged, *filtered_files(self.real_git), *self._stored_at_another_size(entries)}
            self.git("update-index", "--force-remove", "-z", "--stdin", stdin=nul_terminated(sorted(doubtful)))
        except (FleetError, OSError):  # There is no index, or it is of a kind that needs other files beside it.
            Path(self.folder, "index").unlink(missing_ok=True)
            doubtful = set(entries)
        return sorted(doubtful)

    def _stored_at_another_size(self, entries: dict[str, Blob]) -> Iterator[str]:
        """Git stores a file in another form than it has on the disk if it converts line ends or an encoding."""
        ids = "".join(f"{blob.id}\n" for blob in entries.values())
        sizes = self._slow("cat-file", "--buffer", "--batch-check=%(objectsize)", stdin=ids).splitlines()
        for (path, blob), size in zip(entries.items(), sizes, strict=True):
            with suppress(OSError):
                if blob.mode != SUBMODULE and str(os.lstat(f"{self.top}/{path}").st_size) == size:
                    continue
            yield path

    def _files_at(self, name: str) -> list[str]:
        """The path, if it is a file or a link. For a submodule or a nested repository, the files of that."""
        inner = f"{self.top}/{(name := name.rstrip('/'))}"
        if os.path.realpath(os.path.dirname(inner)) != os.path.dirname(inner):
            return []
        if os.path.islink(inner) or os.path.isfile(inner):
            return [name]
        own, common = git_folders(inner)
        if not belongs(inner, own, common):
            return []
        listing = Git(own, inner)("ls-files", "-z", "--cached", "--others", "--exclude-standard", *_NEVER_RECORDED)
        return [path for each in _split(listing) for path in self._files_at(f"{name}/{each}")]

    def _make_repository(self) -> None:
        self.forget()
        for folder in (f"{self.objects}/info", f"{self.objects}/pack", f"{self.folder}/refs", f"{self.folder}/info"):
            os.makedirs(folder, 0o700, exist_ok=True)
        os.symlink("../objects", f"{self.folder}/objects")
        borrowed, alternates = os.fsencode(f"{self.common}/objects\n"), Path(self.objects, "info/alternates")
        if not alternates.exists() or borrowed not in alternates.read_bytes():
            with alternates.open("ab") as file:
                file.write(borrowed)
        hash = self.real_git("rev-parse", "--show-object-format")
        default = os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git/ignore")
        excludes = self.real_git("config", "--type=path", "--default", default, "core.excludesFile")
        files = {
            "config": _CONFIG.format(hash=hash),
            "info/attributes": _NO_CONVERSIONS,
            "info/exclude": "\n".join(map(small_text, (excludes, f"{self.common}/info/exclude"))),
            "HEAD": "ref: refs/heads/none\n",
        }
        for name, text in files.items():
            Path(self.folder, name).write_bytes(os.fsencode(text))


@lru_cache(maxsize=4)
def _about_versions(folder: str, *arguments: str) -> str:
    """A version never changes, and the steps of one merge ask the same about it."""
    return Git(folder, is_private=True)(*arguments, timeout=CHECKOUT_SECONDS)


def _entries(git: Git) -> dict[str, Blob]:
    lines = (line.split("\t", 1) for line in _split(git("ls-files", "--stage", "-z")))
    return {path: Blob(*about.split()[:2]) for about, path in lines}


def _blob(mode: str, id: str) -> Blob | None:
    return None if mode in ("000000", SUBMODULE) else Blob(mode, id)


def _split(text: str) -> list[str]:
    return text.split("\0")[:-1]
