"""The owner's `notify_command`. The details are data on its stdin and in its environment, never shell text."""

import asyncio
import os
import signal
from contextlib import suppress
from enum import StrEnum

import msgspec
import structlog

from fleetd.protocol.agents import Agent, Approval
from fleetd.runtime.committer import Committer
from fleetd.runtime.settings import LiveSettings

TIMEOUT = 30.0
_AT_ONCE = 4
_MESSAGE_CHARS = 500
log = structlog.get_logger()


class Occasion(StrEnum):
    ENDED = "ended"
    PAUSED = "paused"
    APPROVAL = "approval"


class Notifier:
    def __init__(self, committer: Committer, settings: LiveSettings) -> None:
        self._committer, self._settings = committer, settings
        self._room = asyncio.Semaphore(_AT_ONCE)

    def notify(self, occasion: Occasion, agent: Agent, message: str, approval: Approval | None = None) -> None:
        if not (command := self._settings.now.notify_command):
            return
        details = {"event": occasion, "message": message, "agent": agent, "approval": approval}
        one_line = "".join(char if char.isprintable() else " " for char in message[:_MESSAGE_CHARS])
        variables = {
            "FLEETD_EVENT": occasion.value,
            "FLEETD_ID": agent.id,
            "FLEETD_NAME": agent.name,
            "FLEETD_MESSAGE": one_line,
        }
        program, *arguments = ["/bin/sh", "-c", command] if isinstance(command, str) else command
        argv = [os.path.expanduser(program), *arguments]
        self._committer.background.start(self._run(argv, variables, msgspec.json.encode(details) + b"\n"))

    async def _run(self, argv: list[str], variables: dict[str, str], details: bytes) -> None:
        await self._committer.syncer.durable()
        async with self._room:
            try:
                process = await asyncio.create_subprocess_exec(
                    *argv, stdin=asyncio.subprocess.PIPE, env=os.environ | variables, start_new_session=True
                )
            except (OSError, ValueError) as error:
                log.warning("notify_command could not start", why=str(error))
                return
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(process.communicate(details), TIMEOUT)
            finally:
                if process.returncode is None:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
                    await process.wait()
            if process.returncode:
                log.warning("notify_command failed", status=process.returncode)
