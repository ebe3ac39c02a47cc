"""The limits on what all of a tree's commands take of the machine together.

fleetd measures the commands several times a second, and kills the one that takes the most. So the limits hold on any
machine, and the agent learns why. A cgroup, where there is one, stops what grows too far between two looks.
"""

import asyncio
import os
import re
import resource
import time
from contextlib import suppress
from functools import partial

from msgspec import Struct

from fleetd.protocol.agents import Limits
from fleetd.protocol.figures import format_bytes
from fleetd.workspace.process import usage
from fleetd.workspace.process.cgroups import Cgroup
from fleetd.workspace.process.server_client import CommandServer, Processes
from fleetd.workspace.process.subreaper import descendants
from fleetd.workspace.sandbox import scratch_space
from fleetd.workspace.sandbox.scratch_space import ScratchSpace

LOOK_SECONDS = 0.1
_SLOWDOWN = 30  # Looking takes at most about this fraction of one core.
_CGROUP_MARGIN = 64 << 20
_THREADS_EACH, _MOST_THREADS = 16, 1 << 22
_NOTABLE_WRITE = 1 << 20
# Before Linux 5.14, the limit on threads would count all of the person's own.
_COUNTS_BY_NAMESPACE = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (5, 14)
_ASK = "Use less at once, or tell the owner, who can start a run with a higher"


class _Running(Struct, eq=False):
    processes: Processes
    space: ScratchSpace
    shared_memory: str | None  # its sandbox's /dev/shm, as a path of the host's
    memory: int = 0
    count: int = 0
    written: int = 0
    newly_written: int = 0


class MachineLimits:
    def __init__(self, limits: Limits | None = None, cgroup: Cgroup | None = None) -> None:
        limits = limits or Limits()
        self.max_memory, self.max_processes, self._cgroup = limits.max_memory, limits.max_processes, cgroup
        self._running: dict[Processes, _Running] = {}
        self._task: asyncio.Task[None] | None = None
        self._servers = 0
        self._free: int | None = None

    def admit(self, server: CommandServer, *, is_sandbox: bool) -> None:
        """Give a new command server the bounds that the kernel can hold, which its commands inherit."""
        threads = min(_THREADS_EACH * max(self.max_processes, 64), _MOST_THREADS)
        if is_sandbox and _COUNTS_BY_NAMESPACE:
            with suppress(OSError, ValueError):
                resource.prlimit(server.pid, resource.RLIMIT_NPROC, (threads, threads))
        if self._cgroup:
            self._cgroup.add(server.pid, self.max_memory + _CGROUP_MARGIN, threads)
            self._servers += 1
            server.ended.add_done_callback(self._server_ended)

    def _server_ended(self, _: object) -> None:
        self._servers -= 1
        if self._cgroup and not self._servers:
            self._cgroup.remove()

    def watch(self, processes: Processes, space: ScratchSpace, sandbox: int | None) -> None:
        """`sandbox` is a process in the command's sandbox."""
        shared_memory = f"/proc/{sandbox}/root/dev/shm" if sandbox else None
        self._running[processes] = _Running(processes, space, shared_memory)
        processes.gone.add_done_callback(partial(self._forget, processes))
        self._task = self._task or asyncio.create_task(self._keep_looking())

    def _forget(self, processes: Processes, _: object) -> None:
        del self._running[processes]
        if not self._running and self._task:
            self._task.cancel()
            self._task = self._free = None

    def explain_failure(self, processes: Processes) -> None:
        """Call this when a command's shell has failed, which it may have because the kernel killed part of it."""
        if self._cgroup and self._cgroup.has_new_kills():
            processes.why_stopped = processes.why_stopped or self._over_memory()

    async def _keep_looking(self) -> None:
        pause = LOOK_SECONDS
        while True:
            await asyncio.sleep(pause)
            running = [each for each in self._running.values() if not each.processes.is_killed]
            in_files, cost = await asyncio.to_thread(self._measure, running)
            pause = max(LOOK_SECONDS, _SLOWDOWN * cost)
            if running:
                self._check_memory_and_processes(running, in_files)
                await self._check_disk(running)

    def _measure(self, running: list[_Running]) -> tuple[int, float]:
        """Returns the memory in /dev/shm that no process accounts for, and the CPU time that a quick look takes."""
        started = time.thread_time()
        pids = [descendants(each.processes.supervisor) if each.processes.supervisor else [] for each in running]
        in_files = sum(map(usage.bytes_in, {each.shared_memory for each in running if each.shared_memory}))
        found = list(map(usage.resident_memory, pids))
        cost = time.thread_time() - started
        if in_files + sum(memory.private + memory.shared for memory in found) > self.max_memory:
            found = list(map(usage.exact_memory, pids))
            # The pages of a process that exits during the count go to those that shared them, and may count twice.
            if in_files + sum(memory.private + memory.shared for memory in found) > self.max_memory:
                found = list(map(usage.exact_memory, pids))
        for each, own, memory in zip(running, pids, found, strict=True):
            each.count, each.memory = len(own), memory.private + memory.shared
            before, each.written = each.written, usage.bytes_written(own)
            each.newly_written = each.written - before
        return max(in_files - sum(memory.shared for memory in found), 0), cost

    def _check_memory_and_processes(self, running: list[_Running], in_files: int) -> None:
        # A command that has just ended may be the one that the kernel killed, which `explain_failure` will ask about.
        cgroup = None if any(each.processes.gone.done() for each in running) else self._cgroup
        if sum(each.count for each in running) > self.max_processes:
            max(running, key=lambda each: each.count).processes.kill(
                f"killed, because this tree's commands had more than {self.max_processes:,} processes together, and "
                f"this one had the most. {_ASK} --max-processes"
            )
        elif (cgroup and cgroup.has_new_kills()) or in_files + sum(each.memory for each in running) > self.max_memory:
            largest = max(running, key=lambda each: each.memory)
            if largest.memory < in_files:
                largest = max(reversed(running), key=lambda each: usage.bytes_in(each.shared_memory or "/nowhere"))
            largest.processes.kill(self._over_memory() + ". Files in /dev/shm count too" * (in_files > largest.memory))

    def _over_memory(self) -> str:
        return (
            f"killed, because this tree's commands needed more than {format_bytes(self.max_memory)} of memory "
            f"together, and this one took the most. {_ASK} --max-memory"
        )

    async def _check_disk(self, running: list[_Running]) -> None:
        """Of two commands that have written equally much, the newer one is taken for the cause."""
        for space in {each.space for each in running}:
            # One that is known to be too large has lost its writer already, and is about to be trimmed.
            if not space.is_too_large and space.may_be_over() and await asyncio.to_thread(space.is_over):
                own = [each for each in reversed(running) if each.space is space]
                writer = max(own, key=lambda each: each.newly_written)
                writer.processes.kill("killed, because it filled your /tmp and home")
        before, self._free = self._free, scratch_space.free_bytes(running[0].space.folder)
        if before is not None and self._free < scratch_space.JOURNAL_BYTES // 2:
            writer = max(running, key=lambda each: each.newly_written)
            if before - self._free >= _NOTABLE_WRITE and 2 * writer.newly_written >= before - self._free:
                writer.processes.kill(
                    "killed, because it was filling the disk that fleetd needs. Delete what you do not need, or tell "
                    "the owner"
                )
