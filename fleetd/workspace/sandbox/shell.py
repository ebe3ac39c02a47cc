"""Running one shell command to its end, in the sandbox or outside it."""

import asyncio
import os
import shutil
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct

from fleetd.protocol.errors import invalid, wrong_state
from fleetd.protocol.figures import format_duration
from fleetd.protocol.toolchain import without_secrets
from fleetd.workspace.paths.confine import check_in_place
from fleetd.workspace.paths.names import printable
from fleetd.workspace.process.programs import Pipe, Program, despite_cancellation, finish_in_thread, owner_env
from fleetd.workspace.process.protected_paths import restore_protected_paths
from fleetd.workspace.results import ToolResult
from fleetd.workspace.sandbox import bubblewrap, tracked_hooks
from fleetd.workspace.sandbox.bubblewrap import overlays_work, sandbox_problem
from fleetd.workspace.sandbox.command import Command
from fleetd.workspace.sandbox.mount_watch import MountWatch
from fleetd.workspace.sandbox.mounts import Mounts
from fleetd.workspace.sandbox.output import MOST_BYTES, Output
from fleetd.workspace.sandbox.policy import SHARED, Policy, build_policy
from fleetd.workspace.sandbox.protected import Protection
from fleetd.workspace.sandbox.scratch import STOPPED, note_watched, prepare_scratch, shared_folder

# Nobody is there to page, edit or type a password.
_UNATTENDED = {
    "TERM": "dumb", "NO_COLOR": "1", "PAGER": "cat", "GIT_PAGER": "cat", "GIT_EDITOR": "true",
    "GIT_TERMINAL_PROMPT": "0", "PYTHONUNBUFFERED": "1",
}  # fmt: skip
_SHORTEST_WAIT = 0.05

_running: Counter[str] = Counter()


class _Launch(Struct, frozen=True):
    script: str
    argv: list[str]
    env: dict[str, str]
    watched: bytes | None = None
    policy: Policy = Policy(Mounts(), {}, "/", True, Protection(), [])


async def run(command: Command, on_hold: Callable[[], float] = lambda: 0.0) -> ToolResult:
    """Run a command. When this returns, or its cancellation does, every process of the command is gone.

    `on_hold` gives the seconds so far that do not count against the timeout.
    """
    script = _script(command.text)
    if command.sandboxed and (problem := await sandbox_problem()):
        raise wrong_state(problem)
    _running[command.scratch] += 1
    try:
        overlays = command.sandboxed and await overlays_work(command.caches)
        alone = _running[command.scratch] == 1
        stop = threading.Event()
        preparing = asyncio.to_thread(_prepare, command, script, stop, overlays, alone)
        launch = await despite_cancellation(preparing, on_cancel=stop.set)
        try:
            finished = await _watch(command, launch, on_hold)
        finally:
            refused = await finish_in_thread(_tidy, command, launch)
    except OSError as error:
        raise wrong_state(f"cannot run the command: {error}") from None
    finally:
        _running[command.scratch] -= 1
        if not _running[command.scratch]:
            del _running[command.scratch]
    notes = "".join(f"\n[{printable(note)}]" for note in (*launch.policy.notes, *refused))
    return ToolResult(finished.text + notes, finished.is_error or bool(refused), masked=True)


def _script(text: str) -> bytes:
    if "\0" in text:
        raise invalid("the command holds a NUL character, which a shell cannot read: write it as printf '\\0'")
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise invalid("the command holds a lone surrogate, which is not valid Unicode") from None


def _prepare(command: Command, script: bytes, stop: threading.Event, overlays: bool, alone: bool) -> _Launch:
    check_in_place(command.workspace.root)
    bash = shutil.which("bash", path=os.defpath) or shutil.which("bash")
    if bash is None:
        raise wrong_state("bash is not installed: install it to let agents run commands")
    name = prepare_scratch(command, script)
    shared = SHARED if command.sandboxed else shared_folder(command)
    argv = [bash, f"{shared}/{name}"]
    env = _UNATTENDED | without_secrets(command.env) | {"FLEETD_AGENT": command.agent}
    env["PATH"] = f"{shared}/bin:{command.env.get('PATH') or os.defpath}"
    if not command.sandboxed:
        return _Launch(name, argv, owner_env(env) | {"FLEETD_SOCKET": command.socket})
    policy = build_policy(command, env, stop, overlays=overlays, alone=alone)
    # bubblewrap itself gets no environment: it runs outside, where LD_LIBRARY_PATH could make it load an agent's code.
    return _Launch(
        name, bubblewrap.arguments(policy, argv), {}, note_watched(command, policy.protection.watched), policy
    )


def _tidy(command: Command, launch: _Launch) -> list[str]:
    refused = []
    with suppress(OSError):
        if launch.watched:
            refused = restore_protected_paths(launch.watched)
            os.unlink(launch.watched)
        os.unlink(os.path.join(shared_folder(command), launch.script))
    notes = [f"commands may not change {os.fsdecode(path)}, so that change was set aside" for path in refused]
    return notes + [note for folder in launch.policy.protection.hooks for note in tracked_hooks.settle(folder)]


async def _watch(command: Command, launch: _Launch, on_hold: Callable[[], float], starts: int = 5) -> ToolResult:
    output = Output(command)
    with Pipe() as pipe:
        async with (
            MountWatch(launch.policy.mounts, launch.policy.protection.needed) as mounts,
            Program(
                launch.argv,
                launch.env,
                command.workspace.root,
                stdout=pipe.writing,
                stderr=pipe.writing,
                watched=launch.watched,
                stopped=os.path.join(command.scratch, STOPPED),
            ) as program,
        ):
            mounts.follow(program)
            timer = asyncio.create_task(_stop_when_late(program, command.timeout, on_hold))
            try:
                while output.size < MOST_BYTES and (data := await pipe.read(program)):
                    await output.add(data)
                late = timer.done() and timer.result()
            finally:
                timer.cancel()
    status, text = program.ended.result(), await output.text()
    if status == 1 and starts > 1 and mounts.spoiled_the_start(text):
        return await _watch(command, launch, on_hold, starts - 1)
    if output.size >= MOST_BYTES:
        ending = f"stopped after {MOST_BYTES >> 30} GiB of output"
    elif mounts.problem:
        ending = printable(mounts.problem)
    elif status is not None:
        ending = f"exit status {status}"
    else:
        ending = f"timed out after {format_duration(command.timeout)}, and was stopped" if late else "killed"
    return ToolResult(f"{text.rstrip()}\n[{ending}]".lstrip("\n"), is_error=status != 0 or bool(mounts.problem))


async def _stop_when_late(program: Program, timeout: float, on_hold: Callable[[], float]) -> bool:
    clock = asyncio.get_running_loop().time
    started = clock()
    try:
        await asyncio.sleep(timeout)
        while (left := started + timeout + on_hold() - clock()) > 0:
            await asyncio.sleep(max(left, _SHORTEST_WAIT))
    finally:
        program.stop()
    return True
