"""An agent's shell: it runs the agent's commands, and holds the processes that they leave.

Ordinary commands share one sandbox, which lasts. A command with the network or with no sandbox was approved alone, so
it gets a sandbox of its own, which ends with it.
"""

import asyncio
import os
import shutil
import threading
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, nullcontext, suppress
from functools import partial

from fleetd.protocol.errors import FleetError, invalid, wrong_state
from fleetd.workspace.network import advice
from fleetd.workspace.network.gateway import Problems
from fleetd.workspace.network.variables import online_tools
from fleetd.workspace.paths.names import printable
from fleetd.workspace.process.programs import despite_cancellation, finish_in_thread, owner_env
from fleetd.workspace.process.server_client import CommandServer
from fleetd.workspace.results import ToolResult
from fleetd.workspace.sandbox import dependencies, repository
from fleetd.workspace.sandbox.bubblewrap import overlays_work, sandbox_problem
from fleetd.workspace.sandbox.command import Command
from fleetd.workspace.sandbox.execution import Execution
from fleetd.workspace.sandbox.live_mounts import Layout
from fleetd.workspace.sandbox.output_log import OutputLog
from fleetd.workspace.sandbox.path_notes import may_need_notes, path_notes
from fleetd.workspace.sandbox.policy import SHARED, Policy
from fleetd.workspace.sandbox.preparing import Policies, environment, prepare_folders
from fleetd.workspace.sandbox.sandbox import Sandbox, StartSpoiledError
from fleetd.workspace.sandbox.scratch import shared_folder, write_script
from fleetd.workspace.sandbox.scratch_space import ScratchSpace
from fleetd.workspace.secrets.masking import NO_SECRETS

IDLE_SECONDS = 60.0
"""A sandbox with no process is closed after this long. Its /tmp and home are folders, so nothing is lost."""
_CHECK_SECONDS = 0.5
_STARTS = 5


async def run(command: Command, on_hold: Callable[[], float] = lambda: 0.0) -> ToolResult:
    """Run a command in a shell of its own. When this returns, or its cancellation does, all its processes are gone."""
    shell = Shell(lasting=False)
    try:
        return await shell.run(command, on_hold)
    finally:
        await shell.close()


