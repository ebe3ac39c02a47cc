"""The items that `stream` sends. `watch` sends the same ones, as the params of `event` notifications."""

from typing import Any

from msgspec import Struct

from fleetd.protocol.agents import Access, Agent, Approval, Effort, Spend, State
from fleetd.protocol.results import Mail


class Event(Struct, kw_only=True, tag_field="type"):
    """`seq` only grows, with gaps, and keeps growing across restarts."""

    seq: int = 0
    agent: str
    tree: str


class StateEvent(Event, tag="state"):
    """An agent was made, or its state, its outcome or its tree's limits changed. `info` is the whole Agent."""

    state: State
    info: Agent


class TextEvent(Event, tag="text"):
    """Text as it streams. It is not stored: a slow or absent watcher loses it, and gets it whole in `said`."""

    text: str


class ThinkingEvent(Event, tag="thinking"):
    """The model's notes as they stream. Like `text`, they are not stored."""

    text: str


class SaidEvent(Event, tag="said"):
    """The whole text of a response, which replaces the `text` that streamed before it."""

    text: str


class DiscardedEvent(Event, tag="discarded"):
    """The response that was streaming is not part of the conversation, so its `text` does not count."""


class RetryEvent(Event, tag="retry"):
    """An attempt failed, and is tried again in `delay` seconds."""

    reason: str
    delay: float


class SentBackEvent(Event, tag="sent_back"):
    """A worker gave its result, and its check or its merge failed."""

    reason: str


class ToolCallEvent(Event, tag="tool_call"):
    """A tool call begins. `title` is one line for a person. Long strings in `input` are cut; `log` has them whole."""

    call: str
    name: str
    title: str
    input: dict[str, Any]


class ToolResultEvent(Event, tag="tool_result"):
    """A tool call is over. `text` is the start of its result; `log` has it whole.

    If that cuts a command's output, `tail` has its last lines. `diff` is the start of what `write` or `edit` changed,
    as unified hunks. A last line that starts with a backslash says that there is more. Secrets are masked in all three.
    """

    call: str
    is_error: bool
    text: str
    tail: str = ""
    diff: str = ""


class FileChangedEvent(Event, tag="file_changed"):
    """A file changed, and `path` is absolute.

    From `write` and `edit` it comes at once, with the `call` and, if they are small and hold no secret, both texts
    (`old_text` is null for a new file). What commands or an undo changed comes when the turn or the undo is over, with
    the path alone.
    """

    path: str
    call: str | None = None
    old_text: str | None = None
    new_text: str | None = None


class ApprovalEvent(Event, tag="approval"):
    """A command, a question or a plan waits for the owner."""

    approval: Approval


class ApprovalClosedEvent(Event, tag="approval_closed"):
    """A card was answered, or withdrawn (`allow` is null) because its agent was stopped."""

    id: str
    allow: bool | None


class SpendEvent(Event, tag="spend"):
    """A request was settled for `cost`. `spent` is the agent's total, and `tree_spent` the wallet's."""

    steps: int
    cost: Spend
    spent: Spend
    tree_spent: Spend


class MailEvent(Event, tag="mail"):
    """Mail reached the agent's inbox. A long text is cut."""

    mail: Mail


class CompactedEvent(Event, tag="compacted"):
    """The conversation was replaced by a summary of it."""


class ConfiguredEvent(Event, tag="configured"):
    """The owner changed the agent's access, model or effort, or whether it plans. It gives all four as they now are."""

    access: Access
    model: str
    effort: Effort | None
    plan: bool


class TurnEndedEvent(Event, tag="turn_ended"):
    """A chat is between turns again. It follows the `state` that says so. A worker's only turn ends with the worker.

    Work that a wakeup or a compaction started ends with this too, and repeats the number of the last `turn`.
    """

    turn: int


class CaughtUpEvent(Event, tag="caught_up"):
    """The replay is over, and what follows is live. Only `stream` sends it, once on each connection."""


AnyEvent = (
    StateEvent
    | TextEvent
    | ThinkingEvent
    | SaidEvent
    | DiscardedEvent
    | RetryEvent
    | SentBackEvent
    | ToolCallEvent
    | ToolResultEvent
    | FileChangedEvent
    | ApprovalEvent
    | ApprovalClosedEvent
    | SpendEvent
    | MailEvent
    | CompactedEvent
    | ConfiguredEvent
    | TurnEndedEvent
    | CaughtUpEvent
)
