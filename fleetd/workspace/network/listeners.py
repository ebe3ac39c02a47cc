"""Getting a socket that listens on a sandbox's loopback."""

import inspect
import os
import socket
import subprocess
from contextlib import suppress

from fleetd.workspace.network import low_port
from fleetd.workspace.process.programs import PYTHON, finish_in_thread, python_env
from fleetd.workspace.process.server_client import CommandServer

_FIRST_UNPRIVILEGED = 1024
_USUAL_PORT = 61739
"""It is above the ports that Linux picks. The owner's server may have one of those, and be allowed later."""
_SECONDS = 30
_SOURCE = inspect.getsource(low_port)


async def listen(server: CommandServer, address: str, port: int) -> socket.socket:
    """Port 0 stands for any that is free."""
    if port == 0:
        with suppress(OSError):
            return await server.open_socket(address, _USUAL_PORT)
    if 0 < port < _FIRST_UNPRIVILEGED:
        return await finish_in_thread(_listen_from_outside, server.pid, address, port)
    return await server.open_socket(address, port)


def _listen_from_outside(pid: int, address: str, port: int) -> socket.socket:
    argv = [PYTHON, "-I", "-S", "-c", _SOURCE, str(pid), address, str(port)]
    ours, theirs = socket.socketpair()
    with ours, theirs:
        try:
            done = subprocess.run(argv, stdin=theirs.fileno(), env=python_env(), cwd="/", timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            raise TimeoutError from None
        if done.returncode:
            raise OSError(done.returncode, os.strerror(done.returncode))
        listener = socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0])
    listener.set_inheritable(False)
    return listener
