"""Where the daemon is, and whether this client may start it."""

import os
import socket

from fleetd.protocol import places
from fleetd_client.errors import NoDaemon, NotListening

PATIENCE = 60.0


class Endpoint:
    """A daemon is started only for the owner's usual socket, and never from a sandbox."""

    def __init__(self, path: str | os.PathLike[str] | None, *, start: bool, patience: float) -> None:
        self.path = places.socket_path() if path is None else os.path.abspath(path)
        self.may_start = start and self.path == places.socket_path() and not os.environ.get("FLEETD_AGENT")
        self.patience = patience
        self.reached = False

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
        self.reached = True
        return connection

    def listening(self) -> bool:
        try:
            self.dial().close()
        except NotListening:
            return False
        return True

    def start(self) -> None:
        from fleetd_client.launch import start_daemon  # Only a cold start pays for importing subprocess.

        start_daemon(self.listening)
