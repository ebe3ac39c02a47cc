"""One agent while it has a task: its conversation, and the waits that every part of the loop shares."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from fleetd.agent import prompts
from fleetd.fleet import mail, progress, states
from fleetd.fleet.gates import caller_for
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree
from fleetd.model.catalog import Catalog
from fleetd.model.conversation import Conversation, Preamble
from fleetd.model.entries import Call, Entry, Role, mail_entry, notice
from fleetd.model.transport import Transport
from fleetd.protocol.agents import WaitingFor
from fleetd.protocol.events import DiscardedEvent
from fleetd.runtime.committer import Committer
from fleetd.runtime.history import History
from fleetd.runtime.secrets import AgentSecrets
from fleetd.runtime.settings import LiveSettings
from fleetd.workspace.files.instructions import load_instructions
from fleetd.workspace.paths.confine import Workspace
from fleetd.workspace.results import ToolResult


class Toolbox(Protocol):
    """The table of operations, as the loop needs it."""

    async def enter(self, tree: Tree, agent: AgentRecord) -> tuple[Workspace, AgentSecrets]:
        """Make the agent's workspace ready, and return it with the secrets to keep from the agent."""

    async def prepare(self, tree: Tree) -> list[str]:
        """Find the tree's MCP tools, once. Returns what went wrong."""

    def preamble(self, tree: Tree, agent: AgentRecord) -> Preamble: ...

    async def run(self, session: "Session", call: Call) -> ToolResult: ...


class Finishing(Protocol):
    """Checks and merges, as the loop needs them."""

    async def prepare(self, tree: Tree, agent: AgentRecord) -> None:
        """Raises if the agent's check could never pass."""

    async def deliver(self, tree: Tree, agent: AgentRecord) -> None:
        """When this returns, the worker is done or has been sent back."""


class Collaborators(Struct, frozen=True):
    """All that the loop needs from the rest of the daemon."""

    committer: Committer
    history: History
    settings: LiveSettings
    catalog: Catalog
    transport: Transport
    toolbox: Toolbox
    finisher: Finishing


class Session:
    conversation: Conversation

    def __init__(
        self, uses: Collaborators, tree: Tree, agent: AgentRecord, workspace: Workspace, secrets: AgentSecrets
    ) -> None:
        self.uses, self.committer = uses, uses.committer
        self.tree, self.agent, self.workspace, self.secrets = tree, agent, workspace, secrets
        self.caller = caller_for(tree, agent)
        self.in_flight = False  # stopping now would waste money or cut a command short
        self.streamed: list[str] = []  # the text of the response in flight, for a client that joins midway
        self._on_hold = 0.0
        self._holds = 0

    def commit(self) -> None:
        self.tree.touch(self.agent)
        self.committer.commit(self.tree)

    def append(self, entry: Entry, calls: list[Call] | None = None) -> None:
        self.uses.history.add(self.agent, entry)
        self.conversation.append(entry, calls)
        if entry.role is Role.DROPPED:
            self.discard_streamed()
        self.streamed.clear()

    def discard_streamed(self) -> None:
        """Tell the clients that the text which they have been sent is no part of the conversation."""
        if self.streamed:
            self.committer.events.emit(self.agent, DiscardedEvent(agent=self.agent.id, tree=self.tree.id))
            self.streamed.clear()

    def take_mail(self) -> None:
        for item in mail.take(self.tree, self.agent):
            masked = replace(item, text=self.secrets.now.mask_known(item.text))
            mail.mask_task(self.tree, self.agent, item.text, masked.text)
            self.append(mail_entry(masked, keep=mail.instructs(self.agent, item)))

    async def brief(self) -> None:
        """Tell a new conversation whose it is. A fork has the workspace's instructions from its parent."""
        inherits, today = self.conversation.inherits, self.committer.clock.today()
        if not inherits and (text := await asyncio.to_thread(load_instructions, self.workspace, self.secrets.now)):
            self.append(notice(prompts.INSTRUCTIONS.format(text=text)))
        self.append(notice(prompts.introduction(self.tree, self.agent, today, inherits=inherits)))
        progress.set_briefed(self.agent, True)
        self.commit()

    async def slot(self) -> None:
        await self.committer.until(self.agent.id, lambda: self.agent.id in self.tree.slots.holders)

    @contextmanager
    def blocked(self, reason: WaitingFor) -> Iterator[None]:
        states.block(self.tree, self.agent, reason)
        self.committer.commit(self.tree)
        try:
            yield
        finally:
            if states.unblock(self.tree, self.agent, reason):
                self.committer.commit(self.tree)

    @contextmanager
    def on_hold(self) -> Iterator[None]:
        """Time in here does not count toward a command's timeout. Holds may overlap."""
        self._on_hold -= 0 if self._holds else self.committer.clock.monotonic()
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1
            self._on_hold += 0 if self._holds else self.committer.clock.monotonic()

    def time_on_hold(self) -> float:
        return self._on_hold + (self.committer.clock.monotonic() if self._holds else 0)
