"""A chat's log as session updates."""

from collections.abc import Iterable, Iterator

from acp import schema

from fleetctl.bridges.acp import calls
from fleetctl.bridges.acp.thread import Update, new_id, note, text_block
from fleetctl.bridges.acp.view import COMPACTED, View, at_rest
from fleetd.protocol.results import LineType, LogLine, Source

_DIFF_CHARS = 100_000


class Replay:
    """A call is held until its result, so that the two are one update."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._held: dict[str, LogLine] = {}

    def updates(self, lines: Iterable[LogLine]) -> Iterator[Update]:
        for line in lines:
            match line.type:
                case LineType.MAIL if line.source is Source.OWNER:
                    yield schema.UserMessageChunk(content=text_block(line.text), message_id=new_id())
                case LineType.MAIL if line.source is Source.OUTCOME:
                    title = f"Worker {line.sender} ended"
                    yield schema.ToolCallStart(
                        tool_call_id=new_id(), title=title, status="completed", content=calls.output(line.text)
                    )
                case LineType.SAID:
                    yield schema.AgentMessageChunk(content=text_block(line.text), message_id=new_id())
                case LineType.THINKING:
                    yield schema.AgentThoughtChunk(content=text_block(line.text), message_id=new_id())
                case LineType.COMPACTED:
                    yield note(COMPACTED)
                case LineType.TOOL_CALL if line.call:
                    self._held[line.call] = line
                case LineType.TOOL_RESULT if line.call in self._held:
                    yield self._finished(self._held.pop(line.call), line)

    def unfinished(self) -> Iterator[Update]:
        """Calls that are running, or that were stopped and get their result only in the next turn."""
        for call, line in self._held.items():
            update = self._started(line)
            if at_rest(self._view.chat):
                update.status = "failed"
            else:
                self._view.open_calls[call] = False
            yield update

    def _started(self, line: LogLine) -> schema.ToolCallStart:
        return calls.started(self._view.chat, line.call or "", line.name or "", line.title or "", line.input or {})

    def _finished(self, line: LogLine, result: LogLine) -> Update:
        """The log has no whole files, so an edit's diff is of the text that it replaced."""
        update, input = self._started(line), line.input or {}
        update.status = calls.ending(result.is_error)
        if update.kind == "edit" and update.locations and not result.is_error:
            old, new = input.get("old_string"), input.get("new_string", input.get("content", ""))
            update.raw_input = None
            if len(old or "") + len(new) <= _DIFF_CHARS:
                update.content = calls.diff(update.locations[0].path, old, new)
        update.content = update.content or calls.output(result.text)
        return update
