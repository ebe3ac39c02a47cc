"""The output of processes that no tool call waits for, in a file of bounded size that later commands can read."""

import os
from contextlib import suppress

from fleetd.workspace.sandbox.command import Command
from fleetd.workspace.sandbox.policy import SHARED
from fleetd.workspace.sandbox.scratch import shared_folder
from fleetd.workspace.sandbox.terminal import Terminal

LOG_BYTES = 8 << 20
KEPT_LOGS = 32
_DROPPED = b"[earlier output was dropped]\n"


class OutputLog:
    """When the file is full, its older half is dropped. `path` is where sandboxed commands find it."""

    def __init__(self, command: Command, name: str) -> None:
        folder = os.path.join(shared_folder(command), "logs")
        os.makedirs(folder, mode=0o700, exist_ok=True)
        with os.scandir(folder) as entries:
            for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime_ns)[: 1 - KEPT_LOGS]:
                os.unlink(entry)
        self.host_path, self.path = os.path.join(folder, name), f"{SHARED}/logs/{name}"
        self._size = 0  # of the text that can no longer change, which the terminal's last lines follow
        self._terminal = Terminal()
        with open(self.host_path, "wb"):
            pass

    def add(self, data: bytes) -> None:
        """A full disk loses output, and must not block the process."""
        data, rest = self._terminal.feed(data).encode(), self._terminal.rest().encode()
        with suppress(OSError), open(self.host_path, "r+b") as file:
            if self._size + len(data) > LOG_BYTES:
                file.seek(max(self._size - LOG_BYTES // 2, 0))
                data = _DROPPED + file.read(self._size - file.tell()).partition(b"\n")[2] + data
                self._size = file.truncate(0)
            file.seek(self._size)
            self._size += file.write(data)
            file.write(rest)
            file.truncate()
