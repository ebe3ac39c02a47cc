"""An MCP tool's answer for the model. Whatever cannot be shown is saved where the agent can read it."""

import mimetypes
import os
import shutil
from pathlib import Path

from fleetd.protocol.errors import FleetError
from fleetd.protocol.sizes import TOOL_RESULT_CHARS
from fleetd.workspace.files import images
from fleetd.workspace.mcp.answers import Answer, Binary
from fleetd.workspace.process.pool import Pool
from fleetd.workspace.process.programs import finish_in_thread
from fleetd.workspace.results import ToolResult
from fleetd.workspace.sandbox.policy import SHARED
from fleetd.workspace.secrets.masking import Secrets

MOST_IMAGES = 8
MOST_FILES = 100
KEPT_RESULTS = 8
HEAD_CHARS = 30_000
TAIL_CHARS = 15_000
_IMAGE_SECONDS = 30.0


async def result_of(answer: Answer, secrets: Secrets, scratch: str, pool: Pool) -> ToolResult:
    copies, lines = _Copies(scratch), []
    shown: list[tuple[str, str]] = []
    for part in answer.parts:
        if isinstance(part, str):
            lines.append(part)
            continue
        about = f"{part.label} has {len(part.data):,} bytes of {part.media_type or 'data'}, and is not shown."
        if images.SIGNATURE.match(part.data) and len(shown) < MOST_IMAGES:
            try:
                image, about = await pool.call(images.prepare, part.label, part.data, timeout=_IMAGE_SECONDS)
                shown.append(image)
            except (FleetError, TimeoutError, MemoryError):
                about = f"{part.label} is not shown, because it is damaged or too large."
        lines.append(f"[{about} {await finish_in_thread(copies.save_binary, part, secrets)}]")
    text = await finish_in_thread(secrets.mask, "\n".join(lines))
    if len(text) > TOOL_RESULT_CHARS:
        where = await finish_in_thread(copies.save, "result.txt", text.encode())
        left_out = len(text) - HEAD_CHARS - TAIL_CHARS
        text = (
            f"{text[:HEAD_CHARS]}\n[{left_out:,} characters of the result are left out. {where}]\n{text[-TAIL_CHARS:]}"
        )
    return ToolResult(text, answer.is_error, images=tuple(shown), masked=True)


class _Copies:
    """The files of one result, in a folder that the agent's commands and file tools can only read."""

    def __init__(self, scratch: str) -> None:
        self._scratch, self._all = scratch, Path(scratch, "shared/output/mcp")
        self._number = self._files = 0

    def save_binary(self, part: Binary, secrets: Secrets) -> str:
        self._files += 1
        if self._files > MOST_FILES:
            return f"It is not saved, because a result keeps {MOST_FILES} files."
        try:
            data = secrets.mask(part.data.decode()).encode()
        except UnicodeDecodeError:
            data = part.data
        return self.save(f"{self._files}{mimetypes.guess_extension(part.media_type) or ''}", data)

    def save(self, name: str, data: bytes) -> str:
        """Returns a sentence that says where the file is."""
        try:
            self._number = self._number or self._new_folder()
            (self._all / str(self._number) / name).write_bytes(data)
        except OSError as error:
            return f"It could not be saved: {error.strerror}."
        return f"It is saved whole in {SHARED}/output/mcp/{self._number}/{name}"

    def _new_folder(self) -> int:
        os.makedirs(self._scratch, mode=0o700, exist_ok=True)
        os.makedirs(self._all, exist_ok=True)
        numbers = sorted(map(int, os.listdir(self._all)))
        for number in numbers[: 1 - KEPT_RESULTS]:
            shutil.rmtree(self._all / str(number))
        os.mkdir(self._all / str(number := max(numbers, default=0) + 1))
        return number
