"""A project's instructions for agents: AGENTS.md, or else CLAUDE.md."""

import os
import stat
from contextlib import suppress

from msgspec.structs import replace

from fleetd.protocol.errors import FleetError
from fleetd.workspace.encoding import BOM, decode, plain
from fleetd.workspace.paths.atomic import closing_descriptor
from fleetd.workspace.paths.confine import Workspace, pin, reopen
from fleetd.workspace.paths.gitpaths import project_top
from fleetd.workspace.paths.names import one_line, within
from fleetd.workspace.secrets.masking import NO_SECRETS, Secrets

NAMES = ("AGENTS.md", "CLAUDE.md")
MOST_CHARS = 40_000
_HEADING = "Instructions from {path}:\n\n"
_CUT = "\n\n[The rest of this file is left out: instructions are limited to {most:,} characters.]"
_NOT_TEXT = "[This file is left out, because it is not text.]"


def load_instructions(ws: Workspace, secrets: Secrets = NO_SECRETS) -> str | None:
    """One file from each folder between the repository's top and the workspace, the outermost first."""
    top = project_top(ws.root) or ws.root
    sections: list[str] = []
    room, folder, used = MOST_CHARS, ws.root, set()
    # The nearest file is the most specific, so it gets the room first.
    while room > 0:
        found = next(filter(None, (_load(ws, top, os.path.join(folder, name)) for name in NAMES)), None)
        if found and found[0] not in used:
            real, text = found
            cut = _CUT.format(most=MOST_CHARS) if len(text) > room else ""
            heading = _HEADING.format(path=one_line(os.path.relpath(real, ws.root)))
            sections.insert(0, heading + secrets.mask(text, 0, room) + cut)
            used.add(real)
            room -= len(text)
        if folder == top:
            break
        folder = os.path.dirname(folder)
    return "\n\n".join(sections) or None


def _load(ws: Workspace, top: str, path: str) -> tuple[str, str] | None:
    with suppress(FleetError, OSError):
        pinned, real, status = pin(replace(ws, root=top, shown=()), path)
        with closing_descriptor(pinned):
            # An agent can make a link in its workspace, and must not reach the rest of the repository with it.
            leaves = within(path, ws.root) and not within(real, ws.root)
            if not stat.S_ISREG(status.st_mode) or (leaves and os.path.basename(real) not in NAMES):
                return None
            with open(reopen(pinned), "rb") as file:
                data = file.read(4 * MOST_CHARS + 8) + file.readline(4 * MOST_CHARS)
        decoded = decode(data)
        text = plain(decoded.text.removeprefix(BOM)).strip() if decoded else _NOT_TEXT
        return (real, text) if text else None
    return None
