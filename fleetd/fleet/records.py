"""The facts that the journal stores about an agent. Everything else about it is derived from them."""

import os
from enum import StrEnum
from typing import Any

from msgspec import Struct, field

from fleetd.fleet.costs import Cost, Reservation
from fleetd.protocol.agents import (
    Access,
    Effort,
    EffortChoice,
    Kind,
    Merge,
    Need,
    Outcome,
    Worktree,
)
from fleetd.protocol.results import Mail


class Wakeup(Struct, omit_defaults=True):
    id: str
    note: str
    due: float
    every: float | None = None


class JobRecord(Struct, frozen=True):
    id: str
    command: str
    call: str  # the tool call that started it


class Card(Struct, omit_defaults=True):
    """A command, a question or a plan that waits for the owner. `allow` is None until it is answered."""

    id: str
    call: str  # empty if the agent's final answer became the card
    command: str
    need: Need
    reason: str
    allow: bool | None = None
    note: str | None = None
    hosts: list[str] = []
    text: str = ""  # the question or the plan
    options: list[str] = []


class Configuration(Struct, frozen=True):
    """What a conversation is made for. The agent goes on in a new one when any of this changes."""

    access: Access
    model: str
    planning: bool


class Letter(Struct, frozen=True):
    """Mail in one agent's inbox."""

    id: int
    to: str
    mail: Mail


class CheckRecord(Struct, omit_defaults=True):
    command: str
    timeout: float
    passed: bool | None = None
    runs: int = 0


class Purpose(StrEnum):
    """Why a merge is written into its folder. Only the first is part of the run, and may be committed."""

    FINISH = "finish"
    OWNERS_MERGE = "owners_merge"
    UNDO = "undo"  # this also stands for a redo


class SavedWorktree(Struct, frozen=True):
    """What a worktree held when it was removed."""

    version: str
    with_ignored: str
    commit: str


class MergeRecord(Struct, kw_only=True, omit_defaults=True):
    """A worktree's way into its folder. A version is the id of a tree in `workspace/merges/versions.py`."""

    folder: str  # where the agent would have worked without a worktree
    top: str  # the top of the checkout that holds that folder
    root: str  # the folder whose checkpoints cover the merge
    is_automatic: bool = True  # the worker merges before it is done. Otherwise the owner merges or discards it
    commits: bool = False
    base: str | None = None  # the newest version whose changes are in both the folder and the worktree
    restore: str | None = None  # a version that the worktree must be put back to, before anything else uses it
    conflicts: dict[str, str | None] = {}  # each with the file's state when the conflict was written
    applying: tuple[str, str] | None = None  # the folder is being changed from the first version to the second
    purpose: Purpose = Purpose.FINISH
    arrived: tuple[str, str] | None = None  # the versions of the folder before and after its last merge
    is_undone: bool = False
    shown: Merge | None = None
    saved: SavedWorktree | None = None

    @property
    def is_discarded(self) -> bool:
        """Whether the worktree was removed with work that is not in the folder."""
        return self.saved is not None and self.saved.version != self.base


class ToolLimit(Struct, frozen=True, array_like=True):
    """The tools that a role or the deny rules leave, as patterns of their names. None allows all that is not denied."""

    allowed: tuple[str, ...] | None
    denied: tuple[str, ...]


class NewAgent(Struct, kw_only=True, omit_defaults=True):
    """What the maker of an agent chooses. Fuel is not among it."""

    id: str
    name: str
    kind: Kind
    access: Access
    cwd: str
    model: str
    schema: dict[str, Any] | None = None
    worktree: Worktree | None = None
    check: CheckRecord | None = None
    merge: MergeRecord | None = None
    effort: Effort | None = None
    planning: bool = False
    role: str | None = None
    tool_limits: tuple[ToolLimit, ...] = ()
    max_steps: int | None = None
    skills: tuple[str, ...] = ()


