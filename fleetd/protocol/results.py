"""The results of the methods that do not answer with an Agent."""

from enum import StrEnum
from typing import Any

from msgspec import Struct

from fleetd.protocol.agents import Agent, Approval, Effort, Limits, Outcome, Spend


class Empty(Struct):
    pass


class AgentPage(Struct):
    """Parents come before their children. `cursor` is null on the last page."""

    agents: list[Agent]
    cursor: str | None = None


class Cancelled(Struct):
    cancelled: list[str]


class Watching(Struct):
    """`seq` is where the events start: pass it as `after` if the connection drops before the first one."""

    seq: int


class Approvals(Struct):
    approvals: list[Approval]


class OfferedModel(Struct, frozen=True):
    """`input` and `output` are dollars for a million tokens, and null where the price is not known.

    `efforts` are the levels that the model is known to take.
    """

    name: str
    input: float | None
    output: float | None
    context_window: int
    efforts: list[Effort]


class Models(Struct):
    """`default` is the model of a new tree."""

    models: list[OfferedModel]
    default: str


class WorstCase(Struct):
    """The most that one turn of a tree can use, with `summary` as one short line."""

    limits: Limits
    model: str
    agents: int
    generations: int
    requests: int
    tokens: int
    usd: float | None
    seconds: float
    daily_usd: float | None
    summary: str
    renewals: int = 0  # of the cache, in each of an agent's waits. They are paid from the wallet, and are not steps
    loaded: str = ""  # for the owner, one line on what an existing tree loaded of their set-up


class Named(Struct, frozen=True):
    """A skill, a role or a saved command. `arguments` is a hint at what to type after a command."""

    name: str
    description: str
    arguments: str = ""


class Unused(Struct, frozen=True):
    """A file of the person's set-up that is not used, or not all of it."""

    path: str
    why: str


class SetupReport(Struct, kw_only=True):
    """`loaded` says it all in a few words. `commands` is all that `/NAME` can run, so it has skills too."""

    loaded: list[str]
    instructions: list[str]
    skills: list[Named]
    commands: list[Named]
    roles: list[Named]
    mcp_servers: list[str]
    unused: list[Unused]


class KeyVerdict(StrEnum):
    WORKS = "works"
    REFUSED = "refused"
    UNUSABLE = "unusable"  # something besides the key must be mended, such as the workspace or the billing
    UNTRIED = "untried"  # the server could not be asked


class KeyTrial(Struct):
    """`problem` has the cause and the remedy. `key_source` is of the key in use, also if another was tried."""

    verdict: KeyVerdict
    problem: str | None
    base_url: str
    key_source: str | None


class ProviderStatus(Struct):
    """`key_source` and `key_note` are as in `Status`."""

    name: str
    kind: str
    base_url: str
    key_source: str | None
    key_note: str | None
    models: list[str]


class Status(Struct):
    """`caller` is the agent whose socket this is, or null for the owner. Only the owner is told the rest.

    `key_source` is of the key that goes to `base_url`. If requests go there with no key, `key_note` says why.
    `default_server_used` is false when every model that the config file chooses goes to one of `providers`.
    `project_variables` has, for each project's folder, the names whose values a client should add to a spawn's `env`.
    """

    version: str
    caller: str | None = None
    pid: int | None = None
    key_source: str | None = None
    base_url: str | None = None
    sandbox_problem: str | None = None
    config_problem: str | None = None
    config_file: str | None = None
    state_dir: str | None = None
    live_agents: int | None = None
    key_note: str | None = None
    default_server_used: bool | None = None
    providers: list[ProviderStatus] | None = None
    project_variables: dict[str, list[str]] | None = None


class Source(StrEnum):
    """Where a piece of mail comes from."""

    OWNER = "owner"
    AGENT = "agent"
    OUTCOME = "outcome"
    WAKEUP = "wakeup"
    JOB = "job"
    FLEETD = "fleetd"


CHECK_CANNOT_START = "the check cannot start"
"""The first words of the error of a worker whose `until` is mistyped."""
SETUP_FAILED = "The project's `setup` command failed in this worktree, so it may not be ready to run:"
"""The first line of the mail from fleetd that says so."""


class AttachmentKind(StrEnum):
    IMAGE = "image"
    PDF = "pdf"
    TEXT = "text"


class Attached(Struct, frozen=True):
    """An attachment without its content. `about` is such as "3 pages". The sizes are of what the model is given."""

    id: str
    name: str
    kind: AttachmentKind
    about: str
    chars: int
    images: int
    image_chars: int


