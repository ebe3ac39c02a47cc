"""When the person's `!` commands run, and what the agent has not been shown of them yet."""

import asyncio
import os
from collections import deque
from collections.abc import Callable

from fleetctl.chat import output_rows, rows
from fleetctl.chat.shell_command import ShellCommand
from fleetctl.term import sanitise
from fleetctl.term.layout import clip
from fleetctl.term.screen import DIM, RED, STDERR, YELLOW
from fleetd.protocol.agents import Agent, Kind
from fleetd.protocol.figures import plural
from fleetd.protocol.params import Attachment
from fleetd_client.state import TreeState

_MOST_UNSENT = 8
_LIVE_ROWS = 8


class ShellQueue:
    """Commands run one at a time, and only between turns.

    Undo takes whatever changes during one of the agent's commands for the agent's work. So if the two ran together,
    it would take back the person's changes.
    """

    def __init__(self, state: TreeState, show: Callable[[list[str]], None]) -> None:
        self._state, self._show = state, show
        self._queued: deque[ShellCommand] = deque()
        self._unsent: deque[ShellCommand] = deque(maxlen=_MOST_UNSENT)
        self._is_active = False
        self._turn = 0  # a turn that has begun, though the stream may not have said so yet

    @property
    def is_running(self) -> bool:
        return self._is_active or (bool(self._queued) and self._is_quiet())

    def add(self, text: str) -> None:
        self._queued.append(ShellCommand(text))
        self._state.notify()
        self._show([])

    def interrupt(self) -> bool:
        """Stop the running command, and drop those that wait. Returns whether any was running."""
        was_running = self.is_running
        if self._is_active:
            self._queued[0].interrupt()
        while len(self._queued) > self._is_active:
            self._show(["", *rows.remark(f"Not run: !{self._queued.pop().text}", YELLOW)])
        self._state.notify()
        return was_running

    async def finished(self) -> list[Attachment]:
        """Wait for the commands that can run now. Returns their output, and any other that is not `sent` yet."""
        await self._state.until(lambda: not self.is_running)
        return [command.as_attachment() for command in self._unsent]

    def sent(self, count: int, agent: Agent) -> None:
        """A message has taken this many outputs. `agent` is the daemon's answer to it."""
        self._turn = 0 if agent.between_turns else agent.turns
        for _ in range(min(count, len(self._unsent))):
            self._unsent.popleft()

    def leave(self, successor: "ShellQueue | None") -> None:
        """The output goes along to another agent of this tree and folder. Whatever is dropped is named.

        An agent elsewhere does not get it, because the daemon would mask only the secrets of that agent's folder.
        """
        here, there = self._state.root, successor._state.root if successor else None
        if successor and there and (there.tree, there.cwd) == (here.tree, here.cwd) and there.kind is not Kind.GUEST:
            successor._unsent.extend(self._unsent)
            self._unsent.clear()
        dropped = [f"Not sent to {here.name}: the output of !{command.text}" for command in self._unsent]
        dropped += [f"Not run: !{command.text}" for command in self._queued]
        if dropped:
            self._show(["", *(row for text in dropped for row in rows.remark(text, YELLOW))])

    async def run(self) -> None:
        while True:
            await self._state.until(lambda: self.is_running)
            self._is_active = True
            try:
                await self._run(self._queued[0])
            finally:
                self._is_active = False
                self._queued.popleft()
                self._state.notify()
                self._show([])

    async def _run(self, command: ShellCommand) -> None:
        agent = self._state.root
        self._show(rows.typed(f"!{command.text}"))
        if agent.worktree and not os.path.isdir(agent.cwd):
            self._show(rows.remark("Not run: the agent's worktree is not there. A message makes it.", RED))
            return
        try:
            await command.run(agent.cwd, lambda: self._show([]))
        except (OSError, ValueError) as error:
            self._show(rows.remark(f"Not run: {error}", RED))
            return
        except asyncio.CancelledError:
            self._show([*output_rows.whole(command.output), rows.line("✗ stopped, because you left", RED)])
            raise
        self._show(output_rows.whole(command.output) + [rows.line(f"✗ {command.ending}", RED)] * command.has_failed)
        if agent.kind is not Kind.GUEST:
            self._unsent.append(command)

    def _is_quiet(self) -> bool:
        """A branch shares the folder, so its turns count too."""
        root, agents = self._state.root, self._state.agents.values()
        return root.turns >= self._turn and all(agent.between_turns for agent in agents if agent.cwd == root.cwd)

    def footer(self, width: int, height: int) -> list[str]:
        if self._is_active:
            latest = self._queued[0].output.split("\n")[-min(_LIVE_ROWS, max(height // 3, 1)) :]
            return [*(output_rows.row(line) for line in latest if line), rows.line("running · Esc interrupts", DIM)]
        notes = [f"after this turn: !{command.text}" for command in self._queued][: max(height // 3, 1)]
        if self._unsent:
            notes.append(f"attached to your next message: {plural(len(self._unsent), 'command')}")
        return ["", *(STDERR.paint(DIM, clip(sanitise.one_line(note), width)) for note in notes)] if notes else []
