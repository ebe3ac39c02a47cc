"""The owner's settings, in the shape of the config file."""

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from fleetd.fleet.allow_rules import Rule, parse_rule
from fleetd.model.prices import ModelSettings
from fleetd.protocol import places
from fleetd.protocol.agents import Dollars, Effort, LimitChoices, Need, Seconds
from fleetd.protocol.params import McpServer, ModelName, Span

DEFAULT_MODEL = "claude-sonnet-5-6"


class AllowRules(Struct, frozen=True, forbid_unknown_fields=True):
    network: list[str] = []
    unsandboxed: list[str] = []

    def __post_init__(self) -> None:
        for need in Need:
            self.parsed(need)

    def parsed(self, need: Need) -> list[Rule]:
        return [parse_rule(text) for text in (self.network if need is Need.NETWORK else self.unsandboxed)]


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    model: ModelName = DEFAULT_MODEL
    worker_model: ModelName | None = None
    child_models: list[ModelName] = []
    effort: Effort | None = None
    base_url: str | None = None
    send_anthropic_key_to: list[str] = []
    daily_usd: Dollars | None = None
    notify_command: str | list[str] | None = None
    retention: Seconds | None = None
    compact_at: Annotated[int, Meta(ge=2_000)] = 200_000
    stall_timeout: Seconds = 180.0
    shutdown_grace: Span = 10.0
    limits: LimitChoices = LimitChoices()
    approvals: AllowRules = AllowRules()
    models: dict[str, ModelSettings] = {}
    mcp_servers: dict[str, McpServer] = {}

    def of_model(self, name: str) -> ModelSettings:
        return self.models.get(name) or ModelSettings()

    def keeping_safeguards(self, earlier: "Settings") -> "Settings":
        """A file that is half saved lacks its last lines, so the daily limit, the server and the prices are kept."""
        return replace(
            self,
            daily_usd=earlier.daily_usd if self.daily_usd is None else self.daily_usd,
            base_url=self.base_url or earlier.base_url,
            models={**earlier.models, **self.models},
        )


class Places(Struct, frozen=True):
    socket: str
    state: str
    config: str

    @property
    def agent_sockets(self) -> str:
        return places.agent_sockets(self.socket)