class Uploaded(Struct):
    attachments: list[Attached]


class Mail(Struct, frozen=True, omit_defaults=True):
    """`sender` is the id of an agent, a schedule or a job. `outcome` and `error` come with a worker's end."""

    source: Source
    text: str
    sender: str | None = None
    sender_name: str | None = None
    outcome: Outcome | None = None
    error: str | None = None
    attachments: tuple[Attached, ...] = ()


class Inbox(Struct):
    mail: list[Mail]


class LineType(StrEnum):
    MAIL = "mail"
    THINKING = "thinking"
    SAID = "said"
    TOOL_CALL = "tool_call"
    TOOL_RESULT = "tool_result"
    STEP = "step"
    COMPACTED = "compacted"


class LogLine(Struct, omit_defaults=True):
    """One part of a conversation. A `step` closes each request, with its `cost`, and a `text` if it was dropped."""

    type: LineType
    at: float
    turn: int
    text: str = ""
    source: Source | None = None
    sender: str | None = None
    call: str | None = None
    name: str | None = None
    title: str | None = None
    input: dict[str, Any] | None = None
    is_error: bool = False
    cost: Spend | None = None
    attachments: tuple[Attached, ...] = ()
    diff: str = ""


class LogPage(Struct):
    """`cursor` is always set, so that a follower can ask for what comes next. `more` says that there is some now."""

    lines: list[LogLine]
    cursor: str
    more: bool


class UsageRow(Struct):
    """`key` is a day, a trunk's id or a model. `cache_share` is the part of all input that the cache served."""

    key: str
    name: str | None
    requests: int
    spent: Spend
    cache_share: float


class UsageReport(Struct):
    rows: list[UsageRow]
    total: UsageRow
    today_usd: float
    daily_usd: float | None


class ChangeKind(StrEnum):
    ADDED = "added"
    MODIFIED = "modified"
    DELETED = "deleted"


class FileChange(Struct, frozen=True):
    path: str
    kind: ChangeKind


class Reason(StrEnum):
    """Why undo leaves something alone."""

    OTHERS = "others"  # Someone else changed it, and the run did not.
    UNCERTAIN = "uncertain"  # It may have been the run, or someone else.
    CHANGED_SINCE = "changed_since"  # Someone else changed it after the run did.
    SHARED = "shared"  # Someone else changed it between two changes of the run, and only the later one is undone.
    OTHER_BRANCH = "other_branch"  # The run committed it, and someone has checked out another branch since.
    CANNOT_SAVE = "cannot_save"  # It is too large to be saved before it is overwritten.


class LeftAlone(Struct, frozen=True):
    path: str
    reason: Reason


class LineCount(Struct, frozen=True):
    added: int = 0
    removed: int = 0


class Changes(Struct):
    """What one checkpoint changed under `root`, or what an undo did. A checkpoint is a turn that changed something.

    `checkpoint` is null when nothing has changed. `lost` names what the run destroyed beyond undo. `git` lists refs,
    stashes and the index. `ignored` sums up the new files that git ignores, which are not in `files`. `removed` names
    folders such as `.venv` that the run removed and that its tools make again. `left_alone` is what undo does not take
    back, and `not_covered` says what the snapshots leave out. While a checkpoint is `undone` its diff is empty, and
    another `undo` brings the changes back. `checks_changed` names the files that are tests, or configure the build.
    `restored` says that an `undo` brought a removed worktree back, at `root`. `lines` counts the lines of each file in
    `patch`.
    """

    root: str
    checkpoint: int | None
    files: list[FileChange]
    patch: str | None
    not_covered: list[str]
    undone: bool = False
    lost: list[str] = []
    git: list[FileChange] = []
    ignored: list[str] = []
    removed: list[str] = []
    left_alone: list[LeftAlone] = []
    checks_changed: list[str] = []
    restored: bool = False
    lines: dict[str, LineCount] = {}


class Branched(Agent, kw_only=True):
    """The new chat. If the branch was asked for with `files`, `undo` says what was put back."""

    undo: Changes | None = None


class Storage(Struct):
    """The bytes on disk of the state folder, and of each of its parts, the largest first.

    `unfinished` names the parts that have too many files to count quickly, and so are larger than is said.
    `idle_chats` counts the chats that `prune` keeps, with their trees, unless it is given `idle`.
    """

    bytes: int
    parts: dict[str, int]
    unfinished: list[str]
    idle_chats: int = 0


class Pruned(Struct):
    """`kept` lists the worktrees that still hold work."""

    trees: int
    agents: int
    bytes_freed: int
    kept: list[str]
