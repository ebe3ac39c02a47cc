"""The params of each method on the socket."""

import re
from enum import StrEnum
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from fleetd.protocol import sizes
from fleetd.protocol.agents import Access, ApprovalPolicy, Count, EffortChoice, Kind, LimitChoices, Positive

Id = Annotated[str, Meta(min_length=1, max_length=200, description="An agent's id, its name, or a prefix of its id.")]
Text = Annotated[str, Meta(pattern=r"\S", max_length=sizes.PROMPT_CHARS)]
Name = Annotated[
    str,
    Meta(pattern=r'^[^\x00-\x1f\x7f-\x9f<>"]+$(?!\n)', max_length=sizes.NAME_CHARS, description="A short label."),
]
Folder = Annotated[str, Meta(min_length=1, max_length=4096, description="The absolute path of the workspace.")]
Paths = Annotated[
    list[Annotated[str, Meta(pattern=r"^(?=\s*\S)[^\x00]+$", max_length=4096)]], Meta(max_length=sizes.PATHS)
]
ModelName = Annotated[str, Meta(min_length=1, max_length=200)]
RoleName = Annotated[str, Meta(min_length=1, max_length=100)]
Key = Annotated[str, Meta(min_length=1, max_length=200, description="A repeat with this key does nothing twice.")]
Schema = Annotated[dict[str, Any], Meta(description="A JSON Schema that the result must satisfy.")]
Cursor = Annotated[str, Meta(max_length=40, description="The `cursor` of the page before.")]
Span = Annotated[float, Meta(ge=0, le=10**9, description="Seconds.")]
Query = Annotated[str, Meta(pattern=r"\S", max_length=1_000)]
Turn = Annotated[int, Meta(ge=1, le=10**9)]


