"""One agent while it has a task: its conversation, and the waits that every part of the loop shares."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from fleetd.fleet import mail, states
from fleetd.fleet.gates import caller_for
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree
from fleetd.model.conversation import Conversation, Preamble
from fleetd.model.entries import Call, Entry, Role, mail_entry, notice
from fleetd.protocol.agents import WaitingFor
from fleetd.protocol.events import DiscardedEvent
from fleetd.runtime import briefing
from fleetd.runtime.core import Runtime
from fleetd.runtime.secrets import AgentSecrets
from fleetd.workspace.files.instructions import load_instructions


class ToolResult(Struct):
    """`image` is a media type and base64 data. `saw` is a file and its stamp.

    A tool that cuts its text masks the secrets first, and sets `masked`. The loop masks every other result.
    """

    text: str
    is_error: bool = False
    image: tuple[str, str] | None = None
    saw: tuple[str, str] | None = None
    masked: bool = False


class Toolbox(Protocol):
    """The table of operations, as the loop needs it."""

    async def prepare(self, tree: Tree) -> list[str]:
        """Find the tree's MCP tools, once. Returns what went wrong."""

    def preamble(self, tree: Tree, agent: AgentRecord) -> Preamble: ...

    async def run(self, session: "Session", call: Call) -> ToolResult: ...


class Session:
    conversation: Conversation

    def __init__(self, runtime: Runtime, tree: Tree, agent: AgentRecord) -> None:
        self.runtime, self.tree, self.agent = runtime, tree, agent
        self.caller = caller_for(tree, agent)
        self.secrets = AgentSecrets(runtime, tree, agent)
        self.in_flight = False  # stopping now would waste money or cut a command short
        self.streamed: list[str] = []  # the text of the response in flight, for a client that joins midway
        self._on_hold = 0.0
        self._holds = 0

    def commit(self) -> None:
        self.tree.touch(self.agent)
        self.runtime.commit(self.tree)

    def append(self, entry: Entry, calls: list[Call] | None = None) -> None:
        self.runtime.history.add(self.agent, entry)
        self.conversation.append(entry, calls)
        if self.streamed and entry.role is Role.DROPPED:
            self.runtime.events.emit(self.agent, DiscardedEvent(agent=self.agent.id, tree=self.tree.id))
        self.streamed.clear()

    def take_mail(self) -> None:
        for item in mail.take(self.tree, self.agent):
            masked = replace(item, text=self.secrets.now.mask_known(item.text))
            self.append(mail_entry(masked, keep=mail.instructs(self.agent, item)))

    async def brief(self) -> None:
        """Tell a new conversation whose it is. A fork has the workspace's instructions from its parent."""
        runtime, inherits = self.runtime, self.conversation.inherits
        if not inherits:
            workspace, secrets = runtime.workspace(self.agent.cwd), self.secrets.now
            if text := await asyncio.to_thread(load_instructions, workspace, secrets):
                self.append(notice(briefing.INSTRUCTIONS.format(text=text)))
        self.append(notice(briefing.introduction(self.tree, self.agent, runtime.clock.today(), inherits=inherits)))
        self.agent.briefed = True
        self.commit()

    async def slot(self) -> None:
        await self.runtime.until(self.agent.id, lambda: self.agent.id in self.tree.slots.holders)

    @contextmanager
    def blocked(self, reason: WaitingFor) -> Iterator[None]:
        states.block(self.tree, self.agent, reason)
        self.runtime.commit(self.tree)
        try:
            yield
        finally:
            if states.unblock(self.tree, self.agent, reason):
                self.runtime.commit(self.tree)

    @contextmanager
    def on_hold(self) -> Iterator[None]:
        """Time in here does not count toward a command's timeout. Holds may overlap."""
        self._on_hold -= 0 if self._holds else self.runtime.clock.monotonic()
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1
            self._on_hold += 0 if self._holds else self.runtime.clock.monotonic()

    def time_on_hold(self) -> float:
        return self._on_hold + (self.runtime.clock.monotonic() if self._holds else 0)
