"""Sending updates and questions to the thread, which is the conversation that an editor shows for one session."""

import uuid

from acp import Client, schema

from fleetctl.term import sanitise

Update = (
    schema.UserMessageChunk
    | schema.AgentMessageChunk
    | schema.AgentThoughtChunk
    | schema.ToolCallStart
    | schema.ToolCallProgress
    | schema.AvailableCommandsUpdate
    | schema.SessionInfoUpdate
    | schema.UsageUpdate
)


def text_block(text: str) -> schema.TextContentBlock:
    """The text is sanitised, because some clients print it to a terminal."""
    return schema.TextContentBlock(type="text", text=sanitise.prose(text))


def new_id() -> str:
    return str(uuid.uuid4())


def note(markdown: str) -> schema.AgentMessageChunk:
    """A message from fleetd itself. The blank lines are for clients that run messages together."""
    return schema.AgentMessageChunk(content=text_block(f"\n\n{markdown}\n\n"), message_id=new_id())


class Thread:
    def __init__(self, editor: Client, id: str) -> None:
        self._editor, self.id = editor, id

    async def send(self, update: Update) -> None:
        await self._editor.session_update(self.id, update)

    async def note(self, markdown: str) -> None:
        await self.send(note(markdown))

    async def ask(self, call: schema.ToolCallUpdate, options: list[schema.PermissionOption]) -> str | None:
        """The id of the chosen option, or None if the editor dropped the question."""
        outcome = (await self._editor.request_permission(self.id, call, options)).outcome
        return outcome.option_id if isinstance(outcome, schema.AllowedOutcome) else None
