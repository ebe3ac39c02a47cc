"""What was typed in earlier chats. It lies in the state folder, which agents cannot read."""

import os
from contextlib import suppress
from pathlib import Path

from prompt_toolkit.history import FileHistory, History, InMemoryHistory

from fleetctl.private_file import write_private
from fleetd.protocol import places

_MOST_BYTES = 1_000_000
_MOST_ENTRY_CHARS = 20_000
_KEY_PREFIX = "sk-ant-"


class _PrivateHistory(FileHistory):
    def store_string(self, string: str) -> None:
        # A full disk is no reason to lose the message itself.
        with suppress(OSError):
            if len(string) <= _MOST_ENTRY_CHARS and _KEY_PREFIX not in string:
                _prepare(Path(os.fsdecode(self.filename)))
                super().store_string(string)


def open_history() -> History:
    path = Path(places.state_dir(), "chat-history")
    try:
        _prepare(path)
    except OSError:
        return InMemoryHistory()
    return _PrivateHistory(path)


def _prepare(path: Path) -> None:
    """Create the file with mode 0600, or drop its older half if it is full."""
    if not path.exists():
        write_private(path, b"")
    elif path.stat().st_size > _MOST_BYTES:
        _, heading, newer = path.read_bytes()[-_MOST_BYTES // 2 :].partition(b"\n# ")
        write_private(path, heading + newer)
