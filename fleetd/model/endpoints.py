"""A server that models run on: what the config file says of it, and what its requests carry."""

import re
import sys
from enum import StrEnum
from functools import lru_cache
from importlib.util import find_spec
from typing import Annotated
from urllib.parse import urlsplit

from msgspec import Meta, Struct

from fleetd.protocol.errors import wrong_state

DEFAULT_BASE_URL = "https://api.anthropic.com"
ANTHROPIC_PREFIX = "sk-ant-"
WORKSPACE_HEADER = "anthropic-workspace-id"
NO_KEY = (
    "there is no API key, so no agent can work. Run `fleetctl login` to store one, "
    "or set ANTHROPIC_API_KEY and run `fleetctl restart`. "
    "For a server that needs no key, set base_url in the config file, and not ANTHROPIC_BASE_URL"
)
_OWN_HEADERS = ("content-length", "content-type", "host", "transfer-encoding")
_VERTEX_HOSTS = {"global": "aiplatform", "us": "aiplatform.us.rep", "eu": "aiplatform.eu.rep"}


class ProviderKind(StrEnum):
    ANTHROPIC = "anthropic"
    BEDROCK = "bedrock"
    VERTEX = "vertex"
    FOUNDRY = "foundry"


_EXTRA_MODULES = {
    ProviderKind.BEDROCK: ("boto3",),
    ProviderKind.VERTEX: ("google.auth", "requests"),
    ProviderKind.FOUNDRY: ("azure.identity",),
}
_CLOUD_LOGINS = {
    ProviderKind.BEDROCK: "Check the daemon's AWS credentials and their access to the model, as after `aws sso login`",
    ProviderKind.VERTEX: "Check the project's access to the model, and run `gcloud auth application-default login`",
    ProviderKind.FOUNDRY: "Check your role on the resource, and run `az login`",
}


