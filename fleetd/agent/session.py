"""One agent while it has a task: its conversation, and the waits that every part of the loop shares."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from functools import cached_property
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from fleetd.agent import briefing, prompts
from fleetd.fleet import mail, progress, states
from fleetd.fleet.gates import Caller, caller_for
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree
from fleetd.model.catalog import Catalog
from fleetd.model.conversation import Conversation, Preamble
from fleetd.model.entries import Call, Entry, Role, notice
from fleetd.model.transport import Transport
from fleetd.protocol.agents import Kind, WaitingFor
from fleetd.protocol.events import DiscardedEvent
from fleetd.protocol.results import Mail, Source
from fleetd.runtime.attachments import Attachments, Stored, entry_of
from fleetd.runtime.committer import Committer
from fleetd.runtime.history import History
from fleetd.runtime.secrets import AgentSecrets
from fleetd.runtime.settings import LiveSettings
from fleetd.workspace.paths.confine import Workspace
from fleetd.workspace.results import ToolResult
from fleetd.workspace.setup import expansion
from fleetd.workspace.setup.found import Prompt, Setup


class Toolbox(Protocol):
    """The table of operations, as the loop needs it."""

    async def enter(self, tree: Tree, agent: AgentRecord) -> tuple[Workspace, AgentSecrets]:
        """Make the agent's workspace ready, and return it with the secrets to keep from the agent."""

    async def prepare(self, tree: Tree) -> list[str]:
        """Find the tree's MCP tools, once. Returns what went wrong."""

    def preamble(self, tree: Tree, agent: AgentRecord) -> Preamble: ...

    async def run(self, session: "Session", call: Call) -> ToolResult: ...

    def setup(self, tree: Tree) -> Setup: ...

    async def saved_command(self, session: "Session", prompt: Prompt, arguments: str) -> str:
        """What the model is told for `/NAME ARGS`."""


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
    attachments: Attachments


class Session:
    conversation: Conversation

    def __init__(
        self, uses: Collaborators, tree: Tree, agent: AgentRecord, workspace: Workspace, secrets: AgentSecrets
    ) -> None:
        self.uses, self.committer = uses, uses.committer
        self.tree, self.agent, self.workspace, self.secrets = tree, agent, workspace, secrets
        self.in_flight = False  # stopping now would waste money or cut a command short
        self.streamed: list[str] = []  # the text of the response in flight, for a client that joins midway
        self._on_hold = 0.0
        self._holds = 0
        self._looked_up: set[str] = set()  # the paths whose instructions the conversation has been given

    @property
    def caller(self) -> Caller:
        """The owner may change the agent's access at any time, and the next call already obeys that."""
        return caller_for(self.tree, self.agent)

    @cached_property
    def setup(self) -> Setup:
        return self.uses.toolbox.setup(self.tree)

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

    async def take_mail(self) -> None:
        """A saved command is run before its mail is taken, so a stop or a crash meanwhile loses nothing."""
        saved: dict[int, tuple[str, list[Stored]]] = {}
        while ahead := [letter for letter in mail.inbox(self.tree, self.agent) if letter.id not in saved]:
            for letter in ahead:
                saved[letter.id] = await self._saved_command(letter.mail), await self._attached(letter.mail)
        extras = [saved[letter.id] for letter in mail.inbox(self.tree, self.agent)]
        for item, (text, attached) in zip(mail.take(self.tree, self.agent), extras, strict=True):
            masked = replace(item, text=self.secrets.now.mask_known(item.text))
            mail.mask_task(self.tree, self.agent, item.text, masked.text)
            self.append(entry_of(masked, attached, self.workspace.root, keep=mail.instructs(self.agent, item)))
            if text:
                self.append(replace(notice(self.secrets.now.mask_known(text)), keep=True))

    async def _attached(self, item: Mail) -> list[Stored]:
        return await asyncio.to_thread(self.uses.attachments.contents, self.tree.id, item) if item.attachments else []

    async def _saved_command(self, item: Mail) -> str:
        """Only the person runs one, directly or through a program of theirs that drives a guest."""
        if not item.text.startswith("/"):
            return ""
        trunk = self.tree.trunk
        is_guests = item.source is Source.AGENT and trunk.kind is Kind.GUEST and item.sender == trunk.id
        typed = expansion.typed(self.setup, item.text) if item.source is Source.OWNER or is_guests else None
        return await self.uses.toolbox.saved_command(self, *typed) if typed else ""

    async def hear_of_files(self) -> None:
        """Give the instructions of the agent's own folder, and those that come with the files that it has touched."""
        paths = [path for path in (f"{self.workspace.root}/", *self.conversation.seen) if path not in self._looked_up]
        if paths and paths != [f"{self.setup.folder}/"]:
            entries = briefing.for_files(self.setup, self.workspace, paths, self.conversation.given, self.secrets.now)
            for entry in await asyncio.to_thread(list, entries):
                self.append(entry)
        self._looked_up.update(paths)

    async def brief(self) -> None:
        """Tell a new conversation whose it is. A fork has the tree's instructions from its parent."""
        inherits, now, agent = self.conversation.inherits, self.committer.clock.wall(), self.agent
        entries = [] if inherits else list(briefing.of_tree(self.setup, self.caller, self.secrets.now))
        if (agent.role or agent.skills) and not (inherits and agent.kind is Kind.CHAT):
            own = briefing.of_agent(self.setup, agent, self.workspace, self.secrets.now)
            entries += await asyncio.to_thread(list, own)
        self._looked_up.clear()
        for entry in entries:
            self.append(entry)
        self.append(notice(prompts.introduction(self.tree, self.agent, now, inherits=inherits)))
        progress.note_time_told(agent, now)
        progress.set_briefed(self.agent, True)
        self.commit()

    def tell_time(self) -> None:
        """The notice goes at the end of the conversation like any mail, so it does not disturb the cache."""
        now, told = self.committer.clock.wall(), self.agent.told_time
        if abs(now - told) >= progress.TIME_TOLD_EVERY or date.fromtimestamp(now) != date.fromtimestamp(told):
            self.append(notice(prompts.time_of_day(now)))
            progress.note_time_told(self.agent, now)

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
