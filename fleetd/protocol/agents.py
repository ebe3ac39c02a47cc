"""An agent and its limits, as a client sees them."""

import os
from enum import StrEnum
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

SPAWN_FUEL = 3
AGENT_CEILING = 3600.0
LEAST_MEMORY = 1 << 20

# The first words of the `error` that goes with each `Cause`.
REFUSED = "the model refused"
TRUNCATED = "the response was truncated"
NEEDS_ANSWER = "it needs an answer"


class Kind(StrEnum):
    WORKER = "worker"
    CHAT = "chat"
    GUEST = "guest"


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"
    IDLE = "idle"
    PAUSED = "paused"
    ENDED = "ended"


STOPPED = (State.ENDED, State.PAUSED, State.IDLE)
"""The states in which an agent does nothing more by itself. The owner's `wait` returns on these."""


class WaitingFor(StrEnum):
    CHILDREN = "children"
    APPROVAL = "approval"
    WAKEUP = "wakeup"
    JOB = "job"
    NETWORK = "network"
    MONEY = "money"
    MERGE = "merge"


class Stage(StrEnum):
    """What is happening to a worker that has given its result."""

    CHECKING = "checking"
    MERGING = "merging"  # this includes its time in the merge queue


class Outcome(StrEnum):
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"
    REAPED = "reaped"
    STEP_LIMIT = "step_limit"


class Cause(StrEnum):
    """The failures that a client may want to tell apart."""

    REFUSED = "refused"
    TRUNCATED = "truncated"
    QUESTION = "question"


class Access(StrEnum):
    READ = "read"
    WRITE = "write"


class Effort(StrEnum):
    LOW = "low"
    MEDIUM = "medium"
    HIGH = "high"
    XHIGH = "xhigh"
    MAX = "max"


EffortChoice = Literal["default", "low", "medium", "high", "xhigh", "max"]
"""What the owner can ask for. With `default`, no effort is sent, so the model uses its own."""


def chosen_effort(choice: EffortChoice | None, otherwise: Effort | None) -> Effort | None:
    if choice is None:
        return otherwise
    return None if choice == "default" else Effort(choice)


class Budget(StrEnum):
    """Which limit paused a tree."""

    TOKENS = "tokens"
    USD = "usd"
    DAILY = "daily"


class Need(StrEnum):
    """What a card asks for: something that a command needs beyond the sandbox, an answer, or a yes to a plan."""

    HOSTS = "hosts"
    NETWORK = "network"
    UNSANDBOXED = "unsandboxed"
    QUESTION = "question"
    PLAN = "plan"


class ApprovalPolicy(StrEnum):
    ASK = "ask"
    DENY = "deny"


Fuel = Annotated[int, Meta(ge=0, le=32)]
Count = Annotated[int, Meta(ge=0, le=10**12)]
Positive = Annotated[int, Meta(ge=1, le=10**12)]
Dollars = Annotated[float, Meta(gt=0, le=10**9)]
Seconds = Annotated[float, Meta(gt=0, le=10**9)]
MemoryBytes = Annotated[int, Meta(ge=LEAST_MEMORY, le=1 << 60)]


def _half_of_the_ram() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


class Limits(Struct, frozen=True):
    """The limits of one tree, top-ups included. `max_tree_usd` is null where the model has no known price.

    `max_memory`, in bytes, and `max_processes` bound all of its commands together.
    """

    fuel: int = SPAWN_FUEL
    max_steps: int = 100
    max_concurrent: int = 3
    max_spawns: int = 8
    max_tree_tokens: int = 600_000
    max_tree_usd: float | None = 10.0
    ceiling: float = AGENT_CEILING
    max_memory: int = field(default_factory=_half_of_the_ram)
    max_processes: int = 1024


