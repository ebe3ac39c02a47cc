"""Where the daemon is, and whether this client may start it."""

import os
import socket
from contextlib import closing

from fleetd.protocol import places
from fleetd_client.errors import ConnectionLost, NoDaemon, NotListening
from fleetd_client.wire import BlockingConnection, request

PATIENCE = 60.0


class DaemonEndpoint:
    """A daemon is started only for the owner's usual socket, and never from a sandbox."""

    def __init__(self, path: str | os.PathLike[str] | None, *, start: bool, patience: float) -> None:
        self.path = places.socket_path() if path is None else os.path.abspath(path)
        # If a daemon were started on the socket of a guest that has ended, the guest's program would be its owner.
        usual = self.path == places.socket_path() and not places.is_agents_socket(self.path)
        self.may_start = start and usual and not os.environ.get("FLEETD_AGENT")
        self.patience = patience
        self.answered = False
        # Set this for calls that events cause, and not a person. They never start a daemon that was stopped on purpose.
        self.following = False

    def dial(self, timeout: float | None = None) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        try:
            with places.socket_address(self.path) as address:
                connection.settimeout(timeout)
                connection.connect(address)
        except OSError as error:
            connection.close()
            if isinstance(error, FileNotFoundError | ConnectionRefusedError):
                raise NotListening(self.path, stale=isinstance(error, ConnectionRefusedError)) from None
            raise NoDaemon(f"cannot connect to {self.path}: {error.strerror or error}") from None
        return connection

    def answers(self) -> bool:
        """A daemon listens before it opens its journal, so a connection alone does not show that it has started."""
        try:
            with closing(BlockingConnection(self.dial(PATIENCE))) as connection:
                connection.send(request(1, "approvals", {}))
                connection.receive()
        except (NotListening, ConnectionLost):
            return False
        return True

    def start(self) -> None:
        from fleetd_client.launch import start_daemon  # Only a cold start pays for importing subprocess.

        start_daemon(self.answers)