class ProviderSettings(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A `[providers.NAME]` table. No error quotes a value, because a key may have been pasted there."""

    kind: ProviderKind = ProviderKind.ANTHROPIC
    base_url: str | None = None
    headers: dict[str, str] = {}
    api_key_env: str | None = None
    region: Annotated[str, Meta(pattern=r"^[a-z0-9-]+\Z")] | None = None
    project: Annotated[str, Meta(min_length=1)] | None = None
    profile: Annotated[str, Meta(min_length=1)] | None = None

    def __post_init__(self) -> None:
        has_regions = self.kind in (ProviderKind.BEDROCK, ProviderKind.VERTEX)
        if has_regions and self.region is None:
            raise ValueError(f"a {self.kind} provider needs a `region`")
        if not has_regions and self.base_url is None:
            raise ValueError("this provider needs a `base_url`")
        if self.region and not has_regions:
            raise ValueError('`region` needs kind = "bedrock" or "vertex"')
        if self.project and self.kind is not ProviderKind.VERTEX:
            raise ValueError('`project` needs kind = "vertex"')
        if self.profile and self.kind is not ProviderKind.BEDROCK:
            raise ValueError('`profile` needs kind = "bedrock"')
        if self.api_key_env is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.api_key_env):
            raise ValueError("`api_key_env` is the name of an environment variable, in capitals, and not the key")
        for name, value in self.headers.items():
            if not re.fullmatch(r"[\w-]+", name, re.ASCII) or not re.fullmatch(r"[!-~]([ -~]*[!-~])?", value):
                raise ValueError("a header needs a name of letters, digits and dashes, and a value of plain ASCII")
            if name.lower() in _OWN_HEADERS:
                raise ValueError(f"fleetd sets the header {name} itself")

    @property
    def address(self) -> str:
        if self.base_url is not None:
            return self.base_url
        if self.kind is ProviderKind.BEDROCK:
            return f"https://bedrock-runtime.{self.region}.amazonaws.com"
        return f"https://{_VERTEX_HOSTS.get(self.region or '', f'{self.region}-aiplatform')}.googleapis.com/v1"


class Routes(Struct, frozen=True):
    """Where each model's requests go. A model that `models` lacks goes to the default server, at `base_url`."""

    base_url: str | None = None
    trusted_urls: list[str] = []  # the servers besides Anthropic's that may have an Anthropic key
    workspace_id: str | None = None
    providers: dict[str, ProviderSettings] = {}
    models: dict[str, str] = {}


class Key(Struct, frozen=True):
    secret: str
    source: str
    address: str | None = None  # the only server that it may go to, if it was stored for one

    def __repr__(self) -> str:
        return f"Key(from {self.source})"


class Endpoint(Struct, frozen=True):
    """A server's address, with the key and the headers that are sent to it."""

    base_url: str
    key: Key | None = None
    needs_key: bool = False
    withheld: Key | None = None  # a key that this server may not have
    headers: tuple[tuple[str, str], ...] = ()
    name: str | None = None  # None for the default server
    kind: ProviderKind = ProviderKind.ANTHROPIC
    api_key_env: str | None = None
    region: str | None = None
    project: str | None = None
    profile: str | None = None

    def __repr__(self) -> str:
        return f"Endpoint({self.name})"

    @property
    def is_anthropics(self) -> bool:
        return same_address(self.base_url, DEFAULT_BASE_URL)

    @property
    def login(self) -> str:
        return f"`fleetctl login --provider {self.name}`" if self.name else "`fleetctl login`"

    def check(self) -> None:
        """Raises if no request could succeed."""
        needs_extra = not (self.kind is ProviderKind.FOUNDRY and self.key)
        if needs_extra and not all(map(_is_installed, _EXTRA_MODULES.get(self.kind, ()))):
            raise wrong_state(
                f"the provider {self.name} needs fleetd's {self.kind} extra. In fleetd's source folder, run "
                f"`pipx install --force '.[{self.kind}]'` (or the same with uv or pip), and then `fleetctl restart`"
            )
        if self.key is None and self.needs_key:
            raise wrong_state(f"the provider {self.name} has no key. {self.remedy}" if self.name else NO_KEY)
        if self.key and not (self.key.secret.isascii() and self.key.secret.isprintable()):
            raise wrong_state(f"the API key from {self.key.source} holds characters that no key has: run {self.login}")

    @property
    def note(self) -> str | None:
        """Why requests go out with no key, if they do."""
        if self.key or self.needs_key:
            return None
        if self.withheld and self.withheld.secret.startswith(ANTHROPIC_PREFIX):
            return f"none is sent: the Anthropic key from {self.withheld.source} is not for this server"
        if self.withheld:
            return f"none is sent: the stored key is for {self.withheld.address}"
        if self.kind is not ProviderKind.ANTHROPIC:
            return "the cloud's own credentials are used"
        return "none is sent" if self.name else "none is sent, and this server may need none"

    @property
    def remedy(self) -> str:
        """What to do when the server does not accept the key, or the lack of one."""
        if self.key:
            return f"Store a good one with {self.login}"
        own = f"Store the server's own key with {self.login}"
        if self.withheld and ANTHROPIC_PREFIX in self.withheld.secret:
            return (
                f"Your Anthropic key is not sent to other servers. {own}, or, if it is a gateway that needs your "
                f'Anthropic key, put send_anthropic_key_to = ["{self.base_url}"] at the top of the config file'
            )
        if self.withheld:
            return f"The stored key is for {self.withheld.address}, and goes nowhere else. {own}"
        if self.api_key_env:
            return f"{own}, or set {self.api_key_env} and run `fleetctl restart`"
        return f"{_CLOUD_LOGINS[self.kind]}. Or use a key: {self.login}" if self.kind in _CLOUD_LOGINS else own

    @property
    def workspace_remedy(self) -> str:
        line = f'headers = {{ {WORKSPACE_HEADER} = "wrkspc_..." }} under [providers.{self.name}] in'
        line = line if self.name else 'workspace_id = "wrkspc_..." at the top of'
        return f"Put {line} the config file, with a workspace's ID from the Claude Console"


def _is_installed(module: str) -> bool:
    try:
        return module in sys.modules or find_spec(module) is not None
    except ModuleNotFoundError:
        return False


@lru_cache(maxsize=256)
def same_address(one: str, other: str) -> bool:
    def parts(url: str) -> tuple[object, ...]:
        split = urlsplit(url)
        return split.scheme, split.hostname, split.port or {"https": 443}.get(split.scheme, 80), split.path.rstrip("/")

    try:
        return one == other or parts(one) == parts(other)
    except ValueError:
        return False