class Params(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class McpServer(Params, kw_only=True):
    """An MCP server of the owner's: a `command` that runs outside the sandbox, or a `url`. See [MCP](mcp.md)."""

    command: str = ""
    args: list[str] = []
    env: dict[str, str] = {}
    url: str = ""
    headers: dict[str, str] = {}
    sse: Annotated[bool, Meta(description="The `url` speaks the older HTTP+SSE transport.")] = False
    read_only: Annotated[list[str], Meta(description="The tools that a read-only agent may use.")] = []
    trust_read_only_hints: Annotated[bool, Meta(description="It may also use those marked `readOnlyHint`.")] = False
    timeout: Annotated[float, Meta(gt=0, le=86_400)] = 120.0

    def __post_init__(self) -> None:
        if bool(self.command) == bool(self.url):
            raise ValueError("a server needs either a `command` or a `url`")
        if (self.args or self.env) if self.url else (self.headers or self.sse):
            raise ValueError("`args` and `env` go with a `command`, and `headers` and `sse` with a `url`")
        if self.url and not re.fullmatch(r"(?i)https?://[^\s/?#]+\S*", self.url):
            raise ValueError("`url` must be an address such as https://example.com/mcp")
        for name, value in self.headers.items():
            if not (re.fullmatch(r"[\w.-]+", name, re.ASCII) and value.isascii() and value.isprintable()):
                raise ValueError(f"the header {name[:100]!r} needs a plain name, and one line of ASCII as its value")


class Attachment(Params, kw_only=True):
    """An image, a PDF or text. Give one of `path`, `data`, `text` and `id`. See [attachments](attachments.md)."""

    path: (
        Annotated[str, Meta(min_length=1, max_length=4096, description="Absolute, or from the agent's folder.")] | None
    ) = None
    data: Annotated[str, Meta(description="The content, as base64.")] | None = None
    media_type: Annotated[str, Meta(max_length=200, description="Of `data`, such as `image/png`.")] | None = None
    text: Annotated[str, Meta(description="The content, if it is text.")] | None = None
    id: Annotated[str, Meta(pattern=r"^[0-9a-f]{32}$(?!\n)", description="From `upload`.")] | None = None
    name: Annotated[str, Meta(max_length=4096, description="What to call it.")] | None = None

    def __post_init__(self) -> None:
        if sum(each is not None for each in (self.path, self.data, self.text, self.id)) != 1:
            raise ValueError("an attachment needs exactly one of `path`, `data`, `text` and `id`")


Attachments = Annotated[
    list[Attachment | str],
    Meta(max_length=sizes.ATTACHMENTS, description="A string is a `path`, which only the owner can give."),
]


class Target(Params, kw_only=True):
    id: Id


Until = Annotated[str, Meta(max_length=10_000)]
_UNTIL = Meta(description="A command that must pass before the worker is done. Empty switches off the project's.")
Attempts = Annotated[int, Meta(ge=1, le=sizes.ATTEMPTS)]


CheckTimeout = Annotated[float, Meta(gt=0, le=86_400, description="The seconds that `until` may take.")]
Merges = Annotated[bool, Meta(description="Work in a worktree, and be done only when the work is merged back.")]
Commits = Annotated[bool, Meta(description="Merge as one commit on the folder's branch.")]
CHECK_TIMEOUT = 1_800.0
_ANSWER = Meta(max_length=sizes.ANSWER_CHARS, description="A note, an answer, or a change to a plan.")
_EFFORT = Meta(description="`default` leaves it to the model.")
_PLAN = Meta(description="Be read-only, and show the next answer as a plan. A yes to it gives write access.")


class SpawnChild(Params, kw_only=True):
    prompt: Text
    attachments: Attachments = []
    cwd: Folder | None = None
    name: Name | None = None
    model: ModelName | None = None
    access: Access | None = None
    role: Annotated[RoleName, Meta(description="A role from .claude/agents or .codex/agents.")] | None = None
    schema: Schema | None = None
    worktree: Annotated[bool, Meta(description="Work in a git worktree and branch of its own.")] = False
    until: Annotated[Until, _UNTIL] | None = None
    check_timeout: CheckTimeout = CHECK_TIMEOUT
    merge: Merges = False
    commit: Commits = False
    key: Key | None = None


class OpenTree(Params, kw_only=True):
    """What only the owner can set, for a whole tree."""

    cwd: Folder
    name: Name | None = None
    model: ModelName | None = None
    worker_model: Annotated[ModelName, Meta(description="The model of every worker below the trunk.")] | None = None
    effort: Annotated[EffortChoice, _EFFORT] | None = None
    access: Access = Access.WRITE
    limits: LimitChoices = LimitChoices()
    allow_schedule: bool = False
    allow_questions: Annotated[bool, Meta(description="Give agents `ask`. By default the config file's.")] | None = None
    allow_network: bool = False
    allow_hosts: Annotated[list[str], Meta(description="What commands may reach with no card.")] = []
    approvals: Annotated[ApprovalPolicy, Meta(description="`deny` refuses what would need one.")] = ApprovalPolicy.ASK
    env: Annotated[dict[str, str], Meta(description="PATH and toolchain variables. Secrets are left out.")] | None = (
        None
    )
    pass_env: Annotated[dict[str, str], Meta(description="More variables, which may be secrets.")] = {}
    add_dirs: Annotated[Paths, Meta(description="More folders that agents may read.")] = []
    hide: Annotated[Paths, Meta(description="Globs of what no tool or command may read.")] = []
    protect: Annotated[Paths, Meta(description="Paths in the workspace that no agent may change.")] = []
    mcp_servers: Annotated[dict[str, McpServer], Meta(description="Added to those in the config file.")] = {}
    worktree: Annotated[bool, Meta(description="Work in a git worktree and branch of its own.")] = False
    key: Key | None = None


class OpenGuest(OpenTree, kw_only=True):
    task: Annotated[str, Meta(max_length=2_000, description="What the tree is for, in lists. No model reads it.")] = ""
    workers: Annotated[Count, Meta(description="Under a dollar limit, the default token limit counts this often.")] = 1
    ends_with_workers: Annotated[
        bool, Meta(description="End once `workers` workers have ended and none is live: `done` if that many are done.")
    ] = False


class Spawn(OpenTree, kw_only=True):
    prompt: Annotated[Text, Meta(description="The task. A chat without one starts idle.")] | None = None
    attachments: Attachments = []
    kind: Literal["worker", "chat"] = "worker"
    role: Annotated[RoleName, Meta(description="A role from .claude/agents or .codex/agents.")] | None = None
    schema: Schema | None = None
    until: Annotated[Until, _UNTIL] | None = None
    check_timeout: CheckTimeout = CHECK_TIMEOUT
    merge: Merges = False
    commit: Commits = False
    attempts: Annotated[Attempts, Meta(description="Try this often, and merge the first to pass.")] | None = None
    escalate: Annotated[bool, Meta(description="Make the attempts in turn, each at a higher effort.")] = False
    plan: Annotated[bool, _PLAN] = False


class Message(Target, kw_only=True):
    text: Text
    attachments: Attachments = []
    key: Key | None = None


class Upload(Target, kw_only=True):
    attachments: Attachments


class Agents(Params, kw_only=True):
    id: Annotated[Id, Meta(title="List this subtree only.")] | None = None
    ended: Annotated[bool, Meta(description="Include agents that have ended.")] = False
    trunks: Annotated[bool, Meta(description="List only trunks, newest first.")] = False
    folder: Annotated[Folder, Meta(title="Only trees that were started here, also in a worktree.")] | None = None
    subfolders: Annotated[bool, Meta(description="With `folder`, include the folders below it.")] = True
    kind: Annotated[Kind, Meta(description="Only agents of this kind.")] | None = None
    search: Annotated[Query, Meta(description="Only those in whose prompts, messages or answers this is.")] | None = (
        None
    )
    page_size: Annotated[Positive, Meta(description="At most this many. A page never has over 200.")] | None = None
    cursor: Cursor | None = None


class Wait(Target, kw_only=True):
    timeout: Span | None = None


class Watch(Params, kw_only=True):
    id: Annotated[Id, Meta(title="Watch this subtree only.")] | None = None
    after: Annotated[Count, Meta(description="Replay stored events after this `seq`; 0 replays all.")] | None = None
    text: Annotated[bool, Meta(description="Send `text` and `thinking` events.")] = True


class Stream(Params, kw_only=True):
    id: Annotated[Id, Meta(title="Cover this subtree only.")] | None = None
    conversation: Annotated[Id, Meta(title="Replay this agent's conversation. It must be in the subtree.")] | None = (
        None
    )
    ended: Annotated[bool, Meta(description="Replay the state of agents that have ended too.")] = False
    text: Annotated[bool, Meta(description="Send `text` and `thinking` items as they stream.")] = True
    cursor: Annotated[str, Meta(max_length=40, description="Go on after the item that had this cursor.")] | None = None


class Branch(Target, kw_only=True):
    prompt: Text | None = None
    attachments: Attachments = []
    name: Name | None = None
    turn: Annotated[Turn, Meta(description="Keep the conversation up to the end of this turn.")] | None = None
    files: Annotated[bool, Meta(description="Also put the files back as they were then. `undo` reverses that.")] = False
    keep_later: Annotated[bool, Meta(description="With `files`, keep what others changed since; do not refuse.")] = (
        False
    )


class Resume(Target, kw_only=True):
    add_tokens: Count = 0
    add_usd: Annotated[float, Meta(ge=0, le=10**9)] = 0.0
    add_spawns: Count = 0
    key: Key | None = None


class Configure(Target, kw_only=True):
    access: Annotated[Access, Meta(description="Giving either one also ends planning.")] | None = None
    model: Annotated[ModelName, Meta(description="A name, or a family from `models`, such as `opus`.")] | None = None
    effort: Annotated[EffortChoice, _EFFORT] | None = None
    plan: Annotated[bool, _PLAN] | None = None


class AskModels(Params, kw_only=True):
    id: Annotated[Id, Meta(title="List those that this agent can change to, its own included.")] | None = None


class Approve(Params, kw_only=True):
    id: Annotated[str, Meta(min_length=1, max_length=200, description="The card's id, or its agent's id or name.")]
    allow: bool
    text: Annotated[str, _ANSWER] | None = None
    always: Annotated[bool, Meta(description="Allow this exact command in this tree from now on.")] = False


class AskLimits(Params, kw_only=True):
    id: Annotated[Id, Meta(title="The limits of this agent's tree, not those of a new one.")] | None = None
    limits: LimitChoices = LimitChoices()
    model: ModelName | None = None
    attempts: Attempts | None = None


class AskSetup(Params, kw_only=True):
    id: Annotated[Id, Meta(title="What this agent's tree loaded when it started.")] | None = None
    cwd: Annotated[Folder, Meta(title="What a new tree in this folder would load.")] | None = None


class Log(Target, kw_only=True):
    cursor: Cursor | None = None


class UsageBy(StrEnum):
    DAY = "day"
    TREE = "tree"
    MODEL = "model"


class Usage(Params, kw_only=True):
    by: UsageBy = UsageBy.DAY
    days: Annotated[int, Meta(ge=1, le=36_500, description="How many days to cover, today included.")] = 30


class OfCheckpoint(Target, kw_only=True):
    checkpoint: Annotated[Positive, Meta(description="By default the newest that changed something.")] | None = None


class Undo(OfCheckpoint, kw_only=True):
    paths: Annotated[list[str], Meta(description="Take back exactly these, whoever changed them.")] = []
    uncertain: Annotated[bool, Meta(description="Also take back what may have been someone else's.")] = False
    keep_later: Annotated[bool, Meta(description="Leave the files that changed after the turn; do not refuse.")] = False


class Diff(OfCheckpoint, kw_only=True):
    patch: Annotated[bool, Meta(description="Include the unified diff.")] = True
    all: Annotated[bool, Meta(description="Cover the whole run: what all of its checkpoints come to.")] = False
    paths: Annotated[Paths, Meta(description="Only these files and folders, from the workspace's root.")] = []


class TryKey(Params, kw_only=True):
    provider: Annotated[str, Meta(max_length=64)] | None = None
    api_key: Annotated[str, Meta(min_length=1, max_length=8000)] | None = None


class Prune(Params, kw_only=True):
    older_than: Annotated[Span, Meta(title="By default the config file's `retention`.")] | None = None
    idle: Annotated[bool, Meta(description="Also end and forget the chats that have been idle for that long.")] = False
