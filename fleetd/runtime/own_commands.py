"""Commands that fleetd runs for itself in a sandbox, because a workspace can influence what they do."""

import os

import structlog
from msgspec.structs import replace

from fleetd.runtime.places import Places
from fleetd.workspace.git.filters import InSandbox
from fleetd.workspace.git.runner import CHECKOUT_SECONDS
from fleetd.workspace.paths.closed_folders import remove_tree
from fleetd.workspace.paths.confine import Workspace
from fleetd.workspace.process.programs import finish_in_thread
from fleetd.workspace.results import ToolResult
from fleetd.workspace.sandbox import shell
from fleetd.workspace.sandbox.bubblewrap import sandbox_problem
from fleetd.workspace.sandbox.command import Command

log = structlog.get_logger()


async def run_and_discard(command: Command) -> ToolResult:
    """Run a command whose scratch folder is its own, and remove that folder."""
    try:
        return await shell.run(command)
    finally:
        if os.path.exists(command.scratch):
            await finish_in_thread(remove_tree, command.scratch)


def in_sandbox(places: Places, env: dict[str, str], like: Workspace | None = None) -> InSandbox:
    """Return a function that runs a script with a tree's toolchain, so that it finds the same programs as agents do.

    Whatever is hidden in the workspace `like` is hidden from the script too.
    """

    async def run(folder: str, script: str) -> bool:
        if await sandbox_problem():
            return False
        command = places.command(f"fleetd-{os.urandom(8).hex()}", folder, script, env, CHECKOUT_SECONDS)
        if like is not None and like.hide:
            command.workspace = replace(like, root=folder, shown=(), protected=())
        finished = await run_and_discard(command)
        if finished.is_error:
            log.info("git did not succeed in the sandbox", folder=folder, output=finished.text[-500:])
        return not finished.is_error

    return run
