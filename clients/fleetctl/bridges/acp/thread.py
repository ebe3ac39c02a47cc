"""The thread, which is the conversation that an editor shows: the updates and the questions for it."""

import uuid
from typing import Any

from acp import Client, schema

from fleetctl.term import sanitise

Update = (
    schema.UserMessageChunk
    | schema.AgentMessageChunk
    | schema.AgentThoughtChunk
    | schema.ToolCallStart
    | schema.ToolCallProgress
    | schema.AvailableCommandsUpdate
    | schema.CurrentModeUpdate
    | schema.ConfigOptionUpdate
    | schema.SessionInfoUpdate
    | schema.UsageUpdate
)
Options = dict[str, tuple[schema.PermissionOptionKind, str]]
"""The kind and the label of each button of a permission request, by its id."""


def text_block(text: str) -> schema.TextContentBlock:
    """The text is sanitised, because some clients print it to a terminal."""
    return schema.TextContentBlock(type="text", text=sanitise.prose(text))


def new_id() -> str:
    return str(uuid.uuid4())


def note(markdown: str) -> schema.AgentMessageChunk:
    """A message from fleetd itself. The blank lines are for clients that run messages together."""
    return schema.AgentMessageChunk(content=text_block(f"\n\n{markdown}\n\n"), message_id=new_id())


class Thread:
    def __init__(self, editor: Client, id: str, *, has_forms: bool) -> None:
        self._editor, self.id, self.has_forms = editor, id, has_forms

    async def send(self, update: Update) -> None:
        await self._editor.session_update(self.id, update)

    async def note(self, markdown: str) -> None:
        await self.send(note(markdown))

    async def ask(self, row: dict[str, Any], offered: Options) -> str | None:
        """The id of the chosen option, or None if the editor dropped the question or chose nothing on offer."""
        options = [schema.PermissionOption(option_id=id, name=name, kind=kind) for id, (kind, name) in offered.items()]
        outcome = (await self._editor.request_permission(self.id, schema.ToolCallUpdate(**row), options)).outcome
        return (
            outcome.option_id if isinstance(outcome, schema.AllowedOutcome) and outcome.option_id in offered else None
        )

    async def ask_in_form(self, call: str, message: str, fields: dict[str, Any]) -> object:
        form = schema.ElicitationSchema(type="object", properties=fields)
        mode = schema.ElicitationFormSessionMode(session_id=self.id, tool_call_id=call, requested_schema=form)
        return await self._editor.create_elicitation(sanitise.prose(message), mode)
