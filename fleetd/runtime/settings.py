"""The owner's settings, in the shape of the config file."""

import os
from collections.abc import Callable
from typing import Annotated, TypeVar

import structlog
from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from fleetd.fleet.allow_rules import Rule, parse_rule
from fleetd.model.endpoints import ProviderKind, ProviderSettings, Routes
from fleetd.model.prices import ModelSettings
from fleetd.protocol.agents import Dollars, Effort, LimitChoices, Need, Seconds
from fleetd.protocol.errors import FleetError
from fleetd.protocol.params import McpServer, ModelName, Span
from fleetd.runtime.projects import Project, ProjectTable, combined
from fleetd.workspace.sandbox import cache_table

DEFAULT_MODEL = "claude-sonnet-5-6"
Table = TypeVar("Table", ProviderSettings, ModelSettings)
log = structlog.get_logger()


class AllowRules(Struct, frozen=True, forbid_unknown_fields=True):
    network: list[str] = []
    unsandboxed: list[str] = []

    def __post_init__(self) -> None:
        for need in (Need.NETWORK, Need.UNSANDBOXED):
            self.parsed(need)

    def parsed(self, need: Need) -> list[Rule]:
        return [parse_rule(text) for text in (self.network if need is Need.NETWORK else self.unsandboxed)]


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    model: ModelName = DEFAULT_MODEL
    worker_model: ModelName | None = None
    child_models: list[ModelName] = []
    effort: Effort | None = None
    allow_questions: bool = False
    base_url: str | None = None
    send_anthropic_key_to: list[str] = []
    workspace_id: Annotated[str, Meta(pattern=r"^[!-~]{1,200}\Z")] | None = None
    daily_usd: Dollars | None = None
    notify_command: str | list[str] | None = None
    retention: Seconds | None = None
    compact_at: Annotated[int, Meta(ge=2_000)] = 200_000
    stall_timeout: Seconds = 180.0
    shutdown_grace: Span = 10.0
    limits: LimitChoices = LimitChoices()
    approvals: AllowRules = AllowRules()
    providers: dict[str, ProviderSettings] = {}
    models: dict[str, ModelSettings] = {}
    mcp_servers: dict[str, McpServer] = {}
    ignore_mcp_servers: list[str] = []
    personal_mcp_servers: list[str] = []
    caches: list[str] = []
    projects: dict[str, ProjectTable] = {}

    def __post_init__(self) -> None:
        for path in self.caches:
            cache_table.check_added(path)
        for name, model in self.models.items():
            if model.provider is not None and model.provider not in self.providers:
                raise ValueError(f'[models."{name}"] names a provider, and there is no [providers.{model.provider}]')

    def project_of(self, cwd: str) -> Project:
        """What the `[projects]` tables say about a tree that starts in this folder. It follows links, so it blocks."""
        return combined(self.projects, cwd)

    def routes(self) -> Routes:
        models = {name: model.provider for name, model in self.models.items() if model.provider}
        return Routes(self.base_url, self.send_anthropic_key_to, self.workspace_id, self.providers, models)

    def models_of_default_server(self) -> list[str]:
        named = (self.model, self.worker_model or self.model, *self.child_models)
        return [name for name in named if self.of_model(name).provider is None]

    def model_of_default_server(self) -> str:
        return next(iter(self.models_of_default_server()), DEFAULT_MODEL)

    def of_model(self, name: str) -> ModelSettings:
        return self.models.get(name) or ModelSettings()

    def keeping_safeguards(self, earlier: "Settings") -> "Settings":
        """A file that is half saved lacks its last lines, so the daily limit, the servers and the prices are kept."""
        models = {
            name: replace(model, provider=model.provider or earlier.of_model(name).provider)
            for name, model in _keeping_tables(self.models, earlier.models).items()
        }
        return replace(
            self,
            daily_usd=earlier.daily_usd if self.daily_usd is None else self.daily_usd,
            base_url=self.base_url or earlier.base_url,
            workspace_id=self.workspace_id or earlier.workspace_id,
            providers=_keeping_tables(self.providers, earlier.providers),
            models=models,
        )


def _keeping_tables(now: dict[str, Table], earlier: dict[str, Table]) -> dict[str, Table]:
    """A table that is gone or has only lost lines stays as it was. No mix of two versions could misdirect a key."""

    def is_part(part: object, whole: object) -> bool:
        if isinstance(part, dict) and isinstance(whole, dict):
            return all(is_part(value, whole.get(key)) for key, value in part.items())
        return part in (None, whole, ProviderKind.ANTHROPIC)  # a missing `kind` reads as this

    kept = {name for name in now.keys() & earlier.keys() if is_part(asdict(now[name]), asdict(earlier[name]))}
    return earlier | {name: table for name, table in now.items() if name not in kept}


class LiveSettings:
    """The settings that are in force, which follow the config file while the daemon runs."""

    def __init__(self, path: str, read: Callable[[], Settings], apply: Callable[[Settings], None]) -> None:
        self._path, self._read, self._apply = path, read, apply
        self.reload()

    def reload(self, *, keep_safeguards: bool = False) -> Settings:
        """A bad config file raises, and leaves the last good settings in force.

        A missing safeguard is taken to have been removed on purpose only when the owner starts or resumes a tree.
        """
        self._stamp = _stamp(self._path)
        read = self._read()
        self.now: Settings = read.keeping_safeguards(self.now) if keep_safeguards else read
        self._apply(self.now)
        return self.now

    def notice_edit(self) -> bool:
        """Apply the config file if it has changed, and return whether it has. Otherwise this costs one `stat`."""
        if _stamp(self._path) in (self._stamp, None):
            return False
        try:
            self.reload(keep_safeguards=True)
        except FleetError as error:
            log.warning("the last good settings stay in force", why=error.message)
        return True


def _stamp(path: str) -> tuple[int, ...] | None:
    """What changes when a file does. None while it is missing or empty, as it is for a moment during a save."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return (status.st_ino, status.st_size, status.st_ctime_ns) if status.st_size else None
