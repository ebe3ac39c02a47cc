"""A command's output: its head and tail for the model, and the rest in a file."""

import os

from fleetd.workspace.process.programs import finish_in_thread
from fleetd.workspace.sandbox.command import Command
from fleetd.workspace.sandbox.policy import SHARED
from fleetd.workspace.sandbox.scratch import new_output, shared_folder
from fleetd.workspace.sandbox.terminal import Terminal
from fleetd.workspace.secrets.masking import NO_SECRETS

HEAD_BYTES = 12_000
TAIL_BYTES = 17_000
FILE_BYTES = 32 << 20
MOST_BYTES = 1 << 30
_BATCH_BYTES = 1 << 20
_QUICK_BYTES = 4096
# This much more is kept beyond each cut, so that a secret which lies across the cut is recognised.
_MARGIN_BYTES = 100_000


class Output:
    def __init__(self, command: Command) -> None:
        self._command = command
        self._start, self._end = bytearray(), bytearray()
        self._unsaved = bytearray()
        self._file: str | None = None
        self._trouble: str | None = None
        self._terminal = Terminal()
        self._shown = 0  # the bytes that are left after the terminal
        self.size = 0

    async def add(self, data: bytes) -> None:
        self.size += len(data)
        # Thousands of progress frames take milliseconds, which the other trees should not wait for.
        is_slow = len(data) > _QUICK_BYTES and (b"\x1b" in data or b"\r" in data or b"\b" in data)
        await self._keep(await finish_in_thread(self._terminal.feed, data) if is_slow else self._terminal.feed(data))

    async def _keep(self, text: str) -> None:
        data = text.encode()
        self._start += data[: HEAD_BYTES + _MARGIN_BYTES - len(self._start)]
        self._end += data
        del self._end[: -TAIL_BYTES - _MARGIN_BYTES]
        self._unsaved += data[: max(FILE_BYTES - self._shown, 0)]
        self._shown += len(data)
        if len(self._unsaved) >= _BATCH_BYTES:
            await finish_in_thread(self._save)

    async def text(self) -> str:
        """Call it once, when there is no more to add."""
        await self._keep(self._terminal.rest())
        left_out = self._shown - HEAD_BYTES - TAIL_BYTES
        start, end = _decode(self._start), _decode(self._end) if left_out > 0 else ""
        secrets = await self._command.secrets(f"{start}\n{end}") if self._command.secrets else NO_SECRETS
        if left_out <= 0:
            return secrets.mask(start).replace("\0", "\ufffd")
        await finish_in_thread(self._save)
        head = secrets.mask(start, 0, len(_decode(self._start[:HEAD_BYTES])))
        tail = secrets.mask(end, len(_decode(self._end[:-TAIL_BYTES])))
        return f"{head}\n[{left_out:,} bytes left out. {self._pointer()}]\n{tail}".replace("\0", "\ufffd")

    def _pointer(self) -> str:
        if self._trouble:
            return f"They could not be saved: {self._trouble}."
        what = "The whole output is" if self._shown <= FILE_BYTES else f"The first {FILE_BYTES >> 20} MiB are"
        inside, outside = f"{SHARED}/{self._file}", f"{shared_folder(self._command)}/{self._file}"
        where = inside if self._command.sandboxed else f"{outside} (in the sandbox: {inside})"
        return f"{what} in {where}, for `read`, `grep` or a command."

    def _save(self) -> None:
        try:
            self._file = self._file or new_output(self._command)
            with open(os.path.join(shared_folder(self._command), self._file), "ab") as file:
                file.write(self._unsaved)
        except OSError as error:
            self._trouble = error.strerror
        self._unsaved.clear()


def _decode(data: bytearray) -> str:
    return data.decode(errors="replace")
