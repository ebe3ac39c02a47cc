"""What has been attached to a tree's mail, as the model will see it.

Mail only names an attachment. Its content is stored once for the tree, however many workers are given it, in a file
that is on disk before the mail is.
"""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from fleetd.model.entries import Entry, attach, mail_entry
from fleetd.protocol.results import Attached, Mail
from fleetd.runtime.places import Places
from fleetd.workspace.files.attachments import Converted
from fleetd.workspace.paths.atomic import closing_descriptor, fill, staging
from fleetd.workspace.paths.closed_folders import remove_tree
from fleetd.workspace.paths.confine import open_folder
from fleetd.workspace.paths.names import within

_MISSING = "[This attachment is no longer stored. Ask for it again if you need it.]"
_SPAWN_SECONDS = 3_600  # far longer than it takes from storing a new tree's attachments to making the tree


class Stored(Struct, frozen=True):
    attached: Attached
    text: str
    images: tuple[tuple[str, str], ...] = ()
    saw: tuple[str, str] | None = None

    @classmethod
    def of(cls, name: str, content: Converted) -> "Stored":
        id = hashlib.sha256(msgspec.json.encode((name, content))).hexdigest()[:32]
        image_chars = sum(len(data) for _, data in content.images)
        attached = Attached(id, name, content.kind, content.about, len(content.text), len(content.images), image_chars)
        return cls(attached, content.text, content.images, content.saw)


class Attachments:
    """Every method blocks."""

    def __init__(self, places: Places) -> None:
        self._folder = Path(os.path.realpath(places.state_path("attachments")))

    def keep(self, tree: str, contents: list[Stored]) -> None:
        with closing_descriptor(open_folder(str(self._folder / tree), create=True)) as folder:
            for stored in contents:
                if not (self._folder / tree / stored.attached.id).exists():
                    with staging(folder) as name:
                        fill(folder, name, msgspec.json.encode(stored), 0o600)
                        os.rename(name, stored.attached.id, src_dir_fd=folder, dst_dir_fd=folder)
            os.fsync(folder)

    def find(self, tree: str, id: str) -> Stored | None:
        with suppress(FileNotFoundError, msgspec.DecodeError):
            return msgspec.json.decode((self._folder / tree / id).read_bytes(), type=Stored)
        return None

    def contents(self, tree: str, mail: Mail) -> list[Stored]:
        return [self.find(tree, each.id) or Stored(each, _MISSING) for each in mail.attachments]

    def forget(self, tree: str) -> int:
        """Returns the bytes that this freed."""
        return remove_tree(str(folder)) if (folder := self._folder / tree).exists() else 0

    def old_trees(self) -> list[str]:
        """The trees that have attachments, except those that may be about to be made."""
        before = time.time() - _SPAWN_SECONDS
        return [folder.name for folder in self._folder.glob("*") if folder.stat().st_mtime < before]


def entry_of(mail: Mail, contents: list[Stored], cwd: str, *, keep: bool) -> Entry:
    """The mail with its attachments. A file in the agent's own folder then counts as read."""
    entry = mail_entry(mail, keep=keep)
    for stored in contents:
        attach(entry, stored.attached, stored.text, stored.images)
    entry.changed = dict(each.saw for each in contents if each.saw and within(each.saw[0], cwd)) or None
    return entry
