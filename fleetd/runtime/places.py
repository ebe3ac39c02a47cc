"""Where this daemon keeps its socket, its state and its config."""

import os

from fleetd.protocol import places
from fleetd.workspace.paths.confine import Workspace


class Places:
    def __init__(self, socket: str, state: str, config: str) -> None:
        self.socket, self.state, self.config = socket, state, config
        self.agent_sockets = places.agent_sockets(socket)
        own = (socket, self.agent_sockets, state, config)
        self.hidden = tuple(dict.fromkeys([*own, *map(os.path.realpath, own)]))  # what no agent may see

    def workspace(self, folder: str) -> Workspace:
        return Workspace(folder, self.hidden)

    def state_path(self, *names: str) -> str:
        return os.path.join(self.state, *names)

    def socket_of(self, agent: str) -> str:
        return os.path.join(self.agent_sockets, f"{agent}.sock")
