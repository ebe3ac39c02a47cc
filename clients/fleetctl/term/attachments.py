"""The attachments that a command line asks for, and how attachments are shown."""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from fleetctl.exits import UsageError
from fleetctl.term import inputs, mentions, sanitise, screen
from fleetd.protocol import sizes
from fleetd_client.link import Link
from fleetd_client.wire import Json

if TYPE_CHECKING:
    from fleetd.protocol.results import Attached

_SIGNATURE = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a.{0,20}\0|RIFF.{4}WEBP|%PDF-", re.DOTALL)
_INLINE_BYTES = sizes.LINE_BYTES * 2 // 3


def is_image_or_pdf(path: str) -> bool:
    """A pipe is not looked into, because that would use up its start."""
    if path.lower().endswith(mentions.NEVER_TEXT):
        return True
    with suppress(OSError):
        if inputs.is_saved_file(path):
            with open(path, "rb") as file:
                return bool(_SIGNATURE.match(file.read(32)))
    return False


def given(link: Link, files: Sequence[str], typed: str, folder: str | None = None) -> Json:
    """The `attachments` param for each `--file`, and each `@path` in `typed`. It is left out if there are none.

    Only the owner can have the daemon read a file. So an agent's shell sends the content, and its `@` stays text.
    """
    found = [of_file(link, path) for path in files]
    if "@" in typed and link.is_owner:
        found += [path for path in mentions.mentioned(typed, folders(folder)) if path not in found]
    if len(found) > sizes.ATTACHMENTS:
        raise UsageError(f"{len(found)} files are attached, and the most is {sizes.ATTACHMENTS}: send them in parts")
    for each in found:
        screen.err(screen.STDERR.dim(f"attaching {sanitise.exact(each if isinstance(each, str) else each['name'])}"))
    return {"attachments": found} if found else {}


def folders(workspace: str | None) -> list[str]:
    with suppress(FileNotFoundError):  # The current folder may have been removed.
        return [*filter(None, [workspace]), os.getcwd()]
    return [workspace or "/"]


def of_file(link: Link, path: str) -> Json | str:
    is_stdin = path == inputs.STDIN
    try:
        if link.is_owner and (inputs.is_saved_file(path) or os.path.isdir(path)):
            return os.path.abspath(path)
        with open(0 if is_stdin else path, "rb", closefd=not is_stdin) as file:
            data = file.read(_INLINE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > _INLINE_BYTES:
        raise UsageError(f"{path} is larger than {_INLINE_BYTES >> 20} MiB: attach a smaller copy")
    return {"data": base64.b64encode(data).decode(), "name": "stdin" if is_stdin else os.path.basename(path)}


def label(attached: Attached) -> str:
    return sanitise.one_line(f"+ {attached.name} ({attached.about})")