class LimitChoices(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Limits that the owner chose. One that is left out comes from the config file, else from the default."""

    fuel: Fuel | None = None
    max_steps: Positive | None = None
    max_concurrent: Positive | None = None
    max_spawns: Count | None = None
    max_tree_tokens: Positive | None = None
    max_tree_usd: Dollars | None = None
    ceiling: Seconds | None = None
    max_memory: MemoryBytes | None = None
    max_processes: Positive | None = None


class Spend(Struct, frozen=True):
    """`tokens` are input, cache writes and output; `cached` are cache reads.

    `assumed` is the part of `tokens` that was charged for attempts whose usage never arrived.
    """

    tokens: int = 0
    cached: int = 0
    usd: float = 0.0
    assumed: int = 0


class Pause(Struct, frozen=True):
    """Why a tree is paused, and a top-up that is enough to go on."""

    budget: Budget
    message: str
    add_tokens: int = 0
    add_usd: float = 0.0

    @property
    def takes_top_up(self) -> bool:
        """False for a pause at the daily limit, which no top-up can end."""
        return bool(self.add_tokens or self.add_usd)


class Worktree(Struct, frozen=True):
    """A git worktree and branch that one agent works in. `base` is the commit that it started from.

    `checkout` is the top of the working tree that it was made from.
    """

    path: str
    branch: str
    repository: str
    base: str
    checkout: str = ""


class Job(Struct, frozen=True):
    """A command that runs in the background. `command` is the start of its text, on one line."""

    id: str
    command: str


class Check(Struct, frozen=True):
    """The command that must pass before a worker is `done`. `passed` is of its last run, and null before the first."""

    command: str
    passed: bool | None = None
    runs: int = 0


class Merge(Struct, frozen=True):
    """Where a worktree's work goes, and whether it has arrived there.

    `files` counts the files that it changed, and `checks_changed` names those of them that are older tests or configure
    the build. `commit` is the merge's commit, if it made one.
    """

    folder: str
    merged: bool = False
    files: int = 0
    checks_changed: list[str] = []
    commit: str | None = None


class Match(Struct, frozen=True):
    """Where a search found its text: in what `agent` was told or said, between `before` and `after`."""

    agent: str
    before: str
    text: str
    after: str


class Agent(Struct, kw_only=True):
    """One agent.

    `result` is complete only when `outcome` is `done`; until then it holds the findings so far. With a schema, a
    complete result is the validated JSON value. `steps` counts this turn's requests. `error` is the cause of an outcome
    other than `done`, or of a chat's turn being cut short (`turn_outcome`). `limits` and `pause` are the tree's.
    `created`, `active_at` and `ended_at` are Unix times. `active_at` is when it was last instructed or last responded.
    `folder` is its `cwd` or, if it has a `worktree`, the same place in the checkout that the worktree was made from.

    `between_turns` is true when the agent has no work under way: it has ended, or it is a chat or a guest with no
    request to make and no live worker. A pending wakeup does not count as work. `cause` is set when the `error` is that
    the model refused, that its response was truncated, or that the worker could not go on without an answer.

    `plan` is true while it is read-only and works out a plan, to which a yes gives write access. `effort` is null
    where the model's own default holds. `need` is what its open card asks for.

    `task` is the start of its first instruction. `discarded` says that its worktree was removed with work that is not
    merged. `merge` or `undo` brings that back. A trunk with `attempts` has no model, and its `result`, `check` and
    `merge` are those of the attempt that won. Only a search with `agents` sets `match`.
    """

    id: str
    name: str
    kind: Kind
    parent: str | None
    tree: str
    fuel: int
    state: State
    waiting_for: WaitingFor | None = None
    need: Need | None = None
    stage: Stage | None = None
    between_turns: bool = False
    outcome: Outcome | None = None
    turn_outcome: Outcome | None = None
    result: Any = None
    error: str | None = None
    cause: Cause | None = None
    action: str | None = None
    jobs: list[Job] = []
    steps: int = 0
    turns: int = 0
    spent: Spend = Spend()
    subtree_spent: Spend = Spend()
    limits: Limits = Limits()
    pause: Pause | None = None
    task: str = ""
    model: str
    effort: Effort | None = None
    role: str | None = None
    cwd: str
    folder: str = ""
    access: Access
    plan: bool = False
    worktree: Worktree | None = None
    discarded: bool = False
    check: Check | None = None
    merge: Merge | None = None
    attempts: int | None = None
    socket: str | None = None
    created: float
    active_at: float = 0.0
    ended_at: float | None = None
    match: Match | None = None


class Approval(Struct, frozen=True):
    """A card, which asks the owner to approve one command, to answer a question or to approve a plan.

    `path` lists the names of the agents from the trunk down, and `warning` says what a yes allows. When `need` is
    `hosts`, a yes adds `hosts` to the tree's allow-list.

    When `need` is `question`, the card has a `question` and may suggest answers in `options`. When it is `plan`, the
    card has a `plan` in Markdown. Both have an empty `command`. `call` is empty if no tool call waits for the card.
    """

    id: str
    agent: str
    tree: str
    path: list[str]
    command: str
    cwd: str
    need: Need
    reason: str
    warning: str
    call: str
    hosts: list[str] = []
    question: str | None = None
    options: list[str] = []
    plan: str | None = None
