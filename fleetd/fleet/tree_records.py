"""The facts that the journal stores about a whole tree. Those about each of its agents are in `records.py`."""

from typing import Any

from msgspec import Struct

from fleetd.fleet.records import NewAgent
from fleetd.protocol.agents import ApprovalPolicy, Effort, Limits, Need, Pause, Worktree
from fleetd.protocol.params import McpServer
from fleetd.protocol.results import Attached


class AttemptsRecord(Struct, kw_only=True, omit_defaults=True):
    """The same task, given to several workers under a trunk that has no model."""

    count: int
    task: str
    escalates: bool
    to_start: list[NewAgent]
    failures: list[str] = []  # why each attempt that has ended did not pass
    has_winner: bool = False
    attachments: tuple[Attached, ...] = ()  # those of the task


class McpToolRecord(Struct, frozen=True):
    name: str
    server: str
    remote: str
    description: str
    input_schema: dict[str, Any]
    read_only: bool
    deferred: bool = False  # requests do not carry its definition, and a search finds it


class FoundServer(Struct, frozen=True):
    """An MCP server from a file of another agent."""

    file: str
    keys: list[str]  # where the file has its table of servers
    server: McpServer | None  # a project's, which is confined. None for a personal one, whose secrets stay in its file
    folder: str  # where it starts: from the project's top for a project's, else from the agent's folder
    only: list[str] | None  # the tools to offer, if not all


class Grants(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the owner gave a whole tree. Nothing changes it afterwards."""

    allow_schedule: bool = False
    allow_questions: bool = False
    allow_network: bool = False
    approvals: ApprovalPolicy = ApprovalPolicy.ASK
    worker_model: str | None = None
    effort: Effort | None = None
    env: dict[str, str] = {}
    passed: list[str] = []  # the names in `env` that the owner passed on purpose, and that may hold secrets
    project: str = ""  # the top of the repository in which the tree was started, or else that folder itself
    aliases: list[str] = []  # paths that lead into `project` through links
    add_dirs: list[str] = []  # real paths
    skill_dirs: list[str] = []  # real paths, which agents may read wherever they work
    hide: list[str] = []  # globs that are absolute, or begin with `**/`
    protect: list[str] = []  # absolute paths in the owner's checkout
    allow_hosts: list[str] = []
    setup: str | None = None  # a command for each new worktree
    until: str | None = None  # the project's check, which a guest's workers have unless they are given another
    mcp_servers: dict[str, McpServer | None] = {}  # None for one in the config file, whose secrets stay there
    found_mcp_servers: dict[str, FoundServer] = {}
    denied_mcp_tools: list[str] = []  # globs of `mcp__SERVER__TOOL`


class Activity(Struct, omit_defaults=True):
    """A command or a file tool's write. What changes within its reach while it runs is the run's.

    It is stored until a scan has seen its effects. Its times are the real clock's, in nanoseconds, like those of files.
    """

    agent: str
    root: str
    reach: list[bytes]  # the folders that a command can write to, or the file that a tool writes
    command: str | None  # None for a file tool
    start: int
    end: int | None = None
    is_background: bool = False  # it is a time in which jobs or leftover processes ran, and may have changed things
    is_late: bool = False  # the scan did not follow at once, so others may have changed things since it ended


class WorkerTally(Struct):
    """For a guest that ends with its workers. They are counted as they end, because ended agents leave memory."""

    expected: int
    ended: int = 0
    done: int = 0


class TreeRecord(Struct, kw_only=True, omit_defaults=True):
    id: str
    limits: Limits
    grants: Grants
    spawns: int = 0
    leased: bool = False  # whether a client has tied the trunk to its connection
    pause: Pause | None = None
    clock: float = 0.0  # seconds that have counted toward ceilings
    began_unpriced: bool = False  # its dollar limit came later, so its models that have no price may go on
    aliases: dict[str, str] = {}  # for a model's name, the dearer Claude model that the server answered with
    always_allowed: list[tuple[Need, str]] = []
    approved_hosts: list[str] = []  # what the owner has added to the allow-list since the tree began
    mcp_tools: list[McpToolRecord] | None = None  # None until the servers have been asked
    mcp_tools_outdated: bool = False  # they were listed for readers alone, and an agent can write now
    mcp_tools_apart: bool = False  # the journal has them in a row of their own, as it does except for older trees
    mcp_instructions: dict[str, str] = {}  # by server
    snapshots: dict[str, str] = {}  # for each root that this turn may have written to, the id of its recording
    activities: list[Activity] = []
    writes: dict[str, tuple[int, int]] = {}  # for each root, the moments at which its first and last activity began
    attempts: AttemptsRecord | None = None
    tally: WorkerTally | None = None
    worktrees: dict[str, Worktree] = {}  # by agent, those that are planned or in use, and so are still to be tidied
