"""A chat's events as session updates, with no I/O."""

from collections.abc import Iterator

from acp import schema
from msgspec.structs import replace

from fleetctl.bridges.acp import calls, markdown
from fleetctl.bridges.acp.speech import Speech
from fleetctl.bridges.acp.thread import Update, new_id, note, text_block
from fleetctl.term import sanitise
from fleetd.protocol import events
from fleetd.protocol.agents import Agent, Kind, Spend, State, WaitingFor
from fleetd.protocol.results import Source
from fleetd_client.feed import Event
from fleetd_client.state import retry_words

COMPACTED = "*The conversation was replaced by a summary of it.*"
_HARMLESS = ("read", "glob", "grep", "agents", "amnemon", "mnemon", "message", "reply")


def at_rest(agent: Agent) -> bool:
    """A wakeup may be days away, so it keeps no turn open."""
    return agent.state in (State.IDLE, State.ENDED) or agent.waiting_for is WaitingFor.WAKEUP


class View:
    """It shows the chat and its workers. A branch is a session of its own, and so are that branch's workers."""

    def __init__(self, chat: Agent, tree_spent: Spend) -> None:
        self.chat, self.speech = chat, Speech()
        self._tree_spent = tree_spent
        self._workers: dict[str, Agent] = {}
        self.rests = 0
        self.may_have_written = not at_rest(chat)
        # Messages that the editor sent, and so shows already.
        self.echoes = 0
        # What the replay showed, and an event may bring again.
        self.replayed_text: list[str] = []
        self.replayed_calls: set[str] = set()
        # The chat's calls that have no result yet, and whether each shows a diff.
        self.open_calls: dict[str, bool] = {}
        self._paths = {chat.id: ""}

    def shows(self, agent: str) -> bool:
        return agent in self._paths

    def usage(self) -> schema.UsageUpdate:
        """The meter is the wallet. Compaction keeps the context from filling, so it is the wallet that runs out."""
        spent, limits = self._tree_spent, self.chat.limits
        cost = None if limits.max_tree_usd is None else schema.Cost(amount=spent.usd, currency="USD")
        return schema.UsageUpdate(used=spent.tokens, size=limits.max_tree_tokens, cost=cost)

    def meet(self, agent: Agent) -> Iterator[Update]:
        if agent.kind is Kind.WORKER and (above := self._paths.get(agent.parent or "")) is not None:
            self._workers[agent.id] = agent
            self._paths[agent.id] = f"{above}{' > ' * bool(above)}{sanitise.one_line(agent.name)}"
            yield calls.worker(agent, self._paths[agent.id], new=True)

    def updates(self, event: Event) -> Iterator[Update]:
        if not self.shows(event.agent):
            if isinstance(event, events.StateEvent):
                yield from self.meet(event.info)
            return
        self.may_have_written |= isinstance(event, events.ToolCallEvent) and event.name not in _HARMLESS
        yield from self._of_chat(event) if event.agent == self.chat.id else self._of_worker(event)
        if isinstance(event, events.SpendEvent):
            self._tree_spent = event.tree_spent
            yield self.usage()

    def _of_chat(self, event: Event) -> Iterator[Update]:
        match event:
            case events.TextEvent():
                yield from self.speech.text(event.text)
            case events.ThinkingEvent():
                yield from self.speech.thought(event.text)
            case events.SpendEvent():
                self.speech.settled()
            case events.SaidEvent() if event.text in self.replayed_text:
                self.replayed_text.remove(event.text)
            case events.SaidEvent():
                yield from self.speech.said(event.text)
            case events.RetryEvent():
                yield from self.speech.void()
                yield note(markdown.code(retry_words(event)))
            case events.CompactedEvent():
                yield note(COMPACTED)
            case events.MailEvent() if event.mail.source is Source.OWNER:
                if self.echoes:
                    self.echoes -= 1
                else:
                    yield schema.UserMessageChunk(content=text_block(event.mail.text), message_id=new_id())
            case events.StateEvent():
                self.chat = event.info
                yield from self._rested() if at_rest(self.chat) else ()
            case _:
                yield from self._of_call(event)

    def _of_call(self, event: Event) -> Iterator[Update]:
        match event:
            case events.ToolCallEvent() if event.call not in self.open_calls and event.call not in self.replayed_calls:
                self.open_calls[event.call] = False
                yield calls.started(self.chat, event.call, event.name, event.title, event.input)
            case events.FileChangedEvent(call=str(call), new_text=str(text)) if call in self.open_calls:
                self.open_calls[call] = True
                diff = calls.diff(event.path, event.old_text, text)
                yield schema.ToolCallProgress(tool_call_id=calls.call_id(event.agent, call), content=diff)
            case events.ToolResultEvent() if event.call in self.open_calls:
                yield schema.ToolCallProgress(
                    tool_call_id=calls.call_id(event.agent, event.call),
                    status=calls.ending(event.is_error),
                    content=None if self.open_calls.pop(event.call) else calls.output(event.text),
                )

    def _rested(self) -> Iterator[Update]:
        yield from self.speech.void()
        for call in self.open_calls:
            yield schema.ToolCallProgress(tool_call_id=calls.call_id(self.chat.id, call), status="failed")
        self.open_calls.clear()
        self.replayed_text.clear()
        self.rests += 1

    def _of_worker(self, event: Event) -> Iterator[Update]:
        path, worker = self._paths[event.agent], self._workers[event.agent]
        if isinstance(event, events.StateEvent):
            self._workers[worker.id] = event.info
            yield calls.worker(event.info, path, new=False)
        elif isinstance(event, events.SpendEvent):
            self._workers[worker.id] = replace(worker, steps=event.steps, spent=event.spent)
        elif isinstance(event, events.ToolCallEvent):
            yield calls.worker(replace(worker, action=event.title), path, new=False)
        elif isinstance(event, events.FileChangedEvent) and event.call is not None:
            yield schema.ToolCallStart(
                tool_call_id=calls.call_id(event.agent, event.call),
                title=f"{path}: edit {sanitise.exact(event.path)}",
                kind="edit",
                status="completed",
                locations=[schema.ToolCallLocation(path=event.path)],
                content=None if event.new_text is None else calls.diff(event.path, event.old_text, event.new_text),
            )
