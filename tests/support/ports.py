"""A port on which nothing listens."""

import socket

import pytest


@pytest.fixture
def closed_port():
    """It refuses connections until the test itself listens on it. Meanwhile the kernel gives it to nobody else."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
