"""Running `/NAME ARGS`: the saved text, with its arguments, the output of its `!` commands and its `@` files."""

import asyncio
import os

from fleetd.agent import briefing, prompts
from fleetd.agent.session import Session
from fleetd.protocol.errors import FleetError
from fleetd.runtime.parts import Runtime
from fleetd.workspace.files import reach
from fleetd.workspace.results import ToolResult
from fleetd.workspace.sandbox.bubblewrap import sandbox_problem
from fleetd.workspace.setup import expansion
from fleetd.workspace.setup.found import Prompt
from fleetd.workspace.setup.instructions import mentions

COMMAND_SECONDS = 60.0
MOST_CHARS = 100_000  # of output and files together


async def text_of(runtime: Runtime, session: Session, prompt: Prompt, arguments: str) -> str:
    """Its commands can change nothing, so they need no record for undo, and may run again after a crash."""
    room = MOST_CHARS

    def fitted(text: str) -> str:
        nonlocal room
        room -= len(text)
        return text if room >= 0 else prompts.NO_ROOM_FOR_OUTPUT

    async def run(script: str) -> str:
        return fitted(await _output(runtime, session, script) if room >= 0 else "")

    body = await asyncio.to_thread(briefing.skill_text, session.workspace, prompt) if prompt.folder else prompt.body
    parts = [prompts.SAVED_COMMAND.format(name=prompt.name), await expansion.expanded(body, arguments, run)]
    for path in mentions(expansion.without_commands(body, arguments)) if session.caller.may_use("read") else ():
        if room >= 0 and (shown := await asyncio.to_thread(_file, session, path)):
            parts.append(prompts.INCLUDED.format(path=path, text=fitted(shown)))
    return "\n\n".join(parts)


async def _output(runtime: Runtime, session: Session, script: str) -> str:
    if not session.caller.may_use("bash"):
        return "[A command was not run here, because you may not use `bash`.]"
    if await sandbox_problem():
        return "[A command was not run here, because there is no working sandbox.]"
    try:
        session.secrets.now.refuse_placeholders(script)
        finished = await runtime.commands.run_apart(
            session.tree,
            session.agent,
            script,
            COMMAND_SECONDS,
            lambda _: session.secrets.refresh(scan=True),
            is_trial=True,
        )
    except FleetError as error:
        return f"[A command was not run here: {error.message}]"
    return finished.text if finished.is_error else finished.text.rpartition("[exit status 0]")[0].rstrip()


def _file(session: Session, path: str) -> str | None:
    """It is read as the `read` tool would. A word such as `@alice`, which names no file, gives nothing."""
    try:
        found = reach.read(session.workspace, path, 1, None, session.secrets.now)
    except FleetError as error:
        return error.message if os.path.splitext(path)[1] else None
    if not isinstance(found, ToolResult) or found.images:
        return "[It is not plain text. Look at it with `read`.]"
    return found.text if found.masked else session.secrets.now.mask(found.text)