class AgentRecord(Struct, kw_only=True, omit_defaults=True):
    id: str
    number: int
    lineage: str  # the ids from the trunk down to this agent, as in "/trunk/parent/id/"
    tree: str
    parent: str | None
    name: str
    kind: Kind
    fuel: int
    access: Access
    cwd: str
    root: str  # the folder that snapshots cover: the trunk's workspace, or the nearest worktree
    model: str
    created: float
    schema: dict[str, Any] | None = None
    worktree: Worktree | None = None
    task: str = ""  # the start of its first instruction
    effort: Effort | None = None  # in place of the tree's
    usual_effort: EffortChoice | None = None  # what the owner has chosen since, for it and for its later children
    planning: bool = False  # it is read-only until the owner says yes to its plan
    made_for: Configuration | None = None  # that of its conversation, if the owner has changed it since
    switched_in: int = 0  # the last turn in which such a change gave it a new conversation

    check: CheckRecord | None = None
    merge: MergeRecord | None = None
    delivering: bool = False  # it has given its result, and its check or its merge is under way
    time_kept: float | None = None  # what was left of its time when it joined the merge queue
    rejections: int = 0  # the times in a row that its result was sent back with no file changed in between
    rejected_state: str = ""  # what its files were like when it was last sent back
    sent_back_because: str = ""
    rejection: str = ""  # the end of what it was told then
    role: str | None = None
    tool_limits: tuple[ToolLimit, ...] = ()  # its own and all of its ancestors'
    max_steps: int | None = None  # its role's, which counts only below the tree's
    skills: tuple[str, ...] = ()  # those that each new conversation of its own starts with, the newest last

    outcome: Outcome | None = None
    turn_outcome: Outcome | None = None  # how a chat's turn was cut short; it then sleeps through all but the owner
    error: str | None = None
    ended_at: float | None = None
    active_at: float | None = None  # when it was last instructed, or last responded
    answer: Any = None
    notes: str = ""

    busy: bool = False  # it owes a request, or has tool calls to run
    ticket: int = 0  # its place in the queue for a slot
    urgent: bool = False
    turns: int = 0
    steps: int = 0
    deadline: float | None = None  # on the tree's clock
    life: float | None = None  # the seconds that it had when its clock last started
    wakeups: list[Wakeup] = []
    jobs: list[JobRecord] = []  # those that are running
    told_of_jobs: bool = False  # it has stopped while they ran, and was told what it can do
    has_leftovers: bool = False  # commands that are over have left processes
    spent: Cost = Cost()
    subtree_spent: Cost = Cost()
    reservation: Reservation | None = None
    # The reservations of requests that its loop does not wait for: cache renewals, and responses to interrupted steps.
    background: dict[int, Reservation] = {}

    card: Card | None = None
    started_call: str | None = None  # a tool call with outside effects that has begun, and must never begin again
    abandoned: bool = False  # it was stopped, so the calls that it left unanswered are not to be run
    briefed: bool = False  # its present conversation says who it is
    told_time: float = 0.0  # when it was last told the time of day, in Unix time
    told_of_question: bool = False  # its last answer was only a question, and it was told what it can do
    announced: bool = False  # it has been told that this is its last step
    failed_attempts: int = field(default=0, name="misfires")  # paid attempts in a row that were of no use
    truncated_at: int = 0  # the `max_tokens` at which its last response was cut off
    was_truncated: bool = False  # one of its responses has ever been cut off
    warnings: tuple[int, int] = (0, 0)  # how many of the thresholds for money and for time it has been told of
    must_compact: bool = False
    only_compact: bool = False  # it was resting when the owner asked, and rests again afterwards

    @property
    def live(self) -> bool:
        return self.outcome is None

    @property
    def configuration(self) -> Configuration:
        return Configuration(self.access, self.model, self.planning)

    @property
    def open_card(self) -> Card | None:
        return self.card if self.card is not None and self.card.allow is None else None

    @property
    def has_open_proposal(self) -> bool:
        """Whether its final answer is on a card, as a plan or a question, and waits for the owner."""
        return self.open_card is not None and not self.open_card.call

    @property
    def is_open(self) -> bool:
        """Whether it is live, or has a request that is not settled or a merge that is not finished."""
        return self.live or self.reservation is not None or bool(self.background) or self.is_applying

    @property
    def is_applying(self) -> bool:
        return self.merge is not None and self.merge.applying is not None

    @property
    def folder(self) -> str:
        """Where the person thinks of it as working: not in its worktree, but in the checkout that this came from."""
        if (worktree := self.worktree) is None:
            return self.cwd
        inside = self.cwd.removeprefix(worktree.path).lstrip("/")
        return os.path.normpath(os.path.join(worktree.checkout or worktree.repository, inside))

    @property
    def lineage_ids(self) -> list[str]:
        """From the trunk down to this agent."""
        return self.lineage[1:-1].split("/")

    def within(self, other: "AgentRecord") -> bool:
        """Whether this is `other` or one of its descendants."""
        return self.lineage.startswith(other.lineage)
