"""A chat's items as session updates. There is no I/O here."""

from collections.abc import Iterator
from contextlib import contextmanager

from acp import schema

from fleetctl.bridges.acp import calls, markdown
from fleetctl.bridges.acp.permissions import card_row
from fleetctl.bridges.acp.thread import Update, new_id, note, text_block
from fleetctl.term import attachments, sanitise
from fleetd.protocol import events
from fleetd.protocol.agents import State
from fleetd.protocol.errors import FleetError
from fleetd.protocol.results import Mail, Source
from fleetd_client.feed import Event
from fleetd_client.state import TreeState, retry_words

_CLOSED = {True: "Accepted.", False: "Declined.", None: "Withdrawn."}


class EditorView:
    """It shows the chat and its workers. A branch is a session of its own, and so are that branch's workers."""

    def __init__(self, state: TreeState, *, show_history: bool) -> None:
        self._state, self._show_history = state, show_history
        self.turns_ended = 0
        self._own_messages = 0  # those that the editor has sent, and so shows already
        self.has_spoken = False  # whether this prompt has had any text yet
        self._message, self._is_mid_message = new_id(), False
        self._calls: dict[str, schema.ToolCallStart] = {}  # the open calls that show no diff
        self._rows: set[str] = set()  # the ids of the workers and cards that have a row

    @contextmanager
    def own_message(self, *, is_mail: bool) -> Iterator[None]:
        """Send a prompt's words in this block, so that they are not shown again if they come back as mail."""
        self._own_messages += is_mail
        try:
            yield
        except (FleetError, ConnectionError):
            self._own_messages -= is_mail
            raise

    def usage(self) -> schema.UsageUpdate:
        """The meter shows the wallet. Compaction keeps the context from filling, so it is the wallet that runs out."""
        spent, limits = self._state.wallet.spent, self._state.wallet.limits
        cost = None if limits.max_tree_usd is None else schema.Cost(amount=spent.usd, currency="USD")
        return schema.UsageUpdate(used=spent.tokens, size=limits.max_tree_tokens, cost=cost)

    def updates(self, item: Event) -> Iterator[Update]:
        """Yield the updates for an item. The item must have been applied to the state already."""
        if isinstance(item, events.SpendEvent | events.CaughtUpEvent):
            yield self.usage()
        elif not self._state.includes(item.agent):
            return
        elif isinstance(item, events.ApprovalEvent) and item.approval.id not in self._rows:
            self._rows.add(item.approval.id)
            yield schema.ToolCallStart(status="pending", **card_row(item.approval, self._state))
        elif isinstance(item, events.ApprovalClosedEvent) and item.id in self._rows:
            ending = calls.ending(_CLOSED[item.allow], failed=not item.allow)
            yield schema.ToolCallProgress(tool_call_id=calls.card_id(item.id), **ending)
        elif item.agent != self._state.root_id:
            yield from self._of_worker(item)
        elif self._state.caught_up or self._show_history:
            yield from self._of_chat(item)

    def _of_chat(self, item: Event) -> Iterator[Update]:
        match item:
            case events.TextEvent():
                gap = "\n\n" * (self.has_spoken and not self._is_mid_message)  # for clients that run messages together
                self.has_spoken, self._is_mid_message = self._state.caught_up, True
                yield schema.AgentMessageChunk(content=text_block(gap + item.text), message_id=self._message)
            case events.ThinkingEvent():
                yield schema.AgentThoughtChunk(content=text_block(item.text), message_id=f"{self._message}-thought")
            case events.SaidEvent() | events.DiscardedEvent() | events.TurnEndedEvent():
                if self._is_mid_message and not isinstance(item, events.SaidEvent):  # An editor cannot take text back.
                    yield note("*The response above was cut off, and does not count.*")
                self._message, self._is_mid_message = new_id(), False
                self.turns_ended += isinstance(item, events.TurnEndedEvent)
            case events.RetryEvent():
                yield note(markdown.code(retry_words(item)))
            case events.CompactedEvent():
                yield note("*The conversation was replaced by a summary of it.*")
            case events.MailEvent():
                yield from self._of_mail(item.mail)
            case _:
                yield from self._of_call(item)

    def _of_mail(self, mail: Mail) -> Iterator[Update]:
        if mail.source is Source.OWNER and self._own_messages:
            self._own_messages -= 1
        elif mail.source is Source.OWNER:
            text = "\n\n".join([mail.text, *(markdown.code(attachments.label(each)) for each in mail.attachments)])
            yield schema.UserMessageChunk(content=text_block(text), message_id=new_id())
        elif mail.source is Source.OUTCOME and not self._state.caught_up:  # Later, the worker's own row shows its end.
            title, content = f"Worker {sanitise.one_line(mail.sender_name or '')} ended", calls.output(mail.text)
            yield schema.ToolCallStart(tool_call_id=new_id(), title=title, content=content, **calls.ending(mail.text))

    def _of_call(self, item: Event) -> Iterator[Update]:
        match item:
            case events.ToolCallEvent():
                self._message = new_id()
                self._rows.add(item.call)
                self._calls[item.call] = calls.started(self._state.root, item.call, item.name, item.title, item.input)
                yield self._calls[item.call]
            case events.FileChangedEvent(call=str(call), new_text=str(text)) if self._calls.pop(call, None):
                diff = calls.diff(item.path, item.old_text, text)
                yield schema.ToolCallProgress(tool_call_id=calls.call_id(item.agent, call), content=diff)
            case events.ToolResultEvent() if item.call in self._rows:
                self._rows.remove(item.call)
                content = None
                if start := self._calls.pop(item.call, None):
                    is_old_edit = start.kind == "edit" and not (item.is_error or self._state.caught_up)
                    content = (calls.replayed_edit(start) if is_old_edit else None) or calls.output(item.text)
                id = calls.call_id(item.agent, item.call)
                ending = calls.ending(item.text or ("Stopped." if item.is_error else ""), failed=item.is_error)
                yield schema.ToolCallProgress(tool_call_id=id, content=content, **ending)

    def _of_worker(self, item: Event) -> Iterator[Update]:
        workers = self._state.path_to_worker(item.agent)
        worker, path = workers[-1], " > ".join(sanitise.one_line(each.name) for each in workers)
        if isinstance(item, events.StateEvent | events.ToolCallEvent):
            if worker.id in self._rows or worker.state is not State.ENDED:
                is_new = worker.id not in self._rows
                self._rows.add(worker.id)
                yield calls.worker(worker, path, new=is_new)
        elif isinstance(item, events.FileChangedEvent) and item.call is not None:
            yield schema.ToolCallStart(
                tool_call_id=calls.call_id(item.agent, item.call),
                title=f"{path}: edit {sanitise.exact(item.path)}",
                kind="edit",
                locations=[schema.ToolCallLocation(path=item.path)],
                content=None if item.new_text is None else calls.diff(item.path, item.old_text, item.new_text),
                **calls.ending(f"Changed {item.path}"),
            )
