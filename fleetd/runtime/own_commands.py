"""Commands that fleetd runs for itself in a sandbox, because a workspace can influence what they do."""

import asyncio
import os

import structlog

from fleetd.runtime.places import Places
from fleetd.workspace.git.filters import InSandbox
from fleetd.workspace.git.runner import CHECKOUT_SECONDS
from fleetd.workspace.paths.removal import remove_tree
from fleetd.workspace.process.programs import despite_cancellation
from fleetd.workspace.sandbox import shell
from fleetd.workspace.sandbox.bubblewrap import sandbox_problem
from fleetd.workspace.sandbox.command import Command

log = structlog.get_logger()


def in_sandbox(places: Places, env: dict[str, str]) -> InSandbox:
    """Return a function that runs a script with a tree's toolchain, so that it finds the same programs as agents do."""

    async def run(folder: str, script: str) -> bool:
        if await sandbox_problem():
            return False
        name = f"fleetd-{os.urandom(8).hex()}"
        command = Command(
            text=script,
            workspace=places.workspace(folder),
            writable=True,
            env=env,
            network=False,
            sandboxed=True,
            scratch=places.state_path("scratch", name),
            caches=places.state_path("caches"),
            agent=name,
            socket=places.socket_of(name),
            timeout=CHECKOUT_SECONDS,
            config=places.config,
            owns_worktree=True,
        )
        try:
            finished = await shell.run(command)
        finally:
            await despite_cancellation(asyncio.to_thread(remove_tree, command.scratch))
        if finished.is_error:
            log.info("git did not succeed in the sandbox", folder=folder, output=finished.text[-500:])
        return not finished.is_error

    return run
