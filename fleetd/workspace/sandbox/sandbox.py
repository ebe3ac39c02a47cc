"""One running sandbox: its command server, the policy that it holds, and the ports that the daemon serves in it."""

import asyncio
import os
import tempfile
from contextlib import nullcontext, suppress
from functools import partial

from fleetd.workspace.network.gateway import Gateway
from fleetd.workspace.network.listeners import listen
from fleetd.workspace.network.routes import AllowList
from fleetd.workspace.paths.closed_folders import remove_tree
from fleetd.workspace.paths.names import printable
from fleetd.workspace.process.programs import PYTHON, finish_in_thread, python_env
from fleetd.workspace.process.protected_paths import restore_protected_paths
from fleetd.workspace.process.server_client import PYTHON_ARGUMENTS, CommandServer, Processes
from fleetd.workspace.sandbox import bubblewrap, live_mounts, tracked_hooks
from fleetd.workspace.sandbox.live_mounts import Layout
from fleetd.workspace.sandbox.mount_watch import MountWatch
from fleetd.workspace.sandbox.policy import SHARED, Policy
from fleetd.workspace.sandbox.scratch import INIT, STOPPED, new_watched, note_watched
from fleetd.workspace.sandbox.scratch_space import LAYERS


class StartSpoiledError(OSError):
    """A path was replaced while bubblewrap was mounting it, so another try may work."""


class Sandbox:
    """With no policy it confines nothing, and only keeps track of an unsandboxed command's processes."""

    server: CommandServer

    def __init__(self, scratch: str) -> None:
        self._scratch = scratch
        self._watched: bytes | None = None
        self._is_guarding = False  # whether the file of watched paths has any
        self._layers: str | None = None
        self._layout: Layout = {}
        self._found_right: object = None  # what `_outdated` last found no fault with
        self._watch: MountWatch | None = None
        self._hooks: list[str] = []
        self._unused_hooks: list[str] = []  # copies that no command has changed, and that need no settling
        self.gateway: Gateway | None = None
        self._was_changed = False
        self.policy: Policy | None = None
        self._commands: list[Processes] = []
        self.problem: str | None = None  # why fleetd had to end it

    async def start(self, policy: Policy | None, layout: Layout) -> None:
        argv = [PYTHON, *PYTHON_ARGUMENTS]
        if policy is not None:
            self._watched = new_watched(self._scratch)
            self._layers = tempfile.mkdtemp(dir=os.path.join(self._scratch, LAYERS))
            self.policy, self._layout, self._unused_hooks = policy, layout, policy.protection.hooks
            await finish_in_thread(policy.mounts.make_way)
            argv = bubblewrap.arguments(policy, [f"{SHARED}/{INIT}", *PYTHON_ARGUMENTS], python_env(), self._layers)
        # bubblewrap itself gets no environment: it runs outside, where a variable could make it load an agent's code.
        self.server = CommandServer(argv, self._watched, os.path.join(self._scratch, STOPPED))
        watch = self._watch = self._watch_for(policy) if policy else None
        try:
            await self.server.ready()
        except OSError as error:
            is_spoiled = watch and watch.spoiled_the_start(str(error))
            await self.close()
            raise StartSpoiledError(error) if is_spoiled else error from None
        if watch:
            watch.follow()

    @property
    def commands(self) -> list[Processes]:
        """Those that have a process left."""
        return [processes for processes in self._commands if not processes.gone.done()]

    @property
    def is_running(self) -> bool:
        return self.problem is None and not self.server.ended.done()

    def fits(self, layout: Layout) -> bool:
        """Whether it is exactly what a new sandbox with these mounts would be."""
        with suppress(OSError):
            return self.is_running and not self._was_changed and not self._outdated(layout)
        return False

    async def follow(self, policy: Policy, layout: Layout, *, fits: bool = False) -> None:
        """Hold this policy from now on, and change the live mounts if they differ. If that fails, the sandbox ends."""
        assert self.policy is not None
        assert self._watch is not None
        old, self.policy, self._hooks = self.policy, policy, policy.protection.hooks
        try:
            await self.discard_unused_hooks(wanted_by=policy)
            if not fits and self._outdated(layout):
                with self.server.paused():
                    await self._watch.close()
                    self._watch = self._watch_for(policy)
                    paths, self._layout, self._was_changed = self._outdated(layout), layout, True
                    await finish_in_thread(live_mounts.change, self.server.pid, old.mounts, policy.mounts, paths)
                    self._watch.follow()
            assert self._watched is not None
            note_watched(self._watched, policy.protection.watched)
            self._is_guarding = True
        except OSError as error:
            self.fail(str(error))

    def _watch_for(self, policy: Policy) -> MountWatch:
        return MountWatch(policy.mounts, policy.protection.needed, self.server, self.fail)

    def _outdated(self, layout: Layout) -> set[str]:
        now = live_mounts.listing(self.server.pid), self._layout, layout
        if now == self._found_right:
            return set()
        if not (paths := live_mounts.outdated(*now)):
            self._found_right = now
        return paths

    def fail(self, why: str) -> None:
        self.problem = f"stopped, because {printable(why)}. Run the command again"
        for processes in self.commands:
            processes.why_stopped = processes.why_stopped or self.problem
        self.server.kill()

    def spawn(self, argv: list[str], env: dict[str, str], cwd: str, output: int) -> Processes:
        processes = self.server.spawn(argv, env, cwd, output)
        self._commands = [*self.commands, processes]
        return processes

    async def connect(self, hosts: AllowList) -> None:
        """Give a sandbox that has no network its way to the hosts that are allowed by now."""
        self.gateway = self.gateway or Gateway(hosts, partial(listen, self.server))
        await self.gateway.open()

    @property
    def has_hooks(self) -> bool:
        return bool(self._hooks)

    def restore(self) -> list[str]:
        """Set aside what has appeared at the paths that no mount can guard. Returns what the model must be told."""
        if self._watched is None or self.policy is None or not self._is_guarding:
            return []
        if self.commands and not self.policy.protection.has_changed():
            return []
        with self.server.paused() if self.commands else nullcontext():
            refused = restore_protected_paths(self._watched, keep_watching=bool(self.commands))
        self._is_guarding = bool(self.commands)
        return [f"commands may not change {os.fsdecode(path)}, so that change was set aside" for path in refused]

    async def settle(self, *, is_unchanged: bool = False) -> list[str]:
        """Like `restore`, and it uses up the copies of tracked hooks. No process may run until the next `follow`.

        If all that the policy was made from `is_unchanged`, the copies are kept for the next command.
        """
        notes, hooks, self._hooks = self.restore(), self._hooks, []
        if is_unchanged and hooks:
            self._unused_hooks = hooks
            return notes
        for folder in hooks:
            notes += await finish_in_thread(tracked_hooks.settle, folder)
        return notes

    async def discard_unused_hooks(self, wanted_by: Policy | None = None) -> None:
        unused, self._unused_hooks = self._unused_hooks, []
        for folder in unused:
            if wanted_by is None or folder not in wanted_by.protection.hooks:
                await finish_in_thread(remove_tree, folder)

    async def close(self) -> list[str]:
        """End every process. The caller must not cancel this."""
        await asyncio.gather(*(processes.stop("killed") for processes in self.commands))
        if self.gateway:
            await self.gateway.close()
        if self._watch:
            await self._watch.close()
        await self.server.close()
        notes = await self.settle()
        await self.discard_unused_hooks()
        if self._watched:
            with suppress(OSError):
                os.unlink(self._watched)
        if self._layers:
            await finish_in_thread(remove_tree, self._layers)
        return notes
