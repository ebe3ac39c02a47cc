"""A shell command with all that is needed to run it."""

import os
from collections.abc import Awaitable, Callable, Collection

from msgspec import Struct, field
from msgspec.structs import asdict

from fleetd.workspace.network.routes import AllowList
from fleetd.workspace.paths.confine import Workspace
from fleetd.workspace.sandbox.machine_limits import MachineLimits
from fleetd.workspace.secrets.masking import Secrets


class Command(Struct):
    """`scratch` is the agent's private folder, `caches` is shared by all sandboxes, and `socket` is the agent's own.

    All three are host paths, and so is `config`, the daemon's config file. `turn` is a folder that all of a tree's
    commands share until its turn ends.
    """

    text: str
    workspace: Workspace
    env: dict[str, str]
    scratch: str
    caches: str
    agent: str
    socket: str
    timeout: float
    config: str
    writable: bool = True
    network: bool = False
    sandboxed: bool = True
    more_caches: tuple[str, ...] = ()  # the folders that the config file adds to the table of caches
    turn: str | None = None
    limits: MachineLimits = field(default_factory=MachineLimits)  # shared by all of a tree's commands
    passed: Collection[str] = ()  # the names in `env` that keep their values even if those are secrets
    hosts: AllowList = field(default_factory=lambda: AllowList(list, {}, []))
    online_tools: frozenset[str] = frozenset()  # the package managers that `hosts` lets download; the shell sets it
    # Given the output of the ended command, it returns what to mask there.
    secrets: Callable[[str], Awaitable[Secrets]] | None = None

    @property
    def grants(self) -> object:
        """It is equal for two commands that differ only in what has no bearing on their sandbox."""
        ignored = ("text", "timeout", "hosts", "secrets")
        return asdict(self) | dict.fromkeys(ignored) | {"env": dict(self.env)}

    @property
    def may_download(self) -> bool:
        return self.network or bool(self.online_tools)

    def place(self, variable: str, default: str) -> str:
        """The folder that a variable names, else `default`, which may be relative to the home folder."""
        chosen = self.env.get(variable) or self.env.get(variable.lower(), "")
        return chosen if os.path.isabs(chosen) else os.path.join(os.path.expanduser("~"), default)
