"""Where this daemon keeps its socket, its state and its config."""

import os

from fleetd.protocol import places
from fleetd.workspace.paths.confine import Workspace
from fleetd.workspace.sandbox.command import Command


class Places:
    def __init__(self, socket: str, state: str, config: str) -> None:
        self.socket, self.state, self.config = socket, state, config
        self.agent_sockets = places.agent_sockets(socket)
        own = (socket, self.agent_sockets, state, config)
        self.hidden = tuple(dict.fromkeys([*own, *map(os.path.realpath, own)]))  # what no agent may see

    def workspace(self, folder: str) -> Workspace:
        return Workspace(folder, self.hidden)

    def command(self, agent: str, folder: str, text: str, env: dict[str, str], timeout: float) -> Command:
        """A sandboxed command that can write to `folder`, and has no network."""
        scratch, caches = self.state_path("scratch", agent), self.state_path("caches")
        return Command(
            text, self.workspace(folder), env, scratch, caches, agent, self.socket_of(agent), timeout, self.config
        )

    def state_path(self, *names: str) -> str:
        return os.path.join(self.state, *names)

    def socket_of(self, agent: str) -> str:
        return os.path.join(self.agent_sockets, f"{agent}.sock")