class Shell:
    """`on_quiet` is called whenever the last process that outlived its tool call has gone."""

    def __init__(self, *, lasting: bool = True, on_quiet: Callable[[], None] = lambda: None) -> None:
        self._lasting, self._on_quiet = lasting, on_quiet
        self._lock = asyncio.Lock()  # held while a sandbox is started, changed or closed
        self._shared: Sandbox | None = None
        self._sandboxes: set[Sandbox] = set()
        self._cache_writer: Sandbox | None = None  # two overlays cannot share a writable layer
        self._tasks: set[asyncio.Task[None]] = set()
        self._idle: asyncio.TimerHandle | None = None
        self._notes: list[str] = []  # for the next result
        self._is_closed = False
        self._leftovers = 0
        self._policies = Policies()
        self._space: ScratchSpace | None = None

    @property
    def has_leftovers(self) -> bool:
        """Whether commands that are over have left processes."""
        return bool(self._leftovers)

    @property
    def server(self) -> CommandServer | None:
        """That of the sandbox which the agent's commands share, while a process lives in it."""
        shared = self._shared
        return shared.server if shared and shared.is_running and shared.commands else None

    async def run(self, command: Command, on_hold: Callable[[], float] = lambda: 0.0) -> ToolResult:
        """`on_hold` gives the seconds so far that do not count against the timeout."""
        return await self.finish(await self.start(command), on_hold)

    def get_ready(self, command: Command) -> None:
        """Start this command's sandbox while its caller is busy with something else. `start` reports any problem."""

        async def open_shared() -> None:
            with suppress(FleetError, OSError):
                async with self._lock:
                    if not self._sandboxes and not self._is_closed:
                        command.online_tools = await online_tools(command.hosts)
                        options = {"overlays": await overlays_work(command.caches), "alone": True}
                        found = await finish_in_thread(partial(self._policies.without_links, command, **options))
                        self._shared = await self._open(command, *found)
                        self._close_when_idle()

        if command.sandboxed and not command.network:
            self._in_background(open_shared())

    async def start(self, command: Command, job: str | None = None) -> Execution:
        """Start a command, as a job if it has the id of one. The caller must pass the result to `finish`."""
        script = _script(command.text)
        if command.sandboxed and (problem := await sandbox_problem()):
            raise wrong_state(problem)
        cancelled = threading.Event()
        try:
            async with self._lock:
                if self._is_closed:
                    raise wrong_state("cannot run the command: this agent's processes are being ended")
                preparing = asyncio.create_task(self._sandbox_for(command, cancelled))
                try:
                    sandbox = await despite_cancellation(preparing, on_cancel=cancelled.set)
                    return self._spawn(sandbox, command, script, OutputLog(command, job) if job else None)
                except BaseException:
                    if not preparing.exception():
                        await despite_cancellation(self._tidy(preparing.result(), command))
                    raise
        except OSError as error:
            raise wrong_state(f"cannot run the command: {error}") from None

    async def finish(self, execution: Execution, on_hold: Callable[[], float] = lambda: 0.0) -> ToolResult:
        """Wait for the command's result. Cancelling this stops the command's processes, and no others."""
        sandbox = execution.sandbox
        try:
            with sandbox.gateway.watching() if sandbox.gateway else nullcontext(Problems()) as problems:
                if await execution.wait(on_hold, may_leave_processes=sandbox is self._shared):
                    self._leftovers += 1
                    self._in_background(self._follow_leftovers(execution))
        finally:
            refused = await despite_cancellation(self._after(sandbox, execution.command))
        finished = await execution.result()
        self._notes += repository.notes_on(finished.text)
        if "busy" in finished.text:
            self._notes += await finish_in_thread(dependencies.copy_if_busy, execution.command, finished.text)
        if sandbox.gateway and (advised := advice.about(finished, problems.values(), sandbox.gateway.ports)):
            secrets = execution.command.secrets  # A command may have put one in a host's name.
            self._notes += map((await secrets("") if secrets else NO_SECRETS).mask, advised)
        notes = [*self._notes, *(sandbox.policy.notes if sandbox.policy else ()), *refused]
        self._notes.clear()
        if sandbox.policy and may_need_notes(sandbox.policy, finished.text):
            about = (execution.command.workspace, sandbox.policy, execution.command.text, finished.text)
            notes += await asyncio.to_thread(path_notes, *about)
        text = finished.text + "".join(f"\n[{printable(note)}]" for note in notes)
        return ToolResult(text, finished.is_error or bool(refused), masked=True)

    async def close(self) -> None:
        """End every process, and wait until they are gone, even if this is cancelled."""
        self._is_closed = True
        await despite_cancellation(self._close_all())

    async def _close_all(self) -> None:
        async with self._lock:
            await asyncio.gather(*map(self._close, list(self._sandboxes)))
        if self._idle:
            self._idle.cancel()
        await asyncio.gather(*self._tasks)

    async def _close(self, sandbox: Sandbox) -> list[str]:
        if sandbox not in self._sandboxes:
            return []
        notes = await sandbox.close()
        self._sandboxes.remove(sandbox)
        self._shared = None if self._shared is sandbox else self._shared
        self._cache_writer = None if self._cache_writer is sandbox else self._cache_writer
        return notes

    async def _sandbox_for(self, command: Command, cancelled: threading.Event) -> Sandbox:
        if not command.sandboxed:
            await finish_in_thread(prepare_folders, command)
            return await self._open(command, None, {})
        command.online_tools = await online_tools(command.hosts)
        is_shared = self._lasting and not command.network
        if is_shared and (shared := self._shared) and self.server:
            self._notes += await self._renew(shared, command, cancelled)
        if self._shared and self.server and is_shared:
            sandbox = self._shared
        else:
            if self._shared and not self.server and not is_shared:  # Closing it frees the caches' writable layers.
                self._notes += await self._close(self._shared)
            sandbox = await self._fresh(command, self._shared if is_shared else None, cancelled)
            self._shared = sandbox if is_shared else self._shared
        if sandbox.is_running and not command.network:
            try:
                await sandbox.connect(command.hosts)
            except OSError as error:
                sandbox.fail(f"its proxy could not be started ({error})")
        return sandbox

    async def _fresh(self, command: Command, sandbox: Sandbox | None, cancelled: threading.Event) -> Sandbox:
        """The given idle sandbox if the policy still holds in it, and otherwise a new one."""
        starts_left = _STARTS
        while True:
            starts_left -= 1
            if sandbox:
                self._notes += await (sandbox.settle() if sandbox.is_running else self._close(sandbox))
            policy, layout = await self._policy(command, sandbox, cancelled)
            fits = sandbox is not None and sandbox.fits(layout)
            if sandbox is None or not fits:
                if sandbox:
                    await sandbox.discard_unused_hooks(wanted_by=policy)
                    self._notes += await self._close(sandbox)
                try:
                    sandbox = await self._open(command, policy, layout)
                except StartSpoiledError:
                    if not starts_left:
                        raise
                    continue
            await sandbox.follow(policy, layout, fits=fits)
            if sandbox.is_running or not starts_left:
                return sandbox

    async def _policy(
        self, command: Command, sandbox: Sandbox | None, cancelled: threading.Event
    ) -> tuple[Policy, Layout]:
        overlays, alone = await overlays_work(command.caches), self._cache_writer in (None, sandbox)
        return await finish_in_thread(partial(self._policies.of, command, cancelled, overlays=overlays, alone=alone))

    async def _open(self, command: Command, policy: Policy | None, layout: Layout) -> Sandbox:
        sandbox = Sandbox(command.scratch)
        # bubblewrap follows links when it makes mount points in /tmp and home, so nothing may put one there meanwhile.
        with ExitStack() as paused:
            for other in self._sandboxes if policy else ():
                paused.enter_context(other.server.paused())
            await sandbox.start(policy, layout)
        self._sandboxes.add(sandbox)
        command.limits.admit(sandbox.server, is_sandbox=policy is not None)
        self._cache_writer = self._cache_writer or (sandbox if policy else None)
        return sandbox

    async def _renew(self, sandbox: Sandbox, command: Command, cancelled: threading.Event) -> list[str]:
        """Bring the policy of a sandbox in which processes live up to date."""
        had_hooks = sandbox.has_hooks
        with sandbox.server.paused() if had_hooks else nullcontext():
            notes = await sandbox.settle()
            try:
                await sandbox.follow(*await self._policy(command, sandbox, cancelled))
            except (FleetError, OSError) as error:
                if had_hooks:  # Their copies are gone, so to git the hooks would look deleted.
                    sandbox.fail(str(error))
                raise
        return notes

    def _spawn(self, sandbox: Sandbox, command: Command, script: bytes, log: OutputLog | None) -> Execution:
        if sandbox.problem:
            raise OSError(sandbox.problem)
        bash = shutil.which("bash", path=os.defpath) or shutil.which("bash")
        if bash is None:
            raise wrong_state("bash is not installed: install it to let agents run commands")
        if policy := sandbox.policy:
            shared, env, cwd = SHARED, policy.env, policy.cwd
            env = sandbox.gateway.environment(env) if sandbox.gateway else env
        else:
            shared, cwd = shared_folder(command), command.workspace.root
            env = owner_env(environment(command, shared)) | {"FLEETD_SOCKET": command.socket}
        name = write_script(command, script)
        self._space = self._space or ScratchSpace(command.scratch)
        execution = Execution(command, sandbox, [bash, f"{shared}/{name}"], env, cwd, log)
        command.limits.watch(execution.processes, self._space, sandbox.server.pid if policy else None)
        script_file = os.path.join(shared_folder(command), name)
        execution.processes.gone.add_done_callback(lambda _: _delete(script_file))
        if log is not None:
            self._in_background(self._check_while_alive(execution))
        return execution

    async def _after(self, sandbox: Sandbox, command: Command) -> list[str]:
        async with self._lock:
            notes = await self._tidy(sandbox, command)
            if self._space and self._space.may_be_over() and await finish_in_thread(self._space.is_over):
                notes.append(await finish_in_thread(self._space.trim))
            return notes

    async def _tidy(self, sandbox: Sandbox, command: Command) -> list[str]:
        if sandbox is not self._shared or not sandbox.is_running:
            return await self._close(sandbox)
        if not sandbox.commands:
            self._close_when_idle()
            is_unchanged = sandbox.has_hooks and self._policies.still_holds(sandbox.policy)
            return await sandbox.settle(is_unchanged=is_unchanged)
        if not sandbox.has_hooks:
            return sandbox.restore()
        try:
            return await self._renew(sandbox, command, threading.Event())
        except (FleetError, OSError):
            return await self._close(sandbox)

    def _close_when_idle(self) -> None:
        async def close() -> None:
            async with self._lock:
                if self._shared and not self._shared.commands:
                    self._notes += await self._close(self._shared)

        if self._idle:
            self._idle.cancel()
        self._idle = asyncio.get_running_loop().call_later(IDLE_SECONDS, lambda: self._in_background(close()))

    async def _follow_leftovers(self, execution: Execution) -> None:
        await asyncio.gather(execution.drain(), self._check_while_alive(execution))
        if why := execution.processes.why_stopped:
            self._notes.append(f"what `{execution.command.text[:80]}` had left running was {why}")
        self._notes += await self._after(execution.sandbox, execution.command)
        self._leftovers -= 1
        if not self._leftovers:
            self._on_quiet()

    async def _check_while_alive(self, execution: Execution) -> None:
        while not (await asyncio.wait([execution.processes.gone], timeout=_CHECK_SECONDS))[0]:
            async with self._lock:
                self._notes += execution.sandbox.restore()

    def _in_background(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)


def _script(text: str) -> bytes:
    if "\0" in text:
        raise invalid("the command holds a NUL character, which a shell cannot read: write it as printf '\\0'")
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise invalid("the command holds a lone surrogate, which is not valid Unicode") from None


def _delete(file: str) -> None:
    with suppress(OSError):
        os.unlink(file)
